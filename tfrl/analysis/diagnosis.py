"""Why a run does not learn: from its metrics, and from playing its policy."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.analysis import curves, symptoms
from tfrl.analysis.evaluation import open_policy
from tfrl.analysis.progress import Progress, progress_of
from tfrl.analysis.symptoms import Finding
from tfrl.base.errors import CheckpointError, ConfigError, DataError
from tfrl.configs import plain
from tfrl.configs.common import Config
from tfrl.envs.making import close_env
from tfrl.envs.playing import Recorder, play
from tfrl.specs.spaces import Layout
from tfrl.specs.task import Task
from tfrl.storage import checkpoint, migrations
from tfrl.storage.run_directory import CONFIG

NOT_PLAYED = "not_played"
_STEPS, _SECONDS, _LONGEST = 8000, 20.0, 1000  # Of each way of playing, and of an episode.
_LEAST_STEPS, _MOST_NUMBERS = 500, 256  # For predicting what follows.
_RANDOM = 0.25  # The share of random actions then, or the observation would give the action away.
_log = logging.getLogger("tfrl")


def diagnose(run_dir: str | Path, **where: Any) -> list[Finding]:
    """The gravest first. It imports the run's environment and classes, as `evaluate` does.

    `where` may hold `env`, `env_config` and `wrappers`, as for `evaluate`.
    """
    runs = curves.read_runs([run_dir])
    if len(runs) > 1:
        raise ConfigError(f"{run_dir} holds {len(runs)} runs. Name one, such as {runs[0].path}.")
    if not (run := runs[0]).results:
        raise DataError(f"{run.path} has no results yet.")
    config = plain.from_plain(migrations.read_config(run.path / CONFIG))
    progress, played, is_constant, continuous = progress_of(run), list[Any](), False, 0
    unplayed = None
    try:
        saved = checkpoint.read(run.path)
        continuous = sum(field.size for field in saved.task.continuous)
        if saved.team:
            raise ConfigError("Only a single agent can be played here, and this run has several.")
        played, is_constant = _from_playing(run.path, where, config, progress)
    except (ConfigError, CheckpointError) as error:
        if any(value is not None for value in where.values()):
            raise
        evidence = (
            "The policy was not played, so its actions and its need of a memory are unchecked."
        )
        unplayed = Finding(NOT_PLAYED, evidence, str(error))
    facts = run, config, progress
    found = [
        symptoms.no_reward(*facts),
        symptoms.updates_too_large(*facts),
        symptoms.updates_too_small(*facts),
        *played,
        symptoms.entropy_collapsed(*facts, continuous, is_constant),
        symptoms.value_explains_nothing(*facts),
        symptoms.slow_environment(*facts),
        unplayed,
    ]
    return [finding for finding in found if finding]


def _from_playing(
    path: Path, where: Mapping[str, Any], config: Config, progress: Progress
) -> tuple[list[Any], bool]:
    """Findings, and whether the policy has one action for everything that it sees."""
    policy, env = open_policy(
        path, where.get("env"), where.get("env_config"), where.get("wrappers")
    )
    task = policy.description.task
    try:
        is_small = task.obs.width <= _MOST_NUMBERS
        own = _play(policy, env, steps=_STEPS // 2 if is_small else _LEAST_STEPS)
        actions = np.concatenate([_vectors(task.action, x.actions) for x in own])
        seen = {b"".join(map(np.ndarray.tobytes, row)) for x in own[:10] for row in x.obs[:50]}
        is_constant = (
            not task.continuous and (actions == actions.mean(0).round()).all(1).mean() > 0.99
        )
        found = [_at_bounds(task, own, progress)]
        if not is_small:
            _log.warning("The observation is too large to test whether it needs a memory.")
        elif not config.model.has_memory and config.algo != "dt":
            found.append(_needs_memory(task, _play(policy, env, randomly=_RANDOM)))
        elif config.algo != "dt":
            wiped = _play(policy, env, steps=_STEPS // 2, forgets=True)
            if not _is_worse(wiped, own):
                found.append(
                    _idle_memory(task, config, _play(policy, env, randomly=_RANDOM), own, wiped)
                )
    finally:
        close_env(env)
    return found, bool(is_constant and len(seen) > 1)


def _play(
    policy: Any, env: Any, steps: int = _STEPS, randomly: float = 0, forgets: bool = False
) -> list[Recorder]:
    """As in training. With `forgets`, the memory is put back at every step to that of another
    episode's same step, which keeps its inputs usual, and leaves it nothing to know."""
    task, random = policy.description.task, np.random.default_rng(0)
    space, until = task.action.space, time.monotonic() + _SECONDS
    episodes: list[Recorder] = []
    states: list[list[Any]] = []
    policy.seed(0)
    space.seed(0)

    def act(rows: Sequence[tuple[Any, Any, Any]]) -> list[tuple[Any, Any]]:
        (obs, state, reward), step = rows[0], len(states[-1])
        action, after = policy.act(obs, state, reward=reward, explore=True)
        states[-1].append(after)
        if forgets and state is not None:
            other = states[max(len(states) - 2, 0)]
            state = other[min(step - 1, len(other) - 1)] if len(states) > 1 else None
            action = policy.act(obs, state, reward=reward, explore=True)[0]
        return [
            (
                space.sample() if not task.mask_fields and random.random() < randomly else action,
                after,
            )
        ]

    while sum(len(x.rewards) for x in episodes) < steps and time.monotonic() < until:
        episodes.append(Recorder(env, task))
        states.append([])
        play(act, [episodes[-1]], len(episodes), _LONGEST)
    return episodes


