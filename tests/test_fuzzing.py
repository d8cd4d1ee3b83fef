"""A few mutations of each target. `python -m benchmarks.fuzz` runs many more."""

import pytest

from tests.fuzzing import TARGETS, is_refused


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutation_gives_a_right_result_or_a_tfrl_error(name, tmp_path):
    attempt = TARGETS[name](tmp_path)
    seeds = range(8 if name == "checkpoint/forged" or name.startswith("export/") else 25)
    assert sum(is_refused(attempt, seed) for seed in seeds)
