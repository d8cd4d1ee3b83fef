"""Small tasks with a known best return, whose arguments change what should not matter."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces


def box(*shape, low=-np.inf, high=np.inf):
    return spaces.Box(low, high, shape, np.float32)


class Patience(gymnasium.Env):
    """The first action takes `now` at once, or `later` at step `delay`. A signal says which action
    waits. The observation then shows the time, and the choice unless it `is_hidden`. The last
    step terminates, unless it `is_cut` as by a time limit."""

    def __init__(self, delay=200, length=200, now=1.0, later=1.5, is_hidden=False, is_cut=False):
        self.delay, self.length, self.now, self.later = delay, length, now, later
        self.is_hidden, self.is_cut = is_hidden, is_cut
        self.observation_space, self.action_space = box(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.patient, self.t = self.np_random.integers(2), 0
        return np.float32([2 * self.patient - 1, 0, 0]), {}

    def step(self, action):
        self.t += 1
        if self.t == 1:
            self.waits = action == self.patient
        reward = self.later * (self.t == self.delay) if self.waits else self.now * (self.t == 1)
        choice = 0 if self.is_hidden else 2 * self.waits - 1
        obs, is_over = np.float32([0, choice, self.t / self.length]), self.t == self.length
        return obs, reward, is_over and not self.is_cut, is_over and self.is_cut, {}


class Cue(gymnasium.Env):
    """Shows one of four cues, and `delay` steps later pays 1 for naming it.

    With `distracts`, the cue comes flagged at one of the first 20 steps, and all other steps show
    random ones. A continuous answer is the quarter of [-1, 1] that it lies in.
    """

    def __init__(self, delay=60, is_continuous=False, distracts=False, is_picture=False, scale=1):
        self.delay, self.distracts = delay, distracts
        self.is_picture, self.scale = is_picture, scale
        self.observation_space = box(7, 7, 3, low=0, high=1) if is_picture else box(6)
        self.action_space = box(1, low=-1, high=1) if is_continuous else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(4), 0
        self.start = self.np_random.integers(20) if self.distracts else 0
        return self.observe(), {}

    def step(self, action):
        is_asked = self.t == self.start + self.delay
        self.t += 1
        answer = min(int(2 * action[0] + 2), 3) if np.ndim(action) else action
        return self.observe(), float(is_asked and answer == self.cue), is_asked, False, {}

    def observe(self):
        obs = np.zeros(6, np.float32)
        obs[4:] = self.t == self.start, self.t == self.start + self.delay
        if obs[4] or self.distracts:
            obs[self.cue if obs[4] else self.np_random.integers(4)] = 1
        if not self.is_picture:
            return obs if self.scale == 1 else self.scale * (obs + 5)
        picture = np.zeros((7, 7, 3), np.float32)
        picture[[1, 1, 5, 5, 3, 3], [1, 5, 1, 5, 3, 3], [0, 0, 0, 0, 1, 2]] = obs
        return picture


class CueTeam(pettingzoo.ParallelEnv):
    """Two agents, each with a `Cue` of its own, share their rewards."""

    metadata = {"name": "cue_team"}  # noqa: RUF012
    possible_agents = ("left", "right")

    def __init__(self):
        self.envs = {name: Cue() for name in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = (None, None) if seed is None else (2 * seed, 2 * seed + 1)
        return {
            k: self.envs[k].reset(seed=x)[0] for k, x in zip(self.agents, seeds, strict=True)
        }, {}

    def step(self, actions):
        steps = {name: self.envs[name].step(action) for name, action in actions.items()}
        obs, paid, ended, cut, infos = ({k: x[i] for k, x in steps.items()} for i in range(5))
        self.agents = [] if any(ended.values()) else self.agents
        return obs, dict.fromkeys(paid, sum(paid.values()) / 4), ended, cut, infos


class Orders(gymnasium.Env):
    """For 20 days, orders up to `most` of a good that spoils overnight. The day's demand is shown,
    and is from 15 to 25. A sale brings 2 and a unit costs 1, so the best mean is 20 a day."""

    def __init__(self, most=50):
        self.observation_space, self.action_space = box(1), box(1, low=0, high=most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        profit = 2 * min(action[0], self.demand) - action[0]
        return self.observe(), float(profit) / 20, False, self.t == 20, {}

    def observe(self):
        self.demand = self.np_random.uniform(15, 25)
        return np.float32([self.demand])


class Swing(gymnasium.Wrapper):
    """Pendulum, with its rewards times `factor` plus `offset`, and its observations in any unit."""

    def __init__(self, offset=0.0, factor=1.0, scale=1.0, is_discrete=False):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.offset, self.factor, self.scale = offset, factor, np.float32(scale)
        self.observation_space = box(3)
        if is_discrete:
            self.action_space = spaces.Discrete(5)

    def reset(self, **arguments):
        return self.scale * self.env.reset(**arguments)[0], {}

    def step(self, action):
        obs, reward, *rest = self.env.step(action if np.ndim(action) else [action - 2.0])
        return self.scale * obs, self.factor * reward + self.offset, *rest


class Hill(gymnasium.Wrapper):
    """MountainCar for 300 steps. Each pays `offset`, and 1 more from the first visit to the top."""

    def __init__(self, offset=-1.0):
        super().__init__(gymnasium.make("MountainCar-v0", max_episode_steps=300))
        self.offset, self.observation_space = offset, box(2)

    def reset(self, **arguments):
        self.t, self.is_up = 0, False
        return self.env.reset(**arguments)

    def step(self, action):
        self.t += 1
        if not self.is_up:
            self.obs, _, self.is_up, _, _ = self.env.step(action)
        return self.obs.copy(), self.offset + self.is_up, False, self.t == 300, {}


class Room(gymnasium.Env):
    """Pays 1 for reaching a random cell of a 15 by 15 room within 150 steps. If it `ends` there, a
    policy that dawdles loses nothing until the time limit. Otherwise it waits for that limit."""

    MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])

    def __init__(self, ends=False):
        self.ends, self.observation_space, self.action_space = ends, box(5), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(15, size=(2, 2))
        self.t, self.is_paid = 0, False
        return np.float32([*self.place, *self.goal, 0]), {}

    def step(self, action):
        self.t += 1
        self.place = (self.place + self.MOVES[action]).clip(0, 14)
        found = not self.is_paid and bool((self.place == self.goal).all())
        self.is_paid |= found
        obs = np.float32([*self.place, *self.goal, self.is_paid])
        return obs, float(found), found and self.ends, self.t == 150, {}
