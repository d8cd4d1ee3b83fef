"""Playing whole episodes with a policy, exactly as a client would."""

import contextlib
import json
import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrl.analysis.controller import Controller, find_controller
from tfrl.analysis.video import check_path, drawing, filming
from tfrl.base import registry
from tfrl.base.errors import ConfigError, require_at_least
from tfrl.configs import plain, sharing
from tfrl.configs.common import Config
from tfrl.configs.models import resolve_model
from tfrl.envs import named
from tfrl.envs.games import is_game, open_game
from tfrl.envs.making import EnvContext, close_env, find_env, is_instance, make_env
from tfrl.envs.playing import play_one
from tfrl.envs.vetting import normalizing_wrapper
from tfrl.envs.wrapping import bare, find_wrapped
from tfrl.serving.loading import load_policies
from tfrl.serving.policy import Policy, TrainedIn
from tfrl.serving.team import TeamPolicy
from tfrl.specs.episode import summary
from tfrl.specs.task import Task
from tfrl.storage import checkpoint

_log = logging.getLogger("tfrl")


def evaluate(
    policy: str | Path | Policy,
    episodes: int = 100,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    seed: int | None = None,
    explore: bool | None = None,
    target_return: float | None = None,
    max_steps: int = 100_000,
    video: str | Path | None = None,
) -> dict[str, Any]:
    """Plays episodes with a policy, and returns its scores.

    Args:
      policy: A policy, anything that `load_policy` accepts, or a controller: a function from an
        observation to an action, or its `module:callable`. A run's environment and classes are
        imported, so trust it like a script.
      episodes: The number of episodes to play.
      env: The environment. By default, it is the one used in training.
      env_config: Changes to the training environment's arguments, or all the arguments of
        another `env`. An export needs the values that it withholds.
      wrappers: Replaces the wrappers used in training, which otherwise apply to `env` too.
      seed: Episode `i` is reset with `seed + i`.
      explore: True samples actions, and False acts greedily. By default, the policy acts in the
        way that scored better in its run.
      target_return: The return to ask a Decision Transformer for.
      max_steps: Cuts off an episode after this many steps.
      video: A `.gif` or `.mp4` file to record the episodes in.

    Returns:
      A dict with `episodes`, `episode_reward_mean`, `episode_reward_std`, `episode_len_mean` and
        the list `returns`. With several agents, it also has `agent_reward_mean/<agent>`.

    Raises:
      ConfigError: An argument is invalid, or the environment is unknown or has other spaces.
      CheckpointError: The policy cannot be loaded.
    """
    require_at_least(episodes=(episodes, 1), max_steps=(max_steps, 1), seed=(seed or 0, 0))
    video = None if video is None else check_path(Path(video).expanduser())
    loaded, instance = open_policy(
        policy, env, env_config, wrappers, draws=video is not None, teams=True
    )
    options: dict[str, Any] = {"explore": explore, "target_return": target_return}
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(close_env, instance)
        instance = open_game(instance) if isinstance(loaded, TeamPolicy) else instance
        instance = cleanup.enter_context(filming(instance, video)) if video else instance
        loaded.seed(seed)
        seeds = [seed if seed is None else seed + i for i in range(episodes)]
        played = [play_one(loaded, instance, each, max_steps, **options) for each in seeds]
    returns, lengths = [e.reward for e in played], [e.length for e in played]
    if max_steps in lengths:
        _log.warning("%d episodes were cut off at %d steps.", lengths.count(max_steps), max_steps)
    return {
        "episodes": episodes,
        "episode_reward_mean": statistics.fmean(returns),
        "episode_reward_std": statistics.pstdev(returns),
        "episode_len_mean": statistics.fmean(lengths),
        "returns": returns,
    } | {key: x for key, x in summary(played).items() if key.startswith("agent_")}


