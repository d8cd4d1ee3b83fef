"""Draws the learning curves of runs, or of every run in a directory.

  tfrl plot runs/a runs/b --out=curves.png
  tfrl plot runs --group_by=model --metric=episode_reward_mean,learner/entropy --x=time_total_s

Runs that differ only in their seed make one curve: their mean, in a band from lowest to highest.
"""

from absl import flags

from tfrl.analysis import curves, figures
from tfrl.base.errors import ConfigError
from tfrl.bin import common
from tfrl.bin.common import FLAGS


def define_flags() -> None:
    flags.DEFINE_string(
        "out", "curves.png", f"The image file to write: {', '.join(figures.FORMATS)}."
    )
    flags.DEFINE_multi_string(
        "metric",
        [],
        "The metrics to plot, each in its own panel. Default: the return, and any costs.",
    )
    flags.DEFINE_string("x", "timesteps_total", "The metric on the x-axis, such as time_total_s.")
    flags.DEFINE_multi_string(
        "group_by", [], "Draws one curve for each value of these settings, such as lr or model."
    )


def main(paths: list[str]) -> None:
    if not paths:
        raise ConfigError("Name the runs to draw, as in `tfrl plot runs/a runs/b`.")
    metrics = _listed("metric")
    curves.plot(paths, FLAGS.out, metrics, FLAGS.x, _listed("group_by"))
    print(f"Wrote {FLAGS.out}")


def _listed(name: str) -> list[str]:
    """A flag may be repeated, or hold commas."""
    keys = ",".join(FLAGS[name].value or ()).split(",")
    return [key.strip() for key in keys if key.strip()]


def run() -> None:
    common.run_binary(__doc__, define_flags, main, takes_paths=True)


if __name__ == "__main__":
    run()
