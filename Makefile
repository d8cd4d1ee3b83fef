# Each target makes the virtual environment that it needs.
PYTHON ?= python3
# A command to run the tests under, such as a network sandbox.
SANDBOX ?=

.PHONY: bench demo docs test test-all test-fast

demo: .venv/.installed
	.venv/bin/tfrl train --algo=ppo --env=tfrl/StatelessCartPole-v0 --model=gtrxl \
		--stop_return=150 --stop_steps=500000 --export_dir=serving/demo
	.venv/bin/tfrl evaluate --policy=serving/demo --episodes=20

docs: .venv-dev/.installed
	.venv-dev/bin/mkdocs build --strict

test: MARKS = not thorough
test-fast: MARKS = not thorough and not slow
test test-all test-fast: .venv-dev/.installed docs
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/python -m compileall -q tfrl  # Or each process that a test starts may do it again.
	$(SANDBOX) .venv-dev/bin/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "$(MARKS)"

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-dev/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet --editable '.[all,dev]'
	touch $@

PEERS = $(addprefix .venv-peers/,$(addsuffix /.installed,sf sb3 jax rllib rllib27))
PEER_sf = sample-factory
PEER_sb3 = sb3-contrib 'gymnasium[mujoco,box2d]' ale-py opencv-python-headless minatar
PEER_jax = sbx-rl rejax 'gymnax==0.0.9'
PEER_d3rlpy = d3rlpy 'gymnasium[mujoco]'
PEER_rllib = 'ray[rllib]' mpe2
PEER_rllib27 = 'ray[rllib]==2.7.1' 'tensorflow-cpu==2.14.*' 'tensorflow-probability==0.22.*' \
	'numpy<2' 'pyarrow<15' 'setuptools<70'

# RLlib 2.7.1 needs Python 3.11 or older.
bench: .venv-dev/.installed $(PEERS)
	.venv-dev/bin/pip install --quiet 'gymnasium[mujoco]'
	$(SANDBOX) .venv-dev/bin/python -m benchmarks.race --plot=docs/images/race.png
	$(SANDBOX) .venv-dev/bin/python -m benchmarks.limits

.venv-peers/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet $(PEER_$*)
	$(if $(filter rllib27,$*),$(@D)/bin/pip install --quiet --no-deps dnc==1.1.0)
	touch $@
