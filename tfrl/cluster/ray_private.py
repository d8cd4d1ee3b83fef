"""The only use of Ray's private names: keeping a Ray that tfrl starts to this machine."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import ray

from tfrl.base.errors import ConfigError

# The first and last that have passed the tests. pyproject.toml allows no other.
TESTED_VERSIONS = (2, 50), (2, 61)


@contextlib.contextmanager
def private_settings() -> Iterator[None]:
    """While Ray starts: makes it listen on loopback alone, and call no outside address.

    Its "no cluster" mode binds to loopback, but the driver read that variable as it imported Ray.
    Its API server has no switch: it runs even without the dashboard and usage statistics, and asks
    cloud metadata addresses where it is. A private Ray has no use for it.
    """
    _require_tested_version()
    from ray._private import ray_constants, services

    with (
        _replaced(os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
        _replaced(os.environ, "RAY_USAGE_STATS_ENABLED", "0"),
        _replaced(vars(ray_constants), "ENABLE_RAY_CLUSTER", False),
        _replaced(vars(services), "start_api_server", lambda *_, **__: (None, None)),
    ):
        yield


def _require_tested_version() -> None:
    first, last = TESTED_VERSIONS
    if not first <= tuple(map(int, ray.__version__.split(".")[:2])) <= last:
        raise ConfigError(
            f"tfrl cannot keep Ray {ray.__version__} off the network, only {first[0]}.{first[1]} "
            f"to {last[0]}.{last[1]}. Install one of those, or start Ray yourself: call ray.init() "
            "first, or set `ray_address`."
        )


@contextlib.contextmanager
def _replaced(values: Any, key: str, value: object) -> Iterator[None]:
    before, values[key] = values.get(key), value
    try:
        yield
    finally:
        if before is None:
            del values[key]
        else:
            values[key] = before
