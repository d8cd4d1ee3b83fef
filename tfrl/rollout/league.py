"""Self-play's past copies, and the learner's Elo rating against them. NumPy only."""

from collections.abc import Mapping
from typing import Any

import numpy as np

FIRST_RATING = 1200.0  # Of the untrained policy, which always stays in the pool.
_COPIES = 16
_STEP = 4.0  # Elo's K. It is small, since there are hundreds of games between two updates.
_UPDATES_A_MATCH = 4


class League:
    """The copies stay spread over the whole run, so that no old way of playing is forgotten."""

    def __init__(self, weights: np.ndarray, seed: int, updates: int) -> None:
        self.copies, self.ratings = [weights], [FIRST_RATING]
        self.rating, self.opponent = FIRST_RATING, 0
        self.matches, self._interval, self._seed = 0, 1, seed  # Matches between two copies.
        self._updates = updates

    def rate(self, match: int, outcome: float) -> None:
        """Takes a game, if it was against the present opponent: 1 for a win, 0.5 for a draw."""
        if match == self.matches:
            expected = 1 / (1 + 10 ** ((self.ratings[self.opponent] - self.rating) / 400))
            self.rating += _STEP * (outcome - expected)

    def follow(self, updates: int, weights: np.ndarray) -> None:
        """Takes the learner's weights, and begins a new match if one is due."""
        if not updates:  # They may have come from another run.
            self.copies[0] = weights
        before, self._updates = self._updates, updates
        if updates // _UPDATES_A_MATCH == before // _UPDATES_A_MATCH:
            return
        self.matches += 1
        if self.matches % self._interval == 0:
            self.copies.append(weights)
            self.ratings.append(self.rating)
        if len(self.copies) > _COPIES:
            self.copies, self.ratings = self.copies[::2], self.ratings[::2]
            self._interval *= 2
        random = np.random.default_rng([self._seed, 9, self.matches])
        self.opponent = int(random.integers(len(self.copies)))

    def status(self) -> dict[str, float]:
        return {"self_play/rating": self.rating, "self_play/pool_size": len(self.copies)}

    def state(self) -> dict[str, Any]:
        names = "rating", "opponent", "matches", "_interval"
        return {name: getattr(self, name) for name in names} | {"ratings": list(self.ratings)}

    def restore(self, state: Mapping[str, Any], copies: np.ndarray) -> None:
        self.copies = list(copies)
        for name in self.state():
            setattr(self, name, state[name])
