"""Trains an agent.

  tfrl train --algo=ppo --env=tfrl/StatelessCartPole-v0 --model=gtrxl --stop_return=150
  tfrl train --config=my.yaml --set=lr=3e-4 --set=model.memory=64 --run_dir=runs/a
  tfrl train --config=my.yaml --seeds=1,2,3 --stop_steps=1e6 --run_dir=runs/b
  tfrl train --run_dir=runs/a --resume --stop_steps=2000000

Named flags override --config, and --set overrides both. --helpfull lists every setting.
Training ends at the first --stop_* limit, or on Ctrl-C. The exit status is 3 if the stored policy
did not reach --stop_return. --resume keeps the run's limits, unless you give new ones.
"""

import contextlib
import math
import re
import secrets
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from absl import flags

import tfrl
from tfrl.analysis import curves
from tfrl.analysis.progress import progress_of
from tfrl.base.errors import CheckpointError, ConfigError
from tfrl.bin import common, settings
from tfrl.bin.common import FLAGS
from tfrl.bin.interrupts import acknowledging
from tfrl.bin.progress import Progress, SeedsProgress
from tfrl.configs import plain, reference
from tfrl.configs.common import Config
from tfrl.experiments import seeds
from tfrl.storage import checkpoint
from tfrl.storage.run_directory import BEST
from tfrl.training import final_score, held_out
from tfrl.training.best import ESTIMATED
from tfrl.training.limits import Limits
from tfrl.training.run import stored_config, stored_limits


def define_flags() -> None:
    settings.define_flags()
    flags.DEFINE_list("seeds", None, "Trains one run for each seed, as in --seeds=1,2,3.")
    flags.DEFINE_string(
        "run_dir",
        None,
        "Where to save the config, metrics and checkpoints. Default: a new folder in runs/.",
    )
    flags.DEFINE_string("export_dir", None, "Exports the final policy here, as a SavedModel.")
    flags.DEFINE_float(
        "export_every_s", None, "Also exports during training, this many seconds apart."
    )
    flags.DEFINE_bool("resume", False, "Continues the run in --run_dir, or starts it if it is new.")
    flags.DEFINE_string(
        "init_from", None, "Starts a new run from the weights of this run, checkpoint or export."
    )


def main() -> int:
    if FLAGS.seeds is not None or (FLAGS.resume and seeds.stored(common.required("run_dir"))):
        return _train_seeds()
    values, limits = settings.from_flags(stored_config(FLAGS.run_dir) if FLAGS.resume else {})
    config = plain.from_plain(values)
    if FLAGS.resume and not limits:
        limits = stored_limits(FLAGS.run_dir).given()
    run_dir = FLAGS.run_dir or _new_run_dir(config)
    try:
        with Progress() as progress, acknowledging(lambda: progress.has_result):
            result = tfrl.train(
                config,
                run_dir=run_dir,
                export_dir=FLAGS.export_dir,
                export_every_s=FLAGS.export_every_s,
                resume=FLAGS.resume,
                init_from=FLAGS.init_from,
                callback=progress,
                **limits,
            )
    except KeyboardInterrupt:
        if stored_config(run_dir):
            print(f"To continue: {_resume_command(run_dir)}")
        raise
    target = limits.get("stop_return")
    missed = target is not None and not Limits(**limits).solved(result, config)
    if final_score.MEAN in result:
        print(final_score.in_words(result))
    if final_score.KEPT in result:
        print(_costs(result, config.limits))
    if held_out.MEAN in result:
        print(held_out.in_words(result))
    if target is not None:
        is_unsure = missed and result.get(final_score.MEAN, -math.inf) >= target
        verdict = "Too few to confirm" if is_unsure else "Did not reach" if missed else "Reached"
        print(f"{verdict} a mean return of {target:g}.")
    _mention_best(Path(run_dir).expanduser() / BEST)
    env = " --data=OTHER_LOGS" if config.env is None else ""
    print(f"The run is in {run_dir}. Next: tfrl evaluate --policy={shlex.quote(str(run_dir))}{env}")
    if config.online and (missed or target is None):
        _point_to_diagnose([run_dir])
    return 4 if result.get(final_score.KEPT) == -1 else 3 if missed else 0


def _costs(result: Mapping[str, float], limits: Mapping[str, float]) -> str:
    lines = [final_score.costs_in_words(result, limits, "final/")]
    for key, limit in limits.items() if result[final_score.KEPT] < 0 else ():
        if (final := result[f"final/cost_mean/{key}"]) > limit:
            least = min(result.get(f"cost_least/{key}", final), final)
            lines.append(
                f"The limit of {limit:g} on {key} is not met. The least mean that was reached is "
                f"{least:.4g}. Train for longer, or raise the limit."
            )
    return "\n".join(lines)


