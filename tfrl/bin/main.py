"""The `tfrl` script: runs one of the binaries."""

import importlib
import sys

import tfrl
from tfrl.base.errors import suggest

COMMANDS = {
    "train": "Train an agent",
    "evaluate": "Play episodes with a policy and report its score",
    "export": "Export a policy for serving",
    "serve": "Serve an export over REST and gRPC",
    "drift": "Compare the inputs in a log with those of training",
    "rollback": "Serve an earlier version of an export",
    "tune": "Search for better settings",
    "compare": "Compare the scores of runs, over their seeds",
    "diagnose": "Find out why a run does not learn",
    "plot": "Draw the learning curves of runs",
    "inspect": "Draw what a policy remembers over an episode",
    "collect": "Record episodes as an offline data set",
    "data": "Summarise an offline data set",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command == "--version":
        print(tfrl.__version__)
    elif command in ("--help", "-h", "help"):
        print("Usage: tfrl COMMAND [--flag=value ...]\n")
        print("\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()))
        print("\n`tfrl COMMAND --help` lists a command's flags.")
    elif command in COMMANDS:
        sys.argv[:2] = [f"tfrl {command}"]
        importlib.import_module(f"tfrl.bin.{command}").run()
    else:
        print(f"error: Unknown command {command!r}. {suggest(command, COMMANDS)}", file=sys.stderr)
        sys.exit(2)
