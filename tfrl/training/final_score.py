"""The score of the policy that a run stores, and whether it plays greedily or samples.

How much is played follows from counts of steps alone, so one seed gives one score.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tfrl.specs.description import Acts
from tfrl.specs.episode import EpisodeStats, keeps_limits, summary
from tfrl.training.signals import OutOfTime

MEAN, EPISODES = "final/episode_reward_mean", "final/episodes"
LOW, HIGH = "final/episode_reward_low", "final/episode_reward_high"
# 1 if every mean cost is within its limit, -1 if one is clearly over, and 0 if that may be luck.
KEPT = "final/keeps_limits"
SHARE = 0.04  # Of the run's steps. Making the environments and tracing take a little more.
MOST = 100  # Episodes that are scored, which bring the interval to a fifth of their deviation.
_PAIRS = 25  # The most that are played both ways.
_LIMITED = 10  # The fewest that can show that greedy play keeps its limits.

# (episodes, the first one's seed, whether to sample, the steps to cut one off at).
# A vector environment gives more than it is asked for.
Play = Callable[[int, int, bool, int], list[EpisodeStats]]


class Score(NamedTuple):
    acts: Acts
    episodes: list[EpisodeStats]
    steps: int  # All that were played, the other way's too.
    max_steps: int  # At which an episode was cut off.
    seen: Sequence[Any] = ()  # The observations of some of its episodes.


def measure(
    play: Play, seed: int, budget: float, least: int, seen: Sequence[EpisodeStats], limit: int = 0
) -> Score:
    """Plays about `budget` steps, or `least` episodes if that is more.

    `seen` are training's recent episodes, and `limit` is the environment's time limit, if known.
    A few seeds are played both ways, and the rest only in the way that did better.
    """
    # A better policy may last far longer than training's did, and a stuck one for ever.
    longest = max((episode.length for episode in seen), default=0)
    max_steps = max(10 * longest, int(budget / 3), min(limit, 1000) + 1, 10)
    played: dict[bool, list[EpisodeStats]] = {False: [], True: []}
    greedy, sampled, count = played[False], played[True], 1
    with contextlib.suppress(OutOfTime):
        while count > 0:  # In growing rounds, since only playing tells what a pair costs.
            first = seed + len(greedy)
            for explore, own in played.items():
                own += play(count, first, explore, max_steps)
            affordable = int(0.4 * budget * len(greedy) / _steps(greedy + sampled))
            count = min(affordable, _PAIRS, 5 * len(greedy)) - len(greedy)
            count *= count >= len(greedy)  # Fewer are not worth a round.
            count = max(count, _LIMITED - len(greedy)) if greedy[0].costs else count
    acts = better_way(greedy[: len(sampled)], sampled, seen) if sampled else "greedy"
    episodes = played[acts == "sampled"]
    if not episodes:
        raise OutOfTime
    if len(greedy) == len(sampled):  # Otherwise the time is up.
        affordable = int((budget - _steps(greedy + sampled)) * len(episodes) / _steps(episodes))
        most = MOST * (10 if episodes[0].costs else 1)  # A cost is steered close to its limit.
        count = max(min(affordable, most - len(episodes)), least - len(episodes), 0)
        with contextlib.suppress(OutOfTime):
            episodes += play(count, seed + len(episodes), acts == "sampled", max_steps)
            if acts == "greedy" and not keeps_limits(greedy):  # Its first episodes were lucky.
                sampled += play(len(greedy) - len(sampled), seed + len(sampled), True, max_steps)
                acts = better_way(greedy[: len(sampled)], sampled[: len(greedy)], seen)
    return Score(acts, played[acts == "sampled"], _steps(greedy + sampled), max_steps)


def better_way(
    greedy: Sequence[EpisodeStats], sampled: Sequence[EpisodeStats], seen: Sequence[EpisodeStats]
) -> Acts:
    """Greedy play is repeatable, so sampling must lead by more than a standard error."""
    # The prices were set for sampled play, so greedy play must be shown to keep the limits too.
    if greedy[0].costs and len(greedy) < _LIMITED:
        return "sampled"
    if not keeps_limits(greedy, 1) and not _costs_less(greedy, sampled):
        return "sampled"
    if keeps_limits(greedy) and not keeps_limits(sampled, -1):
        return "greedy"
    leads = [b.reward - a.reward for a, b in zip(greedy, sampled, strict=True)]
    # A pair or two say nothing of the noise, so the spread of training's returns stands in.
    spread = leads if len(leads) > 2 else [episode.reward for episode in seen]
    error = statistics.stdev(spread) / math.sqrt(len(leads)) if len(spread) > 1 else 0
    return "sampled" if statistics.fmean(leads) > error else "greedy"


def _costs_less(greedy: Sequence[EpisodeStats], sampled: Sequence[EpisodeStats]) -> bool:
    ours, theirs = summary(greedy), summary(sampled)
    return all(x <= theirs[key] for key, x in ours.items() if key.startswith("cost_mean/"))


def keys(score: Score) -> dict[str, float]:
    """What a result says of it."""
    returns = [episode.reward for episode in score.episodes]
    _, low, high = interval(returns)
    found = {f"final/{key}": x for key, x in summary(score.episodes).items()}
    if score.episodes[0].costs:
        found[KEPT] = (
            1 if keeps_limits(score.episodes) else 0 if keeps_limits(score.episodes, -2) else -1
        )
    return found | {
        EPISODES: len(returns),
        LOW: low,
        HIGH: high,
        "final/episode_reward_std": _deviation(returns),
        "final/episodes_cut_off": sum(x.length >= score.max_steps for x in score.episodes),
        "final/sampled": int(score.acts == "sampled"),
    }


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of Student's interval at 95%."""
    from scipy import special  # It is slow to import.

    mean, count = statistics.fmean(values), len(values)
    margin = float(special.stdtrit(count - 1, 0.975)) * _deviation(values) / math.sqrt(count)
    return mean, mean - margin, mean + margin


