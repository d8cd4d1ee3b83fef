"""Records the episodes of a policy, or of your own controller, as a Minari data set.

tfrl collect --policy=runs/demo --episodes=500 --out=data/demo
tfrl collect --policy=my_module:controller --env=Pendulum-v1 --out=data/mine
"""

import shlex
import statistics

from absl import flags

from tfrl.analysis.collecting import collect
from tfrl.bin import common
from tfrl.bin.common import FLAGS


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "A run, a checkpoint, an export, or module:callable.")
    flags.DEFINE_string("out", None, "A new folder for the data set.")
    flags.DEFINE_integer("episodes", 100, "The number of episodes to record.")
    flags.DEFINE_list(
        "shared_keys",
        [],
        "Keys of env_config or of wrappers' arguments whose text may be recorded.",
    )
    common.define_play_flags()


def main() -> None:
    returns = collect(
        common.required("policy"),
        common.required("out"),
        FLAGS.episodes,
        shared_keys=FLAGS.shared_keys,
        **common.play_options(),
    )
    print(
        f"Recorded {len(returns)} episodes with a mean return of {statistics.fmean(returns):.4g}. "
        f"Next: tfrl data {shlex.quote(FLAGS.out)}"
    )


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
