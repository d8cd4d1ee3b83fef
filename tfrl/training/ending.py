"""The end of a run: its policy is scored, and `stop_return` confirmed, on new episodes."""

import contextlib
import logging
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfrl.training import final_score
from tfrl.training.limits import Limits, episodes_to_confirm
from tfrl.training.signals import OutOfTime, deadline

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm

OVERTIME_S = 5.0  # How long past `stop_seconds` an iteration, or the final score, may go on.
_log = logging.getLogger("tfrl")


class Ending:
    def __init__(
        self, algorithm: "Algorithm", limits: Limits, cleanup: contextlib.ExitStack
    ) -> None:
        """Until `cleanup` closes, the weights that ended the run stay as they were scored."""
        self._algorithm, self._limits, self._cleanup = algorithm, limits, cleanup
        self.has_ended = False

    def if_due(self, result: Mapping[str, Any]) -> dict[str, float]:
        """The final score if the run ends with this result, and otherwise nothing."""
        algorithm, limits = self._algorithm, self._limits
        if limits.ran_out(result):
            return self.now(result)
        tries = algorithm.confirming
        if not limits.looks_solved(result, algorithm.config) or (
            result["timesteps_total"] < tries.get("not_before", 0)
        ):
            return {}
        with algorithm.lock:
            try:
                score, final = self._score(episodes_to_confirm(algorithm.config), self._deadline())
            except Exception as error:  # A simulator may fail now and then, as in training.
                _log.warning("`stop_return` could not be confirmed, so training goes on: %s", error)
                tries["not_before"] = int(1.1 * result["timesteps_total"])
                return {}
            if not score or limits.is_clear(final):  # Without a score, the time is up.
                return self._end(score, final)
        # Trying again waits longer each time, so that a target out of reach costs little.
        failures = tries["failures"] = tries.get("failures", 0) + 1
        pause = score.steps * min(2**failures, 20)
        tries["not_before"] = result["timesteps_total"] + pause
        _log.info(
            "Training episodes reached %g, but %d new ones do not confirm it (%.4g +- %.2g). "
            "Training goes on.",
            limits.stop_return,
            len(score.episodes),
            final[final_score.MEAN],
            final_score.standard_error(final),
        )
        return {}

    def now(self, result: Mapping[str, Any]) -> dict[str, float]:
        """Ends the run, and gives its final score, if it can have one."""
        config = self._algorithm.config
        is_near = self._limits.looks_solved(result, config)
        with self._algorithm.lock:
            self._algorithm.use_average(True)
            try:
                least = episodes_to_confirm(config) if is_near or config.limits else 2
                return self._end(*self._within_limits(least))
            except Exception as error:  # Not worth the run, which must still be exported.
                _log.warning("The final policy could not be scored: %s", error)
                return self._end(None, {})

    def _within_limits(self, least: int) -> tuple[final_score.Score | None, dict[str, float]]:
        """A policy wanders around its limits, so earlier ones are tried if the last is over."""
        average, until = self._algorithm.average, self._deadline()
        _, final = last = self._score(least, until)
        if final.get(final_score.KEPT, 1) == 1 or not average:
            return last
        # If it may be over by mere luck, that is not worth a much worse policy.
        floor = -math.inf
        if not final[final_score.KEPT]:
            floor = final[final_score.LOW] - 0.1 * abs(final[final_score.MEAN])
        for step, vector in reversed(average.marked):
            with contextlib.ExitStack() as undo:
                undo.callback(average.exchange, average.exchange(vector))
                _, found = earlier = self._score(least, until)
                if found.get(final_score.KEPT) == 1 and found[final_score.MEAN] >= floor:
                    _log.info("The last policy was over a limit, so that of step %d is kept.", step)
                    undo.pop_all()
                    return earlier
            if not found:
                break
        return last

    def _deadline(self) -> float:
        seconds = self._limits.stop_seconds or math.inf
        left = max(seconds - self._algorithm.seconds(), 0) + max(OVERTIME_S, 0.05 * seconds)
        return time.monotonic() + left

    def _score(self, least: int, until: float) -> tuple[final_score.Score | None, dict[str, float]]:
        algorithm, left = self._algorithm, max(until - time.monotonic(), 0.001)
        try:
            with deadline(left, lambda: time.monotonic() >= until):
                score = algorithm.score_policy(least)
        except OutOfTime:
            _log.warning("`stop_seconds` has passed, so the final policy is not scored.")
            score = None
        return score, final_score.keys(score) if score else {}

    def _end(self, score: final_score.Score | None, final: dict[str, float]) -> dict[str, float]:
        self._cleanup.enter_context(self._algorithm.lock)  # A learner thread waits.
        if score:
            self._algorithm.set_acts(score.acts)
        final = final | self._algorithm.estimate()
        self.has_ended, self._algorithm.final = True, final
        if final.get(final_score.KEPT) == -1:
            _log.warning("The final policy does not keep its limits.")
        if score and score.seen:
            self._algorithm.inputs.take_play(score.seen)
        return final
