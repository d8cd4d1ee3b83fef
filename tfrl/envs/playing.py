"""The one loop that plays whole episodes, for evaluating, recording and drawing."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.base.global_random import Stream
from tfrl.envs.games import GameInfo
from tfrl.envs.isolated import Isolated
from tfrl.envs.time_steps import InfoMetrics, as_reward, costs_in, first_observation, with_limits
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.task import Task

# From each running episode's (observation, state, reward) to its (action, next state). The state
# and the reward of a first step are None.
Act = Callable[[Sequence[tuple[Any, Any, Any]]], Sequence[tuple[Any, Any]]]


def play(
    act: Act,
    envs: Sequence[Any],
    seed: int | None,
    max_steps: int,
    info_metrics: Sequence[str] = (),
    limits: Mapping[str, float] = {},
) -> list[EpisodeStats]:
    """One episode in each environment, seeded from `seed` upwards and cut off at `max_steps`."""
    # `act` may draw from the global generators too, as a hand-written controller does.
    with contextlib.nullcontext() if seed is None else Stream(seed, 0):
        return _play(act, [Isolated(env) for env in envs], seed, max_steps, info_metrics, limits)


def _play(
    act: Act,
    envs: Sequence[Isolated],
    seed: int | None,
    max_steps: int,
    info_metrics: Sequence[str],
    limits: Mapping[str, float],
) -> list[EpisodeStats]:
    metrics_from, finished = InfoMetrics(info_metrics), []
    rewards: list[list[float]] = [[] for _ in envs]
    spent = np.zeros((len(envs), len(limits)))
    running: dict[int, tuple[Any, Any, Any]] = {}
    for i, env in enumerate(envs):
        obs = first_observation(env.reset(seed=None if seed is None else seed + i))
        running[i] = copy.deepcopy(obs), None, None  # Environments may share an array.
    while running:
        for i, (action, state) in zip(list(running), act(list(running.values())), strict=True):
            obs, reward, terminated, truncated, info = envs[i].step(action)
            rewards[i].append(as_reward(reward))
            spent[i] += costs_in(info, limits)
            running[i] = copy.deepcopy(obs), state, rewards[i][-1]
            if (ended := terminated or truncated) or len(rewards[i]) == max_steps:
                metrics = metrics_from(info) if ended else {}
                agents = info.returns if isinstance(info, GameInfo) else {}
                total = math.fsum(agents.values() if agents else rewards[i])
                costs = with_limits(spent[i], limits)
                finished.append(EpisodeStats(total, len(rewards[i]), metrics, agents, costs))
                del running[i]
    return finished


def play_one(
    policy: Any,
    env: Any,
    seed: int | None,
    max_steps: int,
    info_metrics: Sequence[str] = (),
    limits: Mapping[str, float] = {},
    **options: Any,
) -> EpisodeStats:
    """Plays through `policy.act`, exactly as a client would."""

    def act(steps: Sequence[tuple[Any, Any, Any]]) -> list[tuple[Any, Any]]:
        return [policy.act(obs, state, reward=reward, **options) for obs, state, reward in steps]

    return play(act, [env], seed, max_steps, info_metrics, limits)[0]


class Recorder:
    """An environment that keeps a copy of one episode's observations, actions and rewards."""

    def __init__(self, env: Any, task: Task) -> None:
        self._env, self._task, self.terminated, self.ended = env, task, False, False
        self.obs: list[list[np.ndarray]] = []
        self.actions: list[list[np.ndarray]] = []
        self.rewards: list[float] = []

    def reset(self, seed: int | None) -> Any:
        return self._keep(self._env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        self.actions.append([np.array(leaf) for leaf in self._task.action.flatten(action)])
        outcome = self._keep(self._env.step(action))
        self.rewards.append(as_reward(outcome[1]))
        self.terminated, self.ended = bool(outcome[2]), bool(outcome[2] or outcome[3])
        return outcome

    def _keep(self, outcome: Any) -> Any:
        self.obs.append([np.array(leaf) for leaf in self._task.obs.flatten(outcome[0])])
        return outcome
