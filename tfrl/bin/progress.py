"""Training's progress: one live line on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.status import Status
from rich.text import Text

from tfrl.experiments.seeds import Seed
from tfrl.training import held_out
from tfrl.training.evaluator import SCORE

_LINE_EVERY_S = 5.0


class Progress:
    """A callback for `tfrl.train`."""

    def __init__(self) -> None:
        starting = "Starting and compiling..."
        self._live = Status(starting, console=Console()) if sys.stdout.isatty() else None
        self._printed_at, self._pending = -math.inf, ""
        self._score: dict[str, float] = {}  # The newest evaluation's.
        self.has_result = False
        self._before: Mapping[str, Any] | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
        self._flush()

    def __call__(self, result: Mapping[str, Any]) -> None:
        self.has_result = True
        self._score |= {key: result[key] for key in result if key == SCORE or "estimate/" in key}
        self._pending = _line({**result, **self._score}, self._before)
        if self._live:
            self._live.update(Text(self._pending))
        if time.monotonic() - self._printed_at >= _LINE_EVERY_S:
            self._before = result
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            print(self._pending, flush=True)
        self._printed_at, self._pending = time.monotonic(), ""


class SeedsProgress:
    """A line for each seed."""

    def __init__(self, seeds: Sequence[Seed]) -> None:
        self._seeds, self._printed = seeds, dict[int, tuple[float, str]]()
        self._live = Live(get_renderable=self._all) if sys.stdout.isatty() else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def __call__(self, seed: Seed) -> None:
        at, status = self._printed.get(seed.number, (0, ""))
        if not self._live and (status != seed.status or time.monotonic() - at >= _LINE_EVERY_S):
            self._printed[seed.number] = time.monotonic(), seed.status
            print(self._one(seed), flush=True)

    def _all(self) -> Text:
        return Text("\n".join(map(self._one, self._seeds)), no_wrap=True, overflow="ellipsis")

    def _one(self, seed: Seed) -> str:
        width = max(len(str(x.number)) for x in self._seeds)
        line = _line(seed.result, None) if seed.result else ""
        return f"seed {seed.number:<{width}}  {seed.status:<7} {line}".rstrip()


def _line(result: Mapping[str, Any], before: Mapping[str, Any] | None) -> str:
    """The rate is since the last printed line, which is steadier than one iteration's."""
    steps, seconds, rate = result["timesteps_total"], result["time_total_s"], result["steps_per_s"]
    if before:
        rate = (steps - before["timesteps_total"]) / max(seconds - before["time_total_s"], 1e-9)
    mean, each = result["episode_reward_mean"], result["step_reward_mean"]
    reward = f"return {'-' if math.isnan(mean) else format(mean, '.4g'):>7}"
    if math.isnan(mean) and not math.isnan(each):  # No episode has ended yet.
        reward = f"reward a step {each:.3g}"
    parts = [
        f"{seconds:6.1f} s",
        f"{steps:>10,} steps",
        reward,
        f"{result['episodes_total']:>7,} episodes",
        f"{rate:>7,.0f} steps/s",
    ]
    if math.isnan(each) and not result["episodes_total"]:  # It learns from logs, and plays none.
        del parts[2:4]
    parts += [f"{k[10:]} {x:.4g}" for k, x in result.items() if k.startswith("cost_mean/")]
    if SCORE in result:
        parts.append(f"evaluation {result[SCORE]:.4g}")
    if "self_play/rating" in result:
        parts.append(f"rating {result['self_play/rating']:.0f}")
    if held_out.MEAN in result:
        ends = (result[key] for key in (held_out.MEAN, held_out.LOW, held_out.HIGH))
        parts.append("estimated {:.4g} ({:.4g} to {:.4g})".format(*ends))
    if "holdout_loss" in result:
        parts.append(f"held-out loss {result['holdout_loss']:.4g}")
    if result["num_worker_restarts"]:
        parts.append(
            f"{result['num_healthy_workers']} workers, {result['num_worker_restarts']} restarts"
        )
    return "  ".join(parts)
