import collections
import gc
import os
from pathlib import Path

# Before TensorFlow loads, and inherited by every process that a test starts. Most of a small
# test's time is XLA optimising code that then runs a few times.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)
os.environ.setdefault("TFRL_COMPILE_CACHE", "")  # Tests leave the user's own alone.
# Ray lowers its workers' priority, and tests running beside them would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(Path(__file__).parent / part) for part in ("startup", "..")]
    + [os.getenv("PYTHONPATH", "")]
).rstrip(os.pathsep)

import hypothesis
import keras
import pytest
import tensorflow as tf

# These take a third off a small test, which is mostly tracing a graph that then runs a few times.
# Processes that a test starts keep TensorFlow's own settings.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
tf.debugging.disable_traceback_filtering()
keras.config.disable_traceback_filtering()
gc.freeze()
gc.set_threshold(200_000)

hypothesis.settings.register_profile(
    "tfrl", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("tfrl")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A process takes a file at a time, or all of `serving`, whose files share their exports.

    The groups with the most slow tests go first, so that no core is left alone at the end.
    """

    def group(item):
        return "serving" if item.path.parent.name == "serving" else item.path.stem

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if (
            kept := item.get_closest_marker("thorough_except")
        ) and item.callspec.id not in kept.args:
            item.add_marker(pytest.mark.thorough)
    usual = [item for item in items if not item.get_closest_marker("thorough")]
    slow = collections.Counter(group(item) for item in usual if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[group(item)], item.path))
