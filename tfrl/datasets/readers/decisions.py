"""Decision logs, which a policy writes: Parquet with a row for each call of `act` or `finish`.

An action's reward comes with the next call, as does the news that another was applied. That call
may be in another process's file, so all files are joined before any step is known.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import DataError, check_version
from tfrl.datasets import columns, fitting
from tfrl.specs.names import named, names_of
from tfrl.specs.spaces import Field, Layout, to_json
from tfrl.specs.task import Task

FORMAT_VERSION = 1
HEADER = b"tfrl.decisions"  # Its key in the file's metadata.
_log = logging.getLogger("tfrl")


class Part(NamedTuple):
    """One file."""

    name: str
    header: bytes
    table: Any


def header(task: Task) -> dict[bytes, str]:
    both = {"observation_space": task.obs.space, "action_space": task.action.space}
    values = {key: to_json(space) for key, space in both.items()}
    return {HEADER: json.dumps({"format_version": FORMAT_VERSION, **values})}


class Calls:
    """The rows of all files, with episodes in the order that they began."""

    def __init__(self, parts: Sequence[Part]) -> None:
        import pyarrow as pa

        self.name = parts[0].name + " and the files after it" * (len(parts) > 1)
        self.task = _common_task({part.header: part.name for part in parts})
        self._table = pa.concat_tables([part.table for part in parts])
        episode, step, time = (self._table[x].to_numpy() for x in ("episode", "step", "time"))
        _, episode = np.unique(episode, return_inverse=True)
        began = np.full(episode.max() + 1, time.max())
        np.minimum.at(began, episode, time)
        acts = self._table[self.task.action.fields[0].name].is_valid().to_numpy()
        order = np.lexsort((time, acts, step, episode, began[episode]))
        # A state that was sent twice is a call that was repeated, and the last answer was used.
        keys = np.stack([episode, step, acts])[:, order]
        self._order = order = order[np.r_[np.diff(keys).any(0), True]]
        self.step, self.obs = step[order], [self._field(x)[0] for x in self.task.obs.fields]
        self.has_action, is_same = acts[order], np.diff(episode[order]) == 0
        self.goes_on = np.r_[is_same & (np.diff(self.step) == 1), False] & self.has_action
        # A memory may be carried past `finish`, into a new episode.
        is_carried = is_same & (np.diff(self.step) == 0)
        self._begins = (self.step == 0) | np.r_[False, is_carried]

    def require_inputs_of(self, task: Task) -> None:
        if _form(self.task.obs) != _form(task.obs):
            raise DataError(
                f"{self.name} holds observations of {self.task.obs.space}, and the policy reads "
                f"{task.obs.space}. Give the log of this policy."
            )

    def _numbers(self, title: str) -> np.ndarray:
        return self._table[title].to_numpy()[self._order]

    def _field(self, field: Field, prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
        """Its values, and which rows have one."""
        column = self._table[prefix + field.name].combine_chunks()
        is_there = column.is_valid().to_numpy(zero_copy_only=False)
        flat = column.flatten() if field.shape else column.drop_null()
        values = np.full((len(column), *field.shape), field.starts, field.dtype)
        values[is_there] = flat.to_numpy(zero_copy_only=False).reshape(-1, *field.shape)
        return values[self._order], is_there[self._order]

    def _applied(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Each row's action and its probability, as the next row corrects them."""
        actions, differs = [], np.zeros(len(self.step), bool)
        for field in self.task.action.fields:
            chosen = self._field(field)[0]
            applied, is_told = (np.roll(x, -1, 0) for x in self._field(field, "previous_"))
            applied[~is_told] = chosen[~is_told]
            actions.append(applied)
            differs |= (applied != chosen).reshape(len(chosen), -1).any(1)
        own = np.where(differs, np.nan, self._numbers("probability"))
        told = np.roll(self._numbers("previous_probability"), -1)
        return actions, np.where(np.isnan(told), own, told)

    def chunk(self) -> columns.Chunk:
        """Each decision whose next call is known, as a step."""
        task, (applied, probs) = self.task, self._applied()
        rewards = np.roll(self._numbers("previous_reward"), -1)
        is_step = self.goes_on & np.isfinite(rewards)
        if not is_step.any():
            raise DataError(
                f"{self.name} holds no decision whose reward is known. Pass `reward=` to each "
                "`act` but an episode's first, and end episodes with `finish`."
            )
        is_valid = is_step & task.allows(self.obs, applied)
        for field, leaf in zip(task.action.fields, applied, strict=True):
            if not field.is_discrete:
                inside = (leaf >= field.space.low) & (leaf <= field.space.high)
                is_valid &= inside.reshape(len(leaf), -1).all(1)
        if count := np.count_nonzero(self.goes_on & ~is_valid):
            _log.warning(
                "%d decisions lack a reward, or applied an action that is masked or out of bounds. "
                "They are left out, and their episodes count as unfinished.",
                count,
            )
        rows = np.flatnonzero(is_valid)
        is_last, is_first = ~is_valid[rows + 1], np.diff(rows, prepend=-2) != 1
        is_whole = self._begins[rows[is_first]][is_first.cumsum() - 1]
        ends = {x: self._numbers(x)[rows + 1] & is_whole for x in ("terminated", "truncated")}
        is_ended = ends["terminated"] | ends["truncated"]
        if late := np.count_nonzero(is_first & ~is_whole):
            _log.warning("%d episodes lack their first steps, and count as unfinished.", late)
        if not is_ended.any():
            _log.warning("No logged episode has ended. `policy.finish` ends one.")

        def obs(which: np.ndarray) -> Any:
            return fitting.with_names(task.obs.nest([x[which] for x in self.obs]), task.obs.space)

        values = {
            "obs": obs(rows),
            "action": fitting.with_names(
                task.action.nest([x[rows] for x in applied]), task.action.space
            ),
            "reward": rewards[rows],
            "action_prob": probs[rows],
            "cut": is_last & ~is_ended,
            **ends,
        }
        finals = np.flatnonzero(is_last), obs(rows[is_last] + 1)
        stated = task.obs.space, task.action.space
        return columns.own_chunk(values, columns.rows_from(self.name, 0), stated, finals)


def _form(layout: Layout) -> list[Any]:
    """All but the bounds of its numbers."""
    return [
        (x.path, x.shape, x.dtype, names_of(x.space), x.is_discrete and to_json(x.space))
        for x in layout.fields
    ]


def _common_task(names: dict[bytes, str]) -> Task:
    """Versions that learned from different logs differ in the bounds of their actions."""
    tasks = []
    for text, name in names.items():
        check_version(
            (values := json.loads(text))["format_version"], FORMAT_VERSION, name, DataError
        )
        tasks.append(task := Task.from_json(values))
        if (_form(task.obs), _form(task.action)) != (_form(tasks[0].obs), _form(tasks[0].action)):
            raise DataError(
                f"{name} was written by a policy with other spaces than "
                f"{next(iter(names.values()))}. Give each policy's log a folder of its own."
            )
    leaves = []
    for same in zip(*(x.action.fields for x in tasks), strict=True):
        space = same[-1].space
        if not same[-1].is_discrete:
            low, high = (
                np.min([x.space.low for x in same], 0),
                np.max([x.space.high for x in same], 0),
            )
            space = named(spaces.Box(low, high, dtype=space.dtype), names_of(space))
        leaves.append(space)
    actions = fitting.as_space(task.action.nest(leaves))
    return Task(task.obs.space, named(actions, task.action.names))
