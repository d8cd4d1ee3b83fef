"""Writes a policy for serving, as the next numbered version in a directory.

tfrl export --policy=runs/demo --export_dir=serving/demo
"""

from absl import flags

import tfrl
from tfrl.bin import common


def define_flags() -> None:
    flags.DEFINE_string("policy", None, "A run directory or a checkpoint.")
    flags.DEFINE_string("export_dir", None, "The directory that holds the versions.")


def main() -> None:
    print(f"Exported {tfrl.export(common.required('policy'), common.required('export_dir'))}")


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
