"""A run's policies, their sources and its loop, as one object that trains, saves and exports."""

import contextlib
import functools
import logging
import math
import pkgutil
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from tfrl.base.errors import ConfigError, Error
from tfrl.configs.common import Config, OfflineConfig, OnlineConfig
from tfrl.configs.plain import to_plain
from tfrl.configs.resolve import Resolved
from tfrl.datasets.episodes import Episodes
from tfrl.envs.making import EnvContext
from tfrl.ops import weights
from tfrl.serving import origin
from tfrl.serving.export import export_network, export_team
from tfrl.serving.live import live_policy
from tfrl.serving.policy import Policy
from tfrl.serving.team import TeamPolicy
from tfrl.specs.description import Acts, stored_acts
from tfrl.specs.episode import EpisodeStats, keeps_limits
from tfrl.specs.stats import RunStats
from tfrl.storage import checkpoint
from tfrl.training import final_score, held_out, steady_inputs
from tfrl.training.averaging import Average
from tfrl.training.best import ESTIMATED, Best, env_print
from tfrl.training.evaluator import (
    SAMPLED_SCORE,
    SCORE,
    Evaluator,
    TeamEvaluator,
    scores,
    side_by_side,
)
from tfrl.training.loops import AsyncLoop, SyncLoop
from tfrl.training.policies import Policies
from tfrl.training.seen_inputs import SeenInputs
from tfrl.training.signals import OutOfTime

_TEAM_STEP_COST = 4  # Of an evaluation's step, in training's: its agents act one call at a time.
_JUDGED_EPISODES = 20
_log = logging.getLogger("tfrl")


