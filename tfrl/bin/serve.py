"""Serves an export directory over TF Serving's REST and gRPC, for a laptop or a test.

tfrl serve --export_dir=serving/demo --model_name=demo

New versions are picked up within a second. There is no TLS and no login: in production, give the
same directory to TF Serving.
"""

import inspect
import signal
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags

from tfrl.bin import common
from tfrl.bin.common import FLAGS
from tfrl.serving.server.host import Host

_OPTIONS: dict[str, tuple[Any, str]] = {  # Of `Host`, which has their defaults.
    "host": (flags.DEFINE_string, "The address to listen on. 0.0.0.0 accepts other machines."),
    "rest_api_port": (flags.DEFINE_integer, "The port for REST; 0 takes a free one."),
    "port": (flags.DEFINE_integer, "The port for gRPC; 0 takes a free one."),
    "num_versions": (flags.DEFINE_integer, "How many of the newest versions stay loaded."),
    "max_request_mb": (flags.DEFINE_float, "The largest request to accept, in megabytes."),
}
_PARAMETERS = inspect.signature(Host).parameters


def define_flags() -> None:
    flags.DEFINE_string("export_dir", None, "The export directory, which holds numbered versions.")
    flags.DEFINE_string(
        "model_name", None, "The model's name in URLs. Default: the directory's name."
    )
    for name, (define, meaning) in _OPTIONS.items():
        define(name, _PARAMETERS[name].default, meaning)


def main() -> None:
    export_dir = common.required("export_dir")
    name = FLAGS.model_name or Path(export_dir).resolve().name
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Finishes requests.
    with Host(export_dir, name, **{key: getattr(FLAGS, key) for key in _OPTIONS}) as host:
        print(f"Serving {host.rest_address} and {host.grpc_address}", flush=True)
        while True:
            time.sleep(1)  # A signal that another thread receives waits for this one to wake.


def run() -> None:
    common.run_binary(__doc__, define_flags, main)


if __name__ == "__main__":
    run()
