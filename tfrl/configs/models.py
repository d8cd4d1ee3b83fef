"""Settings of the policy's network."""

import math
import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic

from tfrl.base import registry
from tfrl.base.errors import ConfigError
from tfrl.configs import stored_model
from tfrl.configs.base import Depth, Float, Settings, Weight, Width
from tfrl.specs import pictures
from tfrl.specs.spaces import Layout

Layers = Annotated[tuple[Width, ...], pydantic.Field(max_length=256)]

Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "linear"]


class Size(NamedTuple):
    """Lower bounds on counts of float32 numbers, known before anything is built."""

    outputs: int = 0
    weights: int = 0
    state: int = 0  # Of one environment.
    activations: int = 0  # Kept for the gradient, by each row of a minibatch.


class ModelConfig(Settings):
    """Observation -> encoder -> `hidden` -> core -> `head_hidden` -> action and value."""

    has_memory: ClassVar[bool] = False
    window: ClassVar[str | None] = None  # Its setting for how many past steps it keeps.
    is_custom: ClassVar[bool] = False  # Its core is the user's, and may take one width of input.

    name: Any
    hidden: Layers = (64,)
    """The dense layers before the memory."""
    head_hidden: Layers = ()
    """Those after it, for the policy and again for the value."""
    activation: Activation = "tanh"
    """The activation function of `hidden` and `head_hidden`."""
    image_encoder: Literal["auto", "grid", "nature", "impala", "halving"] = "auto"
    """`grid`, `nature`, `impala`, `halving`, or `auto` to choose by size."""
    channels_first: bool | None = None
    """Whether an image's channels come first. By default, its shape tells."""
    encoder: Annotated[Any, pydantic.BeforeValidator(stored_model.stored)] = None
    """A Keras model or its `.keras` file, or a layer's class, `module:Class` or registered name."""
    encoder_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Keyword arguments for the class of `encoder`. A Keras model takes only `trainable`."""

    @property
    def context_steps(self) -> int:
        return 0

    @property
    def reach(self) -> int:
        """How many steps back its output can depend on, where that is a fixed number."""
        return 0

    @property
    def memory_settings(self) -> "MemoryConfig | None":
        return None

    @property
    def widest(self) -> int:
        return max(0, self.core_size(0, 1).outputs, *self.hidden, *self.head_hidden)

    @property
    def takes_plain_pictures(self) -> bool:
        """Whether its encoder gets each picture whole and standardised by channel, where tfrl's
        others get symbols embedded, large frames shrunk and each pixel's mean taken off."""
        return self.image_encoder == "halving" or self.encoder is not None

    def pictures_in(self, layout: Layout) -> list[pictures.Picture | None]:
        """One for each field."""
        is_plain = self.takes_plain_pictures
        return [pictures.find(field, self.channels_first, is_plain) for field in layout.fields]

    def core_size(self, inputs: int, length: int) -> Size:
        """The size of the core, over sequences of `length` steps."""
        return Size(0 if self.has_memory else inputs)

    @pydantic.model_validator(mode="after")
    def _check_encoder(self) -> "ModelConfig":
        if self.encoder is None and self.encoder_kwargs:
            raise ConfigError("`encoder_kwargs` needs an `encoder` to pass them to.")
        if self.encoder and self.image_encoder != "auto":
            raise ConfigError("`encoder` takes the place of `image_encoder`; leave one out.")
        if self.encoder in ("grid", "nature", "impala") and self.encoder not in registry.MODELS:
            raise ConfigError(f"For that network, set model.image_encoder={self.encoder} instead.")
        if isinstance(self.encoder, stored_model.StoredModel):
            if (given := self.encoder_kwargs) not in (
                {},
                {"trainable": True},
                {"trainable": False},
            ):
                raise ConfigError(f"A Keras model takes only `trainable`, true or false: {given}.")
        elif not isinstance(self.encoder, str | type | None):
            raise ConfigError(
                f"`encoder` must be a Keras model, a class or its name, not {self.encoder!r}."
            )
        return self


class MLPConfig(ModelConfig):
    """No memory: sees the current observation alone."""

    name: Literal["mlp"] = "mlp"
    hidden: Layers = (64, 64)


class MemoryConfig(ModelConfig):
    has_memory: ClassVar[bool] = True
    # What a core tells the defaults. They lengthen sequences once episodes pass `short_episode`
    # steps, up to the `longest_sequence` that it can afford: a loop is slow with few sequences.
    short_episode: ClassVar[int] = 16
    longest_sequence: ClassVar[int] = 64
    gains_from_clock: ClassVar[bool] = False  # From `use_episode_step`, if timing is fixed.

    use_prev_action: bool = True
    """Gives the memory the previous action."""
    use_prev_reward: bool = False
    """Gives it the previous reward, which `policy.act` then needs."""
    use_episode_step: bool = False
    """Gives it the step's number in the episode."""
    shortcut: bool = False
    """Adds the observation's last change as an input, and lets the head read both directly."""

    @property
    def memory_settings(self) -> "MemoryConfig":
        return self

    def core(self) -> tuple[Any, dict[str, Any]]:
        """The core's class and its arguments, which are the settings that its own class adds."""
        own = type(self).model_fields.keys() - MemoryConfig.model_fields.keys()
        cls = pkgutil.resolve_name(str(registry.BUILT_IN_MODELS[self.name]))
        return cls, {key: getattr(self, key) for key in own}

    def for_recall(self, width: int) -> dict[str, Any]:
        """Its defaults for a task of memory, whose observations call for layers of `width`."""
        return {}


class LSTMConfig(MemoryConfig):
    """Long short-term memory."""

    name: Literal["lstm"] = "lstm"
    units: Width = 64
    """The size of the core's output."""

    def core_size(self, inputs: int, length: int) -> Size:
        gates = 4 * self.units
        return Size(self.units, gates * (inputs + self.units), self.units, gates)


