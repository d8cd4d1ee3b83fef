"""Games of several agents whose right answers are known."""

import numpy as np
import pettingzoo
from gymnasium import spaces

from tfrl.compat.rllib import MultiAgentEnv


class Shifts(pettingzoo.ParallelEnv):
    """Agent i is present over `hours[i]`, sees (i, step), and is paid 10 i + step.

    The last to leave is cut off by the time limit, and the others terminate.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012
    render_mode = None

    def __init__(self, hours=((0, 5), (0, 2), (3, 4)), named=True, has_state=False, fault=None):
        self.hours = {f"w_{i}": each for i, each in enumerate(hours)}
        self.has_state, self.fault = has_state, fault
        if named:
            self.possible_agents = list(self.hours)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([100.0 + self.t]) if self.has_state else super().state()

    def render(self):
        return np.full((8, 8, 3), 40 * self.t, np.uint8)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, []
        obs, _, _, _, infos = self.show()
        return obs | {"common": "no agent"}, infos

    def step(self, actions):
        assert actions == {agent: actions[agent] for agent in self.agents}
        assert all(action != self.t % 3 for action in actions.values()), "an illegal action"
        if self.fault:
            self.fault()
        self.t += 1
        return self.show()

    def show(self):
        before, t = self.agents, self.t
        self.agents = [x for x, (start, end) in self.hours.items() if start <= t < end]
        shown = sorted({*before, *self.agents})
        mask = (np.arange(3) != t % 3).astype(np.int8)
        return (
            {x: np.array([int(x[2:]), t], np.float32) for x in shown},
            {x: 10.0 * int(x[2:]) + t for x in before},
            {x: x not in self.agents and bool(self.agents) for x in shown},
            dict.fromkeys(shown, not self.agents),
            {x: {"action_mask": mask, "t": t} for x in shown},
        )


class Volley(pettingzoo.AECEnv):
    """Three moves in turn: a, b, a. Move k pays its mover k and the other -10 k."""

    metadata = {"name": "volley"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.t

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys("ab", 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.t += 1
        self.agent_selection = "b" if mover == "a" else "a"
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: self.t, self.agent_selection: -10 * self.t}
        self.terminations = dict.fromkeys("ab", self.t == 3)
        return self._accumulate_rewards()


class Abrupt(Volley):
    """Gives no agent a last turn."""

    def step(self, action):
        super().step(action)
        self.agents = [] if self.t == 3 else self.agents


class RLlibVolley(MultiAgentEnv):
    """`Volley` as RLlib's users write it: only the mover is shown, even at the end."""

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = ["a", "b"]
        self.observation_space, self.action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": 0}, {}

    def step(self, actions):
        (mover,), self.t = actions, self.t + 1
        other = "b" if mover == "a" else "a"
        rewards = {mover: self.t, other: -10 * self.t}
        return {other: self.t}, rewards, {"__all__": self.t == 3}, {}, {}


class Signal(pettingzoo.ParallelEnv):
    """The speaker sees a bit and says a word. Two steps later the listener must name the bit, and
    the word is gone by then. Each earns 1 for that, and 0.5 by guessing."""

    metadata = {"name": "signal"}  # noqa: RUF012
    possible_agents = ("speaker", "listener")

    def __init__(self, muted=False):
        self.muted = muted

    def observation_space(self, agent):
        return spaces.Discrete(2 if agent == "speaker" else 3)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.bit, self.t = list(self.possible_agents), self.random.integers(2), 0
        return {"speaker": self.bit, "listener": 2}, {}

    def step(self, actions):
        self.t += 1
        done, everyone = self.t == 3, self.possible_agents
        self.agents = [] if done else self.agents
        word = actions["speaker"] if self.t == 1 and not self.muted else 2
        reward = float(done and actions["listener"] == self.bit)
        rest = (dict.fromkeys(everyone, x) for x in (reward, done, False, {}))
        return {"speaker": self.bit, "listener": word}, *rest


class Nim(Volley):
    """Take one or two of 7 stones; whoever takes the last wins. Leave a multiple of three."""

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def observe(self, agent):
        return max(7 - self.t, 0)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.t += action + 1
        self.agent_selection, won = "b" if mover == "a" else "a", self.t >= 7
        self.rewards = {mover: int(won), self.agent_selection: -int(won)}
        self.terminations = dict.fromkeys("ab", won)
        return self._accumulate_rewards()
