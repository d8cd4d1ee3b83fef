"""MiniGrid's Memory task as tfrl can read it, for minigrid_memory.yaml."""

import gymnasium
import numpy as np
from minigrid.core.constants import OBJECT_TO_IDX


def make(context):
    """Keeps the kind of object in each visible cell, and drops the mission, which is text."""
    env = gymnasium.make(f"MiniGrid-MemoryS{context.get('size', 7)}-v0", disable_env_checker=True)
    # Kinds are categories: as a MultiDiscrete they are encoded one-hot, and not as brightness.
    cells = env.observation_space["image"].shape[:2]
    space = gymnasium.spaces.MultiDiscrete(np.full(cells, len(OBJECT_TO_IDX)))
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: obs["image"][..., 0].astype(np.int64), space
    )
