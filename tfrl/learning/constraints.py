"""Keeps costs within their limits, by a price on each that is taken off the reward.

A price follows a PI controller (Stooke et al. 2020) on its logarithm, and the controller's error is
in deviations of an episode's cost. So nothing depends on the units of either cost or reward.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.specs.episode import EpisodeStats
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import COST

_GAIN, _RATE = 1.0, 0.1  # Of the error, and of its sum, on the logarithm.
_FIRST, _LEAST, _MOST = map(math.log, (0.1, 0.003, 300))  # In deviations of reward for one of cost.
_MARGIN = 0.1  # The aim is so many deviations under the limit, since the policy wanders.
_SMOOTH, _SLOW = 0.5, 0.05  # A tick's share in the mean cost, and in its variance.
_EARLY = 20_000  # Steps over which a cost's unit settles.


class Prices:
    """A *tick* of the controller takes `tick`: so many episodes, and so many steps."""

    def __init__(self, limits: Mapping[str, float], tick: tuple[int, int], saved: Any) -> None:
        self._limits, self._tick = limits, tick
        self.state: dict[str, dict[str, float]] = {
            key: dict(saved.get(key) or _new()) for key in limits
        }

    def penalised(self, rows: Fragment) -> Fragment:
        """A dear cost scales the reward down, so that the size of their sum stays the same."""
        rewards, total = rows.learned_reward, 1.0
        for key, own in self.state.items():
            rewards = rewards - self._weight(own) * own["unit"] * rows.extras[COST + key]
            total += self._weight(own) * bool(own["unit"])
        return rows.with_learned_reward(np.float32(rewards / total))

    def observe(self, rows: Fragment) -> None:
        """Sets each cost's unit from the first steps in which it differs from step to step."""
        is_real = rows.mask[:-1]
        for key, own in self.state.items():
            if own["steps"] < _EARLY and is_real.any():
                each = {"reward": rows.learned_reward, "cost": rows.extras[COST + key]}
                own["count"] += is_real.sum().item()
                for name, values in each.items():
                    seen = values[1:][is_real].astype(float)
                    before = seen - own[f"{name}_mean"]
                    own[f"{name}_mean"] += before.sum().item() / own["count"]
                    own[f"{name}_squares"] += (before @ (seen - own[f"{name}_mean"])).item()
                reward, cost = (_size(own, name) for name in each)
                own["unit"] = (reward or 1.0) / cost if cost else 0.0
                own["steps"] += is_real.sum().item() * bool(cost and reward)

    def follow(self, episodes: Sequence[EpisodeStats], steps: int) -> None:
        """Takes the episodes that ended in the last `steps`."""
        part = min(len(episodes) / self._tick[0], steps / self._tick[1], 1.0)
        for key, own in self.state.items():
            costs = np.array([x.costs[key][0] for x in episodes if key in x.costs])
            if not len(costs):
                continue
            own["ticks"] += part
            share, slow = (max(x * part, part / own["ticks"]) for x in (_SMOOTH, _SLOW))
            own["mean"] += share * (costs.mean().item() - own["mean"])
            own["variance"] += slow * (
                np.square(costs - own["mean"]).mean().item() - own["variance"]
            )
            own["lowest"] = min(costs.min().item(), own.get("lowest", math.inf))
            limit, size = self._limits[key], math.sqrt(own["variance"])
            aim = max(limit - _MARGIN * size, min(limit, own["lowest"]))
            own["error"] = math.tanh((own["mean"] - aim) / (size + 0.01 * abs(limit) or 1.0))
            own["level"] = min(max(own["level"] + _RATE * part * own["error"], _LEAST), _MOST)

    def status(self) -> dict[str, float]:
        """In units of reward for one of cost."""
        return {f"cost_price/{k}": self._weight(x) * x["unit"] for k, x in self.state.items()}

    def _weight(self, own: Mapping[str, float]) -> float:
        return math.exp(own["level"] + _GAIN * own["error"])


def _new() -> dict[str, float]:
    moments = [f"{x}_{y}" for x in ("reward", "cost") for y in ("mean", "squares")]
    zeros = "count", "steps", "unit", "ticks", "mean", "variance", "error", *moments
    return dict.fromkeys(zeros, 0.0) | {"level": _FIRST}


def _size(own: Mapping[str, float], name: str) -> float:
    """The deviation of a step's value, or the value itself if it is always the same."""
    std, mean = math.sqrt(max(own[f"{name}_squares"], 0) / own["count"]), abs(own[f"{name}_mean"])
    return std if std > 1e-6 * mean else mean
