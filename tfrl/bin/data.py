"""Summarises an offline data set. It takes files, folders and globs.

tfrl data data/demo
tfrl data 'logs/*.csv' --json
tfrl data logs.csv --columns='{obs: [Stock, Sold], action: Order, reward: Margin, episode: Site}'
"""

import json

from absl import flags

from tfrl.base.errors import ConfigError
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.configs import text
from tfrl.datasets import summary
from tfrl.datasets.episodes import Episodes


def define_flags() -> None:
    flags.DEFINE_string(
        "columns",
        None,
        "What each column is, as a mapping with the keys obs, action, reward, episode, time, "
        "terminated, truncated, action_prob and ignore. The others are found by their usual names.",
    )
    flags.DEFINE_integer("episode_length", None, "Splits the log into episodes of this many steps.")
    flags.DEFINE_list("ignore_keys", [], "Comma-separated keys to drop from a Dict observation.")
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main(paths: list[str]) -> None:
    if not paths:
        raise ConfigError("Give the data to look at: tfrl data PATH.")
    keys = [key.strip("[] ") for key in FLAGS.ignore_keys]  # Also [a,b], as --set has it.
    columns = text.parse(FLAGS.columns or "{}", "--columns")
    with common.stdout_to_stderr():
        episodes = Episodes.load(
            paths, columns=columns, episode_length=FLAGS.episode_length, ignore_keys=keys
        )
    print(json.dumps(summary.summarize(episodes)) if FLAGS.json else summary.describe(episodes))


def run() -> None:
    common.run_binary(__doc__, define_flags, main, takes_paths=True)


if __name__ == "__main__":
    run()
