# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# A command to run the tests under, such as a network sandbox.
SANDBOX ?=

.PHONY: demo test test-fast

demo: .venv/.installed
	.venv/bin/tfrl train --algo=ppo --env=tfrl/StatelessCartPole-v0 --model=gtrxl \
		--stop_return=150 --stop_steps=500000 --export_dir=serving/demo
	.venv/bin/tfrl evaluate --policy=serving/demo --episodes=20

test test-fast: .venv-dev/.installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	$(SANDBOX) .venv-dev/bin/pytest -n 2 --dist loadfile $(if $(filter test-fast,$@),-m "not slow")

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-dev/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet --editable '.[all,dev]'
	touch $@
