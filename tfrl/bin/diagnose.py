"""Reads a run, plays its policy, and names the likely reasons that it does not learn.

tfrl diagnose runs/a
tfrl diagnose runs/a --json
"""

import json
import textwrap

from absl import flags

from tfrl.analysis.diagnosis import diagnose
from tfrl.base.errors import ConfigError
from tfrl.bin import common
from tfrl.bin.common import FLAGS


def define_flags() -> None:
    common.define_env_flags()
    flags.DEFINE_bool("json", False, "Prints one JSON object.")


def main(paths: list[str]) -> None:
    if len(paths) != 1:
        raise ConfigError("Name one run, as in `tfrl diagnose runs/a`.")
    with common.stdout_to_stderr():
        findings = diagnose(paths[0], **common.env_options())
    if FLAGS.json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
        return
    for number, (code, *paragraphs) in enumerate(findings, 1):
        print(f"{number}. {code}")
        for paragraph in paragraphs:
            print(textwrap.indent(textwrap.fill(paragraph, 76, break_on_hyphens=False), "   "))
    if not findings:
        print("Found nothing wrong. If the return is too low, train for longer or try `tfrl tune`.")


def run() -> None:
    common.run_binary(__doc__, define_flags, main, takes_paths=True)


if __name__ == "__main__":
    run()
