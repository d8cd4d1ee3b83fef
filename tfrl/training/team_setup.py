"""The policies of a run with several agents. No TensorFlow."""

import logging

from tfrl.base.errors import ConfigError, suggest
from tfrl.configs.common import Config
from tfrl.envs.casting import MAX_CENTRAL, Central, cast
from tfrl.envs.games import Game
from tfrl.specs.roles import Team, who_plays_whom
from tfrl.storage.checkpoint import Checkpoint


def find_team(settings: Config, game: Game) -> Team:
    if not (config := settings.online) or settings.logs:
        raise ConfigError(
            "This environment has several agents, and logged `data` holds the episodes of one. "
            "Learn from it without this `env`, or train the team without `data`."
        )
    game.reset(seed=0)
    wanted = config.central_critic
    is_possible = config.has_critic and not config.self_play
    central = (
        Central(game, config.ignore_keys).size if wanted or (wanted is None and is_possible) else 0
    )
    if wanted and not (central and config.has_critic):
        raise ConfigError(
            "`central_critic` needs `separate_critic` or SAC, and either a `state()` or "
            f"`possible_agents` whose observations come to at most {MAX_CENTRAL:,} numbers. Leave "
            "it out."
        )
    keys = config.ignore_keys, config.hidden_keys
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
