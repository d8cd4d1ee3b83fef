"""Tasks with a cost whose best constrained return is known, and tasks with goals."""

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.twin_tasks import box


class Offers(gymnasium.Env):
    """Shows 20 offers, each worth 0 to 1. Taking one costs `unit`. With a limit of 5, the best
    policy takes those above 0.75, and earns 4.375.

    With `is_continuous`, an effort of 0 to 1 costs as much, and earns the offer times its root. The
    best effort is then 0.75 times the offer's square, which earns 5.774.
    """

    def __init__(self, unit=1.0, is_continuous=False, fee=0.0):
        self.unit, self.fee, self.observation_space = unit, fee, box(1)
        self.action_space = box(1, low=0, high=1) if is_continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t, effort = self.t + 1, np.asarray(action).item()
        reward, info = self.offer * effort**0.5, {"spent": self.unit * (effort + self.fee)}
        return self.observe(), reward, self.t == 20, False, info

    def observe(self):
        self.offer = self.np_random.random()
        return np.float32([self.offer])


class SpeedLimit(gymnasium.Wrapper):
    """Hopper, where a step costs 1 above Safety-Gymnasium's speed limit (Ji et al. 2023)."""

    def __init__(self):
        super().__init__(gymnasium.make("Hopper-v4"))

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"speeding": float(info["x_velocity"] > 0.7402)}


class Bits(gymnasium.Env):
    """Each of up to `size` steps flips a bit and costs 1, until the bits equal the goal."""

    def __init__(self, size=20):
        self.size, self.action_space, bits = size, spaces.Discrete(size), spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(
            observation=bits, achieved_goal=bits, desired_goal=bits
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.bits, self.goal) = (
            0,
            self.np_random.integers(2, size=(2, self.size), dtype="i1"),
        )
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.bits[action] ^= 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, reward == 0, self.t == self.size, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)

    def observe(self):
        bits = self.bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self.goal.copy()}


def maze_positions():
    import gymnasium_robotics  # noqa: F401

    env = gymnasium.make("PointMaze_UMaze-v3")
    space = spaces.Dict(
        {**env.observation_space, "observation": env.observation_space["achieved_goal"]}
    )
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: x | {"observation": x["observation"][:2]}, space
    )


gymnasium.register("Offers-v0", Offers)
gymnasium.register("SpeedLimit-v0", lambda: SpeedLimit())
gymnasium.register("Bits-v0", Bits)
gymnasium.register("MazePositions-v0", maze_positions)
