"""Compares the final scores of runs, and shows their steps, time and the settings that differ.

  tfrl compare runs/a runs/b
  tfrl compare runs --metric=evaluation/episode_reward_mean --json

Runs that differ only in their seed make one group.
"""

import dataclasses
import itertools
import json
from typing import Any

from absl import flags
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tfrl.analysis import comparison
from tfrl.base.errors import ConfigError
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.training import held_out

_ALL_PAIRS = 5  # With more groups than this, each is tested against the best alone.
_MOST_SETTINGS = 4  # Another model or task makes a run choose a dozen other settings.
_FIRST = "algo", "env", "model.name"


def define_flags() -> None:
    flags.DEFINE_string(
        "metric",
        comparison.TRAINING_SCORE,
        "The metric to compare, at its last value. Unless given, final scores take its place.",
    )
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main(paths: list[str]) -> None:
    if not paths:
        raise ConfigError("Name the runs to compare, as in `tfrl compare runs/a runs/b`.")
    compared = comparison.compare(paths, FLAGS.metric if FLAGS["metric"].present else None)
    groups = compared.groups
    pairs = list(itertools.combinations(groups, 2))
    pairs = pairs if len(groups) <= _ALL_PAIRS else pairs[: len(groups) - 1]
    alike = [(a, b) for a, b in pairs if not comparison.differ(a.scores, b.scores)]
    if FLAGS.json:
        found = dataclasses.asdict(compared)
        found["not_told_apart"] = [[a.name, b.name] for a, b in alike]
        # A setting may be infinite, which JSON cannot say.
        print(json.dumps(json.loads(json.dumps(found, default=str), parse_constant=str)))
        return
    numbers = "Runs", "Score", "95% interval", "Steps", "Seconds"
    columns = (Column(name, justify="right", no_wrap=True) for name in numbers)
    table = Table(Column("Group", overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("Settings that differ", overflow="fold")
    for x in groups:
        interval = "-" if x.low is None else f"{x.low:.4g} to {x.high:.4g}"
        cells = x.name, x.runs, f"{x.mean:.4g}", interval, f"{x.steps:,.0f}", f"{x.seconds:,.0f}"
        table.add_row(*(Text(common.printable(cell)) for cell in (*cells, _shown(x.settings))))
    console = Console()
    console.print(table) if console.is_terminal else Console(width=200).print(table)
    for note in _notes(compared):
        print(common.printable(note))
    if any(1 < x.runs < 5 for x in groups):
        print("With fewer than five runs, an interval is too narrow.")
    for a, b in alike:
        why = (
            "one run gives no estimate of the variance"
            if 1 in (a.runs, b.runs)
            else "the gap may be luck"
        )
        names = common.printable(f"{a.name} and {b.name}")
        print(f"These seeds cannot tell {names} apart: {why}. Add seeds.")


def _notes(compared: comparison.Comparison) -> list[str]:
    notes = []
    if not FLAGS["metric"].present and compared.metric == held_out.MEAN:
        notes.append("These are estimates, each from its own run's held-out episodes.")
    elif not FLAGS["metric"].present and compared.metric != comparison.FINAL_SCORE:
        notes.append(
            "Not every run has a final score, so these are the last returns in training. For a "
            "stored policy's own, use `tfrl evaluate`."
        )
    for group in compared.groups:
        for key in (x.partition("/")[2] for x in group.costs if x.startswith("cost_mean/")):
            cost, share = (group.costs[f"{x}/{key}"] for x in ("cost_mean", "cost_over_share"))
            notes.append(
                f"{group.name}: mean {key} {cost:.4g}, with {share:.0%} of the episodes over."
            )
        if group.over_a_limit:
            notes.append(f"{group.name}: {group.over_a_limit} of the runs do not keep the limits.")
    if compared.unfinished:
        notes.append(
            f"Unfinished runs, still training or stopped early: {', '.join(compared.unfinished)}"
        )
    if compared.missing:
        notes.append(f"Missing seeds, failed or not started: {', '.join(compared.missing)}")
    return notes


def _shown(settings: dict[str, Any]) -> str:
    keys = sorted(settings, key=lambda key: key not in _FIRST)
    words = [f"{key}={str(settings[key]).replace(' ', '')}" for key in keys[:_MOST_SETTINGS]]
    rest = len(keys) - len(words)
    return " ".join(words) + (f", and {rest} more in --json" if rest else "")


def run() -> None:
    common.run_binary(__doc__, define_flags, main, takes_paths=True)


if __name__ == "__main__":
    run()
