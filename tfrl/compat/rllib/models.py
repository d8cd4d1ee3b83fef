"""RLlib's model classes. Each stands for one of tfrl's cores, and says how its arguments map."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tfrl.base import registry
from tfrl.base.errors import ConfigError, DataError, suggest
from tfrl.compat.rllib.reading import GUIDE
from tfrl.configs.models import parse_model

# Apart from tfrl's registry, which holds only Keras layers.
CUSTOM_MODELS: dict[str, type] = {}
_DNC_SIZES = "num_cells", "cell_size", "num_read_heads", "units"


class BuiltIn:
    """Takes the arguments of a `ModelV2`. Training uses the core that `settings` describes."""

    core: ClassVar[dict[str, Any]]
    arguments: ClassVar[dict[str, tuple[str, Any]]]  # RLlib's name -> tfrl's, and the default.
    unused: ClassVar[dict[str, str]]  # With the reason.
    fixed: ClassVar[dict[str, Any]] = {}  # With the only value that is taken.

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int | None,
        model_config: Mapping[str, Any],
        name: str,
        **arguments: Any,
    ) -> None:
        self.obs_space, self.action_space = obs_space, action_space
        self.num_outputs, self.model_config, self.name = num_outputs, model_config, name
        given = {**model_config.get("custom_model_config", {}), **arguments}
        self.config = parse_model(self.settings(given))

    @classmethod
    def settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """tfrl's settings of the model, from a `custom_model_config`."""
        values = cls.core | dict(cls.arguments.values())
        for key, value in given.items():
            if key in cls.arguments:
                name = cls.arguments[key][0]
                values[name] = [value] if name == "hidden" else value
            elif key in cls.fixed:
                if value != cls.fixed[key]:
                    raise ConfigError(
                        f"{cls.__name__}'s `{key}` is {value!r}, but only {cls.fixed[key]!r} is "
                        "supported."
                    )
            elif key not in cls.unused:
                raise ConfigError(
                    f"{cls.__name__} takes no `{key}`. {suggest(key, cls.arguments | cls.fixed)}"
                )
        return values


class GTrXLNet(BuiltIn):
    """As a `custom_model`, tfrl's GTrXL."""

    core: ClassVar = {"name": "gtrxl", "hidden": []}
    arguments: ClassVar = {
        "num_transformer_units": ("num_layers", 1),
        "attention_dim": ("width", 64),
        "attn_dim": ("width", 64),
        "num_heads": ("num_heads", 2),
        "head_dim": ("head_dim", 32),
        "memory_inference": ("memory", 50),
        "memory_tau": ("memory", 50),
        "position_wise_mlp_dim": ("mlp_dim", 32),
        "ff_hidden_dim": ("mlp_dim", 32),
        "init_gru_gate_bias": ("gate_bias", 2.0),
        "init_gate_bias": ("gate_bias", 2.0),
    }
    unused: ClassVar = {"memory_training": "`memory_inference` holds in training too, as in RLlib"}


class DNCMemory(BuiltIn):
    """As a `custom_model`, tfrl's DNC. Its methods give the state in RLlib's layout."""

    core: ClassVar = {"name": "dnc"}
    arguments: ClassVar = {
        "hidden_size": ("units", 64),
        "read_heads": ("num_read_heads", 4),
        "nr_cells": ("num_cells", 32),
        "cell_size": ("cell_size", 16),
        "preprocessor_output_size": ("hidden", [64]),
    }
    unused: ClassVar = {"preprocessor_input_size": "two linear layers in a row are one"}
    fixed: ClassVar = {"num_layers": 1, "num_hidden_layers": 1, "nonlinearity": "tanh"}
    MEMORY_KEYS = (
        "memory",
        "link_matrix",
        "precedence",
        "read_weights",
        "write_weights",
        "usage_vector",
    )

    def get_initial_state(self) -> list[np.ndarray]:
        """Nine arrays of zeros: the controller's h and c, the reads, then `MEMORY_KEYS`."""
        n, w, r, h = map(dict(self.config).__getitem__, _DNC_SIZES)
        shapes = (1, h), (1, h), (r * w,), (n, w), (1, n, n), (1, n), (r, n), (1, n), (n,)
        return [np.zeros(shape, np.float32) for shape in shapes]

    def unpack_state(self, state: Sequence[Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """Nine batch-first arrays as `([(h, c)], memory, reads)`, with h and c `[1, B, H]`."""
        if len(state) != 9:
            raise DataError(f"A DNC's state has 9 parts, not {len(state)}.")
        h, c, reads, *memory = state
        return [(_swap(h), _swap(c))], dict(zip(self.MEMORY_KEYS, memory, strict=True)), reads

    def pack_state(
        self, ctrl_hidden: Sequence[Any], memory_dict: Mapping[str, Any], read_vecs: Any
    ) -> list[Any]:
        """The inverse of `unpack_state`."""
        return [*map(_swap, ctrl_hidden[0]), read_vecs, *map(memory_dict.get, self.MEMORY_KEYS)]


def _swap(array: Any) -> np.ndarray:
    return np.swapaxes(np.asarray(array), 0, 1)


class TFModelV2:
    """Here so that a script imports, and is then told how to port its model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_ported(type(self))


def require_ported(cls: Any) -> None:
    if not isinstance(cls, type):
        raise ConfigError(f"A custom model is a class or its registered name, not {cls!r}.")
    # By name, so that a config is checked without loading TensorFlow.
    is_layer = any(base.__module__.split(".")[0] == "keras" for base in cls.__mro__)
    overrides = issubclass(cls, BuiltIn) and any(
        hasattr(cls, name) for name in ("forward", "forward_rnn", "value_function")
    )
    if overrides or not (is_layer or issubclass(cls, BuiltIn)):
        raise ConfigError(
            f"{cls.__name__} is written as an RLlib model, and tfrl's models are Keras layers. It "
            f'needs a short port: see "Porting a TFModelV2" in {GUIDE}.'
        )


class ModelCatalog:
    @staticmethod
    def register_custom_model(model_name: str, model_class: type) -> None:
        """Names `GTrXLNet`, `DNCMemory`, or a core or an encoder of your own."""
        require_ported(model_class)
        if model_name != "mlp" and not issubclass(model_class, BuiltIn):
            registry.register_model(model_name, model_class)  # So that a checkpoint can name it.
        CUSTOM_MODELS[model_name] = model_class


def find_custom_model(name: Any) -> type:
    """From a class, a registered name, `module:Class` or `module.Class`."""
    cls = name
    if isinstance(name, str):
        known = registry.MODELS | CUSTOM_MODELS
        module, dot, last = name.rpartition(".")
        own = {"GTrXLNet": GTrXLNet, "DNCMemory": DNCMemory}
        if name in known:
            cls = known[name]
        elif last in own and (not dot or module.startswith("ray.rllib.")):
            cls = own[last]
        elif dot or ":" in name:
            cls = registry.find(name if ":" in name else f"{module}:{last}")
        else:
            raise ConfigError(
                f"Unknown `custom_model` {name!r}. {suggest(name, known | own)} One of your own "
                "must first be given to ModelCatalog.register_custom_model."
            )
    require_ported(cls)
    return cls
