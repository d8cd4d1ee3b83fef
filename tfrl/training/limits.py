"""When a run stops."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.common import Config
from tfrl.training import final_score

_TO_CONFIRM = 10  # The fewest episodes that can confirm a return.


@dataclasses.dataclass(frozen=True)
class Limits:
    stop_return: float | None = None
    stop_steps: float | None = None
    stop_seconds: float | None = None
    stop_at: Mapping[str, float] | None = None  # By a result's key.

    def __post_init__(self) -> None:
        if not isinstance(self.stop_at or {}, Mapping):
            raise ConfigError(f"`stop_at` must hold result keys and numbers, not {self.stop_at!r}.")
        for name, value in self.flat().items():
            least = 0 if name in ("stop_steps", "stop_seconds") else -math.inf
            if not (hasattr(value, "__float__") and value > least):
                kind = "a number" if least else "a number above 0"
                raise ConfigError(f"`{name}` must be {kind}, not {value!r}.")

    def flat(self) -> dict[str, float]:
        """Each limit that is set."""
        values = dataclasses.asdict(self)
        others = values.pop("stop_at") or {}
        return {name: x for name, x in values.items() if x is not None} | dict(others)

    def given(self) -> dict[str, Any]:
        """As plain values, from which the same limits can be made."""
        values: dict[str, Any] = {name: float(x) for name, x in self.flat().items()}
        others = {key: values.pop(key) for key in self.stop_at or {}}
        return values | ({"stop_at": others} if others else {})

    def require_known(self, result: Mapping[str, Any]) -> None:
        """A learner's keys are known only once it has run, and a misspelt one would never stop."""
        for key in self.stop_at or ():
            if key.startswith("learner/") and "learner/loss" in result and key not in result:
                raise ConfigError(f"Cannot stop at `{key}`. {suggest(key, result)}")

    def looks_solved(self, result: Mapping[str, Any], config: Config) -> bool:
        """Whether a full window of training episodes, by earlier weights, reached `stop_return`."""
        is_full = result["episodes_in_window"] >= config.metrics_window
        is_kept = all(result.get(f"cost_mean/{k}", math.inf) <= x for k, x in config.limits.items())
        return is_full and is_kept and result["episode_reward_mean"] >= self._target

    def solved(self, result: Mapping[str, Any], config: Config) -> bool:
        """Whether the stored weights have scored `stop_return` on new episodes."""
        is_enough = result.get(final_score.EPISODES, 0) >= episodes_to_confirm(config)
        is_kept = result.get(final_score.KEPT, 1) == 1
        return is_enough and is_kept and result[final_score.MEAN] >= self._target

    def is_clear(self, final: Mapping[str, Any]) -> bool:
        """Whether a score may end the run. Without a margin, one of many tries would be lucky."""
        low = final[final_score.MEAN] - final_score.standard_error(final)
        return low >= self._target and final.get(final_score.KEPT, 1) == 1

    def ran_out(self, result: Mapping[str, Any]) -> bool:
        """Whether a limit other than `stop_return` is reached."""
        return (
            result["timesteps_total"] >= (self.stop_steps or math.inf)
            or result["time_total_s"] >= (self.stop_seconds or math.inf)
            or any(result.get(key, math.nan) >= x for key, x in (self.stop_at or {}).items())
        )

    def reached(self, result: Mapping[str, Any], config: Config) -> bool:
        return self.solved(result, config) or self.ran_out(result)

    @property
    def _target(self) -> float:
        return math.nan if self.stop_return is None else self.stop_return


def episodes_to_confirm(config: Config) -> int:
    return max(min(_TO_CONFIRM, config.metrics_window), 2)
