"""A `Policy` that acts with a network in this process, and the description of it."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from tfrl.base import registry
from tfrl.configs import plain, sharing
from tfrl.configs.common import Config
from tfrl.configs.wrappers import parts
from tfrl.envs.games import KNOWN_MODULES
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Compiled
from tfrl.serving import graph_inputs, keras_layer
from tfrl.serving.policy import Policy, TrainedIn
from tfrl.serving.signatures import signatures
from tfrl.specs import profile
from tfrl.specs.description import Description
from tfrl.specs.roles import Role


def describe(network: Actor, config: Config, role: Role | None = None) -> Description:
    shared = sharing.shared(plain.to_plain(config))
    return Description(
        task=network.task,
        state_size=network.state_size,
        noise_size=network.noise_size,
        reads_reward=network.reads_reward,
        extra_inputs=dict(network.extra_inputs),
        return_range=network.return_range.numpy().tolist() if network.extra_inputs else None,
        algo=config.algo,
        acts=network.acts,
        role=role,
        env=_gymnasium_id(config.env),
        env_name=config.env if isinstance(config.env, str) else registry.name_of(config.env),
        env_config={str(key): _exact(x) for key, x in shared["env_config"].items()},
        wrappers=[_described(entry) for entry in shared["wrappers"]],
    )


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return sharing.WITHHELD


def _exact(value: Any) -> Any:
    """What JSON would change, such as a tuple, is withheld too, and so is asked for."""
    return value if _as_json(value) == value else sharing.WITHHELD


def _described(wrapper: Any) -> Any:
    name, arguments = parts(wrapper)
    return {name: {k: _as_json(x) for k, x in arguments.items()}} if arguments else name


def _gymnasium_id(env: Any) -> str | None:
    """The environment, where naming it takes no import."""
    name = env.rpartition(":")[2] if isinstance(env, str) else ""
    # Exporting a run does not import the module that registers its id.
    is_id = name in gymnasium.registry or re.fullmatch(r".+-v\d+", name)
    return name if is_id or KNOWN_MODULES.fullmatch(name) else None


def live_policy(
    network: Actor, config: Config, role: Role | None = None, inputs: Any = None
) -> Policy:
    """A policy that acts with the network's current weights. `inputs` is their summary."""
    table = signatures(network)

    @functools.cache
    def compiled(signature: str, batch_size: int) -> Compiled:
        return Compiled(table[signature][0], compile=config.compile, xla=config.xla)

    def run(signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = compiled(signature, len(inputs["state"]))(inputs)
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def graph() -> keras_layer.Graph:
        function = graph_inputs.function(*table["serving_default"])
        return keras_layer.graph_of(function.get_concrete_function())

    ranges = profile.ranges(network.task, inputs) if inputs else {}
    about = dataclasses.replace(describe(network, config, role), input_ranges=ranges)
    policy = Policy(about, run, graph)
    policy.trained_in = TrainedIn(config.env, config.env_config, config.wrappers, is_trusted=True)
    return policy