def open_policy(
    source: str | Path | Policy,
    env: Any,
    env_config: Mapping[str, Any] | None,
    wrappers: Sequence[Any] | None = None,
    draws: bool = False,
    teams: bool = False,
) -> tuple[Any, Any]:
    """A policy or a controller, and a new environment for it to play in."""
    policy: Any = None
    own = TrainedIn(None, {}, (), is_trusted=True)
    controller = find_controller(source)
    if isinstance(source, str | Path) and checkpoint.candidates(Path(source).expanduser()):
        config = trusted_config(saved := checkpoint.read(source))
        if "acts" not in saved.state and config.is_policy_gradient:
            _log.info("Its run has not compared greedy play with sampling. Try --explore too.")
        own = TrainedIn(config.env, config.env_config, config.wrappers, is_trusted=True)
        if env is not None:
            find_env(env)  # A misspelt name should not wait for TensorFlow.
        policy = _load(source)
    elif controller is None:
        policy = source if isinstance(source, Policy | TeamPolicy) else _load(source)
        own = policy.trained_in
        if env is None and own.env is not None and not own.is_trusted:
            find_env(own.env, trusted=False)
    if env is None and own.env is None:
        raise ConfigError("This policy does not say which environment it is for: give --env.")
    names = own.env, policy and policy.description.env_name
    is_own = env is None or any(_is_same(env, name) for name in names)
    env = own.env if env is None else env
    env_config = _arguments(plain.with_types(dict(own.env_config)), env_config, is_own, env)
    trusted = wrappers is not None or own.is_trusted
    wrappers = _own_wrappers(own) if wrappers is None else wrappers
    plain.refuse_unsaved({"env": env, "env_config": env_config, "wrappers": wrappers})
    maker = find_wrapped(env, Config().replace(wrappers=wrappers).wrappers, trusted=trusted)
    env_config = drawing(bare(maker), env_config) if draws else env_config
    instance = make_env(maker, EnvContext(env_config))
    try:
        if fault := normalizing_wrapper(instance):
            _log.warning(fault)
        if is_game(instance) or isinstance(policy, TeamPolicy):
            _require_team(policy, instance, teams)
            return policy, instance
        if controller is not None:
            return Controller(controller, Task.of(instance)), instance
        task = policy.description.task
        if not task.log and own.env is None and policy.description.algo in ("dt", "bc"):
            task = Task(task.obs.space, task.action.space, log={"inferred_actions": True})
        if named.needs_fitting(task, task.as_seen_in(instance)):
            instance = named.AsLogged(instance, task)
        task.require_match(task.as_seen_in(instance), str(env))
    except BaseException:
        close_env(instance)
        raise
    return policy, instance


def _arguments(
    own: Mapping[str, Any], given: Mapping[str, Any] | None, is_own_env: bool, env: Any
) -> Mapping[str, Any]:
    """The `env_config` to play with. Leaving out a withheld value would be another task."""
    if not is_own_env and (given is not None or is_instance(env) or not sharing.withheld(own)):
        if lacking := [key for key in own if key not in (given or {})]:
            _log.warning("This is another environment, so it does not get the run's %s.", lacking)
        return given or {}
    filled = sharing.filled(own, given or {})
    if missing := sharing.withheld(filled):
        flags = " ".join(f"--set=env_config.{key}=..." for key in missing)
        raise ConfigError(
            f"This export withholds values of `env_config`. Give them, as in {flags}, or evaluate "
            "its run instead. An export keeps the text of the keys in `shared_keys`."
            + " For an environment that takes none, give env_config={}."
            * (not is_own_env)
        )
    return filled


def _own_wrappers(own: TrainedIn) -> Sequence[Any]:
    if missing := sharing.withheld(own.wrappers):
        raise ConfigError(
            f"This export withholds its wrappers' arguments {', '.join(missing)}. Fill them in, as "
            f"in --set='wrappers={json.dumps(own.wrappers)}', or evaluate its run instead. An "
            "export keeps the text of the keys in `shared_keys`."
        )
    return plain.with_types(own.wrappers)


def _load(source: str | Path) -> Policy | TeamPolicy:
    policies = load_policies(source)
    return TeamPolicy(policies) if policies[0].description.role else policies[0]


def _require_team(policy: Any, env: Any, is_allowed: bool) -> None:
    if not is_allowed:
        raise ConfigError("This command can only play a single agent, and here there are several.")
    if not (is_game(env) and isinstance(policy, TeamPolicy)):
        ours, theirs = ("one agent", "several") if is_game(env) else ("several agents", "one")
        raise ConfigError(f"The policy is for {ours}, and the environment has {theirs}.")
    game = open_game(env)
    for agent in game.possible_agents or ():
        if policy[agent].action_space != (space := game.space("action", agent)):
            raise ConfigError(
                f"The policy's action space is {policy[agent].action_space}, but {agent!r} has "
                f"{space}."
            )


def trusted_config(saved: checkpoint.Checkpoint) -> Config:
    """A checkpoint's config, after importing what it names, which `load_policy` will not."""
    config = plain.from_plain(saved.config)
    for module in config.imports:
        registry.import_module(module)
    resolve_model(config.model)
    return config


def _is_same(env: Any, own: Any) -> bool:
    """`module:Foo-v0` is `Foo-v0`, whatever registers it, but `a:make` is not `b:make`."""
    if isinstance(own, str) and not isinstance(env, str):
        return registry.name_of(env) == own
    if not (isinstance(env, str) and isinstance(own, str)):
        return bool(env == own)
    (module, _, name), (own_module, _, own_name) = env.rpartition(":"), own.rpartition(":")
    rivals = module and own_module and module != own_module and name.replace(".", "").isidentifier()
    return name == own_name and not rivals
