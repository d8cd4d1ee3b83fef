"""Compares the inputs in a log with those that a policy was trained on.

tfrl drift --policy=serving/depot --data=production/
tfrl drift --policy=serving/depot --data='production/2026-03-*' --out=drift.png
"""

import json

from absl import flags

from tfrl.analysis import drift
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.configs import text


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "An export, a run or a checkpoint.")
    flags.DEFINE_string("data", None, "A decision log, or other logged episodes.")
    flags.DEFINE_string("columns", None, "What each column of --data is, as in `tfrl data`.")
    flags.DEFINE_string("baseline", None, "A healthy log, to compare with instead.")
    flags.DEFINE_string("agent", None, "With several agents, the one whose policy made the log.")
    flags.DEFINE_string("out", None, "Draws the inputs in this picture.")
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main() -> None:
    options = {name: FLAGS[name].value for name in ("baseline", "agent", "out")}
    options["columns"] = text.parse(FLAGS.columns or "{}", "--columns")
    with common.stdout_to_stderr():
        result = drift.drift(common.required("policy"), common.required("data"), **options)
    words = "\n".join(map(common.printable, drift.in_words(result)))
    print(json.dumps(result) if FLAGS.json else words)


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
