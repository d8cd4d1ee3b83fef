"""Playing whole episodes with a policy, exactly as a client would."""

import contextlib
import json
import logging
import secrets
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrl.analysis import evidence, figures
from tfrl.analysis.video import check_path, drawing, filming
from tfrl.base import registry
from tfrl.base.errors import ConfigError, require_at_least
from tfrl.configs import plain, sharing
from tfrl.configs.common import Config, Constrained
from tfrl.configs.logs import DataSettings
from tfrl.configs.models import resolve_model
from tfrl.envs import named
from tfrl.envs.games import is_game, open_game
from tfrl.envs.making import EnvContext, close_env, find_env, is_instance, make_env
from tfrl.envs.playing import play_one
from tfrl.envs.vetting import normalizing_wrapper
from tfrl.envs.wrapping import bare, find_wrapped
from tfrl.serving.controller import Controller, find_controller
from tfrl.serving.loading import load_policies
from tfrl.serving.policy import Policy, TrainedIn
from tfrl.serving.team import TeamPolicy
from tfrl.specs.episode import summary
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import final_score

_EPISODES, _MAX_STEPS = 100, 100_000
_log = logging.getLogger("tfrl")


def evaluate(
    policy: str | Path | Policy,
    episodes: int = _EPISODES,
    *,
    data: Any = None,
    columns: Mapping[str, Any] | None = None,
    baseline: Any = None,
    constraints: Mapping[str, float] | None = None,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    seed: int | None = None,
    explore: bool | None = None,
    target_return: float | None = None,
    max_steps: int = _MAX_STEPS,
    video: str | Path | None = None,
    out: str | Path | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Scores a policy by playing episodes, or estimates its return from logged ones.

    Args:
      policy: A policy, anything that `load_policy` accepts, or a controller: a function from an
        observation to an action, or its `module:callable`. A run's environment and classes are
        imported, so trust it like a script.
      episodes: The number of episodes to play.
      data: Logged episodes to judge the policy on, instead of playing: a path or an `Episodes`.
      columns: What each column of `data` is. By default, it is as in the policy's own log.
      baseline: Another policy or controller, which plays the same seeds for a paired comparison.
      constraints: The costs to report, with their limits. By default, those of the policy's run.
      env: The environment. By default, it is the one used in training.
      env_config: Changes to the training environment's arguments, or all the arguments of
        another `env`. An export needs the values that it withholds.
      wrappers: Replaces the wrappers used in training, which otherwise apply to `env` too.
      seed: Episode `i` is reset with `seed + i`.
      explore: True samples actions, and False acts greedily. By default, the policy acts in the
        way that its run chose.
      target_return: The return to ask a Decision Transformer for.
      max_steps: Cuts off an episode after this many steps.
      video: A `.gif` or `.mp4` file to record the episodes in.
      out: A picture to draw the estimate from `data` in.
      **reading: The other settings that say how to read `data`, such as `episode_length`.

    Returns:
      A dict with `episodes`, `episode_reward_mean`, `episode_reward_std`, `episode_len_mean` and
        the list `returns`. With several agents, it also has `agent_reward_mean/<agent>`, and with
        constraints `cost_mean/<key>` and `cost_over_share/<key>`. With a
        `baseline`, it has `baseline_reward_mean`, the `difference` from that, and its 95% interval
        from `difference_low` to `difference_high`. With `data`, it instead has the `estimate` of
        an episode's return, its 95% interval from `low` to `high`, the `logged_mean`, the
        `verdict` (`better`, `worse` or `unknown`), `estimators`, `effective_episodes` and
        `warnings`.

    Raises:
      ConfigError: An argument is invalid, or the environment is unknown or has other spaces.
      CheckpointError: The policy cannot be loaded.
      DataError: `data` cannot be read, or does not fit the policy.
    """
    require_at_least(seed=(seed or 0, 0))
    logs = DataSettings().replace(data=data, columns=columns, **reading)
    place = {"env": env, "env_config": env_config, "wrappers": wrappers}
    if data is not None:
        playing = {"baseline": baseline, "constraints": constraints, "video": video, **place}
        playing |= {"episodes": episodes} if episodes != _EPISODES else {}
        playing |= {"max_steps": max_steps} if max_steps != _MAX_STEPS else {}
        for name in (k for k, x in playing.items() if x is not None):
            raise ConfigError(f"`{name}` is for playing episodes, and with `data` none are played.")
        picture = None if out is None else figures.check_path(out)
        result = evidence.on_logs(_judged(policy), logs, seed or 0, explore, target_return)
        if picture:
            evidence.draw(result, picture)
        return result
    for name in (k for k, x in {"columns": columns, "out": out, **reading}.items() if x):
        raise ConfigError(f"`{name}` is for judging a policy on `data`, and there is none.")

    require_at_least(episodes=(episodes, 1 if baseline is None else 2), max_steps=(max_steps, 1))
    video = None if video is None else check_path(Path(video).expanduser())
    with contextlib.ExitStack() as cleanup:
        loaded, instance, own = _open(policy, **place, draws=video is not None, teams=True)
        cleanup.callback(close_env, instance)
        if baseline is not None:
            seed = secrets.randbelow(2**30) if seed is None else seed
            shared = own.wrappers if find_controller(baseline) else wrappers
            other, its_env, its = _open(baseline, *own[:2], shared, teams=True, is_whole=True)
            cleanup.callback(close_env, its_env)
            if list(its.wrappers) != list(own.wrappers):
                _log.warning("Each policy plays behind its own wrappers, and these differ.")
        seeds = [seed if seed is None else seed + i for i in range(episodes)]
        limits = Constrained().replace(constraints=constraints or {}).limits
        if constraints is None and isinstance(loaded, Policy):
            limits = loaded.description.task.limits
        options = {"explore": explore, "target_return": target_return, "limits": limits}
        scores = _play(loaded, instance, seeds, max_steps, video, options)
        if baseline is not None:
            theirs = _play(other, its_env, seeds, max_steps, None, {"limits": limits})
            scores |= _paired(scores["returns"], theirs)
    return scores | ({"constraints": limits} if limits else {})


def _paired(returns: Sequence[float], baseline: Mapping[str, Any]) -> dict[str, float]:
    leads = [own - other for own, other in zip(returns, baseline["returns"], strict=True)]
    mean, low, high = final_score.interval(leads)
    found = {"difference": mean, "difference_low": low, "difference_high": high}
    found |= {f"baseline_{key}": x for key, x in baseline.items() if key.startswith("cost_")}
    return found | {"baseline_reward_mean": baseline["episode_reward_mean"]}


def _judged(source: Any) -> Any:
    """A policy or a rule, to judge on logs."""
    if (rule := find_controller(source)) is not None:
        return rule
    if isinstance(source, str | Path) and checkpoint.candidates(Path(source).expanduser()):
        trusted_config(checkpoint.read(source))
    policy = source if isinstance(source, Policy | TeamPolicy) else _load(source)
    if isinstance(policy, TeamPolicy) or policy.description.role:
        raise ConfigError("`data` can judge only a single agent, and here there are several.")
    return policy


def _play(
    policy: Any, env: Any, seeds: Sequence[Any], max_steps: int, video: Any, options: Any
) -> dict[str, Any]:
    env = open_game(env) if isinstance(policy, TeamPolicy) else env
    with filming(env, video) if video else contextlib.nullcontext(env) as env:
        policy.seed(seeds[0])
        played = [play_one(policy, env, seed, max_steps, **options) for seed in seeds]
    returns, lengths = [e.reward for e in played], [e.length for e in played]
    if max_steps in lengths:
        _log.warning("%d episodes were cut off at %d steps.", lengths.count(max_steps), max_steps)
    return {
        "episodes": len(played),
        "episode_reward_mean": statistics.fmean(returns),
        "episode_reward_std": statistics.pstdev(returns),
        "episode_len_mean": statistics.fmean(lengths),
        "returns": returns,
    } | {key: x for key, x in summary(played).items() if key.startswith(("agent_", "cost_"))}


def open_policy(*arguments: Any, **options: Any) -> tuple[Any, Any]:
    """A policy or a controller, and a new environment for it to play in."""
    return _open(*arguments, **options)[:2]


def _open(
    source: str | Path | Policy,
    env: Any,
    env_config: Mapping[str, Any] | None,
    wrappers: Sequence[Any] | None = None,
    draws: bool = False,
    teams: bool = False,
    is_whole: bool = False,
) -> tuple[Any, Any, TrainedIn]:
    """Also what that environment was made from. If `env_config` `is_whole`, nothing is added to it
    from the policy's run."""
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
    if not is_whole:
        env_config = _arguments(plain.with_types(dict(own.env_config)), env_config, is_own, env)
    trusted = wrappers is not None or own.is_trusted
    wrappers = _own_wrappers(own) if wrappers is None else wrappers
    place = TrainedIn(env, env_config or {}, wrappers, trusted)
    plain.refuse_unsaved({"env": env, "env_config": env_config, "wrappers": wrappers})
    maker = find_wrapped(env, Config().replace(wrappers=wrappers).wrappers, trusted=trusted)
    env_config = drawing(bare(maker), place.env_config) if draws else place.env_config
    instance = make_env(maker, EnvContext(env_config))
    try:
        if fault := normalizing_wrapper(instance):
            _log.warning(fault)
        if is_game(instance) or isinstance(policy, TeamPolicy):
            _require_team(policy, instance, teams)
            return policy, instance, place
        if controller is not None:
            return Controller(controller, Task.of(instance)), instance, place
        task = policy.description.task
        if not task.log and own.env is None and policy.description.algo in ("dt", "bc"):
            task = Task(task.obs.space, task.action.space, log={"inferred_actions": True})
        if named.needs_fitting(task, task.as_seen_in(instance)):
            instance = named.AsLogged(instance, task)
        task.require_match(task.as_seen_in(instance), str(env))
    except BaseException:
        close_env(instance)
        raise
    return policy, instance, place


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
