"""The mean of a run's last policies, which is steadier than any one of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.ops.weights import WeightVector

_SHARE, _LONGEST = 15, 20  # It spans one part in so many of the iterations, up to so many.


class Average:
    """Changes places with the trained weights when a run ends, and back if it goes on."""

    def __init__(self, variables: Mapping[str, Any], saved: Mapping[str, np.ndarray]) -> None:
        trained = {k: x for k, x in variables.items() if x.trainable and "critic/" not in k}
        self._weights = WeightVector(trained)
        self._other, self._is_in_use = self._weights.read(), False
        if saved and saved["other"].shape == self._other.shape:
            self._other, self._is_in_use = saved["other"], bool(saved["is_in_use"])

    def reset(self) -> None:
        self._other, self._is_in_use = self._weights.read(), False

    def add(self, iteration: int) -> None:
        span, newest = min(max(iteration / _SHARE, 1), _LONGEST), self._weights.read()
        self._other = newest + (1 - 1 / span) * (self._other - newest)

    def use(self, is_wanted: bool) -> bool:
        """Gives whether the weights changed."""
        if changes := is_wanted != self._is_in_use:
            before = self._weights.read()
            self._weights.write(self._other)
            self._other, self._is_in_use = before, is_wanted
        return changes

    def arrays(self) -> dict[str, np.ndarray]:
        return {"other": self._other, "is_in_use": np.array(self._is_in_use)}
