"""Keeps what a run's policies observe, so that its checkpoints can say what is usual."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.datasets.episodes import Episodes
from tfrl.rollout.spec import Piece
from tfrl.specs import profile
from tfrl.specs.task import Task

_ROWS, _NUMBERS = 32_000, 1 << 20  # The newest that are kept, for each policy.
Profiles = dict[str, Any]  # By policy.


class SeenInputs:
    """An offline run is described by its data. An online one is by the episodes that scored its
    final policy, and until then by its newest steps."""

    def __init__(self, actors: Mapping[str, Any], saved: Profiles, data: Episodes | None) -> None:
        self._actors, self._known = actors, dict(saved)
        self._recent = {name: collections.deque[Any]() for name in actors}
        self._rows = dict.fromkeys(actors, 0)
        if data is not None:
            task = actors[""].task
            parts = profile.followed(task, task.obs.flatten(data.observations, (data.steps,)))
            self._known = {"": _of_data(task, parts, data.ends - data.starts)}

    def add(self, piece: Piece) -> None:
        rows, task = piece.fragment, self._actors[piece.policy].task
        parts = [np.array(x[:-1]) for x in profile.followed(task, task.actor_fields(rows.obs))]
        ids = [(piece.origin[0], x) for x in rows.env_id.tolist()]
        recent = self._recent[piece.policy]
        recent.append((ids, rows.mask[:-1].copy(), rows.is_first[:-1].copy(), *parts))
        self._rows[piece.policy] += recent[-1][1].size
        most = min(_ROWS, _NUMBERS // sum(x.shape[-1] for x in parts))
        while self._rows[piece.policy] - recent[0][1].size >= max(most, 1):
            self._rows[piece.policy] -= recent.popleft()[1].size

    def take_play(self, episodes: Sequence[Sequence[np.ndarray]]) -> None:
        """A lone agent's, each as the parts of its observations."""
        parts = [np.concatenate(x) for x in zip(*episodes, strict=True)]
        seen = profile.of_episodes(parts, [len(x[0]) for x in episodes])
        actor = self._actors[""]
        self._known = {"": _widened(profile.summary(actor.task, seen, "play"), _ranges(actor))}
        self._recent[""].clear()
        self._rows[""] = 0

    def later(self) -> Callable[[], Profiles]:
        """Gives a function for the profiles as of now. Most copies of a run are never written."""
        recent = {name: (list(x), _ranges(self._actors[name])) for name, x in self._recent.items()}
        return functools.partial(self._profiles, dict(self._known), recent)

    def _profiles(self, known: Profiles, recent: Mapping[str, Any]) -> Profiles:
        for name, (pieces, ranges) in recent.items():
            if any(piece[1].any() for piece in pieces):
                task: Task = self._actors[name].task
                known[name] = _widened(profile.summary(task, _joined(pieces), "training"), ranges)
        return known


def _of_data(task: Task, parts: Sequence[np.ndarray], lengths: np.ndarray) -> Any:
    """Of large data, only the ranges come from every episode."""
    share = 4 * _NUMBERS / sum(x.size for x in parts)
    is_kept = np.random.default_rng(0).random(len(lengths)) < max(share, 100 / len(lengths))
    seen = profile.of_episodes([x[is_kept.repeat(lengths)] for x in parts], lengths[is_kept])
    pairs = zip(task.obs.fields, parts, strict=True)
    ranges = [
        (field, np.stack([x.min(0), x.max(0)])) for field, x in pairs if profile.is_whole(field)
    ]
    return _widened(profile.summary(task, seen, "data"), ranges)


def _joined(pieces: Sequence[Any]) -> profile.Seen:
    """Each environment's columns end to end."""
    codes: dict[Any, int] = {}
    env = np.concatenate(
        [np.repeat([codes.setdefault(x, len(codes)) for x in p[0]], len(p[1])) for p in pieces]
    )
    is_real, is_first, *parts = (
        np.concatenate([x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for x in same])
        for same in zip(*(piece[1:] for piece in pieces), strict=True)
    )
    order = np.argsort(env, kind="stable")
    order = order[is_real[order]]
    is_first, begins = is_first[order], is_first[order] | (np.diff(env[order], prepend=-1) != 0)
    start = np.maximum.accumulate(np.arange(len(order)) * begins)
    ages = np.where(is_first[start], np.arange(len(order)) - start, 2**profile.AGES)  # Unknown.
    return profile.Seen([x[order] for x in parts], begins, ages)


def _ranges(actor: Any) -> list[tuple[Any, np.ndarray]]:
    """Each field's range over the whole run, which its normaliser has."""
    return [
        (x.field, x.normalizer.range.seen.numpy().reshape(2, -1))
        for x in actor.encoder.fields
        if not x.picture and x.normalizer and profile.is_whole(x.field)
    ]


def _widened(found: Any, ranges: Sequence[tuple[Any, np.ndarray]]) -> Any:
    by_name = {x["name"]: x for x in found["inputs"]}
    for field, ends in ranges:
        for name, (low, high) in zip(profile.names(field), ends.T.tolist(), strict=True):
            if low <= high:
                own = by_name[name]
                own |= {"low": min(own["low"], low), "high": max(own["high"], high)}
    return found
