"""What each release stored, and how its recorded actions are replayed.

The stored configs name their environments by module and class, so neither may be renamed.
"""

import json
from pathlib import Path

import numpy as np
from gymnasium import spaces

import tfrl
from tests.games import Signal
from tests.helpers import Toy
from tfrl.specs.spaces import Layout

ROOT = Path(__file__).parent / "releases"
RELEASES = sorted(
    ROOT.glob("*.*.*"), key=lambda path: [int(n) for n in path.name.split(".") if n.isdecimal()]
)
ACTIONS, NAMES, DATA, DECISIONS = "actions.json", "names.txt", "episodes.npz", "decisions"


class Mixed(Toy):
    """Every kind of space, nested, with a mask."""

    def __init__(self, config=None):
        obs = spaces.Dict(
            at=spaces.Box(90, 110, (2,)),
            parts=spaces.Tuple([spaces.Discrete(2, start=-1), spaces.MultiDiscrete([2, 2])]),
            action_mask=spaces.MultiBinary(3),
        )
        action = spaces.Dict(gear=spaces.Discrete(3, start=1), push=spaces.Box(-2, 6, (1,)))
        super().__init__({"obs": obs, "action": action})

    def observe(self):
        obs = super().observe()
        obs["action_mask"][self.np_random.integers(3)] = 1
        return obs


class Grid(Toy):
    def __init__(self, config=None):
        super().__init__(
            {"obs": spaces.Box(0, 255, (5, 5, 1), np.uint8), "action": spaces.Box(-1, 1)}
        )


class Costly(Toy):
    def __init__(self, config=None):
        super().__init__({"action": spaces.Box(-1, 1)})

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"wear": abs(float(action[0]))}


class Goal(Toy):
    def __init__(self, config=None):
        keys = "observation", "achieved_goal", "desired_goal"
        obs = spaces.Dict({key: spaces.Box(-1, 1) for key in keys})
        super().__init__({"obs": obs, "action": spaces.Box(-1, 1)})

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}), *rest

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


class Pair(Signal):
    """Continuous actions, which show any change in a policy."""

    def action_space(self, agent):
        return spaces.Box(-1, 1)

    def step(self, actions):
        return super().step({agent: int(x[0] > 0) for agent, x in actions.items()})


def load(release, path):
    """`path` ends in `#agent` for a member of a team."""
    path, _, agent = path.partition("#")
    return tfrl.load_policy(release / path, agent or None)


def recorded(release):
    """For each stored policy's path, its steps: `obs`, `reward`, `is_first` and `action`."""
    files = sorted(release.glob("actions*.json"))
    return {path: steps for x in files for path, steps in json.loads(x.read_text()).items()}


def as_lists(space, value):
    return [leaf.tolist() for leaf in Layout(space, "value").flatten(value)]


def replay(policy, steps):
    """The action at each step, as a list of its fields."""
    policy.seed(0)  # For one that samples by default.
    layout, state, actions = Layout(policy.observation_space, "obs"), None, []
    for step in steps:
        state = None if step["is_first"] else state
        action, state = policy.act(layout.nest(step["obs"]), state, reward=step["reward"])
        actions.append(as_lists(policy.action_space, action))
    return actions


def assert_acts_as_recorded(policy, steps):
    for step, action in zip(steps, replay(policy, steps), strict=True):
        for found, expected in zip(action, step["action"], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)  # Runtimes round differently.


def columns(episodes):
    """A data set as plain values."""
    rows = (episodes.steps,)
    arrays = [
        *Layout(episodes.observation_space, "obs").flatten(episodes.observations, rows),
        *Layout(episodes.action_space, "action").flatten(episodes.actions, rows),
        *(episodes.rewards, episodes.terminated, episodes.truncated, episodes.ends),
    ]
    return [array.tolist() for array in arrays]
