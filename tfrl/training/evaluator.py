"""Plays whole episodes with the weights being trained, in environments of its own if it can."""

import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import VectorEnv

from tfrl.base.errors import ConfigError
from tfrl.envs.batch import EnvBatch, LoopBatch, VectorBatch
from tfrl.envs.games import open_game
from tfrl.envs.making import EnvContext, EnvMaker, close_env, innermost, make_env
from tfrl.envs.playing import play_one
from tfrl.envs.processes import ParallelBatch, Process, share_out
from tfrl.envs.time_steps import with_limits
from tfrl.specs import profile
from tfrl.specs.episode import EpisodeStats, summary
from tfrl.specs.task import Task

if TYPE_CHECKING:
    from tfrl.rollout.workers import Workers  # It loads TensorFlow.

SCORE = "evaluation/episode_reward_mean"
SAMPLED_SCORE = "evaluation/sampled_reward_mean"


class Evaluator:
    """Episode i of a run depends on its seed alone, wherever its environment is stepped."""

    def __init__(
        self,
        policy: Any,
        seed: int | None,
        workers: "Workers | None",
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._policy, self._seed, self._workers, self._cleanup = policy, seed, workers, cleanup
        self._envs: list[Any] = []  # With none, it borrows the one that is being trained in.
        self._processes: list[Process] = []
        self._in_graph: Any = None  # Many copies of a graph environment, in one batch.
        # If it is set, by whether they were sampled: each episode's observations.
        self.seen: dict[bool, list[Any]] | None = None

    def open(
        self, maker: EnvMaker, contexts: Sequence[EnvContext], may_borrow: bool, processes: int = 1
    ) -> None:
        """Makes an environment for each context: one is enough, if the simulator allows no more."""
        trained = [innermost(env) for env in self._trained()]
        try:
            first = make_env(maker, contexts[0], self._seed)
        except Exception:
            if may_borrow and trained:
                return
            raise
        self._in_graph = _in_graph(first, len(contexts), self._policy.description.task)
        if not self._in_graph and any(
            innermost(getattr(first, "vector", first)) is env for env in trained
        ):
            if may_borrow:
                return
            raise ConfigError(
                "Evaluation needs an environment of its own, but got the one that is being trained "
                "in. Make a new one in each call."
            )
        self._keep(first)
        self._require_fit(first)
        if not (self._in_graph or isinstance(getattr(first, "vector", None), VectorEnv)):
            self._open_more(maker, contexts, processes)

    @property
    def time_limit(self) -> int:
        """0 if the environment declares none."""
        env = (self._envs or self._trained())[0]
        return getattr(getattr(env, "spec", None), "max_episode_steps", None) or 0

    def _trained(self) -> list[Any]:
        return self._workers.local_envs() if self._workers else []

    def _open_more(self, maker: EnvMaker, contexts: Sequence[EnvContext], processes: int) -> None:
        own = len(contexts)
        if self._workers:
            config = self._workers.config
            own, self._processes = share_out(maker, contexts, processes, config, self._cleanup)
        with contextlib.suppress(Exception):
            for context in contexts[1:own]:
                env = make_env(maker, context, self._seed)
                if innermost(env) is innermost(self._envs[0]):
                    break
                self._keep(env)

    def _keep(self, env: Any) -> None:
        self._envs.append(env)
        self._cleanup.callback(close_env, env)

    def _require_fit(self, env: Any) -> None:
        task = self._policy.description.task
        task.require_match(task.as_seen_in(env), "the one with `evaluation_env_config`")

    def run(
        self, count: int, seed: int, explore: bool, max_steps: int, info_metrics: Sequence[str] = ()
    ) -> list[EpisodeStats]:
        """Episodes with the seeds from `seed` upwards, in that order, cut off at `max_steps`.

        A vector steps all of its environments, so it may give more than `count`.
        """

        def play(*borrowed: Any) -> list[EpisodeStats]:
            played: list[EpisodeStats] = []
            while (left := count - len(played)) > 0:
                envs, first = borrowed or self._envs, seed + len(played)
                played += self._round(envs, left, first, explore, max_steps, info_metrics)
            return played

        borrows = count and not self._envs
        return self._workers.lend_env(play) if borrows and self._workers else play()

    def _round(
        self,
        envs: Sequence[Any],
        most: int,
        seed: int,
        explore: bool,
        max_steps: int,
        metrics: Sequence[str],
    ) -> list[EpisodeStats]:
        """One episode in each environment, or in `most` of them."""
        rows, size = self._begin(envs, most, seed, metrics)
        count = rows.size if isinstance(rows, VectorBatch) else min(rows.size, most)
        about, running = self._policy.description, list(range(count))
        ended: dict[int, EpisodeStats] = {}
        inputs = {name: np.full(size, x, np.float32) for name, x in about.extra_inputs.items()}
        inputs["state"], returns = (
            np.zeros((size, about.state_size), np.float32),
            np.zeros(rows.size),
        )
        spent, limits = np.zeros_like(rows.costs), about.task.limits
        padded, random = np.arange(size) % rows.size, np.random.default_rng([seed, 1])
        steps: list[list[np.ndarray]] = []
        for _ in range(max_steps):
            if self.seen:
                steps.append([np.array(x[:count]) for x in profile.followed(about.task, rows.obs)])
            for field, leaf in zip(about.task.obs.fields, rows.obs, strict=True):
                inputs[field.name] = leaf[padded]
            inputs["reward"] = rows.reward[padded].astype(np.float32)
            inputs["is_first"] = rows.is_first[padded]
            if explore:
                inputs["noise"] = random.random((size, about.noise_size), np.float32)
            outputs = self._policy.run("sample" if explore else "serving_default", inputs)
            inputs["state"] = outputs["next_state"]
            moving = range(rows.size) if isinstance(rows, VectorBatch) else running
            rows.step([outputs[x.name][: rows.size] for x in about.task.action.fields], moving)
            returns += rows.reward
            spent += rows.costs
            if episodes := rows.take_episodes():
                ended = (
                    dict(zip((i for i in moving if rows.is_last[i]), episodes, strict=True)) | ended
                )
                if not (running := [i for i in running if i not in ended]):
                    break
        for i in running:
            costs = with_limits(spent[i], limits)
            ended[i] = EpisodeStats(float(returns[i]), max_steps, {}, costs=costs)
        if self.seen:
            parts = [np.stack(x, 1) for x in zip(*steps, strict=True)]
            self.seen[explore] += [[x[i, : ended[i].length] for x in parts] for i in range(count)]
        return [ended[i] for i in range(count)]

    def _begin(
        self, envs: Sequence[Any], most: int, seed: int, metrics: Sequence[str]
    ) -> tuple[EnvBatch, int]:
        """The first rows, and the size of the policy's batch: always the same, to compile once."""
        task, first = self._policy.description.task, getattr(envs[0], "vector", envs[0])
        rows: EnvBatch
        if isinstance(first, VectorEnv):
            rows = VectorBatch(first, task, seed, metrics)
        elif self._in_graph:
            rows = self._in_graph.begin(seed)
        elif self._processes:
            rows = ParallelBatch(envs, self._processes, task, seed, metrics)
        else:
            return LoopBatch(envs[:most], task, seed, metrics), len(envs)
        return rows, rows.size


class TeamEvaluator(Evaluator):
    """Plays one game at a time."""

    def _open_more(self, *args: Any) -> None:
        pass

    def _require_fit(self, env: Any) -> None:
        pass

    def _round(
        self,
        envs: Sequence[Any],
        most: int,
        seed: int,
        explore: bool,
        max_steps: int,
        metrics: Sequence[str],
    ) -> list[EpisodeStats]:
        self._policy.seed(seed)
        return [
            play_one(self._policy, open_game(envs[0]), seed, max_steps, metrics, explore=explore)
        ]


def _in_graph(env: Any, size: int, task: Task) -> Any:
    from tfrl.envs import graph, graph_batch  # They load TensorFlow.

    if isinstance(getattr(env, "unwrapped", None), graph.GraphEnv):
        with contextlib.suppress(ConfigError):  # It has wrappers that only Python can run.
            return graph_batch.GraphBatch(graph.unwrap(env), size, task)
    return None


def side_by_side(episodes: int, most: int) -> int:
    """How many environments play so many episodes in the fewest rounds, with none to spare."""
    return math.ceil(episodes / math.ceil(episodes / most))


def scores(episodes: Sequence[EpisodeStats]) -> dict[str, float]:
    """One evaluation, under its keys in a result."""
    spread = {"episode_reward_std": statistics.pstdev(episode.reward for episode in episodes)}
    return {f"evaluation/{key}": x for key, x in (summary(episodes) | spread).items()}
