"""Whether a policy with a memory leads where the log never went. NumPy only.

On its own, such a policy builds histories that no log has, and may act in them as it never does in
logged ones. So it is played in a model of the log. Each step goes on from a logged one whose
predicted outcome is alike (Little 1988), so every observation is a real one. The model's rewards
are no use where it strays, but its memory shows that it has.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrl.estimation.log import Log
from tfrl.estimation.replaying import Replayed

_POOL, _LONGEST = 16_384, 512
_STEPS, _MOST_EPISODES, _CANDIDATES, _NEAREST = 8000, 300, 4096, 4
_USUAL = 0.98  # Of the logged episodes, that set how far from the others one may be.
_SLACK = 0.5  # Standard deviations, within which continuous actions count as the same.
_ROUNDING = 0.01


class World(NamedTuple):
    outcomes: np.ndarray  # Predicted, for the pool's rows.
    memories: np.ndarray  # At those rows.
    # From rows, their step in the episode, actions and a state or None, to those two and a state.
    step: Callable[[np.ndarray, int, np.ndarray, Any], tuple[np.ndarray, np.ndarray, Any]]


def steps_to_fill_the_pool(lengths: np.ndarray) -> int:
    return int(_POOL * lengths.sum() / np.minimum(lengths, _LONGEST).sum())


def pool_of(log: Log) -> np.ndarray:
    """The rows that stand for the log. Only so many of an episode's first steps are played."""
    return np.flatnonzero(log.t < _LONGEST)[:_POOL]


def strays(log: Log, world: World, replayed: Replayed, seed: int) -> float:
    """The share of the policy's episodes that get further from the log than its own episodes do,
    and there act otherwise than was replayed at the nearest logged step, by more than chance."""
    chosen, player = replayed
    assert player
    random, longest = np.random.default_rng([seed, 6]), min(log.t.max() + 1, _LONGEST)
    pool = pool_of(log)
    rows = random.choice(log.starts, np.clip(_STEPS // longest, 50, _MOST_EPISODES))
    has_strayed, goes_on = np.zeros(len(rows), bool), np.ones(len(rows), bool)
    usual, slack = _usual(log.episode[pool], world.memories), _SLACK * log.actions.std(0)
    slack[: len(log.task.counts)] = 0  # Choices.
    own = hidden = None
    odd, noise = np.zeros((2, len(rows), len(slack)))  # Summed over an episode's far steps.
    for t in range(longest):
        actions, own = player(rows, own)
        outcomes, memories, hidden = world.step(rows, t, actions, hidden)
        distances = _distances(memories, world.memories)
        is_far = (goes_on & (distances.min(1) > usual + _ROUNDING))[:, None]
        draws = chosen[pool[distances.argmin(1)]]  # [B, D, action_size]
        # How often the draws agree with each other, and with this action. Greedy ones always do.
        expected = (np.abs(draws[:, :, None] - draws[:, None]) <= slack).mean((1, 2))
        odd += is_far * (expected - (np.abs(draws - actions[:, None]) <= slack).mean(1))
        noise += is_far * expected * (1 - expected)
        has_strayed |= (odd >= 1 + np.sqrt(noise)).any(1)
        alike = pool[_alike(outcomes, world.outcomes, random)]
        if not (goes_on := goes_on & ~log.is_last[alike]).any():
            break
        rows = np.where(goes_on, alike + 1, 0)  # The others start anew, uncounted.
    return float(has_strayed.mean())


def _usual(episodes: np.ndarray, memories: np.ndarray) -> float:
    """How far a logged episode gets from all others."""
    each = (episodes == i for i in range(min(_MOST_EPISODES, episodes[-1] + 1)))
    furthest = [
        _distances(memories[x], memories).min(1, where=~x, initial=np.inf).max() for x in each
    ]
    return float(np.quantile(furthest, _USUAL, method="higher"))


def _alike(wanted: np.ndarray, outcomes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each, one of the nearest rows. Fresh candidates keep ties from always going one way."""
    rows = random.integers(len(outcomes), size=_CANDIDATES)
    nearest = np.argpartition(_distances(wanted, outcomes[rows]), _NEAREST, axis=1)
    return rows[nearest[np.arange(len(wanted)), random.integers(_NEAREST, size=len(wanted))]]


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Squared, between each pair."""
    return np.square(some).sum(1)[:, None] + np.square(others).sum(1) - 2 * some @ others.T
