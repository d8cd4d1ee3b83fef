"""A model, its learner and its plan, as one object that trains, saves and exports."""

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
from typing import Any, Self

import numpy as np

from tfrl.base.errors import ConfigError, Error
from tfrl.configs.common import Config
from tfrl.configs.offline import OfflineConfig
from tfrl.configs.on_policy import PolicyGradientSettings
from tfrl.configs.plain import to_plain
from tfrl.configs.resolve import Resolved
from tfrl.envs.making import EnvContext
from tfrl.ops import weights
from tfrl.plans.base import Plan
from tfrl.plans.sampling import SamplingPlan
from tfrl.plans.stats import RunStats
from tfrl.serving.export import export_network
from tfrl.serving.live import live_policy
from tfrl.serving.policy import Policy
from tfrl.specs.description import Acts, stored_acts
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.roles import Team
from tfrl.storage import checkpoint, migrations
from tfrl.training import final_score, runtime, steady_inputs
from tfrl.training.best import Best, env_print
from tfrl.training.evaluator import SAMPLED_SCORE, SCORE, Evaluator, scores, side_by_side
from tfrl.training.signals import OutOfTime

_log = logging.getLogger("tfrl")


class Algorithm:
    """An algorithm in training, from `config.build()` or `tfrl.restore`.

    Use it in a `with` block, which calls `stop()` at its end.
    """

    team: Team = {}  # noqa: RUF012  With several agents.
    _evaluator_class: type[Evaluator] = Evaluator
    _step_cost = 1  # Of an evaluation's step, in training's steps.

    def __init__(
        self,
        whole: Resolved,
        saved: checkpoint.Checkpoint | None,
        *,
        env: Any,
        env_processes: int,
        data: Any,
    ) -> None:
        self.config, self.team = whole.config, whole.team
        config, objects = whole.config, {"env": env, "num_env_processes": env_processes}
        resolved = config.with_classes().model_copy(update=objects | {"data": data})
        state = saved.state if saved else {}
        self.stats = RunStats(config.metrics_window, state.get("tally"))
        self.learner: Any
        make_actor, self.learner, plan = self._parts(whole)
        self.network = self.learner.network
        self._variables = self.learner.weights
        if saved:
            self._load(saved)
        self._began: float | None = None
        self._stopped, self._learned = False, 0.0
        self._latest: dict[str, float] = {}
        self._scores: dict[str, float] = {}  # Of the weights at the last result, if there is one.
        self.best: Best | None = None
        self.is_evaluating = False
        self.confirming: dict[str, int] = dict(state.get("confirming", {}))  # See `Ending`.
        self.has_new_task: bool = state.get("has_new_task", False)  # Since its checkpoint.
        # The `final/` keys of these weights. None while a score is still owed to them.
        self.final: dict[str, float] | None = None if self.has_new_task else state.get("final", {})
        self._acts: Acts | None = None  # Until it has been measured.
        if saved and "acts" in state:
            self.set_acts(stored_acts(state, saved.path))
        self.plan: Plan = plan(
            resolved, self.learner, make_actor, self.stats, state.get("plan", {})
        )
        try:
            if saved:
                arrays = saved.arrays("plan")
                if "league" in arrays and self.network.opponent:
                    past = weights.named_variables(self.network.opponent)
                    arrays["league"] = migrations.vectors_with_ranges(arrays["league"], past)
                self.plan.load_arrays(arrays)
                for name, own in self.learner.arrays().items():
                    if (stored := arrays.get(f"learner/{name}", np.zeros(0))).shape == own.shape:
                        own[...] = stored
            self._evaluator = self._make_evaluator(resolved)
        except BaseException:
            self.stop()
            raise

    def _load(self, saved: checkpoint.Checkpoint) -> None:
        model = migrations.with_ranges(saved.arrays("model"), self._variables)
        own = migrations.with_ranges(saved.arrays("learner"), self.learner.variables)
        with saved.fitting(to_plain(self.config)):
            self.learner.restore(model, own, saved.state["learner"])

    def _parts(self, whole: Resolved) -> tuple[Callable[[], Any], Any, type]:
        """What makes an actor in any process, the learner, and the plan's class."""
        learner = runtime.make_learner(whole.policies[0])
        learner.network.explore(whole.config.epsilon_at(self.stats.timesteps, 0))
        make_actor = functools.partial(runtime.make_actor, whole.policies[0])
        return make_actor, learner, pkgutil.resolve_name(whole.config.plan_class)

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
            self.plan.wait_until_ready()
            self._began = time.monotonic() - stats.seconds
        steps = stats.timesteps + config.timesteps_per_iteration
        until = time.monotonic() + config.min_iter_time_s
        self.plan.mid_iteration, self.final = True, None
        self._latest |= self.plan.step()
        while stats.timesteps < steps or time.monotonic() < until:
            self._latest |= self.plan.step()
        self.network.explore(config.epsilon_at(stats.timesteps, 0))
        if self._evaluator and isinstance(config, OfflineConfig):
            self._latest |= self._evaluate_offline(self._evaluator)
        result = self.end_iteration()
        self.plan.mid_iteration = False
        return self._scored(result)

    def seconds(self) -> float:
        """The run's `time_total_s`, now."""
        return self.stats.seconds if self._began is None else time.monotonic() - self._began

    def end_iteration(self) -> dict[str, float]:
        """The result so far, also of an iteration that was cut short."""
        config, stats = self.config, self.stats
        seconds, spent = self.seconds(), stats.spent
        spent["learn"], self._learned = self.learner.seconds - self._learned, self.learner.seconds
        own_sampling = 0 if getattr(config, "num_workers", 0) else spent["env"] + spent["act"]
        spent["wait"] = max(seconds - stats.seconds - spent["learn"] - own_sampling, 0.0)
        result = stats.result(seconds) | self.plan.status()
        # Until replay has filled there is no update to take the rate from.
        result["learner/lr"] = float(self.learner.settings(stats.timesteps)["lr"])
        return result | self._latest

    def _make_evaluator(self, config: Any) -> Evaluator | None:
        if isinstance(config, OfflineConfig):
            if not config.plays_episodes:
                return None
            most, changes = config.evaluation_episodes, {}
        elif config.evaluation_interval:
            # No more at once than a worker holds: a simulator may be large.
            most, changes = config.envs_per_sampler, config.evaluation_env_config
        else:
            return None
        evaluator = self._evaluator_class(self.policy, self.plan, self.plan.cleanup)
        contexts = self._contexts(side_by_side(config.evaluation_episodes, most), changes)
        # A simulator that allows one instance is lent to the evaluation, if that needs no other.
        evaluator.open(config.env, contexts, may_borrow=most == 1 and not changes)
        return evaluator

    def _contexts(self, count: int, changes: Mapping[str, Any]) -> list[EnvContext]:
        config = self.plan.config
        workers, env_config = getattr(config, "num_workers", 0), config.env_config | changes
        return [EnvContext(env_config, 0, i, num_workers=workers) for i in range(count)]

    def score_policy(self, least: int) -> final_score.Score | None:
        """Plays at least so many new episodes with these weights, if there is an environment."""
        config, stats = self.plan.config, self.stats
        seed = int(np.random.default_rng([config.seed, 8, stats.timesteps]).integers(2**30))
        length = statistics.fmean(x.length for x in stats.recent) if stats.recent else math.inf
        if isinstance(config, OfflineConfig):  # Its only steps in the environment were evaluations.
            if not self._evaluator:
                return None
            budget = final_score.SHARE * stats.episodes * length if stats.recent else 0
            return final_score.measure(self._evaluator.run, seed, budget, least, stats.recent)
        # Workers' steps were taken side by side.
        budget = final_score.SHARE * stats.timesteps / config.num_samplers / self._step_cost
        # Making a copy may be slow too, so these are fewer than training made.
        most = min(config.envs_per_sampler, max(config.envs_per_sampler // 4, 4))
        count = side_by_side(int(np.clip(0.6 * budget / length, least, final_score.MOST)), most)
        # Timings choose only where the copies run. A process takes a second to start.
        is_long = final_score.SHARE * stats.seconds > 1 and count > 1
        processes = (config.num_env_processes or 1) if is_long else 1
        with contextlib.ExitStack() as cleanup:
            policy = self._policy(self.config.replace(xla=False))  # It would not repay compiling.
            evaluator = self._evaluator_class(policy, self.plan, cleanup)
            # A run with a single copy may have a simulator that allows no second, so it lends it.
            if config.num_workers or config.envs_per_sampler > 1:
                evaluator.open(config.env, self._contexts(count, {}), True, processes)
            limit = evaluator.time_limit
            return final_score.measure(evaluator.run, seed, budget, least, stats.recent, limit)

    def _evaluate_offline(self, evaluator: Evaluator) -> dict[str, float]:
        """These are the run's only episodes. They are cut off at ten times the data's longest."""
        config, updates = self.plan.config, int(self.learner.state["updates"])
        seed = int(np.random.default_rng([config.seed or 0, 6, updates]).integers(2**30))
        max_steps = max(1000, 10 * int((config.data.ends - config.data.starts).max()))
        episodes = evaluator.run(config.evaluation_episodes, seed, False, max_steps)
        self.stats.add(0, 0.0, episodes)
        return scores(episodes)

    def _evaluate_online(self) -> dict[str, float]:
        """Plays the same seeds every time, so that two scores differ only by the policy."""
        evaluator, config = self._evaluator, self.plan.config
        assert evaluator
        seed = int(np.random.default_rng([config.seed, 7]).integers(2**30))

        def play(*options: Any) -> list[EpisodeStats]:
            count = config.evaluation_episodes
            return evaluator.run(count, seed, *options)[:count]

        self.is_evaluating = True
        try:
            greedy = play(False, config.evaluation_max_steps, config.info_metrics)
            if not (self.best and isinstance(config, PolicyGradientSettings)):
                return scores(greedy)
            # Where much is hidden, a greedy policy may repeat one mistake for ever.
            sampled = play(True, config.evaluation_max_steps)
            self.set_acts(final_score.better_way(greedy, sampled, self.stats.recent))
            return scores(greedy) | {SAMPLED_SCORE: scores(sampled)[SCORE]}
        except OutOfTime:
            _log.warning("`stop_seconds` has passed, so this evaluation is left out.")
            return {"time_total_s": self.seconds()}
        finally:
            self.is_evaluating = False

    def _scored(self, result: dict[str, float]) -> dict[str, float]:
        """Evaluates if that is due, and offers the weights to `best`."""
        interval = getattr(self.config, "evaluation_interval", None)
        best = self.best if self._return_measures_skill() else None
        is_due = interval and self.stats.iterations % interval == 0
        self._scores = {}
        if is_due or SCORE in result:
            with self.plan.lock:  # A learner thread waits, so what is saved is what was scored.
                result |= self._evaluate_online() if is_due else {}
                if SCORE in result:
                    is_sampled = SAMPLED_SCORE in result and self._acts == "sampled"
                    self._scores = {"score": result[SAMPLED_SCORE if is_sampled else SCORE]}
                if best and self._scores:
                    as_scored = {"acts": "sampled" if is_sampled else "greedy"}
                    best.offer(self._scores["score"], lambda: self._copy(False, as_scored))
                    best.write()
        elif (
            best and not self._evaluator and (score := best.training_score(self.stats)) is not None
        ):
            self._scores = {best.key: score}
            # These come often, so they wait in memory for the next checkpoint.
            best.offer(score, lambda: self._copy(with_data=False))
        return result

    def _return_measures_skill(self) -> bool:
        return True

    def keep_best(self, path: Path) -> None:
        is_new = not self.stats.iterations
        self.best = Best(path, self._evaluator is not None, self.config, is_new)

    @functools.cached_property
    def policy(self) -> Policy:
        """A policy that acts with the current weights."""
        return self._policy(self.config)

    def _policy(self, config: Config) -> Any:
        return live_policy(self.network, config)

    def _actors(self) -> dict[Any, Any]:
        """By their roles."""
        return {None: self.network}

    def set_acts(self, acts: Acts) -> None:
        """Sets how the policy plays unless it is told, here and wherever it is stored."""
        if self.best and not self._evaluator:
            self.best.set_acts(acts)
        self._acts = acts
        for actor in self._actors().values():
            actor.acts = acts
        vars(self).pop("policy", None)

    def steady_inputs(self) -> list[str]:
        """A notice for each policy whose inputs did not all vary."""
        actors = self._actors().items()
        notices = (steady_inputs.notice(x, role.name if role else "") for role, x in actors)
        return [notice for notice in notices if notice]

    @property
    def learner_thread(self) -> threading.Thread | None:
        """The thread that learns in the background, or None if there is none."""
        return self.plan.learner_thread

    def get_weights(self) -> dict[str, np.ndarray]:
        """Returns the network's weights and normaliser statistics, by name."""
        with self.plan.lock:
            return weights.get_weights(self._variables)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets the weights of the learner and the workers.

        Args:
          values: What `get_weights` returned. If its value function has a different shape, only
            the policy is set, with a warning.

        Raises:
          ConfigError: A weight is missing, is unknown or has the wrong shape.
        """
        values = migrations.with_ranges(values, self._variables)
        with self.plan.lock:
            weights.set_weights(self._variables, self.learner.fitted(values))
            self.plan.weights_changed()

    def foreach_env(self, fn: Callable[[Any], Any], *, remember: bool = True) -> list[Any]:
        """Calls a function on every training environment.

        Args:
          fn: A function that takes an environment.
          remember: Repeats the call, in order with the others, on a worker that replaces a failed
            one. Pass False if `fn` only reads.

        Returns:
          The result of each call.

        Raises:
          ConfigError: The algorithm learns from files, and has no environments.
        """
        if not isinstance(self.plan, SamplingPlan):
            raise ConfigError(f"{self.config.algo} learns from files, and has no environments.")
        return self.plan.foreach_env(fn, remember)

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
        with self.plan.lock:
            state = {
                "tally": self.stats.to_json(),
                "learner": dict(self.learner.state),
                "plan": self.plan.state(),
                "confirming": dict(self.confirming),
                "final": self.final,
                "env_print": env_print(self.config.env),
                **({"acts": self._acts} if self._acts else {}),
                **self._scores,
                **(more or {}),
            }
            groups = {
                "model": self.get_weights(),
                "learner": weights.get_weights(self.learner.variables),
            }
        if with_data:
            in_flight = self.learner.arrays() if self.config.exact_resume else {}
            groups["plan"] = self.plan.arrays() | weights.prefixed("learner", in_flight)
        else:
            state["plan"] = self.plan.state() | {"in_flight": False}
        parts = self.network.task, state, groups, self.team
        return lambda path: checkpoint.write(path, to_plain(self.config), *parts)

    def export(
        self, export_dir: str | Path, format: str = "saved_model", *, force: bool = False
    ) -> Path:
        """Exports the current weights as `tfrl.export` does, and returns the version's path."""
        with self.plan.lock:
            return export_network(self.network, self.config, export_dir, format, force=force)

    def stop(self) -> None:
        """Ends every thread and process, and closes every environment. Safe to call twice."""
        self._stopped = True
        self.plan.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
