"""Process-wide settings of TensorFlow, which must be made before it starts."""

import logging
import os
import pkgutil
from typing import TYPE_CHECKING, Any

from tfrl.base import compile_cache, machine
from tfrl.base.errors import ConfigError, require_keras
from tfrl.configs.common import Config
from tfrl.configs.resolve import ResolvedPolicy
from tfrl.specs.task import Task

if TYPE_CHECKING:
    from tfrl.learning.learner import BaseLearner

_SMALL_PRODUCT = 10**7  # Multiplications: about a tenth of a millisecond.
# A small model is hundreds of tiny kernels. XLA's defaults compile each as a module of its own and
# optimise it hard, which takes three times as long and 300 MB more for code that is no faster.
_CPU_FLAGS = {
    "--xla_backend_optimization_level": "1",
    "--xla_cpu_parallel_codegen_split_count": "4",
    "--xla_cpu_prefer_vector_width": "512",  # Where the processor has it, SAC gains a tenth.
}


def prepare(config: Config, task: Task) -> None:
    was_off = not compile_cache.in_use()
    compile_cache.use()
    if any(picture and picture.is_frame for picture in config.model.pictures_in(task.obs)):
        # By itself, TensorFlow uses it only with AVX-512, yet it doubles AVX2's convolutions too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    require_keras()
    _size_threads(config, task)
    from tfrl.ops import tf_private

    if was_off and os.environ.get(compile_cache.VARIABLE) and tf_private.has_started():
        message = "%s has no effect: TensorFlow has already started."
        logging.getLogger("tfrl").warning(message, compile_cache.VARIABLE)


def make_actor(policy: ResolvedPolicy) -> Any:
    """In the driver or in a worker, whose process has yet to be set up."""
    require_keras()
    tune_xla()
    return pkgutil.resolve_name(policy.config.learner_class).make_actor(policy.config, policy.task)


def make_learner(policy: ResolvedPolicy) -> "BaseLearner[Config]":
    """With an actor of its own."""
    usual = pkgutil.resolve_name(policy.config.learner_class)
    cls = policy.config.learner or usual
    if not (isinstance(cls, type) and issubclass(cls, usual)):
        raise ConfigError(f"`learner` must be a subclass of {usual.__name__}, not {cls!r}.")
    return cls(policy.config, make_actor(policy))


def tune_xla() -> None:
    """Adds to XLA_FLAGS those that it lacks. XLA reads them once, when it is first used."""
    import tensorflow as tf

    from tfrl.ops import tf_private

    # XLA ends the process on a flag that it does not know.
    if tf_private.IS_TESTED_VERSION and not tf.config.list_physical_devices("GPU"):
        given = os.environ.get("XLA_FLAGS", "")
        missing = [f"{flag}={value}" for flag, value in _CPU_FLAGS.items() if flag not in given]
        # XLA takes a value that does not start with a dash for the name of a file.
        if not given.strip() or given.lstrip().startswith("--"):
            os.environ["XLA_FLAGS"] = " ".join([*given.split(None, 0), *missing])


def is_small(config: Config, task: Task) -> bool:
    """Whether a gradient step's products are too small to gain from a second thread."""
    model = config.model
    if not config.online or model.is_custom or model.encoder:
        return False
    if any(picture and picture.is_frame for picture in model.pictures_in(task.obs)):
        return False
    width = max(model.widest, sum(f.size for f in task.obs.fields))
    return config.online.gradient_rows * width * width < _SMALL_PRODUCT


def _size_threads(config: Config, task: Task) -> None:
    import tensorflow as tf

    free = max(machine.cores() - config.workers, 1)
    threads = config.num_threads or (1 if is_small(config, task) else free)
    current = tf.config.threading.get_intra_op_parallelism_threads()
    if config.num_threads or not (current or "TF_NUM_INTRAOP_THREADS" in os.environ):
        try:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
        except RuntimeError:
            if config.num_threads:
                message = "`num_threads` has no effect: TensorFlow has already started."
                logging.getLogger("tfrl").warning(message)
