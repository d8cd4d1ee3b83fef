"""What a key that was not set reads as. Reading it sets nothing, so it draws no notice."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from tfrl.compat.rllib import keys, model_keys


def of(algo: str) -> dict[str, Any]:
    """By dotted key: RLlib's defaults, with those that the translation applies as it goes."""
    values: dict[str, Any] = {
        "explore": True,
        "exploration_config.type": keys.EXPLORATION[algo],
        "model.fcnet_hiddens": [] if algo == "dt" else [256, 256],
        "model.fcnet_activation": "tanh",
        "model.post_fcnet_hiddens": [],
        "model.vf_share_layers": True,
        "model.max_seq_len": 5 if algo == "dt" else 20,
        "model.custom_model_config": {},
        "model.attention_memory_training": 50,
    }
    for switch, (_, table) in model_keys.MEMORIES.items():
        values |= dict.fromkeys([switch, *model_keys.PREVIOUS[switch]], False)
        values |= {key: default for key, (_, default) in table.items()}
    if algo == "dqn":
        values |= {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10_000}
    return values | deepcopy(keys.DEFAULTS[algo])


class Defaulted(dict):
    """A dict that asks `read` for a key that it lacks."""

    def __init__(self, values: Mapping[str, Any], read: Callable[[str], Any]) -> None:
        super().__init__(values)
        self._read = read

    def __missing__(self, key: str) -> Any:
        value = self._read(key)
        if isinstance(value, dict):  # It may be about to be written to.
            self[key] = value
        return value

    def get(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self[key]
        try:
            value = self._read(key)
        except KeyError:
            return default
        return default if value is None else value

    def copy(self) -> "Defaulted":
        return Defaulted(self, self._read)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Defaulted":
        return Defaulted(deepcopy(dict(self), memo), self._read)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # Tune's files and other processes get a plain dict.
