"""A search over settings: Optuna draws and prunes the trials, and Ray Tune runs them."""

import dataclasses
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrl.base import files
from tfrl.base.errors import CheckpointError, Error, check_version, import_extra
from tfrl.configs import plain, text
from tfrl.experiments import search_space
from tfrl.storage import migrations, tracking
from tfrl.storage.run_directory import SEARCH, claiming
from tfrl.training import final_score, run
from tfrl.training.evaluator import SAMPLED_SCORE, SCORE

BEST, FORMAT_VERSION = "best.yaml", 1
FINALISTS, FINAL_SEEDS = 3, 3
_OWN = "trial-000"  # The user's own config.
_STAGES = 5  # Parts of a run's budget. It may be pruned after any but the first and the last.


@dataclasses.dataclass
class Trial:
    name: str  # Its directory.
    seed: int
    drawn: dict[str, Any]  # By Optuna; nothing for the user's own config.
    of: str | None = None  # For a run on a fresh seed, the trial that it repeats.
    state: str = "waiting"  # Then running, and then finished, pruned or failed.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # By stage.
    error: str = ""
    seconds: float = 0.0  # Inside `tfrl.train`.

    @property
    def score(self) -> float:
        return self.scores[max(self.scores, key=int)] if self.scores else math.nan

    @property
    def is_drawn(self) -> bool:
        """Optuna knows only these. One without parameters would stop it from sampling jointly."""
        return not self.of and self.name != _OWN


class Search:
    """`record` is all that a resume needs, and is written whenever a trial starts or ends."""

    def __init__(
        self, directory: Path, record: dict[str, Any], show: Callable[[Trial], None]
    ) -> None:
        self.directory, self._record, self._show = directory, record, show
        self.trials = {x["name"]: Trial(**x) for x in record.get("trials", ())}
        self._optuna = optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._ranges = search_space.distributions(record["space"], optuna)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=5, seed=(record["seed"] + len(self.trials)) % 2**32
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
        )
        self._open: dict[str, Any] = {}  # Optuna's own trials, while they run.
        for trial in self.trials.values():
            if trial.state in ("waiting", "running"):
                trial.state = "waiting"
            elif trial.is_drawn:
                self._begin(trial)
                self._tell(trial)

    def run(self) -> None:
        from tfrl.cluster import trials

        config = plain.from_plain(self._record["settings"])
        online = config.online
        workers = [online.num_cpus_per_worker] * online.num_workers if online else []
        self._save()
        if not self.is_finished():
            bundles = [config.num_threads or 1, *workers]
            trials.run(_train, self, bundles, online.ray_address if online else None)
        for trial in self.trials.values():  # Ray ends the last trials' senders with itself.
            tracking.catch_up(
                config.tracking, self.directory / trial.name, trial.state == "finished"
            )
        error = next((x.error for x in reversed(self.trials.values()) if x.error), "")
        if self._has_only_failed():
            raise Error(f"Every trial with searched values failed. The last said: {error}")
        if not (ranking := self.ranking()):
            raise Error(f"No trial has a score. {error}")
        values = run.stored_config(self.directory / ranking[0][0].name, required=True) | {
            "seed": None
        }
        files.write_text(self.directory / BEST, text.dump(values))

    def params(self, trial: Trial) -> dict[str, Any]:
        return search_space.values_of(self._record["space"], trial.drawn)

    def ranking(self) -> list[tuple[Trial, list[float]]]:
        """The finalists with their scores on fresh seeds, the best first. One that crashed on some
        seed comes after those that did not."""
        repeats = [(x, self._repeats(x)) for x in self.trials.values()]
        scored = [(x, [each.score for each in runs]) for x, runs in repeats if runs]
        return sorted(scored, key=lambda x: (len(x[1]), statistics.fmean(x[1])), reverse=True)

    def _repeats(self, trial: Trial) -> list[Trial]:
        return [x for x in self.trials.values() if x.of == trial.name and x.state == "finished"]

    def _finalists(self) -> list[Trial]:
        finished = [x for x in self.trials.values() if not x.of and x.state == "finished"]
        return sorted(finished, key=lambda trial: -trial.score)[:FINALISTS]

    def _has_only_failed(self) -> bool:
        return {x.state for x in self.trials.values() if x.is_drawn} == {"failed"}

    def _next(self) -> Trial | None:
        """One that a kill cut short, a new one, or once all of those have ended, a repeat."""
        drawn = [trial for trial in self.trials.values() if not trial.of]
        if trial := next((x for x in self.trials.values() if x.state == "waiting"), None):
            return trial
        if len(drawn) < self._record["count"]:
            return Trial(f"trial-{len(drawn):03d}", self._seed(len(drawn)), {})
        if any(trial.state == "running" for trial in drawn) or self._has_only_failed():
            return None
        repeats = (
            Trial(f"{x.name}-repeat-{i + 1}", self._seed(-1 - i), x.drawn, x.name)
            for x in self._finalists()
            for i in range(FINAL_SEEDS)
        )
        return next((x for x in repeats if x.name not in self.trials), None)

    def _seed(self, offset: int) -> int:
        return (self._record["seed"] + offset) % 2**63

    def is_finished(self) -> bool:
        is_open = any(x.state == "running" and not x.of for x in self.trials.values())
        return not (is_open or self._next())

    def ask(self) -> tuple[str, dict[str, Any]] | None:
        if not (trial := self._next()):
            return None
        if trial.is_drawn:
            self._begin(trial)
        self.trials[trial.name], trial.state = trial, "running"
        self._save()
        changes = self.params(trial) | {"seed": trial.seed}
        return trial.name, {
            "settings": search_space.with_params(self._record["settings"], changes),
            "run_dir": str((self.directory / trial.name).absolute()),
            "limits": self._record["limits"],
            "score": self._record.get("score"),
        }

    def _begin(self, trial: Trial) -> None:
        self._study.enqueue_trial(trial.drawn)
        self._open[trial.name] = asked = self._study.ask(self._ranges)
        trial.drawn = dict(asked.params)
        for stage, score in trial.scores.items():
            asked.report(score, int(stage))

    def hear(self, name: str, report: Mapping[str, Any]) -> bool:
        trial, stage = self.trials[name], report.get("stage")
        trial.error, trial.seconds = report.get("error", ""), report.get("seconds", trial.seconds)
        if stage is None or str(stage) in trial.scores or not math.isfinite(report["score"]):
            return False
        trial.scores[str(stage)] = report["score"]
        if not trial.is_drawn:
            return False
        self._open[name].report(report["score"], stage)
        if stage < _STAGES and self._open[name].should_prune():
            trial.state = "pruned"
        return trial.state == "pruned"

    def end(self, name: str, has_crashed: bool) -> None:
        trial = self.trials[name]
        if trial.state != "pruned":
            if has_crashed or str(_STAGES) not in trial.scores:
                why = "Its process crashed." if has_crashed else "Its policy could not be scored."
                trial.error = trial.error or why
            trial.state = "failed" if trial.error else "finished"
        if trial.is_drawn:
            self._tell(trial)
        self._save()
        self._show(trial)

    def _tell(self, trial: Trial) -> None:
        states, asked = self._optuna.trial.TrialState, self._open.pop(trial.name)
        if trial.state == "finished":
            self._study.tell(asked, trial.score)
        else:
            self._study.tell(asked, state=states.PRUNED if trial.state == "pruned" else states.FAIL)

    def _save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials.values()]
        settings = text.dump(self._record["settings"]).split("\n")  # JSON lacks some of YAML.
        whole = self._record | {"settings": settings, "trials": trials}
        whole = {"format_version": FORMAT_VERSION} | whole
        files.write_text(self.directory / SEARCH, json.dumps(whole, indent=1))


