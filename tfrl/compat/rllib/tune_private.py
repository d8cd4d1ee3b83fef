"""All that tfrl takes from Ray Tune's private parts, each because Tune has no public way."""

from collections.abc import Iterable
from typing import Any

import ray
from ray.tune import registry

from tfrl.base.errors import ConfigError
from tfrl.cluster.ray_private import TESTED_VERSIONS


def _require_tested() -> None:
    first, last = TESTED_VERSIONS
    if not first <= tuple(map(int, ray.__version__.split(".")[:2])) <= last:
        oldest, newest = ("{}.{}".format(*version) for version in TESTED_VERSIONS)
        raise ConfigError(
            f"tfrl works with the Tune of Ray {oldest} to {newest}, and this is {ray.__version__}. "
            f"Run `pip install 'ray[tune]=={newest}.*'`."
        )


def registered_env(name: str) -> Any:
    """What `tune.register_env` was given under this name, or None."""
    _require_tested()
    known, key = registry._global_registry, (registry.ENV_CREATOR, name)
    return known.get(*key) if known.contains(*key) else None


def accept_as_config(cls: type) -> None:
    """Makes Tune take an instance in place of a dict, and call its `to_dict`."""
    _require_tested()
    ray.tune.tune._Config.register(cls)


def keep_trainables(names: Iterable[str]) -> None:
    """Otherwise Tune would forget them at `ray.shutdown()`, and then import RLlib's own."""
    _require_tested()
    kept = {(registry.TRAINABLE_CLASS, name) for name in names}

    class Lasting(dict):  # Registrations that await a Ray. Each new Ray gets those that stay.
        def clear(self) -> None:
            for key in self.keys() - kept:
                del self[key]

    registry._global_registry._to_flush = Lasting(registry._global_registry._to_flush)
