"""An actor, and the networks that only its learner has, such as a critic."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfrl.models.heads import Outputs
from tfrl.models.network import Network
from tfrl.ops.weights import named_variables, prefixed

ACTOR, CRITIC = "actor", "critic"


class Ensemble:
    """Runs over rows like one `Network`. Its state is the actor's, then each other memory's."""

    def __init__(self, networks: Mapping[str, Any], frozen: Collection[str] = ()) -> None:
        self.networks, self.actor = dict(networks), networks[ACTOR]
        self.others: dict[str, Network] = {k: x for k, x in networks.items() if k != ACTOR}
        self.trained = {name: x for name, x in networks.items() if name not in frozen}
        self.valued = CRITIC if CRITIC in networks else ACTOR  # Which gives `Outputs.value`.
        self.valuer: Network = networks[self.valued]
        self.state_size = self.actor.state_size
        self._places = {ACTOR: slice(self.state_size)}
        for name in (name for name, network in self.others.items() if network.core):
            self._places[name] = slice(self.state_size, self.state_size + networks[name].state_size)
            self.state_size = self._places[name].stop

    def unroll(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        action: tf.Tensor,
        state: tf.Tensor,
    ) -> tuple[Outputs, tf.Tensor]:
        actor, rest = self.actor, (reward, is_first, action)
        seen = actor.task.actor_fields(obs)
        outputs, own = actor.unroll(seen, *rest, self.state_of(ACTOR, state))
        others, memories = self.unroll_others((obs, *rest), state)
        valued = others.get(self.valued, outputs)
        outputs = dataclasses.replace(outputs, value=valued.value, near=valued.near, others=others)
        return outputs, tf.concat([own, *memories], 1)

    def unroll_others(
        self, inputs: tuple[Any, Any, Any, Any], state: tf.Tensor
    ) -> tuple[dict[str, Outputs], list[tf.Tensor]]:
        """From `unroll`'s arguments to their outputs, and the states of those with a memory."""
        each = {k: x.unroll(*inputs, self.state_of(k, state)) for k, x in self.others.items()}
        memories = [after for name, (_, after) in each.items() if name in self._places]
        return {name: outputs for name, (outputs, _) in each.items()}, memories

    def state_of(self, name: str, state: tf.Tensor) -> tf.Tensor:
        """One network's part. A critic without a memory has none, and takes any."""
        return state[:, self._places[name]] if name in self._places else state

    def observe_inputs(
        self, obs: Sequence[tf.Tensor], reward: tf.Tensor, weights: tf.Tensor
    ) -> None:
        for name, network in self.trained.items():
            seen = network.task.actor_fields(obs) if name == ACTOR else obs
            network.observe_inputs(seen, reward, weights)

    def is_seeded(self) -> tf.Tensor:
        return tf.reduce_all([network.is_seeded() for network in self.trained.values()])

    @property
    def variables(self) -> dict[str, Any]:
        """All but the actor's are under `critic/`, which a loaded policy leaves out."""
        named = named_variables(self.actor)
        for name, network in self.others.items():
            owner = CRITIC if name == CRITIC else f"{CRITIC}/{name}"
            named |= prefixed(owner, named_variables(network))
        return named
