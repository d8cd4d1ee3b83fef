"""A `Policy` that acts with a network in this process, and the description of it."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from tfrl.configs import plain
from tfrl.configs.common import Config
from tfrl.configs.wrappers import parts
from tfrl.envs.games import KNOWN_MODULES
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Compiled
from tfrl.serving.policy import Policy
from tfrl.serving.signatures import signatures
from tfrl.specs.description import Description
from tfrl.specs.roles import Role


def describe(network: Actor, config: Config, role: Role | None = None) -> Description:
    return Description(
        task=network.task,
        state_size=network.state_size,
        noise_size=network.noise_size,
        reads_reward=network.reads_reward,
        extra_inputs=dict(network.extra_inputs),
        return_range=network.return_range.numpy().tolist() if network.extra_inputs else None,
        algo=config.algo,
        role=role,
        wrappers=[_described(entry) for entry in config.wrappers],
        **_environment(config),
    )


def _described(wrapper: Any) -> Any:
    """As JSON. What that cannot hold leaves a marker, so that nobody takes the rest for all."""
    try:
        return json.loads(json.dumps(plain.as_plain(wrapper), allow_nan=False))
    except (TypeError, ValueError):
        return {plain.as_plain(parts(wrapper)[0]): plain.as_plain(object())}


def _environment(config: Config) -> dict[str, Any]:
    """The environment, where naming it takes no import and JSON keeps its settings exactly."""
    name = config.env.rpartition(":")[2] if isinstance(config.env, str) else ""
    try:
        exact = json.loads(json.dumps(config.env_config, allow_nan=False)) == config.env_config
    except (TypeError, ValueError):
        exact = False
    # Exporting a run does not import the module that registers its id.
    is_id = name in gymnasium.registry or re.fullmatch(r".+-v\d+", name)
    known = exact and (is_id or KNOWN_MODULES.fullmatch(name))
    return {"env": name, "env_config": config.env_config} if known else {}


def live_policy(network: Actor, config: Config, role: Role | None = None) -> Policy:
    """A policy that acts with the network's current weights."""
    table = signatures(network)

    @functools.cache
    def compiled(signature: str, batch_size: int) -> Compiled:
        return Compiled(table[signature][0], compile=config.compile, xla=config.xla)

    def run(signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = compiled(signature, len(inputs["state"]))(inputs)
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    policy = Policy(describe(network, config, role), run)
    policy.trained_in = config.env, config.env_config
    policy.own_wrappers = config.wrappers
    return policy
