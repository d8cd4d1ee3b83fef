"""Finished episodes end to end, as the estimators read them. NumPy only."""

import numpy as np

from tfrl.datasets.sampling import Steps


class Log:
    """Every array has a row for each of the N steps, unless it says otherwise."""

    def __init__(self, steps: Steps, which: np.ndarray) -> None:
        """`which` lists the episodes, in a random order, so that any run of them is a sample."""
        data, self.task = steps.episodes, steps.task
        self.lengths = (data.ends - data.starts)[which]  # Of each episode, like the next two.
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.count, self.size = len(which), int(self.lengths.sum())
        self.episode = np.arange(self.count).repeat(self.lengths)
        self.t = np.arange(self.size) - self.starts[self.episode]
        self.is_last = self.t == self.lengths[self.episode] - 1
        rows = data.starts[which][self.episode] + self.t
        self.obs, self.actions = [leaf[rows] for leaf in steps.obs], steps.actions[rows]
        self.rewards = data.rewards[rows].astype(float)
        self.probs = None if data.action_probs is None else data.action_probs[rows].astype(float)
        self.returns = self.totals(self.rewards)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The sum over each episode."""
        return np.add.reduceat(values, self.starts, dtype=float)

    def so_far(self, values: np.ndarray) -> np.ndarray:
        """The sum over a row and those before it in its episode."""
        sums = np.cumsum(values, dtype=float)
        return sums - (sums - values)[self.starts][self.episode]

    def before(self, values: np.ndarray, first: float = 0.0) -> np.ndarray:
        """Each row's predecessor's, or `first` where an episode starts."""
        shifted = np.roll(values, 1, 0)
        shifted[self.starts] = first
        return shifted

    def after(self, values: np.ndarray) -> np.ndarray:
        """Each row's successor's, or 0 where an episode ends."""
        shifted = np.roll(values, -1, 0)
        shifted[self.is_last] = 0
        return shifted

    def streams(self, most: int) -> np.ndarray:
        """`[T, B]` rows, with whole episodes down each of at most so many columns, and then -1."""
        cuts = np.unique(self.starts[self.episode[np.arange(most) * self.size // most]])
        ends = np.r_[cuts[1:], self.size]
        rows = cuts + np.arange((ends - cuts).max())[:, None]
        return np.where(rows < ends, rows, -1)
