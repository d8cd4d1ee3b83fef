"""The settings and the policies of a run with several agents. No TensorFlow."""

import logging

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.common import Config
from tfrl.configs.on_policy import SyncSettings
from tfrl.envs.casting import MAX_CENTRAL, Central, cast
from tfrl.envs.games import Game
from tfrl.specs.roles import Team, who_plays_whom
from tfrl.storage.checkpoint import Checkpoint

# Settings that assume one row from every environment at every step, and their only value here.
_OFF = dict.fromkeys(["exact_resume", "sample_async", "stagger_envs", "hold_noise"], False)
_OFF |= {"num_env_processes": 1}  # type: ignore[dict-item]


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
