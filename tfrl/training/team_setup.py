"""The settings and the policies of a run with several agents. No TensorFlow."""

import logging
from typing import Any

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.common import Config
from tfrl.configs.on_policy import SyncSettings
from tfrl.envs.casting import MAX_CENTRAL, Central, cast
from tfrl.envs.games import Game
from tfrl.specs.roles import CENTRAL_KEY, Role, Team, who_plays_whom
from tfrl.storage.checkpoint import Checkpoint

TEAM_SETTINGS = "policies", "policies_to_train", "self_play", "central_critic"
# Settings that assume one row from every environment at every step, and their only value here.
_OFF = dict.fromkeys(["exact_resume", "sample_async", "stagger_envs", "hold_noise"], False)
_OFF |= {"num_env_processes": 1}  # type: ignore[dict-item]


def refuse_team_settings(config: Config) -> None:
    for key in (key for key in TEAM_SETTINGS if getattr(config, key, None)):
        raise ConfigError(f"`{key}` is for several agents, and this environment has one.")


def find_team(config: Config, game: Game) -> Team:
    if not isinstance(config, SyncSettings):
        why = "its replay buffer cannot store agents that take turns, join or leave"
        why = "its queue serves one learner" if config.is_asynchronous else why
        raise ConfigError(
            f"This environment has several agents, which {config.algo} cannot train: {why}. Use "
            "ppo, a2c or pg."
        )
    for key, off in _OFF.items():
        if key in config.model_fields_set and getattr(config, key) not in (off, None):
            raise ConfigError(f"`{key}` does not apply to several agents. Leave it out.")
    game.reset(seed=0)
    wanted = config.central_critic
    is_possible = config.separate_critic and not config.self_play
    central = (
        Central(game, config.ignore_keys).size if wanted or (wanted is None and is_possible) else 0
    )
    if wanted and not (central and config.separate_critic):
        raise ConfigError(
            "`central_critic` needs `separate_critic`, and either a `state()` or `possible_agents` "
            f"whose observations come to at most {MAX_CENTRAL:,} numbers. Leave it out."
        )
    keys = config.ignore_keys, config.critic_keys
    team = cast(game, config.policies, *keys, central, config.agent_ids)
    names = [role.name for role in team]
    for name in set(config.policies_to_train) - set(names):
        raise ConfigError(f"`policies_to_train` names {name!r}. {suggest(name, names)}")
    cast_list = who_plays_whom(team)
    if config.self_play and [(len(x.agents), x.patterns) for x in team] != [(2, ())]:
        raise ConfigError(
            "`self_play` needs one policy that plays both of two `possible_agents`, so their "
            f"spaces must be equal. Here, {cast_list}."
        )
    logging.getLogger("tfrl").info("Policies: %s.", cast_list)
    return team


def require_same_team(saved: Checkpoint, team: Team) -> None:
    old, new = ({x.name: x.patterns or x.agents for x in each} for each in (saved.team, team))
    if old != new:
        raise ConfigError(
            f"{saved.path} has the policies {old or 'of one agent'}, and this run has "
            f"{new or 'one agent'}. Give it the same environment and `policies`."
        )
    tasks = {role.name: task for role, task in team.items()}
    for role, task in saved.team.items():
        task.require_match(tasks[role.name], "the environment")


def chosen_settings(config: Any, team: Team) -> dict[str, Any]:
    """The defaults for several agents, where the config gives no value."""
    values: dict[str, Any] = {}
    if config.central_critic is None:
        values["central_critic"] = _is_central(team)
    if config.self_play and "entropy_coeff" not in config.model_fields_set:
        values["entropy_coeff"] = 0.2  # Or both sides settle on a few lines of play.
    return values


def fixed_settings(config: Any, team: Team) -> dict[str, Any]:
    """What several agents require, before the other defaults are chosen."""
    values: dict[str, Any] = _OFF | {"whole_rounds": True}
    if any(task.continuous for task in team.values()) and hasattr(config, "adaptive_horizon"):
        values["adaptive_horizon"] = config.adaptive_horizon  # So that it is not chosen.
    return values | ({"separate_critic": True} if _is_central(team) else {})


def _is_central(team: Team) -> bool:
    return any(CENTRAL_KEY in task.critic_spaces for task in team.values())


def own_config(config: Any, role: Role, index: int, acts_together: bool) -> Any:
    """One policy's settings, in which a seat counts as an environment."""
    agents = len(role.agents) if acts_together else 1
    return config.replace(
        seed=(config.seed + (index << 32)) % 2**63,
        num_envs_per_worker=config.envs_per_sampler * role.seats,
        train_batch_size=config.batch_rows * agents,
        whole_rounds=False,
    )
