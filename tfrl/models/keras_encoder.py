"""A user's Keras model as the encoder. It is rebuilt from layers that can only compute."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.base.errors import ConfigError
from tfrl.configs.stored_model import StoredModel
from tfrl.specs.spaces import Layout
from tfrl.specs.task import OWN_KEY

_PARTS = "layers", "initializers", "regularizers", "constraints"
_RUN_OR_READ = {  # They hold code, or can name a file.
    *("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("StringLookup", "IntegerLookup", "TextVectorization"),
}
_VALUES = {f"__{x}__" for x in ("keras_tensor", "tuple", "slice", "ellipsis", "numpy", "tensor")}


class KerasEncoder(keras.layers.Layer):
    """It gets raw observations, as the model was trained on, and always runs as in inference."""

    def __init__(self, stored: StoredModel, layout: Layout, trainable: bool | None = None) -> None:
        super().__init__()
        model = rebuilt(stored)
        if stored.weights is not None:
            model.set_weights(stored.weights)
        if trainable is not None:
            model.trainable = trainable
        # First, so that weights are named by place, and not by Keras's own attributes.
        self.parts = list(_innermost(model))
        self.model, self.layout = model, layout
        self.reads = _fields_read(_inputs_of(model), layout)
        self.built = True

    def call(self, leaves: Sequence[tf.Tensor]) -> tf.Tensor:
        for part in self.model._flatten_layers():
            if isinstance(part, keras.layers.Normalization):  # It uses a copy of its weights.
                part.finalize_state()
        obs, takes = self.layout.nest(leaves), _inputs_of(self.model)
        try:
            if isinstance(takes, dict):
                obs = {key: obs[key] for key in takes}
            elif len(self.reads) == 1:
                obs = leaves[self.reads[0]]
            found = self.model(obs, training=False)
            return tf.reshape(tf.cast(found, tf.float32), [-1, found.shape[1:].num_elements()])
        except Exception as error:  # Keras refuses a shape in many ways.
            raise ConfigError(
                f"The `encoder` must map a batch of {self.layout.space} to one tensor, but: "
                f"{type(error).__name__}: {str(error)[:500]}"
            ) from None


def _inputs_of(network: keras.Model) -> Any:
    """None for a subclass, which declares none."""
    first = network.inputs[0] if isinstance(network, keras.Sequential) else None
    return getattr(network, "input", first)


def _fields_read(takes: Any, layout: Layout) -> tuple[int, ...]:
    """A model's inputs go by their keys, and a lone one by its shape."""
    paths = [field.path for field in layout.fields]
    if isinstance(takes, dict):
        return tuple(i for i, path in enumerate(paths) if path[:1] and path[0] in takes)
    if len(paths) == 1 or not hasattr(takes, "shape"):
        return tuple(range(len(paths)))
    if (OWN_KEY,) in paths and layout.space[OWN_KEY].shape == takes.shape[1:]:  # type: ignore[index]
        return (paths.index((OWN_KEY,)),)
    fits = tuple(i for i, field in enumerate(layout.fields) if field.shape == takes.shape[1:])
    if len(fits) != 1:
        raise ConfigError(
            f"The `encoder` takes {takes.shape[1:]}, as do {len(fits)} parts of {layout.space}. "
            "Give the model a dict of inputs, with the keys that it reads."
        )
    return fits


def read_weights(stored: StoredModel) -> None:
    """For a new run. Any other gets them from its checkpoint."""
    if stored.weights is not None:
        return
    if not stored.file:
        raise ConfigError(
            "`encoder` holds a Keras model's architecture without its weights. Save the model, and "
            "give its .keras file, or start from the run that has them with `init_from`."
        )
    model = rebuilt(stored)
    try:
        model.load_weights(stored.file)
    except Exception as error:  # Damage shows in too many ways to list.
        raise ConfigError(
            f"Cannot read the encoder's weights from {stored.file}: {error}"
        ) from None
    stored.weights = model.get_weights()


def rebuilt(stored: StoredModel) -> keras.Model:
    try:
        values = json.loads(stored.architecture, object_hook=_vetted)
        return keras.saving.deserialize_keras_object(values, safe_mode=True)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"Keras cannot rebuild the `encoder`: {str(error)[-500:]}") from None


def _vetted(values: dict[str, Any]) -> Mapping[str, Any]:
    if values.get("training") is True or values.get("stateful") is True:
        raise ConfigError(
            "The `encoder` has a layer with `training=True` or `stateful=True`, so one observation "
            "could give different features. Leave that argument out."
        )
    if "class_name" in values and not _is_known(values):
        name = values["config"] if values["class_name"] == "function" else values["class_name"]
        raise ConfigError(
            f"The `encoder` holds {str(name)[:80]!r}, and loading runs no stored code. Use Keras's "
            "own layers and `keras.ops`, or your own class under `register_keras_serializable`, "
            "whose module you import first, as with --import."
        )
    return values


def _is_known(values: Mapping[str, Any]) -> bool:
    name, module = values["class_name"], str(values.get("module"))
    registered = values["config"] if name == "function" else values.get("registered_name")
    if name in _VALUES or (
        ">" in str(registered) and keras.saving.get_registered_object(registered)
    ):
        return True
    if name == "function":
        is_plain = registered not in ("get", "serialize", "deserialize")
        return (
            module in ("builtins", "keras.activations")
            and is_plain
            and (registered in dir(keras.activations))
        )
    if (part := module.removeprefix("keras.")) in _PARTS:
        return (
            isinstance(getattr(getattr(keras, part), name, None), type) and name not in _RUN_OR_READ
        )
    is_model = module.split(".")[0] == "keras" and name in (
        "Functional",
        "Sequential",
        "DTypePolicy",
    )
    return is_model or module in (f"keras.src.ops.{x}" for x in ("numpy", "nn", "math", "core"))


def _innermost(layer: Any) -> Iterator[Any]:
    for part in layer.layers:
        yield from _innermost(part) if isinstance(part, keras.Model) else [part]
