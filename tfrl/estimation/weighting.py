"""Estimators that weigh each logged step by how likely the policy was to get there. NumPy only.

They are weighted per-decision importance sampling (Precup et al. 2000) and the weighted doubly
robust estimate (Thomas and Brunskill 2016). Neither needs the log to show all that the logger saw.
"""

import numpy as np

from tfrl.estimation.log import Log


class Weighting:
    """Each estimate takes how many times each episode counts, so that it can be resampled."""

    def __init__(self, log: Log, chosen: np.ndarray) -> None:
        assert log.probs is not None
        ratios = (chosen == log.actions[:, None]).all(2).mean(1) / log.probs
        logs = log.so_far(np.log(np.where(ratios > 0, ratios, 1)))
        self._log, self.weights = log, np.exp(logs.clip(-300, 300)) * (log.so_far(ratios == 0) == 0)
        sums, squares = self._sums(self.weights), self._sums(self.weights**2)
        # Kish's effective number, at the step where it is least.
        self.effective_episodes = float((sums**2 / np.where(squares > 0, squares, 1)).min())

    def importance_sampling(self, counts: np.ndarray) -> float:
        return float(self._shares(counts) @ self._log.rewards)

    def doubly_robust(self, counts: np.ndarray, q: np.ndarray, value: np.ndarray) -> float:
        log = self._log
        errors = log.rewards + log.after(value) - q
        return float(counts @ value[log.starts] / counts.sum() + self._shares(counts) @ errors)

    def _shares(self, counts: np.ndarray) -> np.ndarray:
        weights = self.weights * counts[self._log.episode]
        sums = self._sums(weights)
        return weights / np.where(sums > 0, sums, 1)[self._log.t]

    def _sums(self, weights: np.ndarray) -> np.ndarray:
        """Over all episodes at each step. One that has ended keeps its last weight."""
        log = self._log
        ended = np.cumsum(np.bincount(log.lengths, weights[log.is_last]))[:-1]
        return np.bincount(log.t, weights) + ended


def is_confounded(log: Log, chosen: np.ndarray, surprise: np.ndarray, errors: np.ndarray) -> bool:
    """Whether the logged probabilities hold something beyond the log that also foretells the errors
    of its values. `surprise` is a model's of each logged action."""
    assert log.probs is not None
    unseen, agrees = np.log(log.probs) + surprise, (chosen[:, 0] == log.actions).all(1)
    for rows in (x for x in (agrees, ~agrees) if x.any()):
        a, b = (rows * (x - x[rows].mean()) for x in (unseen, errors))
        each = log.totals(a * b)
        if abs(each.sum()) > max(4 * np.linalg.norm(each), 0.1 * np.sqrt((a @ a) * (b @ b))):
            return True
    return False
