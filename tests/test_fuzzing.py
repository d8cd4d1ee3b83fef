"""A few mutations of each target. `python -m benchmarks.fuzz` runs many more."""

import pytest

from tests.fuzzing import TARGETS, Control, is_refused


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_mutation_gives_a_right_result_or_a_tfrl_error(name, tmp_path):
    attempt = TARGETS[name](tmp_path)
    is_costly = name == "checkpoint/forged" or name.startswith("export/")
    assert sum(is_refused(attempt, seed) for seed in range(5 if is_costly else 15))
    for seed in range(1 if is_costly else 6):  # Last, so it also shows that damage was repaired.
        attempt(Control(seed))
