"""A result with RLlib's keys, old and new, beside tfrl's."""

import math
import os
import socket
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tfrl.specs.episode import EpisodeStats
from tfrl.specs.roles import Role, role_of

POLICY = "default_policy"
# RLlib's name for a learner's metric -> tfrl's. The others keep their names.
_LEARNER = {
    "default_optimizer_learning_rate": "lr",
    "cur_lr": "lr",
    "total_loss": "loss",
    "cur_kl_coeff": "kl_coeff",
    "curr_kl_coeff": "kl_coeff",
    "mean_kl_loss": "kl",
    "curr_entropy_coeff": "entropy_coeff",
    "grad_gnorm": "grad_norm",
    "policy_entropy": "entropy",
    "vf_explained_var": "explained_variance",
    "mean_td_error": "td_error",
}
_STEP_COUNTS = (
    "agent_timesteps_total",
    "num_agent_steps_sampled",
    "num_env_steps_sampled",
    "num_env_steps_sampled_lifetime",
    "num_steps_sampled",
)


TRAINED = ("num_env_steps_trained", "num_agent_steps_trained", "num_env_steps_trained_lifetime")
_SECTIONS = ("sampler_results/", "env_runners/", "env_runner_results/", "info/", "counters/")
_LEARNER_SECTIONS = (
    f"learner/{POLICY}/learner_stats/",
    f"learner/{POLICY}/",
    f"learners/{POLICY}/",
)
_FLAT = dict.fromkeys((*_STEP_COUNTS, "timesteps_since_restore"), "timesteps_total") | {
    "num_episodes_lifetime": "episodes_total",
    "iterations_since_restore": "training_iteration",
    "time_since_restore": "time_total_s",
    "num_env_steps_sampled_this_iter": "timesteps_this_iter",
}


def flat_key(path: str) -> str:
    """The key of tfrl's flat result that a path into RLlib's, with slashes, stands for."""
    if path.startswith("evaluation/"):
        return "evaluation/" + flat_key(path.removeprefix("evaluation/"))
    for section in _SECTIONS:
        path = path.removeprefix(section)
    for section in _LEARNER_SECTIONS:
        if path.startswith(section):
            name = path.removeprefix(section)
            return f"learner/{_LEARNER.get(name, name)}"
    if path.startswith("custom_metrics/"):
        return path.removesuffix("_mean")
    return _FLAT.get(path, path.replace("episode_return_", "episode_reward_"))


def with_rllib_keys(
    result: Mapping[str, Any],
    start: Mapping[str, Any],
    before: Mapping[str, Any],
    episodes: Sequence[EpisodeStats],
    trained: int,
    roles: Sequence[Role] = (),
) -> dict[str, Any]:
    """`start` and `before` hold the totals at the last restore, and at the iteration's start.

    `episodes` is the recent window, and `trained` counts the steps that were learned from.
    """
    steps = dict.fromkeys(_STEP_COUNTS, result["timesteps_total"]) | dict.fromkeys(TRAINED, trained)
    sampler = (
        episode_keys(episodes)
        | _agent_keys(episodes, roles)
        | {
            "episodes_this_iter": result["episodes_total"] - before["episodes"],
            "num_episodes_lifetime": result["episodes_total"],
        }
    )
    names = [role.name for role in roles] or [POLICY]
    learners = {x: _group(result, f"learner/{x}/" if names[1:] else "learner/") for x in names}
    for each in learners.values():
        each |= {theirs: each[ours] for theirs, ours in _LEARNER.items() if ours in each}
    with_stats = {name: x | {"learner_stats": dict(x)} for name, x in learners.items()}
    sampled = result["timesteps_total"] - before["timesteps"]
    nested = {
        "done": False,
        "date": time.strftime("%Y-%m-%d_%H-%M-%S"),
        "timestamp": int(time.time()),
        "pid": os.getpid(),
        "hostname": socket.gethostname(),
        "iterations_since_restore": result["training_iteration"] - start["iterations"],
        "timesteps_since_restore": result["timesteps_total"] - start["timesteps"],
        "time_since_restore": result["time_total_s"] - start["seconds"],
        "timesteps_this_iter": sampled,
        "num_env_steps_sampled_this_iter": sampled,
        "counters": dict(steps),
        "time_this_iter_s": result["time_total_s"] - before["seconds"],
        "sampler_results": dict(sampler),
        "env_runners": sampler | steps,
        "learners": learners,
        "info": steps | {"learner": with_stats},
    }
    if scores := _group(result, "evaluation/"):
        nested["evaluation"] = evaluation_keys(scores)
    return {**sampler, **steps, **result, **nested}


def episode_keys(episodes: Sequence[EpisodeStats]) -> dict[str, Any]:
    returns, lengths = [e.reward for e in episodes], [e.length for e in episodes]
    custom: dict[str, float] = {}
    for name in sorted({name for episode in episodes for name in episode.metrics}):
        custom |= _spread(name, [e.metrics[name] for e in episodes if name in e.metrics])
    return {
        **_spread("episode_reward", returns),
        **_spread("episode_return", returns),
        **_spread("episode_len", lengths),
        "custom_metrics": custom,
        **{f"policy_reward_{kind}": {} for kind in ("mean", "min", "max")},  # For several agents.
        "hist_stats": {"episode_reward": returns, "episode_lengths": lengths},
    }


def _agent_keys(episodes: Sequence[EpisodeStats], roles: Sequence[Role]) -> dict[str, Any]:
    if not roles:
        return {}
    pairs = [pair for episode in episodes for pair in episode.agents.items()]
    of_agents: dict[str, list[float]] = {}
    of_policies: dict[str, list[float]] = {}
    for agent, total in pairs:
        of_agents.setdefault(agent, []).append(total)
        of_policies.setdefault(role_of(agent, roles).name, []).append(total)
    keys = {
        f"policy_reward_{kind}": {name: reduce(xs) for name, xs in of_policies.items()}  # type: ignore[operator]
        for kind, reduce in {"mean": statistics.fmean, "min": min, "max": max}.items()
    }
    return keys | {
        "module_episode_returns_mean": dict(keys["policy_reward_mean"]),
        "agent_episode_returns_mean": {k: statistics.fmean(xs) for k, xs in of_agents.items()},
    }


def evaluation_keys(scores: Mapping[str, Any]) -> dict[str, Any]:
    scores = dict(scores)
    if "returns" in scores:
        scores |= _spread("episode_reward", scores["returns"])
        scores["hist_stats"] = {"episode_reward": scores["returns"]}
    scores |= {f"episode_return_{k}": x for k, x in _group(scores, "episode_reward_").items()}
    scores["custom_metrics"] = {
        f"{k}_mean": x for k, x in _group(scores, "custom_metrics/").items()
    }
    return scores | {"sampler_results": dict(scores), "env_runners": dict(scores)}


def _group(result: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in result.items() if key.startswith(prefix)}


def _spread(name: str, values: Sequence[float]) -> dict[str, float]:
    values = values or [math.nan]
    figures = {"mean": statistics.fmean(values), "min": min(values), "max": max(values)}
    return {f"{name}_{kind}": figure for kind, figure in figures.items()}
