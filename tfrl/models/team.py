"""The actors of several policies, as one model whose weights travel together."""

from collections.abc import Mapping
from typing import Any

import keras

from tfrl.specs.roles import Role


class TeamActors(keras.layers.Layer):
    def __init__(self, actors: Mapping[Role, Any], opponent: Any = None) -> None:
        """`opponent` takes the weights of a past copy, in self-play."""
        super().__init__()
        self.roles = tuple(actors)
        self.policies = {role.name: actor for role, actor in actors.items()}
        self.opponent, self.built = opponent, True
        self.task = self.policies[self.roles[0].name].task

    def explore(self, epsilon: float) -> None:
        """Policy gradients learn their exploration."""
