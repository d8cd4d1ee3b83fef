"""Small logs, and a task in which the return can be chosen."""

import gymnasium
import numpy as np
from gymnasium import spaces

import tfrl

SMALL = {"max_seq_len": 4, "embed_dim": 32, "num_layers": 2, "num_heads": 2, "horizon": 10}
NO_DROPOUT = {"embed_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}


def random_log(action_space, lengths=(1, 2, 3, 7, 12), observation_space=None):
    observation_space = observation_space or spaces.Box(-1, 1, (3,))
    observation_space.seed(0), action_space.seed(1)
    size = sum(lengths)

    def samples(space):
        batch = gymnasium.vector.utils.create_empty_array(space, size)
        return gymnasium.vector.utils.concatenate(
            space, [space.sample() for _ in range(size)], batch
        )

    return tfrl.Episodes.from_arrays(
        samples(observation_space),
        samples(action_space),
        np.random.default_rng(0).normal(size=size),
        episode_ids=np.repeat(range(len(lengths)), lengths),
        observation_space=observation_space,
        action_space=action_space,
    )


class Match(gymnasium.Env):
    """Six steps, each paying `scale` for naming the sign of the observation minus `shift`."""

    action_space = spaces.Discrete(2)

    def __init__(self, config=None):
        self.scale, self.shift = (config or {}).get("scale", 1), (config or {}).get("shift", 0)
        self.observation_space = spaces.Box(-1e4, 1e4, (2 if self.shift else 1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        self.t += 1
        reward = self.scale * float(action == (self.x > 0))
        return self._draw(), reward, self.t == 6, False, {}

    def _draw(self):
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.2, 1)
        return np.array([self.x + self.shift, 7][: self.observation_space.shape[0]], np.float32)


def log_of(env, choose, episodes):
    """`choose(observations so far, episode)` gives each action."""
    rows = []
    for episode in range(episodes):
        seen, done = [env.reset(seed=episode)[0]], False
        while not done:
            action = choose(seen, episode)
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((seen[-1], action, reward, terminated, truncated))
            seen.append(obs)
            done = terminated or truncated
    return tfrl.Episodes.from_arrays(*map(list, zip(*rows, strict=True)))


def mixed_matches(**env_config):
    """Episodes of every skill, from always wrong to always right."""
    env, random = Match(env_config), np.random.default_rng(0)
    return log_of(env, lambda _, i: int((env.x > 0) == (random.random() < i % 5 / 4)), 300)


def always_right(obs):
    return int(obs[0] > 0)


class RightOnce:
    def __init__(self):
        self.steps = 0

    def __call__(self, obs):
        self.steps += 1
        return int((obs[0] > 0) == (self.steps == 1))
