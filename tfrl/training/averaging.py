"""The mean of a run's last policies, which is steadier than any one of them."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.ops.weights import WeightVector

_SHARE, _LONGEST = 15, 20  # It spans one part in so many of the iterations, up to so many.


class Average:
    """Changes places with the trained weights when a run ends, and back if it goes on."""

    def __init__(self, variables: Mapping[str, Any], saved: Mapping[str, np.ndarray]) -> None:
        own = {name: x for name, x in variables.items() if "critic/" not in name}
        self._weights = WeightVector(own)
        # Normalisers go with their policy, but are not averaged.
        self._is_trained = np.concatenate(
            [np.full(x.shape, x.trainable).ravel() for x in own.values()]
        )
        self._other, self._is_in_use = self._weights.read(), False
        # The last few policies whose training episodes kept the limits, each with its step.
        self.marked = collections.deque[tuple[int, np.ndarray]](maxlen=3)
        if saved and saved["other"].shape == self._other.shape:
            self._other, self._is_in_use = saved["other"], bool(saved["is_in_use"])
            steps, vectors = saved.get("marked_steps", ()), saved.get("marked", ())
            self.marked.extend(zip(map(int, steps), vectors, strict=True))

    def reset(self) -> None:
        self._other, self._is_in_use = self._weights.read(), False
        self.marked.clear()

    def mark(self, step: int) -> None:
        self.marked.append((step, self._weights.read()))

    def exchange(self, vector: np.ndarray) -> np.ndarray:
        """Puts another policy in the place of the one in use, which it gives."""
        before = self._weights.read()
        self._weights.write(vector)
        return before

    def add(self, iteration: int) -> None:
        span, newest = min(max(iteration / _SHARE, 1), _LONGEST), self._weights.read()
        mean = newest + (1 - 1 / span) * (self._other - newest)
        self._other = np.where(self._is_trained, mean, newest)

    def use(self, is_wanted: bool) -> bool:
        """Gives whether the weights changed."""
        if changes := is_wanted != self._is_in_use:
            self._other, self._is_in_use = self.exchange(self._other), is_wanted
        return changes

    def arrays(self) -> dict[str, np.ndarray]:
        marks = {"marked_steps": [x[0] for x in self.marked], "marked": [x[1] for x in self.marked]}
        values: Any = {"other": self._other, "is_in_use": self._is_in_use, **marks}
        return {name: np.array(x) for name, x in values.items()}
