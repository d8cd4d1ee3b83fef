"""From a policy's actions on a log to one estimate of its return, and a verdict."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tfrl.base.errors import DataError
from tfrl.datasets.sampling import Steps
from tfrl.estimation import fqe, memory, simulation, support, weighting
from tfrl.estimation.log import Log
from tfrl.estimation.replaying import Replayed
from tfrl.models.actions import Actions

LEAST_EPISODES, MOST_STEPS = 5, 1_000_000
_RESAMPLES = 1000
_FEW = 20  # Effective episodes, under which an estimator says nothing.
_MANY = 200  # From which the doubly robust one leads, since it assumes the least.
_MOST_UNSUPPORTED = 0.02  # Of the policy's episodes.
MOST_STRAYS = 0.1  # Of them. The logger itself gives up to 0.02.
_LEAST_FOLLOWED = 0.75  # Of them, that the weights must follow to their end.
_VALUED_DRAWS = 4


class Findings(NamedTuple):
    estimators: dict[str, "Estimator"]
    unsupported: float  # The policy's steps in an episode that the log has no example of.
    followed: float  # The share of its episodes that fitted Q's weights account for.
    is_confounded: bool
    warnings: list[str]
    as_world: Callable[[], simulation.World]


class Estimator(NamedTuple):
    estimate: float
    resampled: np.ndarray
    effective_episodes: float
    room: np.ndarray  # From the estimate down to the lowest logged return, and up to the highest.

    def interval(self, level: float = 0.95, less: Any = 0.0) -> np.ndarray:
        """Of the estimate `less` another one's resamples. It widens as Student's does."""
        tail, draws, count = (1 - level) / 2, self.resampled - less, self.effective_episodes
        wider = special.stdtrit(max(count - 1, 2), tail) / special.ndtri(tail)
        spread = wider * (np.quantile(draws, [tail, 1 - tail]) - draws.mean())
        # No resample has an outcome so rare that these episodes happen to lack it.
        unseen = min(-np.log(1 - level) / max(count, 1), 1) * self.room
        return self.estimate - np.mean(less) + np.hypot(spread, unseen) * [-1, 1]

    def plain(self) -> dict[str, float]:
        low, high = self.interval().tolist()
        found = {"estimate": self.estimate, "low": low, "high": high}
        return found | {"effective_episodes": self.effective_episodes}


def log_of(
    steps: Steps, episodes: np.ndarray, seed: int, most: int = MOST_STEPS
) -> tuple[Log, list[str]]:
    """Those of `episodes` that can be judged on, and a warning for any that are left out."""
    data, warnings = steps.episodes, []
    which = np.random.default_rng([seed, 0]).permutation(episodes[data.finished[episodes]])
    if len(which) < LEAST_EPISODES:
        raise DataError(
            f"{data.source} has {len(which)} finished episodes, and an estimate needs at least "
            f"{LEAST_EPISODES}. If it holds more than that, say where they end."
        )
    if unfinished := len(episodes) - len(which):
        warnings.append(f"{unfinished:,} unfinished episodes are left out.")
    fitting = int((np.cumsum((data.ends - data.starts)[which]) <= most).sum())
    if (count := max(fitting, LEAST_EPISODES)) < len(which):
        warnings.append(f"The log is large, so a random {count:,} of its episodes are used.")
    return Log(steps, which[:count]), warnings


def world_of(steps: Steps, seed: int) -> tuple[Log, simulation.World]:
    """A sample of all episodes, and a model of it that serves for any policy."""
    lengths = steps.episodes.ends - steps.episodes.starts
    most = min(simulation.steps_to_fill_the_pool(lengths), MOST_STEPS)
    log = log_of(steps, np.arange(len(lengths)), seed, most)[0]
    bins = support.Bins(log, log.actions[:, None])
    return log, memory.summarize(log, bins, _features(log), seed).as_world()


def estimate(
    log: Log, replayed: Replayed, seed: int, is_seen: bool, strays: float | None = None
) -> dict[str, Any]:
    """A policy `is_seen` if it learned from `log`. `strays` may be known from a larger log."""
    estimators, unsupported, followed, is_confounded, warnings, as_world = _findings(
        log, replayed.chosen, seed
    )
    robust = estimators.get("doubly_robust")
    is_ample = robust and robust.effective_episodes >= _MANY
    name = "doubly_robust" if is_ample or is_confounded else "fitted_q"
    lead, logged = estimators[name], float(log.returns.mean())
    # What follows an action that the log lacks may be as bad or as good as any logged episode.
    margin = min(unsupported, 1.0) * lead.room
    doubts = []
    if is_ample or not replayed.player:  # Enough logged episodes took the policy's own course.
        strays = 0.0
    elif strays is None:
        strays = simulation.strays(log, as_world(), replayed, seed)
    if strays > MOST_STRAYS:
        margin = min(unsupported + strays, 1.0) * lead.room
        doubts.append(
            f"In about {strays:.0%} of its episodes, the policy's own actions would give it a "
            "history unlike any in the log, so what it earns there is a guess."
        )
    low, high = lead_low, lead_high = lead.interval() + margin
    if unsupported > _MOST_UNSUPPORTED:
        doubts.append(
            f"In about {min(unsupported, 1):.0%} of its episodes, the policy takes an action that "
            "the log has no example of in that situation."
        )
    if is_lost := name == "fitted_q" and followed < _LEAST_FOLLOWED:
        doubts.append(
            "The policy leads to situations that the log hardly has, or its episodes would last "
            "longer than the log's, so the estimate is largely a guess."
        )
    if is_thin := lead.effective_episodes < _FEW:
        doubts.append(
            f"The estimate rests on about {lead.effective_episodes:.0f} episodes' worth of data, "
            f"and it takes {_FEW} to tell."
        )
    if is_lost or is_thin:
        low, high = min(low, log.returns.min()), max(high, log.returns.max())
    for other, each in estimators.items():
        own_low, own_high = each.interval()
        if each.effective_episodes >= _FEW and (own_low > lead_high or own_high < lead_low):
            doubts.append(
                f"The estimators disagree: {name} gives {lead.estimate:.4g}, and {other} "
                f"{each.estimate:.4g}. The log may lack something that the logger saw, or its "
                "probabilities may be wrong."
            )
            low, high = min(low, own_low), max(high, own_high)

    # The logged mean has an error too, which the same resamples pair with the estimate's.
    gain = lead.interval(0.99, _resampled(log, seed, _mean_of(log.returns))) + margin
    rounding = 1e-6 * np.abs(log.returns).max()
    verdict = "unknown"
    if not doubts and min(gain[0], low - logged) > rounding and not is_seen:
        verdict = "better"
    elif not doubts and max(gain[1], high - logged) < -rounding:
        verdict = "worse"
    if is_seen:
        doubts.append(
            "The policy was trained on episodes of this log, so the estimate flatters it. Judge it "
            "on logs that it has not seen."
        )
    return {
        "estimate": lead.estimate,
        "low": float(low),
        "high": float(high),
        "logged_mean": logged,
        "verdict": verdict,
        "estimator": name,
        "estimators": {key: each.plain() for key, each in estimators.items()},
        "effective_episodes": lead.effective_episodes,
        "episodes": log.count,
        "can_tell": not doubts,
        "warnings": doubts + warnings,
    }


def _findings(log: Log, chosen: np.ndarray, seed: int) -> Findings:
    bins, featured = support.Bins(log, chosen), _features(log)
    summary, valued = memory.summarize(log, bins, featured, seed), chosen[:, :_VALUED_DRAWS]
    found = fqe.fit(log, summary.features, featured(log.actions), featured(valued), seed)
    each, weights = fqe.by_episode(log, found), found.weights.mean(0)
    reached = log.before(weights, 1.0).clip(0)
    unsupported = float(reached @ support.unsupported(bins, summary.usual)) / log.count

    def estimator(of: Callable[[np.ndarray], float], episodes: float, error: Any = 0) -> Estimator:
        noise = error * np.random.default_rng([seed, 5]).normal(size=_RESAMPLES)
        mean, ends = of(np.ones(log.count)), np.array([log.returns.min(), log.returns.max()])
        room = (ends - mean).clip([-np.inf, 0], [0, np.inf])
        return Estimator(mean, _resampled(log, seed, of) + noise, episodes, room)

    # The splits differ by what is left of the fits' errors.
    fitted = estimator(
        _mean_of(each.mean(0)), fqe.effective_episodes(log, weights), each.mean(1).std(ddof=1)
    )
    estimators, is_confounded, warnings = {"fitted_q": fitted}, False, []
    if log.probs is not None and not log.task.continuous:
        if gaps := np.count_nonzero(~(log.probs > 0)):
            warnings.append(f"{gaps:,} steps have no probability above 0, so none are used.")
        else:
            by, q, value = weighting.Weighting(log, chosen), found.q.mean(0), found.value.mean(0)
            errors = fqe.errors(log, found).mean(0)
            is_confounded = weighting.is_confounded(log, chosen, summary.surprise, errors)
            estimators |= {
                "importance_sampling": estimator(by.importance_sampling, by.effective_episodes),
                "doubly_robust": estimator(
                    lambda counts: by.doubly_robust(counts, q, value), by.effective_episodes
                ),
            }
    followed = float(weights[log.is_last].mean())
    return Findings(estimators, unsupported, followed, is_confounded, warnings, summary.as_world)


def _features(log: Log) -> Callable[[np.ndarray], np.ndarray]:
    """Of any actions: choices one-hot, and the rest standardised as the logged ones are."""
    actions = Actions(log.task)
    mean, std = log.actions.mean(0), log.actions.std(0) + 1e-30
    mean[: actions.groups], std[: actions.groups] = 0, 1
    return lambda x: actions.raw_features((x - mean) / std).numpy()


def _mean_of(values: np.ndarray) -> Callable[[np.ndarray], float]:
    return lambda counts: float(counts @ values / counts.sum())


def _resampled(log: Log, seed: int, of: Callable[[np.ndarray], float]) -> np.ndarray:
    """On the same resamples of whole episodes, whatever it is `of`."""
    random = np.random.default_rng([seed, 4])
    draws = (random.integers(log.count, size=log.count) for _ in range(_RESAMPLES))
    return np.array([of(np.bincount(each, minlength=log.count)) for each in draws])
