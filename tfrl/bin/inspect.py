"""Plays one episode, and draws what the policy remembers over it.

  tfrl inspect --policy=runs/demo --out=memory.png

It draws GTrXL's attention by step and distance, the DNC's writes, reads and usage, or any other
core's state, under the episode's observations, actions and rewards.
"""

from absl import flags

from tfrl.analysis import figures, inspection
from tfrl.bin import common
from tfrl.bin.common import FLAGS


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "A run directory or a checkpoint.")
    flags.DEFINE_string(
        "out", "memory.png", f"The image file to write: {', '.join(figures.FORMATS)}."
    )
    flags.DEFINE_integer(
        "max_steps", inspection.MAX_STEPS, "Cuts off the episode after this many steps."
    )
    common.define_play_flags()


def main() -> None:
    policy = common.required("policy")
    inspection.inspect(policy, FLAGS.out, max_steps=FLAGS.max_steps, **common.play_options())
    print(f"Wrote {FLAGS.out}")


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
