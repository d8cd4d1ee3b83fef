"""From a config and its task to every choice that a run makes."""

import dataclasses
import json
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import ConfigError
from tfrl.configs import defaults
from tfrl.configs.common import Config, OnlineConfig
from tfrl.configs.off_policy import ReplaySettings
from tfrl.configs.offline import MAX_HORIZON, DTSettings, IQLSettings
from tfrl.specs.description import warn_if_far
from tfrl.specs.roles import Role, Team
from tfrl.specs.task import Task


class Log(NamedTuple):
    source: str
    lengths: list[int]  # Of its finished episodes.
    returns: np.ndarray
    replay_rows: Callable[[ReplaySettings], int]  # The room that it takes in replay.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """What the spaces do not tell, and the environment or the data does."""

    most_envs: int | None = None  # 1 if no second copy can be made.
    vector_size: int | None = None
    is_graph: bool = False
    takes_turns: bool = False
    has_goals: bool = False  # That hindsight replay can change.
    episode_lengths: Callable[[], list[int]] = list  # Of random play.
    log: Log | None = None


@dataclasses.dataclass(frozen=True)
class ResolvedPolicy:
    """All that its actor and its learner are made from, in any process."""

    config: Config  # With classes in place of names, and with no environment or data.
    task: Task
    role: Role | None = None
    is_trained: bool = True

    @property
    def name(self) -> str:
        return self.role.name if self.role else ""

    @property
    def prefix(self) -> str:
        """Of its weights' names."""
        return f"policies/{self.name}/" if self.role else ""


@dataclasses.dataclass(frozen=True)
class Resolved:
    config: Config  # As it is stored: the choices are made, and names stay names.
    policies: tuple[ResolvedPolicy, ...]
    chosen: Mapping[str, Any]  # Those of the choices that followed from the task, by dotted key.

    @property
    def team(self) -> Team:
        return {policy.role: policy.task for policy in self.policies if policy.role}

    def summary(self, env_processes: int) -> str:
        """What the run will do, and which of its settings were chosen for it."""
        lines = []
        if config := self.config.online:
            lines.append(
                f"Sampling from {config.num_samplers * config.envs_per_sampler} environment(s) in "
                f"{max(config.num_workers, env_processes)} process(es), and learning from batches "
                f"of {config.batch_rows:,} steps."
            )
        shown = [f"{k}={json.dumps(x, separators=(',', ':'))}" for k, x in self.chosen.items()]
        listed = f"Chosen for this task (--set changes any): {', '.join(shown)}."
        return "\n".join(lines + textwrap.wrap(listed if shown else "", 96, break_long_words=False))


def resolve(config: Config, tasks: Task | Team, facts: Facts | None = None) -> Resolved:
    """`tasks` is a lone agent's, or each role's."""
    facts, chosen = facts or Facts(), {}
    team, task = ({}, tasks) if isinstance(tasks, Task) else (tasks, widest(tasks))
    if online := config.online:
        online = _with_vector(online, facts.vector_size)
        chosen = defaults.for_team(online, team) if team else _alone(online)
        chosen |= defaults.for_goals(online) if facts.has_goals else {}
        online = defaults.applied(online, chosen)
        chosen |= defaults.choose(
            online, task, facts.most_envs, facts.is_graph, facts.episode_lengths
        )
        config = online
    elif isinstance(config, IQLSettings):
        chosen = defaults.for_iql(config, task, facts.log.lengths if facts.log else [])
    elif not config.needs_returns:
        chosen = defaults.behind_pictures(config, task)
    config = defaults.applied(config, chosen)
    if facts.log:
        config = config.replace(**_for_log(config, facts.log))

    # What is derived from valid settings needs no checks, and some would not fit one policy's.
    left_behind = dict.fromkeys(type(config).model_fields.keys() & {"env", "data"})
    own = config.with_classes().model_copy(update=left_behind)
    if not (team and own.online):
        return Resolved(config, (ResolvedPolicy(own, task),), chosen)
    policies = (_member(own.online, i, *each, facts) for i, each in enumerate(team.items()))
    return Resolved(config, tuple(policies), chosen)


def widest(team: Team) -> Task:
    """Defaults follow the policy with the most to read."""
    return max(team.values(), key=lambda task: task.full.obs.width)


def _alone(config: OnlineConfig) -> dict[str, Any]:
    for key in "policies", "policies_to_train", "self_play", "central_critic":
        if getattr(config, key):
            raise ConfigError(f"`{key}` is for several agents, and this environment has one.")
    return {}


def _with_vector(config: OnlineConfig, size: int | None) -> OnlineConfig:
    if not size:
        return config
    if config.exact_resume:
        raise ConfigError(
            "`exact_resume` replays each environment alone, which a `VectorEnv` cannot do. "
            "Give a single environment with `num_envs_per_worker`, or leave the setting out."
        )
    if config.num_envs_per_worker not in (None, size):
        raise ConfigError(
            f"`num_envs_per_worker` is {config.num_envs_per_worker}, but the vector "
            f"environment has {size}. Leave the setting out."
        )
    return config.replace(num_envs_per_worker=size, whole_rounds=True)


def _for_log(config: Config, log: Log) -> dict[str, Any]:
    if isinstance(config, DTSettings):
        target = config.target_return
        target = float(np.quantile(log.returns, 0.9, method="higher")) if target is None else target
        warn_if_far(target, (log.returns.min(), log.returns.max()))
        horizon = config.horizon or min(max(log.lengths), MAX_HORIZON)
        return {"horizon": horizon, "target_return": target}
    if not isinstance(config, ReplaySettings):
        return {}
    capacity, needed = config.replay_capacity, log.replay_rows(config)
    if "replay_capacity" not in config.model_fields_set:  # The usual room stays for new steps.
        return {"replay_capacity": capacity + needed}
    if capacity < needed:
        raise ConfigError(
            f"`replay_capacity` is {capacity:,}, but {log.source} needs {needed:,} rows. Raise "
            "it, or leave it out."
        )
    return {}


def _member(
    config: OnlineConfig, index: int, role: Role, task: Task, facts: Facts
) -> ResolvedPolicy:
    """A seat counts as an environment. Agents that act together share one fresh batch's steps."""
    is_wider = not (facts.takes_turns or config.self_play or isinstance(config, ReplaySettings))
    own = {
        "seed": ((config.seed or 0) + (index << 32)) % 2**63,
        "num_envs_per_worker": config.envs_per_sampler * role.seats,
        "train_batch_size": config.batch_rows * (len(role.agents) if is_wider else 1),
        "whole_rounds": False,
    }
    is_trained = role.name in (config.policies_to_train or [role.name])
    return ResolvedPolicy(config.model_copy(update=own), task, role, is_trained)