class GRUConfig(MemoryConfig):
    """Gated recurrent unit."""

    name: Literal["gru"] = "gru"
    units: Width = 64
    """The size of the core's output."""

    def core_size(self, inputs: int, length: int) -> Size:
        gates = 3 * self.units
        return Size(self.units, gates * (inputs + self.units), self.units, gates)


class LRUConfig(MemoryConfig):
    """Linear recurrent unit."""

    short_episode: ClassVar[int] = 0
    longest_sequence: ClassVar[int] = 128
    gains_from_clock: ClassVar[bool] = True

    name: Literal["lru"] = "lru"
    units: Width = 64
    """The size of the core's output."""

    def for_recall(self, width: int) -> dict[str, Any]:
        return {"activation": "relu", "units": min(width, 128), "shortcut": not self.encoder}

    def core_size(self, inputs: int, length: int) -> Size:
        units = self.units
        return Size(units, inputs * (256 + 5 * units) + 4 * units**2, 32 * units, 8 * length)


class GTrXLConfig(MemoryConfig):
    """Gated Transformer-XL."""

    longest_sequence: ClassVar[int] = 32  # Attention reaches past its own sequence.
    window: ClassVar[str | None] = "memory"

    name: Literal["gtrxl"] = "gtrxl"
    memory: Width = 16
    """Past steps that each layer attends to."""
    width: Width = 32
    """The size of the residual stream, which must be even."""
    num_layers: Depth = 1
    """The number of transformer layers. Each reaches `memory` steps further back."""
    num_heads: Depth = 2
    """The number of attention heads in each layer."""
    head_dim: Width | None = None
    """The size of each head. The default is `width / num_heads`, rounded up."""
    mlp_dim: Width | None = None
    """The width of the position-wise MLP. The default is `width`."""
    gate_bias: Float = 2.0
    """The initial bias of the gates. A higher value starts each layer closer to the identity."""
    attention_penalty: Weight = 0.0
    """The weight of a penalty on sharp attention. Use it if a head is stuck on the wrong step."""

    @property
    def context_steps(self) -> int:
        return self.memory

    @property
    def reach(self) -> int:
        return self.memory * self.num_layers

    def core_size(self, inputs: int, length: int) -> Size:
        width, layers, heads = self.width, self.num_layers, self.num_heads
        inner, mlp = heads * (self.head_dim or math.ceil(width / heads)), self.mlp_dim or width
        weights = width * (inputs + layers * (5 * inner + 2 * mlp + 12 * width))
        weights += layers * self.memory * (inner + heads)
        # Each sequence projects all of its keys and values; a lone step projects only their places.
        keys = self.memory + length
        each = 10 * width + mlp + keys * heads + keys * inner // length
        return Size(width, weights, layers * self.memory * width, layers * each)

    @pydantic.model_validator(mode="after")
    def _check_width(self) -> "GTrXLConfig":
        if self.width % 2:
            raise ConfigError(
                f"`width` ({self.width}) must be even: positions are pairs of sine and cosine."
            )
        return self


class DNCConfig(MemoryConfig):
    """Differentiable Neural Computer."""

    name: Literal["dnc"] = "dnc"
    units: Width = 64
    """The size of the core's output."""
    num_cells: Annotated[Width, pydantic.Field(le=4096)] = 16
    """The number of cells in the external memory. Time and space grow with its square."""
    cell_size: Width = 16
    """The size of each memory cell."""
    num_read_heads: Depth = 2
    """The number of read heads."""

    def core_size(self, inputs: int, length: int) -> Size:
        units, cells, reads = self.units, self.num_cells, self.num_read_heads * self.cell_size
        weights = units * (4 * inputs + 5 * units + 6 * reads + 3 * self.cell_size)
        # The links before a step, their decay, and the links after it.
        return Size(units, weights, cells * (cells + self.cell_size), 3 * cells**2 + 4 * units)


class CustomConfig(MemoryConfig):
    """A core of your own: `name` is its class, `module:Class` or its registered name."""

    is_custom: ClassVar[bool] = True

    kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Keyword arguments for your core's class."""

    def core(self) -> tuple[Any, dict[str, Any]]:
        return registry.find_model(self.name), self.kwargs


MODELS: dict[str, type[ModelConfig]] = {}  # Filled by the table in `tfrl.api`.


def parse_model(value: Any) -> ModelConfig:
    """A model's config from itself, its name, its class, or a dict of its settings."""
    if isinstance(value, ModelConfig):
        return value
    values = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = values.setdefault("name", "mlp")
    if not isinstance(name, str | type):
        raise ConfigError(f"A model is a name, a config or a Keras layer's class, not {name!r}.")
    cls = MODELS.get(name, CustomConfig) if isinstance(name, str) else CustomConfig
    # A registered name wins, unless the settings are the built-in core's, as when they were stored.
    fits = cls.has_memory and values.keys() <= CustomConfig.model_fields.keys()
    if fits and (name in registry.MODELS or "kwargs" in values):
        cls = CustomConfig
    if cls is CustomConfig and values.keys() - cls.model_fields.keys() and ":" not in str(name):
        registry.find_model(name)  # A built-in model's settings under a misspelt name.
    return cls(**{str(key): item for key, item in values.items()})


def resolve_model(model: ModelConfig, *, may_import: bool = True) -> ModelConfig:
    """`model` with classes in place of the names of a custom core and encoder."""
    found = {}
    if isinstance(model, CustomConfig):
        found["name"] = registry.find_model(model.name, may_import=may_import)
    if model.encoder is not None:
        found["encoder"] = registry.find_model(model.encoder, "encoder", may_import=may_import)
    return model.replace(**found)
