"""Environments as RLlib names them."""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium

from tfrl.base import registry
from tfrl.envs.games import KNOWN_MODULES
from tfrl.envs.tasks import stateless_cart_pole

_from_tune: dict[str, Any] = {}


class StatelessCartPole(gymnasium.Wrapper):
    """The cart-pole without velocities and, like RLlib's, without a time limit."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(stateless_cart_pole(**(config or {})))


def translate_env(env: Any) -> Any:
    """RLlib also takes `module.Class`, and the names given to Tune's `register_env`."""
    if not isinstance(env, str) or ":" in env:
        return env
    if "ray.tune.registry" in sys.modules and registry.ENVS.get(env) is _from_tune.get(env):
        from tfrl.compat.rllib import tune_private  # It needs Tune.

        if maker := tune_private.registered_env(env):
            _from_tune[env] = registry.ENVS[env] = maker
    if KNOWN_MODULES.fullmatch(env):
        return env
    *module, name = parts = env.split(".")
    if env in registry.ENVS or not module or not all(part.isidentifier() for part in parts):
        return env
    if module[:2] == ["ray", "rllib"] and name == "StatelessCartPole":
        return f"tfrl.compat.rllib:{name}"
    return f"{'.'.join(module)}:{name}"
