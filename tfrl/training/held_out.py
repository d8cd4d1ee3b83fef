"""IQL's estimate of its return, on the episodes that it holds out."""

import functools
import logging
from collections.abc import Mapping

import numpy as np

from tfrl.base.errors import DataError
from tfrl.datasets import prints
from tfrl.datasets.sampling import Steps
from tfrl.serving.policy import Policy
from tfrl.training import final_score

MEAN, LOW, HIGH = (f"estimate/episode_reward_{x}" for x in ("mean", "low", "high"))
LOGGED, VERDICT = "estimate/logged_mean", "estimate/verdict"
CAN_TELL, SAMPLED = "estimate/can_tell", "estimate/sampled"
_SIGNS = {"better": 1, "unknown": 0, "worse": -1}
_GROWTH = 3  # Of the iterations between estimates, each of which takes as long as several.


class HeldOut:
    def __init__(self, steps: Steps, episodes: np.ndarray, seed: int) -> None:
        from tfrl.estimation import estimate  # It loads TensorFlow.

        self._seed, self._log = seed, None
        # A few episodes all lie far apart, so only many can show that a policy leaves them.
        self._world = functools.cache(lambda: estimate.world_of(steps, seed))
        self._is_seen = prints.is_among(steps.task.log["trained_on"][:-1], steps)
        if self._is_seen:
            logging.getLogger("tfrl").warning(
                "The policy that this run began from was trained on this log, so the held-out "
                "episodes cannot show that it is better."
            )
        try:
            self._log = estimate.log_of(steps, episodes, seed)[0]
        except DataError:
            logging.getLogger("tfrl").warning(
                f"The return is not estimated, since that takes {estimate.LEAST_EPISODES} finished "
                "episodes that are held out. Raise `holdout`."
            )

    def is_due(self, iteration: int) -> bool:
        return iteration > 1 and _GROWTH**40 % iteration == 0

    def keys(self, policy: Policy, may_choose: bool) -> dict[str, float]:
        """If it `may_choose`, of greedy play, unless only sampling stays within the log."""
        from tfrl.estimation import estimate, replaying, simulation

        def strays_if(explore: bool) -> float:
            log, world = self._world()
            replayed = replaying.of_policy(policy, log, self._seed, explore)
            return simulation.strays(log, world, replayed, self._seed)

        if not self._log:
            return {}
        about = policy.description
        explore = about.acts == "sampled" and not may_choose
        strays = strays_if(explore) if about.remembers else 0.0
        # The noise of a continuous action is not the log's, but a floor for going on online.
        may_sample = may_choose and not about.task.continuous
        if may_sample and strays > estimate.MOST_STRAYS >= (fewer := strays_if(True)):
            explore, strays = True, fewer
        replayed = replaying.of_policy(policy, self._log, self._seed, explore)
        found = estimate.estimate(self._log, replayed, self._seed, self._is_seen, strays)
        return {
            MEAN: found["estimate"],
            LOW: found["low"],
            HIGH: found["high"],
            LOGGED: found["logged_mean"],
            VERDICT: _SIGNS[found["verdict"]],
            CAN_TELL: int(found["can_tell"]),
            SAMPLED: int(explore),
            "estimate/effective_episodes": found["effective_episodes"],
        }


def score(keys: Mapping[str, float]) -> float:
    """For `best/`. A mere guess, however high, counts as the low end of its interval."""
    return keys[MEAN if keys[CAN_TELL] else LOW]


def in_words(result: Mapping[str, float]) -> str:
    mean, low, high, logged = final_score.readable(
        *(result[key] for key in (MEAN, LOW, HIGH, LOGGED))
    )
    verdict = {1: "It is better", -1: "It is worse", 0: "Whether it is better is unknown"}
    is_chosen = result.get(SAMPLED) and final_score.MEAN not in result
    way = " It samples its actions, since greedy ones lead out of the log." if is_chosen else ""
    return (
        f"On the held-out episodes, which earned {logged}, the final policy would earn about "
        f"{mean} (95% interval {low} to {high}). {verdict[int(result[VERDICT])]}.{way}"
    )
