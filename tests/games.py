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


class Depot(pettingzoo.ParallelEnv):
    """Six steps, seen in one reused array. Acting earns 1, and the end pays both 10.

    b leaves after two steps by `exit`, and is `back` from that step on.
    """

    metadata = {"name": "depot"}  # noqa: RUF012
    possible_agents = ("a", "b")
    render_mode = None

    def __init__(self, back=4, exit="terminated", state=lambda env: [env.t]):
        self.back, self.exit, self.state = back, exit, lambda: state(self)
        self.now = np.zeros(1, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.now[:], self.agents = 0, 0, ["a", "b"]
        return dict.fromkeys("ab", self.now), {"a": {}, "b": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t = self.now[:] = self.t + 1
        self.agents = [] if self.t == 6 else ["a"] if 2 <= self.t < self.back else ["a", "b"]
        shown = sorted({*actions, *self.agents})
        flags = [
            {x: x not in self.agents and self.exit == kind for x in shown}
            for kind in ("terminated", "truncated")
        ]
        rewards = {x: (x in actions) + 10.0 * (self.t == 6) for x in "ab"}
        return dict.fromkeys(shown, self.now), rewards, *flags, {x: {} for x in shown}


class Bench(pettingzoo.AECEnv):
    """Six moves. b makes the second, then is out, and is `back` for that move. Each move pays both
    1, in play or not. An agent sees the number of moves and who it is, in one reused array."""

    metadata = {"name": "bench"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, back):
        self.back, self.now = back, np.zeros(2, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        self.now[:] = agent == "b", self.t
        return self.now

    def reset(self, seed=None, options=None):
        Volley.reset(self)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.t += 1
        self._cumulative_rewards[self.agent_selection] = 0
        if self.t == self.back:
            self.agents.append("b")
        self.rewards = dict.fromkeys(self.agents, 1)
        self._cumulative_rewards = {x: self._cumulative_rewards.get(x, 0) + 1 for x in "ab"}
        self.terminations = {x: self.t == 6 or (x, self.t) == ("b", 2) for x in self.agents}
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {x: {} for x in self.agents}
        self.agent_selection = "b" if self.t in (1, self.back) else "a"
        return self._deads_step_first()


class Relay(pettingzoo.ParallelEnv):
    """Four steps, with PettingZoo's masks for a MultiDiscrete. Each waits every other step."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("r_0", "r_1")

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.MultiDiscrete([3, 2])

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), self.masks()

    def masks(self):
        moves = {x: np.int8(i == self.t % 2) for i, x in enumerate(self.possible_agents)}
        return {
            x: {"action_mask": (np.int8([0, 0, may]), np.int8([0, may]))}
            for x, may in moves.items()
        }

    def step(self, actions):
        for i, agent in enumerate(self.agents):
            assert list(actions[agent]) == ([2, 1] if i == self.t % 2 else [0, 0])
        self.t += 1
        each = [dict.fromkeys(self.agents, x) for x in (self.t, 1.0, self.t == 4, False)]
        self.agents = [] if self.t == 4 else self.agents
        return *each, self.masks()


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
