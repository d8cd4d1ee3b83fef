"""Makes an earlier version of an export the one that is served.

tfrl rollback serving/depot          # Lists the versions, and changes nothing.
tfrl rollback serving/depot --to=3

Later versions are moved into the directory's .withdrawn/, from where --to brings one back.
"""

from pathlib import Path

from absl import flags

from tfrl.base.errors import ConfigError
from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.serving import versions


def define_flags() -> None:
    flags.DEFINE_integer("to", None, "The version to serve.")


def main(paths: list[str]) -> None:
    if len(paths) != 1:
        raise ConfigError("Give one export directory: tfrl rollback DIR --to=VERSION.")
    if FLAGS.to is not None:
        versions.rollback(paths[0], FLAGS.to)
    print("\n".join(map(common.printable, versions.listed(Path(paths[0]).expanduser()))))
    if FLAGS.to is None:
        print("Nothing was changed. Choose a version with --to.")


def run() -> None:
    common.run_binary(__doc__, define_flags, main, takes_paths=True)


if __name__ == "__main__":
    run()
