"""Plays episodes with a policy and reports its score.

tfrl evaluate --policy=runs/demo --episodes=100
tfrl evaluate --policy=serving/demo --env=tfrl/StatelessCartPole-v0 --seed=1 --json
"""

import json

from absl import flags

import tfrl
from tfrl.bin import common
from tfrl.bin.common import FLAGS


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "A run, a checkpoint, an export or a server's address.")
    flags.DEFINE_integer("episodes", 100, "The number of episodes to play.")
    flags.DEFINE_integer("max_steps", 100_000, "Cuts off an episode after this many steps.")
    common.define_play_flags()
    flags.DEFINE_string("video", None, "Records the episodes in this .gif or .mp4 file.")
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main() -> None:
    with common.stdout_to_stderr():
        scores = tfrl.evaluate(
            common.required("policy"),
            FLAGS.episodes,
            **common.play_options(),
            max_steps=FLAGS.max_steps,
            video=FLAGS.video,
        )
    if FLAGS.json:
        print(json.dumps(scores))
    else:
        print(
            f"Mean return {scores['episode_reward_mean']:.4g} over {scores['episodes']} episodes "
            f"(std {scores['episode_reward_std']:.3g}, lowest {min(scores['returns']):.4g}, "
            f"highest {max(scores['returns']):.4g}); mean length {scores['episode_len_mean']:.4g}."
        )
        for key in (key for key in scores if key.startswith("agent_reward_mean/")):
            print(f"  {key.partition('/')[2]}: {scores[key]:.4g}")


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