def _vectors(layout: Layout, rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """`[N, width]`, with discrete values one-hot."""
    parts = []
    for field, leaves in zip(layout.fields, zip(*rows, strict=True), strict=True):
        values = (np.array(leaves, float) - field.starts).reshape(len(rows), -1)
        if field.is_discrete and not field.is_binary:
            counts = enumerate(field.counts.ravel())
            values = np.concatenate([values[:, [i]] == np.arange(n) for i, n in counts], 1)
        parts.append(values)
    return np.concatenate(parts, 1, dtype=float)


def _returns(episodes: Sequence[Recorder]) -> np.ndarray:
    return np.array([sum(episode.rewards) for episode in episodes])


def _is_worse(some: Sequence[Recorder], others: Sequence[Recorder]) -> bool:
    a, b = _returns(some), _returns(others)
    return b.mean() - a.mean() > 2.5 * np.sqrt(a.var() / len(a) + b.var() / len(b))


def _at_bounds(task: Task, episodes: Sequence[Recorder], progress: Progress) -> Finding | None:
    """Switching between the two bounds may well be best, so it counts only if nothing is gained."""
    for i, field in enumerate(task.action.fields):
        if field.is_discrete:
            continue
        actions = np.array([row[i] for episode in episodes for row in episode.actions])
        margin = 0.01 * (field.space.high.astype(float) - field.space.low)
        low, high = actions <= field.space.low + margin, actions >= field.space.high - margin
        is_poor = progress.is_stalled or progress.has_fallen
        share = (low | high).mean() if is_poor else np.maximum(low.mean(0), high.mean(0)).mean()
        if np.isfinite(margin).all() and share > 0.9:
            return Finding(
                "actions_at_bounds",
                f"{share:.0%} of the values of {field.label} are at a bound of {field.space}.",
                "Check that the bounds allow what the task needs, and that the reward does not "
                "simply grow with the action. Otherwise lower `lr`.",
            )
    return None


def _hidden(task: Task, episodes: Sequence[Recorder]) -> tuple[str, bool] | None:
    """The evidence that the past matters, and whether it takes more than the last few steps."""
    if sum(len(x.rewards) for x in episodes) < _LEAST_STEPS:
        _log.warning("The environment is too slow to test whether it needs a memory.")
        return None
    from tfrl.analysis import predicting  # It needs TensorFlow.

    errors = predicting.errors(
        [
            predicting.Steps(
                _vectors(task.obs, x.obs), _vectors(task.action, x.actions), np.array(x.rewards)
            )
            for x in episodes
        ]
    )
    with_past = np.minimum(errors.recent, errors.whole)
    gains = np.where(with_past < 0.35 * errors.present, errors.present - with_past, 0)
    _log.debug("%s", np.round(errors, 2).tolist())
    # A timetable makes one element predictable, and that alone is no reason to remember.
    if gains[0] < 0.2 and (gains[1:] > 0.2).mean() < 0.3:
        return None
    i = 0 if gains[0] >= 0.2 else int(gains.argmax())
    what = "the reward" if i == 0 else f"how element {i - 1} of the observation changes"
    evidence = (
        f"The observation and the action explain {max(1 - errors.present[i], 0):.0%} of {what}, "
        f"and with the episode's history {1 - with_past[i]:.0%}."
    )
    return evidence, errors.whole[i] < 0.5 * errors.recent[i] and errors.recent[i] > 0.2


def _needs_memory(task: Task, episodes: Sequence[Recorder]) -> Finding | None:
    if not (hidden := _hidden(task, episodes)):
        return None
    advice = f"Try --model={'lru' if hidden[1] else 'gru'}."
    return Finding("needs_memory", f"{hidden[0]} This model has no memory.", advice)


def _idle_memory(
    task: Task,
    config: Config,
    episodes: Sequence[Recorder],
    own: Sequence[Recorder],
    wiped: Sequence[Recorder],
) -> Finding | None:
    if not (hidden := _hidden(task, episodes)):
        return None
    evidence = (
        f"{hidden[0]} Yet wiping the memory at every step hardly changes the return: "
        f"{_returns(wiped).mean():.4g} against {_returns(own).mean():.4g}."
    )
    model, length = config.model, int(np.median([len(x.rewards) for x in own]))
    key, reach = "rollout_fragment_length", config.sequence_length
    if model.reach:
        key, reach = f"model.{model.window}", model.reach
    if hidden[1] and length > reach + 1:
        evidence += f" It learns over {reach} steps, and an episode has {length}."
        return Finding(
            "memory_too_short", evidence, f"Try --set={key}={length + 1}, or --model=lru."
        )
    return Finding("memory_unused", evidence, "Train for longer, or try --algo=ppo --model=lru.")
