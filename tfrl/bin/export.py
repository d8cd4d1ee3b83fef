"""Writes a policy for serving, as the next numbered version in a directory.

tfrl export --policy=runs/demo --export_dir=serving/demo
tfrl export --policy=runs/demo --export_dir=edge/demo --format=onnx
"""

import sys

from absl import flags

import tfrl
from tfrl.bin import common
from tfrl.serving import layout, origin


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "A run directory or a checkpoint.")
    flags.DEFINE_string("export_dir", None, "The directory to add the new version to.")
    flags.DEFINE_string("format", "saved_model", "saved_model (for TF Serving), litert or onnx.")
    flags.DEFINE_bool("force", False, "Adds the version even if the last one has other spaces.")


def main() -> None:
    policy, export_dir = common.required("policy"), common.required("export_dir")
    version = tfrl.export(policy, export_dir, common.FLAGS.format, force=common.FLAGS.force)
    about = layout.description(layout.find(version) or layout.find_team(version)[0])
    print(f"Exported {version}")
    way = " Its run chose to sample, so a client of your own should call the `sample` signature."
    words = f"It is {origin.in_words(about.origin)}.{way if about.acts == 'sampled' else ''}"
    print(common.printable(words), file=sys.stderr)


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