def _mention_best(path: Path) -> None:
    with contextlib.suppress(CheckpointError):  # There may be none.
        state = checkpoint.read(path).state
        kinds = {"score": "evaluation", "training_score": "training return"}
        for key, kind in (kinds | {ESTIMATED: "estimate"}).items():
            if key in state:
                print(f"The checkpoint with the best {kind}, {state[key]:.4g}, is {path}.")


def _point_to_diagnose(run_dirs: list[str | Path]) -> None:
    for run in (run for run in curves.read_runs(run_dirs) if progress_of(run).is_stalled):
        print(f"The return has not improved. See why: tfrl diagnose {shlex.quote(str(run.path))}")
        break


def _train_seeds() -> int:
    if FLAGS.seed is not None or any(x.partition("=")[0].strip() == "seed" for x in FLAGS.set):
        raise ConfigError("Give --seeds or one seed, not both.")
    stored = seeds.stored(common.required("run_dir")) if FLAGS.resume else {}
    numbers = stored["seeds"] if FLAGS.seeds is None else seeds.parse(FLAGS.seeds)
    values, limits = settings.from_flags(stored.get("settings", {}))
    config, limits = plain.from_plain(values), limits or stored.get("limits", {})
    settings.check(config)
    if not limits and len(numbers) > 1:
        raise ConfigError(
            "With --seeds, give a limit such as --stop_steps, so that every seed gets to run."
        )
    directory, each = Path(FLAGS.run_dir or _new_run_dir(config)).expanduser(), []
    init_from = FLAGS.init_from or stored.get("init_from")
    for number in numbers:
        name = f"seed-{number}"
        # A seed that has started keeps what was chosen for it.
        own = settings.from_flags(x)[0] if (x := stored_config(directory / name)) else values
        options = {"export_every_s": FLAGS.export_every_s, "init_from": init_from, **limits}
        options["export_dir"] = FLAGS.export_dir and Path(FLAGS.export_dir, name)
        each.append(seeds.Seed(number, directory / name, own | {"seed": number}, options))
    record = {"seeds": list(dict.fromkeys([*stored.get("seeds", ()), *numbers])), "limits": limits}
    record |= {"settings": plain.as_plain(values), "init_from": init_from}
    try:
        with SeedsProgress(each) as progress:
            seeds.train(directory, each, record, FLAGS.resume, progress)
    except KeyboardInterrupt:
        print(f"To continue: {_resume_command(directory)}")
        raise
    for seed in (failed := [seed for seed in each if seed.status == "failed"]):
        print(f"error: Seed {seed.number}: {seed.error} See {seed.log}.", file=sys.stderr)
    for seed in (seed for seed in each if final_score.MEAN in (seed.result or ())):
        print(f"Seed {seed.number}: {final_score.in_words(result := seed.result or {})}")
        if final_score.KEPT in result:
            print(_costs(result, config.limits))
    if results := {seed.path: seed.result or {} for seed in each if seed not in failed}:
        print(f"The runs are in {directory}. Next: tfrl compare {shlex.quote(str(directory))}")
    solved = [Limits(**limits).solved(x, config) for x in results.values()]
    if config.online and not all(solved):
        _point_to_diagnose(list(results))
    if not failed and any(x.get(final_score.KEPT) == -1 for x in results.values()):
        return 4
    return 1 if failed else 3 if "stop_return" in limits and not all(solved) else 0


def _resume_command(run_dir: str | Path) -> str:
    """Repeats the flags, since a run does not store where it exports to."""
    words = ["tfrl", "train", f"--run_dir={run_dir}", "--resume"]
    for name in FLAGS:
        flag = FLAGS[name]
        if flag.present and name == flag.name and name not in ("run_dir", "resume", "init_from"):
            value = ",".join(FLAGS.seeds) if name == "seeds" else flag.value
            values = value if isinstance(value, list) else [value]
            words += [f"--{name}={value}" for value in values]
    return shlex.join(words)


def _new_run_dir(config: Config) -> Path:
    env = re.sub(r"[^\w-]+", "-", str(config.env or "offline").rpartition("/")[2])
    # The random part keeps apart runs that are launched together.
    return Path(f"runs/{config.algo}-{env}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


def run() -> None:
    common.run_binary(__doc__, define_flags, main, trains=True, full_help=reference.as_text)


if __name__ == "__main__":
    run()
