"""Logged episodes in memory."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import DataError, Error, require_at_least
from tfrl.configs.logs import checked_columns
from tfrl.datasets import fitting
from tfrl.datasets.assembling import assemble
from tfrl.datasets.columns import Tree, own_chunk, rows_from
from tfrl.datasets.ignoring import KeyFilter
from tfrl.datasets.mapping import DoubtError
from tfrl.datasets.readers import arrays, opening
from tfrl.datasets.table import Table
from tfrl.specs.names import names_of
from tfrl.specs.spaces import Layout

PathLike = str | os.PathLike[str]
NO_ENDS = (
    "In `columns`, name the `episode` id or the `terminated` flag, or give `terminated: true` if "
    "each row is an episode. Or set episode_length to cut the log into episodes."
)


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
      final_observations: `[episodes, ...]`, what followed each episode's last action.
      has_final: `[episodes]`, false where the log lacks that, and the last observation stands in.
      action_probs: `[steps]`, the logging policy's probability of each action, or its density.
        It is NaN where the log has a gap, and None if the log has no such column.
      roles: The role of each column that was read, or `ignored`.
    """

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ends: np.ndarray
    final_observations: Tree
    has_final: np.ndarray
    action_probs: np.ndarray | None
    roles: dict[str, str]
    columns: dict[str, Any]  # The mapping that was given, and the categories that were found.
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
        next_observations: Any = None,
        action_probs: Any = None,
        episode_length: int | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """Creates episodes from arrays that have one row for each step. The arrays are copied.

        Args:
          observations: An array, list or data frame; for a nested space, a dict or tuple of them.
            A data frame keeps the names of its columns, and text becomes categories.
          actions: The actions, in the same form.
          rewards: The reward for each step's action.
          terminated: True on a step that ended its episode in a terminal state.
          truncated: True on a step where the episode was cut off, as by a time limit.
          episode_ids: The episode of each row, instead of the flags or in addition to them.
          next_observations: What followed each action. Each episode's last is kept.
          action_probs: The probability with which each action was chosen.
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
        optional = {"terminated": terminated, "truncated": truncated, "episode": episode_ids}
        optional |= {"next_obs": next_observations, "action_prob": action_probs}
        given = {"obs": observations, "action": actions, "reward": rewards}
        given |= {role: values for role, values in optional.items() if values is not None}
        table = Table({}, KeyFilter(ignore_keys))
        table.add(own_chunk(given, rows_from("the arrays", 0)))
        return cls._from(table, "the arrays", episode_length, observation_space, action_space)

    @classmethod
    def load(
        cls,
        path: Any,
        *,
        columns: Mapping[str, Any] | None = None,
        episode_length: int | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """Reads logged episodes, and detects their format.

        The other arguments are those of `from_arrays`.

        Args:
          path: A file, a folder, a glob, a list of those, or a data frame.
          columns: What each column is, as in `{"obs": ["Stock", "Sold"], "action": "Order",
            "reward": "Margin", "episode": "Site", "time": "Date"}`. A role that you leave out is
            found by its usual name.

        Returns:
          The episodes.

        Raises:
          DataError: No file matches, one cannot be read or has invalid data, or a column that
            would not be used could change the result. The message then has the `columns` to give.
          ConfigError: `columns` or `episode_length` is invalid.
        """
        if hasattr(path, "columns"):
            source, fill = "the data frame", functools.partial(arrays.read_frame, path)
        else:
            paths = [path] if isinstance(path, str | os.PathLike) else path
            names = [os.fspath(each) for each in paths]
            source = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            fill = functools.partial(opening.read, names)
        keys, given = KeyFilter(ignore_keys), checked_columns({} if columns is None else columns)
        doubt = None
        for _ in range(10):  # A proposed mapping is tried out, so that it works at the first paste.
            try:
                fill(table := Table(doubt.columns if doubt else given, keys))
                if not doubt:
                    return cls._from(table, source, episode_length, observation_space, action_space)
                assemble(table, episode_length, source)
            except DoubtError as more:
                doubt = DoubtError((doubt.reasons if doubt else []) + more.reasons, more.columns)
                continue
            except Error:
                if not doubt:
                    raise
            break
        assert doubt
        raise doubt from None

    @classmethod
    def _from(cls, table: Table, source: str, length: Any, obs: Any, actions: Any) -> "Episodes":
        """`obs` and `actions` are spaces, or None."""
        require_at_least(episode_length=(1 if length is None else length, 1))
        log, stated = assemble(table, length, source), table.declared
        if obs is None:
            table.keys.require_met(source)
            obs = fitting.infer(log.obs, "obs") if stated[0] is None else stated[0]
        obs, actions = table.keys.drop(obs), stated[1] if actions is None else actions
        if inferred := actions is None:
            actions = fitting.widen_to_mask(fitting.infer(log.actions, "action"), obs)
        fields = _fit(log[:3], stated, (obs, actions), source, table.given) | log.fields
        if (probs := fields["action_probs"]) is not None:
            is_discrete = all(field.is_discrete for field in Layout(actions, "action").fields)
            for row in np.flatnonzero((probs < 0) | ((probs > 1.001) & is_discrete))[:1]:
                raise DataError(f"{source}, row {row}: {probs[row]:g} is not a probability.")
        for warning in log.warnings:
            logging.getLogger("tfrl").warning(warning)
        return cls(**fields, source=source, inferred=inferred)

    def in_spaces(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        ignore_keys: Iterable[Any] = (),
    ) -> "Episodes":
        """The same steps, checked against an environment's spaces and shaped like them."""
        keys, own = KeyFilter(ignore_keys), (self.observation_space, self.action_space)
        trees = self.observations, self.actions, self.final_observations
        obs, actions, finals = map(fitting.with_names, trees, (*own, own[0]))
        wanted = keys.drop(observation_space), action_space
        fields = _fit((keys.drop(obs), actions, keys.drop(finals)), own, wanted, self.source, {})
        return dataclasses.replace(self, **fields, inferred=False)

    def save(self, path: PathLike) -> None:
        """Writes one `.npz` file, which `load` and `--data` read back exactly.

        Raises:
          DataError: The file cannot be written.
        """
        arrays.write_saved(os.fspath(path), self)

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
                f"{self.steps - 1}, is marked as an end, so no return is known. {NO_ENDS}"
            )


def _fit(trees: Any, own: Any, wanted: Any, source: str, given: Any) -> dict[str, Any]:
    """The fields that hold observations, actions and final observations in the `wanted` spaces."""
    found = {}
    for i, (root, name) in enumerate({"obs": "observation", "action": "action"}.items()):
        # A space's keys are sorted, so only a log's names give an order to fill a vector in.
        is_unordered = isinstance(own[i], spaces.Dict) and not names_of(own[i])
        if is_unordered and not isinstance(wanted[i], spaces.Dict):
            raise DataError(f"The space of {source} is {own[i]}, which does not fit {wanted[i]}.")
        fit = functools.partial(fitting.conform, Layout(wanted[i], root), source, root in given)
        found[f"{name}s"], found[f"{name}_space"] = fit(trees[i])
        if root == "obs":  # A final one may be out of range, as an environment's may.
            found["final_observations"], _ = fit(trees[2], checks=False)
    return found
