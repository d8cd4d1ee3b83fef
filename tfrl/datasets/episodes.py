"""Logged episodes in memory."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError
from tfrl.datasets import columns, fitting
from tfrl.datasets.columns import Chunk, RawChunk, Tree
from tfrl.datasets.ignoring import KeyFilter
from tfrl.datasets.readers import arrays, opening
from tfrl.datasets.table import TableBuilder
from tfrl.specs.spaces import Layout

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Logged episodes, stored one step after another. Create them with `from_arrays` or `load`.

    Attributes:
      observations: `[steps, ...]`, nested like their space: what each action was chosen from.
      actions: `[steps, ...]`, nested likewise.
      rewards: `[steps]`, each for the action of its row.
      terminated: `[steps]`, true on the last row of an episode that came to its own end.
      truncated: `[steps]`, true on the last row of any other finished episode.
      ends: `[episodes]`, one past the last row of each episode, finished or not.
    """

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ends: np.ndarray
    observation_space: spaces.Space
    action_space: spaces.Space
    source: str  # For messages.
    inferred: bool  # Whether the action space was worked out from the actions.

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        episode_ids: Any = None,
        episode_length: int | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """Creates episodes from arrays that have one row for each step. The arrays are copied.

        Args:
          observations: An array, list or data frame; for a nested space, a dict or tuple of them.
          actions: The actions, in the same form.
          rewards: The reward for each step's action.
          terminated: True on a step that ended its episode in a terminal state.
          truncated: True on a step where the episode was cut off, as by a time limit.
          episode_ids: The episode of each row, instead of the flags or in addition to them.
          episode_length: Ends an episode after this many steps, for logs that mark no ends.
            In a file whose only flag is `done`, an episode of this length counts as truncated.
          observation_space: By default, it is inferred from the observations.
          action_space: By default, it is inferred from the actions.
          ignore_keys: Keys to drop from a dict of observations. They may hold anything. A key
            that the data lacks is an error, unless you give `observation_space`.

        Returns:
          The episodes.

        Raises:
          DataError: The arrays are empty or inconsistent, or do not fit their spaces.
          ConfigError: `episode_length` is not a positive integer.
        """
        given = {"obs": observations, "actions": actions, "rewards": rewards}
        optional = {"terminated": terminated, "truncated": truncated, "id": episode_ids}
        given |= {role: values for role, values in optional.items() if values is not None}
        source = "the arrays"
        raw = RawChunk({role: role for role in given}, given.get, columns.rows_from(source, 0))
        keys = KeyFilter(ignore_keys)
        files = [(source, [keys.gather(raw)])]
        return cls._join(files, keys, source, episode_length, observation_space, action_space)

    @classmethod
    def load(
        cls,
        path: PathLike | Iterable[PathLike],
        *,
        episode_length: int | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """Reads a file, a folder, a glob or a list of them, and detects the format.

        The other arguments are those of `from_arrays`.

        Returns:
          The episodes.

        Raises:
          DataError: No file matches, or one cannot be read or has invalid data.
        """
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        names = [os.fspath(each) for each in paths]
        source = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        keys = KeyFilter(ignore_keys)
        files = opening.read(names, keys.gather)
        return cls._join(files, keys, source, episode_length, observation_space, action_space)

    @classmethod
    def _join(
        cls,
        files: Iterable[tuple[str, Iterable[Chunk]]],
        keys: KeyFilter,
        source: str,
        length: int | None,
        obs_space: spaces.Space | None,
        action_space: spaces.Space | None,
    ) -> "Episodes":
        if length is not None and not (isinstance(length, numbers.Integral) and length > 0):
            raise ConfigError(f"episode_length must be a positive whole number, not {length!r}.")
        builder = TableBuilder()
        for name, chunks in files:
            builder.add_file(name, chunks)
        if not builder.rows:
            raise DataError(f"There are no steps in {source}.")
        if obs_space is None:
            keys.require_met(source)
        obs_space = keys.drop(obs_space)
        table = builder.table()
        ends = table.ends
        if length is not None:
            timed_out = ends[table.only_done & (np.diff(ends, prepend=0) == length)]
            table.terminated[timed_out - 1] = False  # They are among the cuts.
            spans = zip(np.r_[0, ends[:-1]].tolist(), ends.tolist(), strict=True)
            cuts = np.array(
                [row for a, b in spans for row in range(a + length, b + 1, length)], int
            )
            table.truncated[cuts - 1] = ~table.terminated[cuts - 1]
            ends = np.union1d(ends, cuts)
        stated = table.declared or (None, None)
        inferred = action_space is None and stated[1] is None
        if obs_space is None:
            obs_space = fitting.infer(table.obs, "obs") if stated[0] is None else stated[0]
        if inferred:
            action_space = fitting.widen_to_mask(fitting.infer(table.actions, "action"), obs_space)
        elif action_space is None:
            action_space = stated[1]
        assert action_space is not None
        _require_keys(stated, (obs_space, action_space), source)
        return cls(
            fitting.conform(table.obs, Layout(obs_space, "obs"), source),
            fitting.conform(table.actions, Layout(action_space, "action"), source),
            *(table.rewards, table.terminated, table.truncated, ends),
            *(obs_space, action_space, source, inferred),
        )

    def in_spaces(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """The same steps, checked against an environment's spaces and shaped like them."""
        keys = KeyFilter(ignore_keys)
        observations, observation_space = keys.drop(self.observations), keys.drop(observation_space)
        own = self.observation_space, self.action_space
        _require_keys(own, (observation_space, action_space), self.source)
        return dataclasses.replace(
            self,
            observations=fitting.conform(
                observations, Layout(observation_space, "obs"), self.source
            ),
            actions=fitting.conform(self.actions, Layout(action_space, "action"), self.source),
            observation_space=observation_space,
            action_space=action_space,
            inferred=False,
        )

    def save(self, path: PathLike) -> None:
        """Writes one `.npz` file, which `load` and `--data` read back exactly.

        Raises:
          DataError: The file cannot be written.
        """
        cut = np.zeros(self.steps, bool)
        cut[self.ends[~self.finished] - 1] = True
        data = {"obs": self.observations, "actions": self.actions, "rewards": self.rewards}
        data |= {"terminated": self.terminated, "truncated": self.truncated, "cut": cut}
        own = self.observation_space, self.action_space
        arrays.write_saved(os.fspath(path), data, *own, inferred=self.inferred)

    def __len__(self) -> int:
        """The number of finished episodes."""
        return int(self.finished.sum())

    def __repr__(self) -> str:
        return f"<Episodes: {len(self)} finished, {self.steps} steps, from {self.source}>"

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """`[episodes]`, the first row of each."""
        return np.r_[0, self.ends[:-1]]

    @functools.cached_property
    def finished(self) -> np.ndarray:
        """`[episodes]`, false for one that was still running when its log stopped."""
        return self.terminated[self.ends - 1] | self.truncated[self.ends - 1]

    @functools.cached_property
    def returns(self) -> np.ndarray:
        """The undiscounted return of each finished episode."""
        return np.add.reduceat(self.rewards, self.starts, dtype=np.float64)[self.finished]

    def require_finished(self) -> None:
        if not len(self):
            raise DataError(
                f"{self.source} has no finished episode: nothing up to its last row, row "
                f"{self.steps - 1}, is marked as an end, so no return is known. Add end flags or "
                "episode ids, or set episode_length to cut the log into episodes."
            )


def _require_keys(own: Iterable[Any], wanted: Iterable[spaces.Space], source: str) -> None:
    """A space's keys are sorted, so they give no order in which to fill a vector."""
    for old, new in zip(own, wanted, strict=True):
        if isinstance(old, spaces.Dict) and not isinstance(new, spaces.Dict):
            raise DataError(f"The space of {source} is {old}, which does not fit {new}.")