def stored(directory: Path) -> dict[str, Any]:
    """The record of the search in `directory`; none if it is new."""
    if not (path := directory / SEARCH).exists():
        return {}
    try:
        record = json.loads(files.read_at_most(path, 64 << 20))
        check_version(record["format_version"], FORMAT_VERSION, path)
        for trial in (Trial(**values) for values in record["trials"]):
            if Path(trial.name).name != trial.name or not trial.name.startswith("trial-"):
                raise ValueError(f"a trial is named {trial.name!r}")
        kept = {key: record[key] for key in ("space", "limits", "count", "seed", "trials")}
        kept["score"] = record.get("score")  # None if the trials were scored in training.
        settings = dict(text.parse("\n".join(record["settings"]), path))
        return kept | {"settings": migrations.given(settings)}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}.") from None


def search(
    directory: Path, record: dict[str, Any], resume: bool, show: Callable[[Trial], None]
) -> Search:
    import_extra("ray.tune", "tune")
    found = Search(directory, record, show)
    with claiming(directory, SEARCH, resume):
        if not found.trials:
            _set_aside(directory)
        found.run()
    return found


def _set_aside(directory: Path) -> None:
    """A search with no score starts over, and its trials must not resume the earlier ones' runs."""
    if earlier := sorted(directory.glob("trial-*")):
        with files.writing(directory):
            aside = Path(tempfile.mkdtemp(prefix="unscored-", dir=directory))
            for path in earlier:
                path.rename(aside / path.name)


def _train(job: Mapping[str, Any], report: Callable[[dict[str, Any]], None]) -> None:
    """One trial, in a process of Ray's. A stage's score is the mean over its results, and
    the last one's is that of the stored policy."""
    limits, began = job["limits"], time.monotonic()
    seen: list[Mapping[str, Any]] = []
    stage, latest = 1, dict[str, float]()
    evaluates = job["settings"].get("evaluation_interval")
    keys = (SCORE, SAMPLED_SCORE) if evaluates else ("episode_reward_mean",)

    def send(stage: int, results: Sequence[Mapping[str, Any]]) -> None:
        values = [max(result.get(key, -math.inf) for key in keys) for result in results]
        score = statistics.fmean([x for x in values if math.isfinite(x)] or [math.nan])
        report({"stage": stage, "score": score, "seconds": time.monotonic() - began})

    def follow(result: Mapping[str, Any]) -> None:
        nonlocal stage
        steps = result["timesteps_total"] / limits.get("stop_steps", math.inf)
        done = _STAGES * max(steps, result["time_total_s"] / limits.get("stop_seconds", math.inf))
        latest.update(result)  # An evaluation's score stands until the next.
        seen.append(dict(latest))
        # Before a policy keeps its limits, a high return is no sign that it will do well.
        if stage <= done < _STAGES and not job["settings"].get("constraints"):
            send(int(done), seen)
            stage = int(done) + 1
            seen.clear()

    try:
        config = plain.from_plain(job["settings"])  # Values that are valid alone may clash.
        last = run.train(config, run_dir=job["run_dir"], resume=True, callback=follow, **limits)
        if last.get(final_score.KEPT, 1) != 1:
            raise Error("Its policy does not keep the limits.")
        if job["score"]:
            keys, seen = (job["score"],), [last]
        send(_STAGES, seen or [last])
    except Exception as error:
        report({"error": f"{type(error).__name__}: {error}"})
