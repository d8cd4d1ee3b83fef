"""Trains an agent.

  tfrl train --algo=ppo --env=tfrl/StatelessCartPole-v0 --model=gtrxl --stop_return=150
  tfrl train --config=my.yaml --set=lr=3e-4 --set=model.memory=64 --run_dir=runs/a
  tfrl train --run_dir=runs/a --resume --stop_steps=2000000

Settings come from the defaults, then --config, then named flags, then --set; --helpfull lists them.
Training ends at the first limit, or on Ctrl-C. The exit status is 3 if --stop_return was missed.
--resume keeps the run's limits, unless any is given.
"""

import re
import secrets
import shlex
import time
from pathlib import Path
from typing import Any

from absl import flags

import tfrl
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.bin.interrupts import acknowledging
from tfrl.bin.progress import Progress
from tfrl.compat.rllib import files as rllib_files
from tfrl.configs import plain, reference, text
from tfrl.configs.common import Config
from tfrl.configs.models import MODELS
from tfrl.storage.run_directory import BEST
from tfrl.training.run import Limits, stored_config, stored_limits

_NAMED = ("algo", "env", "data", "model", "num_workers", "seed")
_LIMITS = {
    "stop_return": "episode_reward_mean",
    "stop_steps": "timesteps_total",
    "stop_seconds": "time_total_s",
}


def define_flags() -> None:
    flags.DEFINE_string("algo", None, f"One of {', '.join(plain.CONFIGS)}; by default ppo.")
    flags.DEFINE_string(
        "env", None, "A Gymnasium id, module:id, module:callable or a PettingZoo module."
    )
    flags.DEFINE_string(
        "data", None, "Logged episodes for dt, bc, dqn or sac: a file, folder or glob."
    )
    flags.DEFINE_string(
        "model", None, f"One of {', '.join(MODELS)}, or module:Class; by default mlp."
    )
    flags.DEFINE_integer("num_workers", None, "Ray actors that sample; with 0, the driver does.")
    flags.DEFINE_integer("seed", None, "Makes a synchronous run repeatable.")
    flags.DEFINE_string("config", None, "A YAML file of settings: a run's config.yaml, or RLlib's.")
    common.define_set_flag("changes any setting. May be repeated.")
    flags.DEFINE_string(
        "run_dir", None, "Gets the config, metrics and checkpoints; by default a new one in runs/."
    )
    flags.DEFINE_string("export_dir", None, "Gets a SavedModel at the end, as its next version.")
    flags.DEFINE_float("export_every_s", None, "Also exports this often while training.")
    flags.DEFINE_bool("resume", False, "Continues the run in --run_dir, or starts it if it is new.")
    flags.DEFINE_string(
        "init_from", None, "A run or checkpoint whose weights a new run starts from."
    )
    flags.DEFINE_float("stop_return", None, "Stops at this mean return of the last 100 episodes.")
    flags.DEFINE_float("stop_steps", None, "Stops at this many steps in all.")
    flags.DEFINE_float("stop_seconds", None, "Stops at this much training time in all.")


def config_from_flags() -> tuple[Config, dict[str, float]]:
    """The config, and the result keys that an RLlib experiment stops at."""
    stop: dict[str, float] = {}
    values: dict[str, Any] = stored_config(common.required("run_dir")) if FLAGS.resume else {}
    if FLAGS.config:
        settings, stop = rllib_files.read(text.read(FLAGS.config), FLAGS.config, _with_flags({}))
        values |= settings
    values = _with_flags(values)
    if FLAGS["import"].value:
        stored = values.get("imports") or []
        stored = [stored] if isinstance(stored, str) else stored
        values["imports"] = list(dict.fromkeys([*stored, *FLAGS["import"].value]))
    return plain.from_plain(values), stop


def _with_flags(values: dict[str, Any]) -> dict[str, Any]:
    for name in _NAMED:
        if FLAGS[name].value is not None:
            values = plain.override(values, name, FLAGS[name].value)
    return common.with_set_flags(values)


def main() -> int:
    config, stop = config_from_flags()
    limits: dict[str, Any] = {name: stop.pop(key, None) for name, key in _LIMITS.items()}
    limits |= {name: FLAGS[name].value for name in _LIMITS if FLAGS[name].value is not None}
    limits["stop_at"] = stop
    if FLAGS.resume and not Limits(**limits).given():
        limits |= stored_limits(FLAGS.run_dir).given()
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
    target = limits["stop_return"]
    missed = target is not None and not Limits(**limits).solved(result, config)
    if target is not None:
        print(f"{'Did not reach' if missed else 'Reached'} a mean return of {target:g}.")
    if (best := Path(run_dir).expanduser() / BEST).is_dir():
        print(f"The checkpoint with the best score is {best}.")
    env = " --env=YOUR_ENV" if config.env is None else ""
    print(f"The run is in {run_dir}. Next: tfrl evaluate --policy={shlex.quote(str(run_dir))}{env}")
    return 3 if missed else 0


def _resume_command(run_dir: str | Path) -> str:
    """Repeats the flags, since a run does not store where it exports to."""
    words = ["tfrl", "train", f"--run_dir={run_dir}", "--resume"]
    for name in FLAGS:
        flag = FLAGS[name]
        if flag.present and name == flag.name and name not in ("run_dir", "resume", "init_from"):
            values = flag.value if isinstance(flag.value, list) else [flag.value]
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
