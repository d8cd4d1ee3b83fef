"""Scores a policy by playing episodes, or estimates its return from logs.

tfrl evaluate --policy=runs/demo --episodes=100
tfrl evaluate --policy=serving/demo --env=tfrl/StatelessCartPole-v0 --seed=1 --json
tfrl evaluate --policy=runs/new --baseline=rules:reorder
tfrl evaluate --policy=runs/new --data=more_logs.csv --out=evidence.png
"""

import json
from collections.abc import Mapping
from typing import Any

from absl import flags

import tfrl
from tfrl.analysis import evidence
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.configs import text
from tfrl.configs.logs import DataSettings
from tfrl.training.final_score import costs_in_words, readable


def define_flags() -> None:
    flags.DEFINE_string(
        "policy", None, "A run, a checkpoint, an export, a server's address or a module:rule."
    )
    flags.DEFINE_integer("episodes", 100, "The number of episodes to play.")
    flags.DEFINE_integer("max_steps", 100_000, "Cuts off an episode after this many steps.")
    common.define_play_flags()
    flags.DEFINE_string("baseline", None, "Another policy or rule, to play the same episodes.")
    flags.DEFINE_string("video", None, "Records the episodes in this .gif or .mp4 file.")
    flags.DEFINE_string(
        "data",
        None,
        "Estimates the return from these logs, without playing. --set then takes the settings that "
        "say how to read them, such as episode_length.",
    )
    flags.DEFINE_string("columns", None, "What each column of --data is, as in `tfrl data`.")
    flags.DEFINE_string("out", None, "Draws the estimate from --data in this picture.")
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main() -> None:
    options = common.play_options(*DataSettings.model_fields.keys() - {"data"}, "constraints")
    options |= {"columns": text.parse(FLAGS.columns, "--columns")} if FLAGS.columns else {}
    options |= {name: FLAGS[name].value for name in ("max_steps", "video", "baseline", "data")}
    with common.stdout_to_stderr():
        scores = tfrl.evaluate(common.required("policy"), FLAGS.episodes, **options, out=FLAGS.out)
    in_words = _in_words if FLAGS.data is None else evidence.in_words
    print(json.dumps(scores) if FLAGS.json else in_words(scores))


def _in_words(scores: Mapping[str, Any]) -> str:
    lines = [
        f"Mean return {scores['episode_reward_mean']:.4g} over {scores['episodes']} episodes "
        f"(std {scores['episode_reward_std']:.3g}, lowest {min(scores['returns']):.4g}, "
        f"highest {max(scores['returns']):.4g}); mean length {scores['episode_len_mean']:.4g}."
    ]
    for key in (key for key in scores if key.startswith("agent_reward_mean/")):
        lines.append(f"  {key.partition('/')[2]}: {scores[key]:.4g}")
    if limits := scores.get("constraints"):
        lines.append(costs_in_words(scores, limits))
    if "difference" in scores:
        ends = scores["difference_low"], scores["difference_high"]
        verdict = (
            "is better" if ends[0] > 0 else "is worse" if ends[1] < 0 else "may be no different"
        )
        mean, low, high = readable(scores["difference"], *ends)
        lines.append(
            f"The baseline scores {scores['baseline_reward_mean']:.4g} on the same episodes. The "
            f"policy {verdict}: its lead is {mean} (95% interval {low} to {high})."
        )
        if limits:
            lines.append(
                costs_in_words(scores, limits, "baseline_").replace("Its", "The baseline's", 1)
            )
    return "\n".join(lines)


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
