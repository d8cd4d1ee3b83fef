"""From a config to its checked data, and the settings that come from it. No TensorFlow."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from tfrl.base.errors import ConfigError, DataError
from tfrl.configs.common import Config
from tfrl.configs.logs import DataSettings
from tfrl.configs.off_policy import ReplaySettings
from tfrl.datasets import prints, sampling, summary
from tfrl.datasets.episodes import Episodes
from tfrl.datasets.fitting import bound_actions
from tfrl.datasets.mapping import DoubtError, MisfitError
from tfrl.specs.task import MASK_KEY, Task

_log = logging.getLogger("tfrl")


def load(config: Config, task: Task | None) -> tuple[Episodes, Task]:
    """The data in the spaces of `task` or else its own, and that task with what it knows of it."""
    if not (logs := config.logs) or logs.data is None:
        raise ConfigError(
            f"{config.algo} learns from logged episodes: give `data`, as --data=PATH."
        )
    log: dict[str, Any] = {"columns": {}, "inferred_actions": config.env is None}
    log |= task.log if task else {}
    data, task = fitted(logs, task, config.ignore_keys)
    if data.inferred:
        _log.info("Inferred spaces: %s for observations, %s for actions.", *_spaces(task))
    log["columns"] = data.columns or log["columns"]
    split = [config.seed, config.offline.held_out_share] if config.offline else None
    log["trained_on"] = prints.added(log.get("trained_on", ()), sampling.Steps(data, task), split)
    log["ignored_keys"] = list(config.ignore_keys)
    if config.needs_returns:
        _warn_of_unfinished(data)
    _log.info("Read %d episodes with a mean return of %.4g.", len(data), data.returns.mean())
    return data, Task(task.obs.space, task.action.space, log=log)


def fitted(
    logs: DataSettings, task: Task | None, ignore_keys: Collection[Any], is_judged: bool = False
) -> tuple[Episodes, Task]:
    """The checked data and its spaces. Data that a policy `is_judged` on may hold continuous
    actions beyond the bounds that it inferred from its own log."""
    options: dict[str, Any] = {"ignore_keys": ignore_keys}
    if not isinstance(data := logs.data, Episodes):
        data = read(data, task, logs.columns, episode_length=logs.episode_length, **options)
    elif logs.episode_length or data.columns | logs.columns != data.columns:
        raise ConfigError("Give `columns` and `episode_length` to Episodes.load instead.")
    elif task:
        data = data.in_spaces(task.obs.space, task.action.space, **options)
    elif ignore_keys:
        own = data.in_spaces(data.observation_space, data.action_space, **options)
        data = dataclasses.replace(own, inferred=data.inferred)
    for line in summary.describe_columns(data):
        _log.info("%s", line)
    data.require_finished()
    if data.inferred and logs.actions_in_input_normalized:
        raise ConfigError(
            "`actions_in_input_normalized` needs an `env`, whose bounds it scales to."
        )
    is_inferred = is_judged and task and task.log.get("inferred_actions")
    task = Task(data.observation_space, data.action_space)
    if not (data.inferred or is_inferred):
        options = {"normalized": logs.actions_in_input_normalized, "clip": logs.clip_actions}
        data = dataclasses.replace(
            data, actions=bound_actions(data.actions, task.action, data.source, **options)
        )
    _check_masks(data, task)
    return data, task


def read(path: Any, task: Task | None, columns: dict[str, Any], **options: Any) -> Episodes:
    """A file for a policy's task, by `columns` and the mapping that the policy was learned with."""
    if task:
        options |= {"observation_space": task.obs.space, "action_space": task.action.space}
    stored = task.log.get("columns", {}) if task else {}
    try:
        return Episodes.load(path, columns=stored | columns, **options)
    except MisfitError as misfit:  # It may be a file of another kind.
        own = {key: stored[key] for key in stored.keys() & {"categories"}} | columns
        try:
            return Episodes.load(path, columns=own, **options)
        except DoubtError as doubt:
            raise doubt if columns else misfit from None


def _warn_of_unfinished(data: Episodes) -> None:
    lengths = (data.ends - data.starts)[~data.finished]
    if len(lengths):
        _log.warning(
            f"{len(lengths)} of the {len(data.ends)} episodes in {data.source}, with "
            f"{lengths.sum() / data.steps:.1%} of the steps, are unfinished. Their returns are "
            "unknown, so a Decision Transformer leaves them out. If a time limit ended them, mark "
            "their last rows in a `truncated` column, or set `episode_length`."
        )


def _spaces(task: Task) -> list[str]:
    return [" ".join(str(layout.space).split()) for layout in (task.obs, task.action)]


def _check_masks(data: Episodes, task: Task) -> None:
    if not task.mask_fields:
        return
    obs = task.obs.flatten(data.observations, (data.steps,))
    allowed = task.allows(obs, task.action.flatten(data.actions, (data.steps,)))
    if not allowed.all():
        raise DataError(
            f"{data.source}, row {np.argwhere(~allowed)[0, 0]}: the action is one that "
            f"obs[{MASK_KEY!r}] forbids. A mask must belong to the action of its own row."
        )


def replay_rows(data: Episodes, config: ReplaySettings) -> int:
    """The room that the data takes in replay."""
    count, length = config.envs_per_sampler * config.num_samplers, config.rollout_fragment_length
    return sampling.count_rounds(data, count, length, config.window_rows) * length * count