class Algorithm:
    """An algorithm in training, from `config.build()` or `tfrl.restore`.

    Use it in a `with` block, which calls `stop()` at its end.
    """

    def __init__(
        self,
        run: Resolved,
        saved: checkpoint.Checkpoint | None,
        *,
        env: Any,
        env_processes: int,
        data: Episodes | None,
    ) -> None:
        self.config, self.team, state = run.config, run.team, saved.state if saved else {}
        self._env, self._env_processes, self._data = env, env_processes, data
        self.stats = RunStats(self.config.metrics_window, state.get("tally"))
        self.policies = policies = Policies(run)
        if saved:
            with saved.fitting(to_plain(self.config)):
                policies.restore(saved)
        self.average = None
        if self.config.is_policy_gradient or self.config.limits:
            self.average = Average(policies.weights, saved.arrays("average") if saved else {})
            if state.get("has_new_task"):
                self.average.marked.clear()
        self._explore()
        kind = pkgutil.resolve_name(self.config.source_class)
        sources = {
            policy.name: kind(run, policy, policies.learners[policy.name], self.stats, data)
            for policy in policies.each
            if policy.is_trained
        }
        self._cleanup = contextlib.ExitStack()
        loop = AsyncLoop if kind.is_threaded else SyncLoop
        actors = {name: learner.network for name, learner in policies.learners.items()}
        known = {} if state.get("has_new_task") else state.get("inputs", {})
        self.inputs = SeenInputs(actors, known, None if self.config.online else data)
        self.loop = loop(self.config, policies, sources, self.stats, self.inputs, self._cleanup)
        self.run_name: str | None = None
        self.lock, self.source = self.loop.lock, self.loop.first
        # In a team, these are the first policy's.
        self.learner = policies.learners[run.policies[0].name]
        self.network = self.learner.network
        self._began: float | None = None
        self._stopped, self._learned = False, 0.0
        self._latest: dict[str, float] = {}
        self._scores: dict[str, float] = {}  # Of the weights at the last result, if there is one.
        self._estimated: tuple[int, dict[str, float]] = -1, {}  # After so many updates.
        self.best: Best | None = None
        self.is_evaluating = False
        self._is_kept = True  # Whether the last evaluation was within the limits.
        self._judged: int = state.get("judged", self.stats.episodes)
        self._least: dict[str, float] = dict(state.get("least_costs", {}))
        self.confirming: dict[str, int] = dict(state.get("confirming", {}))  # See `Ending`.
        self.has_new_task: bool = state.get("has_new_task", False)  # Since its checkpoint.
        # The `final/` keys of these weights. None while a score is still owed to them.
        self.final: dict[str, float] | None = None if self.has_new_task else state.get("final", {})
        self._acts: Acts | None = None  # Until it has been measured.
        if saved and "acts" in state:
            self.set_acts(stored_acts(state, saved.path))
        if self.config.limits and not self.final:  # Only sampled play is steered to the limits.
            self.set_acts("sampled")
        try:
            self.loop.open(env, env_processes, state.get("plan", {}))
            self.workers = self.loop.workers
            if saved:
                self.loop.load_arrays(saved.arrays("plan"), state["plan"])
            self._evaluator = self._make_evaluator()
            self._held_out = self._make_held_out()
        except BaseException:
            self.stop()
            raise

    def _explore(self) -> None:
        for actor in self.policies.actors.values():
            actor.explore(self.config.epsilon_at(self.stats.timesteps, 0))

    def train(self) -> dict[str, float]:
        """Runs one iteration of sampling and learning.

        Returns:
          The result, a flat dict of numbers.

        Raises:
          DataError: The environment returned an invalid value, such as NaN.
          WorkerError: An environment raised an exception, or the workers could not be replaced.
          Error: The algorithm has been stopped.
        """
        if self._stopped:
            raise Error("This algorithm has been stopped; build or restore another.")
        config, stats = self.config, self.stats
        if self._began is None:
            self.loop.wait_until_ready()
            self._began = time.monotonic() - stats.seconds
        steps = stats.timesteps + config.timesteps_per_iteration
        until = time.monotonic() + config.min_iter_time_s
        self.use_average(False)
        if config.limits and self.final:
            self.set_acts("sampled")
        self.loop.mid_iteration, self.final = True, None
        self._latest |= self.loop.step()
        while stats.timesteps < steps or time.monotonic() < until:
            self._latest |= self.loop.step()
        self._explore()
        if self._evaluator and config.offline:
            self._latest |= self._evaluate_offline(self._evaluator, config.offline)
        result = self.end_iteration()
        self.loop.mid_iteration = False
        return self._scored(result | self._follow_costs(result))

    def _follow_costs(self, result: Mapping[str, float]) -> dict[str, float]:
        """The least mean of each cost so far."""
        stats, count = self.stats, self.stats.episodes - self._judged
        if self.config.limits and count >= min(_JUDGED_EPISODES, self.config.metrics_window):
            self._judged = stats.episodes
            is_kept = keeps_limits(stats.recent) and keeps_limits(list(stats.recent)[-count:], 1)
            if self.average and is_kept:
                self.average.mark(stats.timesteps)
            for key in self.config.limits:
                cost = result[f"cost_mean/{key}"]
                self._least[key] = min(self._least.get(key, cost), cost)
        return {f"cost_least/{key}": x for key, x in self._least.items()}

    def use_average(self, is_wanted: bool) -> None:
        """Puts the mean of the last policies in the place of the newest, or the newest back."""
        with self.lock:
            if self.average and self.average.use(is_wanted):
                self._scores = {}
                self.loop.weights_changed()

    def seconds(self) -> float:
        """The run's `time_total_s`, now."""
        return self.stats.seconds if self._began is None else time.monotonic() - self._began

    def end_iteration(self) -> dict[str, float]:
        """The result so far, also of an iteration that was cut short."""
        config, stats = self.config, self.stats
        seconds, spent = self.seconds(), stats.spent
        spent["learn"], self._learned = self.policies.seconds - self._learned, self.policies.seconds
        own_sampling = 0 if config.workers else spent["env"] + spent["act"]
        spent["wait"] = max(seconds - stats.seconds - spent["learn"] - own_sampling, 0.0)
        result = stats.result(seconds) | self.loop.status()
        if self.average:
            with self.lock:
                self.average.add(stats.iterations)
        # Until replay has filled there is no update to take the rate from.
        result["learner/lr"] = float(self.learner.settings(stats.timesteps)["lr"])
        return result | self._latest

    def _make_evaluator(self) -> Evaluator | None:
        online, offline = self.config.online, self.config.offline
        if offline and offline.plays_episodes:
            episodes, most, changes = offline.evaluation_episodes, offline.evaluation_episodes, {}
        elif online and online.evaluation_interval:
            # No more at once than a worker holds: a simulator may be large.
            episodes, most = online.evaluation_episodes, online.envs_per_sampler
            changes = online.evaluation_env_config
        else:
            return None
        evaluator = self._new_evaluator(self.policy, self._cleanup)
        contexts = self._contexts(side_by_side(episodes, most), changes)
        # A simulator that allows one instance is lent to the evaluation, if that needs no other.
        evaluator.open(self._env, contexts, may_borrow=most == 1 and not changes)
        return evaluator

    def _make_held_out(self) -> held_out.HeldOut | None:
        offline, source = self.config.offline, cast(Any, self.source)
        if not (offline and offline.estimates_return and len(source.held_out)):
            return None
        return held_out.HeldOut(source.steps, source.held_out, self.config.seed or 0)

    def estimate(self) -> dict[str, float]:
        """The `estimate/` keys of these weights, if it holds episodes out for that."""
        updates, keys = self._estimated
        was_sampled, is_sampled = bool(keys.get(held_out.SAMPLED)), self._acts == "sampled"
        if self._held_out and (updates, was_sampled) != (self.policies.updates, is_sampled):
            keys = self._held_out.keys(self.policy, may_choose=not self._evaluator)
            self._estimated = self.policies.updates, keys
            if keys and not self._evaluator:
                if keys[held_out.SAMPLED] != is_sampled:
                    self.set_acts("greedy" if is_sampled else "sampled")
                self._scores = {ESTIMATED: held_out.score(keys)}
                if self.best:
                    self.best.offer(self._scores[ESTIMATED], lambda: self._copy(with_data=False))
                    self.best.write()
        return keys

    def _new_evaluator(self, policy: Any, cleanup: contextlib.ExitStack) -> Evaluator:
        kind = TeamEvaluator if self.team else Evaluator
        return kind(policy, self.config.seed, self.workers, cleanup)

    def _contexts(self, count: int, changes: dict[str, Any]) -> list[EnvContext]:
        workers, env_config = self.config.workers, self.config.env_config | changes
        return [EnvContext(env_config, 0, i, num_workers=workers) for i in range(count)]

    def _seed(self, *key: int) -> int:
        return int(np.random.default_rng([self.config.seed or 0, *key]).integers(2**30))

    def score_policy(self, least: int) -> final_score.Score | None:
        """Plays at least so many new episodes with these weights, if there is an environment."""
        config, stats, seed = self.config.online, self.stats, self._seed(8, self.stats.timesteps)
        length = statistics.fmean(x.length for x in stats.recent) if stats.recent else math.inf
        if not config:  # Its only steps in the environment were evaluations.
            if not self._evaluator:
                return None
            budget = final_score.SHARE * stats.episodes * length if stats.recent else 0
            return final_score.measure(self._evaluator.run, seed, budget, least, stats.recent)
        # Workers' steps were taken side by side.
        budget = final_score.SHARE * stats.timesteps / config.num_samplers
        budget /= _TEAM_STEP_COST if self.team else 1
        # Making a copy may be slow too, so these are fewer than training made.
        most = min(config.envs_per_sampler, max(config.envs_per_sampler // 4, 4, least))
        count = side_by_side(int(np.clip(0.6 * budget / length, least, final_score.MOST)), most)
        # Timings choose only where the copies run. A process takes a second to start.
        is_long = final_score.SHARE * stats.seconds > 1 and count > 1
        processes = self._env_processes if is_long else 1
        with contextlib.ExitStack() as cleanup:
            policy = self._policy(self.config.replace(xla=False))  # It would not repay compiling.
            evaluator = self._new_evaluator(policy, cleanup)
            # A run with a single copy may have a simulator that allows no second, so it lends it.
            if config.num_workers or config.envs_per_sampler > 1:
                evaluator.open(self._env, self._contexts(count, {}), True, processes)
            limit, evaluator.seen = evaluator.time_limit, {False: [], True: []}
            score = final_score.measure(evaluator.run, seed, budget, least, stats.recent, limit)
            return score._replace(seen=evaluator.seen[score.acts == "sampled"])

    def _evaluate_offline(self, evaluator: Evaluator, config: OfflineConfig) -> dict[str, float]:
        """These are the run's only episodes. They are cut off at ten times the data's longest."""
        assert self._data is not None
        max_steps = max(1000, 10 * int((self._data.ends - self._data.starts).max()))
        seed = self._seed(6, self.policies.updates)
        episodes = evaluator.run(config.evaluation_episodes, seed, False, max_steps)
        self.stats.add(0, 0.0, episodes)
        return scores(episodes)

    def _evaluate_online(self, evaluator: Evaluator, config: OnlineConfig) -> dict[str, float]:
        """Plays the same seeds every time, so that two scores differ only by the policy."""

        def play(*options: Any) -> list[EpisodeStats]:
            count = config.evaluation_episodes
            return evaluator.run(count, self._seed(7), *options)[:count]

        self.is_evaluating = True
        try:
            greedy = play(False, config.evaluation_max_steps, config.info_metrics)
            self._is_kept = keeps_limits(greedy)
            if not (self.best and (config.is_policy_gradient or config.limits)):
                return scores(greedy)
            # Where much is hidden, a greedy policy may repeat one mistake for ever.
            sampled = play(True, config.evaluation_max_steps)
            self.set_acts(final_score.better_way(greedy, sampled, self.stats.recent))
            self._is_kept = keeps_limits(sampled if self._acts == "sampled" else greedy)
            return scores(greedy) | {SAMPLED_SCORE: scores(sampled)[SCORE]}
        except OutOfTime:
            _log.warning("`stop_seconds` has passed, so this evaluation is left out.")
            return {"time_total_s": self.seconds()}
        finally:
            self.is_evaluating = False

    def _scored(self, result: dict[str, float]) -> dict[str, float]:
        """Evaluates if that is due, and offers the weights to `best`."""
        config = self.config.online
        interval = config and config.evaluation_interval
        # Rivals' returns sum to zero, however well they play.
        is_skill = not self.team or any(abs(x.reward) > 1e-6 for x in self.stats.recent)
        best = self.best if is_skill else None
        is_due = interval and self.stats.iterations % interval == 0
        self._scores = {}
        if is_due or SCORE in result:
            with self.lock:  # A learner thread waits, so what is saved is what was scored.
                if is_due and config and self._evaluator:
                    result |= self._evaluate_online(self._evaluator, config)
                if SCORE in result:
                    is_sampled = SAMPLED_SCORE in result and self._acts == "sampled"
                    self._scores = {"score": result[SAMPLED_SCORE if is_sampled else SCORE]}
                if best and self._scores and self._is_kept:
                    as_scored = {"acts": "sampled" if is_sampled else "greedy"}
                    best.offer(self._scores["score"], lambda: self._copy(False, as_scored))
                    best.write()
        elif (
            best and not self._evaluator and (score := best.training_score(self.stats)) is not None
        ):
            self._scores = {best.key: score}
            # These come often, so they wait in memory for the next checkpoint.
            best.offer(score, lambda: self._copy(with_data=False))
        if self._held_out and self._held_out.is_due(self.stats.iterations):
            result |= self.estimate()
        return result

    def keep_best(self, path: Path) -> None:
        """In self-play, returns say nothing of strength, so no checkpoint is the best."""
        if not self.config.is_self_play:
            is_new = not self.stats.iterations
            key = "score" if self._evaluator else ESTIMATED if self._held_out else "training_score"
            self.best = Best(path, key, self.config, is_new)

    @functools.cached_property
    def policy(self) -> Policy:
        """A policy that acts with the current weights. In a team, `policy[agent]` is one."""
        return self._policy(self.config)

    def _policy(self, config: Config) -> Any:
        each = [live_policy(actor, config, role) for role, actor in self.policies.actors.items()]
        return TeamPolicy(each) if self.team else each[0]

    def set_acts(self, acts: Acts) -> None:
        """Sets how the policy plays unless it is told, here and wherever it is stored."""
        if self.best and not (self._evaluator or self.config.limits):
            self.best.set_acts(acts)
        self._acts = acts
        for actor in self.policies.actors.values():
            actor.acts = acts
        vars(self).pop("policy", None)

    def steady_inputs(self) -> list[str]:
        """A notice for each policy whose inputs did not all vary."""
        actors = self.policies.actors.items()
        notices = (steady_inputs.notice(x, role.name if role else "") for role, x in actors)
        return [notice for notice in notices if notice]

    @property
    def learner_thread(self) -> threading.Thread | None:
        """The thread that learns in the background, or None if there is none."""
        return self.loop.thread

    def get_weights(self) -> dict[str, np.ndarray]:
        """Returns the network's weights and normaliser statistics, by name."""
        with self.lock:
            return weights.get_weights(self.policies.weights)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets the weights of the learner and the workers.

        Args:
          values: What `get_weights` returned. If its value function has a different shape, only
            the policy is set, with a warning.

        Raises:
          ConfigError: A weight is missing, is unknown or has the wrong shape.
        """
        with self.lock:
            self.policies.set_weights(values)
            if self.average:
                self.average.reset()
            self.loop.weights_changed()

    def foreach_env(self, fn: Callable[[Any], Any], *, remember: bool = True) -> list[Any]:
        """Calls a function on every training environment.

        Args:
          fn: A function that takes an environment.
          remember: Repeats the call, in order with the others, on a worker that replaces a failed
            one. Pass False if `fn` only reads.

        Returns:
          The result of each call.

        Raises:
          ConfigError: The algorithm learns from files, or its environments are EnvPool's.
        """
        if not self.workers:
            raise ConfigError(f"{self.config.algo} learns from files, and has no environments.")
        if self.workers.config.vector:
            raise ConfigError("EnvPool's environments are not Python's. Leave out vector=envpool.")
        return self.workers.foreach_env(fn, remember)

    def save(self, path: str | Path) -> Path:
        """Saves a checkpoint.

        Args:
          path: The directory to write. A checkpoint that is already there is replaced.

        Returns:
          The checkpoint's path.

        Raises:
          CheckpointError: The checkpoint cannot be written.
        """
        path = Path(path).expanduser()
        self._copy()(path)
        return path

    def _copy(
        self, with_data: bool = True, more: Mapping[str, Any] | None = None
    ) -> Callable[[Path], None]:
        """Takes a checkpoint, and gives the function that writes it."""
        with self.lock:
            state = {
                "tally": self.stats.to_json(),
                "learner": self.policies.state(),
                "plan": self.loop.state() | ({} if with_data else {"in_flight": False}),
                "confirming": dict(self.confirming),
                "final": self.final,
                "env_print": env_print(self.config.env),
                **({"acts": self._acts} if self._acts else {}),
                **(
                    {"least_costs": dict(self._least), "judged": self._judged}
                    if self._least
                    else {}
                ),
                **self._scores,
                **(more or {}),
            }
            groups = {
                "model": self.get_weights(),
                "learner": weights.get_weights(self.policies.variables),
                "plan": self.loop.arrays() if with_data else {},
                "average": self.average.arrays() if self.average and with_data else {},
            }
            inputs = self.inputs.later()

        def write(path: Path) -> None:
            parts = self.network.task, state | {"inputs": inputs()}, groups, self.team
            checkpoint.write(path, to_plain(self.config), *parts)

        return write

    def export(
        self, export_dir: str | Path, format: str = "saved_model", *, force: bool = False
    ) -> Path:
        """Exports the current weights as `tfrl.export` does, and returns the version's path."""
        with self.lock:
            state = {"tally": self.stats.to_json(), "final": self.final, **self._scores}
            state["inputs"] = self.inputs.later()()
            trained = origin.Trained(self.run_name, state, self.get_weights(), self.team)
            if self.team:
                actors = {role: self.policies.actors[role] for role in self.team}
                return export_team(actors, self.config, export_dir, format, force, trained)
            parts = self.network, self.config, export_dir, format
            return export_network(*parts, force=force, trained=trained)

    def stop(self) -> None:
        """Ends every thread and process, and closes every environment. Safe to call twice."""
        self._stopped = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
