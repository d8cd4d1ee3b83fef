"""Cores and users' own layers, made from their settings."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from tfrl.base.errors import ConfigError
from tfrl.configs.models import MemoryConfig


def make_core(model: MemoryConfig) -> keras.layers.Layer:
    cls, arguments = model.core()
    if not hasattr(cls, "initial_state"):
        raise ConfigError(
            f"{cls.__name__} is not a core: it needs `initial_state(batch_size)` and "
            "`call(inputs, is_first, state)`. See docs/models.md."
        )
    return user_layer(cls, arguments) if model.is_custom else cls(**arguments)


def build_core(core: keras.layers.Layer, shape: tf.TensorShape) -> None:
    """Builds before `initial_state`, which may use weights, if the inputs' shape is enough."""
    has_own = type(core).build is not keras.layers.Layer.build
    if has_own and not core.built and len(inspect.signature(core.build).parameters) == 1:
        core.build(tuple(shape))


def require_own_layer(cls: Any) -> None:
    # Keras's own layers include some that load and run files, which a checkpoint must not name.
    if not issubclass(cls, keras.layers.Layer) or cls.__module__.split(".")[0] == "keras":
        is_legacy = any(base.__module__.startswith("tf_keras.") for base in cls.__mro__)
        hint = " It is Keras 2's: use `import keras`, or unset TF_USE_LEGACY_KERAS." * is_legacy
        raise ConfigError(f"{cls.__name__} must be your own subclass of keras.layers.Layer.{hint}")


def user_layer(cls: Any, kwargs: dict[str, Any]) -> keras.layers.Layer:
    require_own_layer(cls)
    try:
        return cls(**kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Cannot make {cls.__name__} from {kwargs}: {error}") from error
