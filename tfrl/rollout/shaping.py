"""The reward that is learned from, where it is not the environment's. NumPy only."""

import numpy as np

from tfrl.base.schedules import value_at
from tfrl.configs.common import OnlineConfig
from tfrl.rollout.novelty import Novelty
from tfrl.specs.fragment import Fragment


def clipped(rewards: np.ndarray, bound: bool | float) -> np.ndarray:
    if bound is True:
        return np.sign(rewards)
    return rewards.clip(-bound, bound) if bound else rewards.copy()


class Shaping:
    """Gives fragments a `learned_reward`. Their `reward`, which a policy may read, stays raw."""

    def __init__(self, config: OnlineConfig, columns: int, observation_size: int) -> None:
        self._clip, self._weight = config.clip_rewards, config.exploration_bonus
        seed = config.seed or 0
        self._novelty = Novelty(observation_size, columns, seed) if self._weight else None
        self._last = np.zeros(columns, np.float32)  # Of row T, which is the next row 0.
        self._range = np.zeros(2)  # Of the rewards so far.

    def __call__(self, fragment: Fragment, timesteps: int) -> Fragment:
        rewards = clipped(fragment.reward, self._clip)
        if self._novelty:
            self._range[:] = (
                rewards.min(initial=self._range[0]),
                rewards.max(initial=self._range[1]),
            )
            # A prize gives the unit. Until there is one, costs say little of how large it will be.
            unit = self._range[1] or max(-self._range[0], 1.0)
            rewards[1:] += value_at(self._weight, timesteps) * unit * self._novelty(fragment)
        rewards[0] = np.where(fragment.is_first[0], 0, self._last[fragment.env_id])
        self._last[fragment.env_id] = rewards[-1]
        return fragment.with_learned_reward(rewards)

    def arrays(self) -> dict[str, np.ndarray]:
        """All of its state; not copies."""
        own: dict[str, np.ndarray] = {"last": self._last, "range": self._range}
        return own | (self._novelty.arrays() if self._novelty else {})