def _deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else math.nan


def standard_error(result: Mapping[str, float]) -> float:
    return result["final/episode_reward_std"] / math.sqrt(result[EPISODES])


def in_words(result: Mapping[str, float]) -> str:
    way = "sampling its actions" if result["final/sampled"] else "acting greedily"
    mean, low, high = readable(result[MEAN], result[LOW], result[HIGH])
    many = f"(95% interval {low} to {high}) on {result[EPISODES]:.0f} new episodes"
    evidence = many if result[EPISODES] > 1 else "on the one new episode that there was time for"
    text = f"The final policy scores {mean} {evidence}, {way}."
    if cut := result["final/episodes_cut_off"]:
        text += f" {cut:.0f} of them were cut off at {result['final/episode_len_max']:,.0f} steps."
    return text


def costs_in_words(result: Mapping[str, float], limits: Mapping[str, float], at: str = "") -> str:
    """`at` is what the keys of the result begin with."""
    return "\n".join(
        f"Its mean {key} is {result[f'{at}cost_mean/{key}']:.4g}, against a limit of {limit:g}, "
        f"and {result[f'{at}cost_over_share/{key}']:.0%} of the episodes are over that."
        for key, limit in limits.items()
    )


def readable(mean: float, low: float, high: float, *others: float) -> list[str]:
    """With enough digits to tell the interval's ends apart."""
    width, size = high - low, abs(mean)
    digits = max(4, min(2 + math.ceil(math.log10(size / width)), 9)) if width > 0 and size else 4
    return [f"{x:.{max(digits, len(f'{abs(x):.0f}'))}g}" for x in (mean, low, high, *others)]


def _steps(episodes: Sequence[EpisodeStats]) -> int:
    return sum(episode.length for episode in episodes)
