"""Searches for better settings, and writes the best as best.yaml.

  tfrl tune --config=my.yaml --stop_steps=2e5 --trials=30 --run_dir=runs/search
  tfrl tune --env=CartPole-v1 --stop_steps=5e4 --search=lr=log:1e-5:1e-2 --search=gamma=off ...
  tfrl tune --run_dir=runs/search --resume

The first trial is your own config. The best three are trained again on three fresh seeds, and their
final policies' scores are reported. The --stop_* limits apply to each trial.
"""

import secrets
import shlex
import statistics
from pathlib import Path
from typing import Any

from absl import flags

from tfrl.base.errors import ConfigError
from tfrl.bin import common, settings
from tfrl.bin.common import FLAGS
from tfrl.configs import plain
from tfrl.experiments import search, search_space
from tfrl.training import final_score


def define_flags() -> None:
    settings.define_flags()
    flags.DEFINE_integer("trials", None, "The number of trials. Default: 20.", 1, 10_000)
    flags.DEFINE_multi_string(
        "search",
        [],
        "Changes the search space, as KEY=RANGE. A range is log:LOW:HIGH, linear:LOW:HIGH, "
        "int:LOW:HIGH, choice:A,B,C or off. May be repeated.",
    )
    flags.DEFINE_string("run_dir", None, "Where to save the trials and best.yaml.")
    flags.DEFINE_bool("resume", False, "Continues the search in --run_dir, or starts it.")


def _record(directory: Path) -> dict[str, Any]:
    stored = search.stored(directory) if FLAGS.resume else {}
    values, limits = settings.from_flags(stored.get("settings", {}))
    values, limits = plain.as_plain(values), limits or stored.get("limits", {})
    config = plain.from_plain(values)
    if not limits or limits.keys() - {"stop_steps", "stop_seconds"}:
        raise ConfigError(
            "Trials compare only on one budget: give --stop_steps or --stop_seconds, and no other "
            "limit."
        )
    if config.is_self_play or not config.plays_episodes:
        raise ConfigError(
            "A search compares returns, which self-play and a run without `env` cannot give."
        )
    settings.check(config)
    space = search_space.changed(
        stored.get("space") or search_space.default(config), FLAGS.search, values
    )
    record = {"settings": values, "limits": limits, "space": space}
    has_scores = any(trial["scores"] for trial in stored.get("trials", ()))
    stored = stored if has_scores else {key: stored[key] for key in stored.keys() & {"count"}}
    for key in (key for key in record if has_scores and record[key] != stored[key]):
        raise ConfigError(
            f"The search in {directory} had the {key} {stored[key]}, and its trials would not "
            f"compare with new ones of {record[key]}. Choose another --run_dir."
        )
    seed = secrets.randbelow(2**31) if config.seed is None else config.seed
    count = FLAGS.trials or stored.get("count", 20)
    return {"seed": seed, "score": final_score.MEAN} | stored | record | {"count": count}


def _shown(params: dict[str, Any]) -> str:
    parts = (f"{k}={x:.3g}" if isinstance(x, float) else f"{k}={x}" for k, x in params.items())
    return common.printable(" ".join(part.replace(" ", "") for part in parts)) or "(your config)"


def main() -> None:
    directory = Path(common.required("run_dir")).expanduser()
    record = _record(directory)
    space = " ".join(f"{key}={x}" for key, x in record["space"].items())
    print(f"Searching {common.printable(space)}", flush=True)

    def show(trial: search.Trial) -> None:
        params = "" if trial.of else _shown(search_space.values_of(record["space"], trial.drawn))
        outcome = trial.error.partition("\n")[0] if trial.error else f"{trial.score:8.4g}"
        line = f"{trial.name}  {trial.state:<8}  {outcome}  {params}"
        print(common.printable(line.rstrip()), flush=True)

    try:
        found = search.search(directory, record, FLAGS.resume, show)
    except KeyboardInterrupt:
        print(f"To continue: tfrl tune --run_dir={shlex.quote(str(directory))} --resume")
        raise
    measured = "of the final policy" if record["score"] else "in training"
    print(f"\nMean return {measured} on fresh seeds:")
    for trial, scores in found.ranking():
        each = ", ".join(f"{score:.4g}" for score in scores)
        print(
            f"{trial.name}  {statistics.fmean(scores):8.4g} ({each})  {_shown(found.params(trial))}"
        )
    print(f"Next: tfrl train --config={shlex.quote(str(directory / search.BEST))}")


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
