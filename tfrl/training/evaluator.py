"""Evaluation during training: episodes played side by side in the driver."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfrl.envs.making import close_env, innermost
from tfrl.envs.playing import play
from tfrl.serving.policy import Policy
from tfrl.specs.episode import EpisodeStats, summary

SCORE = "evaluation/episode_reward_mean"
SAMPLED_SCORE = "evaluation/sampled_reward_mean"


class Evaluator:
    def __init__(self, policy: Policy, episodes: int) -> None:
        self._policy, self._episodes = policy, episodes
        self.envs: list[Any] = []

    def open(
        self, make_env: Callable[[int], Any], most: int, cleanup: contextlib.ExitStack
    ) -> None:
        """Makes up to `most` environments: one is enough, if the simulator allows no more."""
        for i in range(math.ceil(self._episodes / math.ceil(self._episodes / most))):
            try:
                env = make_env(i)
            except Exception:
                if not self.envs:
                    raise
                break
            if self.envs and innermost(env) is innermost(self.envs[0]):
                break
            self.envs.append(env)
            cleanup.callback(close_env, env)
        task = self._policy.description.task
        task.require_match(task.as_seen_in(self.envs[0]), "the one with `evaluation_env_config`")

    def run(
        self, seed: int, max_steps: int, info_metrics: Sequence[str] = (), explore: bool = False
    ) -> list[EpisodeStats]:
        played: list[EpisodeStats] = []
        act = functools.partial(self._act, np.random.default_rng(seed) if explore else None)
        while left := self._episodes - len(played):
            envs = self.envs[:left]
            played += play(act, envs, seed + len(played), max_steps, info_metrics)
        return played

    def _act(self, random: Any, running: Sequence[tuple[Any, Any, Any]]) -> list[tuple[Any, Any]]:
        """One call for all. Its size never changes, so it is compiled once."""
        about, task = self._policy.description, self._policy.description.task
        rows = [*running, *[running[0]] * (len(self.envs) - len(running))]
        obs, states, rewards = zip(*rows, strict=True)
        leaves = [np.stack(column) for column in zip(*map(task.obs.flatten, obs), strict=True)]
        task.check(leaves)
        inputs = {name: np.full(len(rows), x, np.float32) for name, x in about.extra_inputs.items()}
        inputs |= {field.name: leaf for field, leaf in zip(task.obs.fields, leaves, strict=True)}
        empty = np.zeros(about.state_size, np.float32)
        inputs["state"] = np.stack([empty if state is None else state for state in states])
        inputs["is_first"] = np.array([state is None for state in states])
        inputs["reward"] = np.array([reward or 0 for reward in rewards], np.float32)
        if random:
            inputs["noise"] = random.random((len(rows), about.noise_size), np.float32)
        outputs = self._policy.run("sample" if random else "serving_default", inputs)
        actions = zip(*(outputs[field.name] for field in task.action.fields), strict=True)
        pairs = zip(map(task.action.member, actions), outputs["next_state"], strict=True)
        return list(pairs)[: len(running)]


def scores(episodes: Sequence[EpisodeStats]) -> dict[str, float]:
    """One evaluation, under its keys in a result."""
    spread = {"episode_reward_std": statistics.pstdev(episode.reward for episode in episodes)}
    return {f"evaluation/{key}": x for key, x in (summary(episodes) | spread).items()}
