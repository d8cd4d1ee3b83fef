"""The random numbers that a policy samples its actions with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrl.specs.fragment import Fragment

_KEEP = 0.9  # The chance that a step has the noise of the step before it.
_UNTIL = 20_000  # Steps of the whole run, where rewards vary.
# An environment's stages, in the order that it goes through them.
BLANK, SEARCHING, DONE = range(3)  # In the first, every step has paid the same.


def least_epsilon(stages: Any) -> float:
    """Where every step pays the same, acting on values gains nothing and finds little."""
    return float(np.mean(np.equal(stages, BLANK)))


class HeldNoise:
    """Keeps an environment's noise over several steps, until it has something to learn from.

    Independent noise cancels out, so it seldom reaches a goal that takes a sustained effort. Held
    noise is as uniform as fresh noise, so each action is still a sample of the policy. It does bias
    the gradient, so where rewards vary it ends early. Their sign plays no part.
    """

    def __init__(self, num_envs: int, is_on: bool) -> None:
        self.stages = np.full(num_envs, BLANK if is_on else DONE)

    @property
    def is_searching(self) -> np.ndarray:
        return self.stages != DONE

    def hold(self, noise: np.ndarray, random: np.random.Generator, columns: Any = None) -> None:
        """Changes `[T, B, N]` in place. In games, `columns` are the `env_id` of each."""
        if self.is_searching.any():
            envs = slice(None) if columns is None else columns % len(self.stages)
            keeps = (random.random(noise.shape[:2]) < _KEEP) & self.is_searching[envs]
            for t in range(1, len(noise)):
                noise[t, keeps[t]] = noise[t - 1, keeps[t]]

    def begin(self, timesteps: int, reached: Sequence[int] = ()) -> None:
        """`reached` is the stages that an earlier worker in this one's place had got to."""
        self.stages = np.maximum(self.stages, np.resize(reached or [BLANK], len(self.stages)))
        if timesteps >= _UNTIL:
            self.stages[self.stages == SEARCHING] = DONE

    def saw(self, fragment: Fragment) -> None:
        if not self.is_searching.any():
            return
        found = fragment.terminated.any(0)
        varied = np.ma.masked_array(fragment.reward, fragment.is_first).ptp(0) > 0
        stages = np.select([found, np.ma.filled(varied, False)], [DONE, SEARCHING], BLANK)
        np.maximum.at(self.stages, fragment.env_id % len(self.stages), stages)
