"""Recording a policy's or a controller's episodes as a Minari data set."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl import files
from tfrl.data.readers import minari_sets
from tfrl.envs.making import close_env
from tfrl.errors import ConfigError
from tfrl.policy.task import Task
from tfrl.spaces import Layout
from tfrl.training.evaluation import open_policy, play


def collect(
    policy: Any,
    out: str | Path,
    episodes: int = 100,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    seed: int | None = None,
    max_steps: int = 100_000,
    **options: Any,
) -> list[float]:
    """Plays as `evaluate` does, writes each episode into `out`, and gives the returns."""
    for name, value, least in ("episodes", episodes, 1), ("seed", seed or 0, 0):
        if value < least:
            raise ConfigError(f"`{name}` must be a whole number from {least} up, not {value!r}.")
    out = Path(out).expanduser()
    minari_sets.require_new(out)
    files.require_writable(out, "out")
    actor, instance = open_policy(policy, env, env_config)
    returns = []

    def recordings(task: Task) -> Iterator[minari_sets.Recording]:
        actor.seed(seed)
        for i in range(episodes):
            own_seed, tap = None if seed is None else seed + i, _Tap(instance, task)
            steps = itertools.islice(play(actor, tap, own_seed, **options), max_steps)
            rewards = np.array([reward for _, reward, _ in steps])
            returns.append(float(rewards.sum()))
            obs, actions = _stack(task.obs, tap.obs), _stack(task.action, tap.actions)
            yield minari_sets.Recording(obs, actions, rewards, tap.terminated, own_seed)

    try:
        task = Task(instance.observation_space, instance.action_space)
        spec = getattr(instance, "spec", None)
        minari_sets.write(out, recordings(task), task.obs.space, task.action.space, spec)
    finally:
        close_env(instance)
    return returns


class _Tap:
    """An environment that keeps a copy of one episode's observations and actions."""

    def __init__(self, env: Any, task: Task) -> None:
        self._env, self._task, self.terminated = env, task, False
        self.obs: list[Any] = []
        self.actions: list[Any] = []

    def reset(self, seed: int | None) -> Any:
        return self._keep(self._env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        self.actions.append([np.array(leaf) for leaf in self._task.action.flatten(action)])
        outcome = self._keep(self._env.step(action))
        self.terminated = bool(outcome[2])
        return outcome

    def _keep(self, outcome: Any) -> Any:
        self.obs.append([np.array(leaf) for leaf in self._task.obs.flatten(outcome[0])])
        return outcome


def _stack(layout: Layout, rows: list[Any]) -> Any:
    columns = zip(layout.fields, zip(*rows, strict=True), strict=True)
    return layout.nest([np.array(column, field.space.dtype) for field, column in columns])
