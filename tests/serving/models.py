"""Small networks with random weights, and ways to play them."""

import gymnasium
import numpy as np
from gymnasium import spaces

import tfrl
from tfrl.configs.resolve import ResolvedPolicy
from tfrl.ops import weights
from tfrl.specs.task import Task
from tfrl.training.runtime import make_actor

CART_POLE = "tfrl/StatelessCartPole-v0"
PENDULUM = "tfrl/StatelessPendulum-v0"


class Tangle(gymnasium.Env):
    """Every kind of space at once, with a mask, and keys whose tensor names collide."""

    observation_space = spaces.Dict(
        {
            "Arm.x": spaces.Box(-1, 1, (2,)),
            "arm_x": spaces.Discrete(3, start=-1),
            "camera": spaces.Box(0, 255, (8, 8, 1), np.uint8),
            "more": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
            "action_mask": spaces.MultiBinary(10),
        }
    )
    action_space = spaces.Dict(
        {
            "a_gear": spaces.Discrete(3, start=5),
            "b_keys": spaces.MultiDiscrete([2, 3]),
            "c_lights": spaces.MultiBinary(2),
            "d_force": spaces.Box(-2, 3, (2,)),
            "e_count": spaces.Box(0, 9, (1,), np.int32),
        }
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        assert self.mask[action["a_gear"] - 5]
        self.steps += 1
        return self.observe(), float(action["d_force"].sum()), self.steps == 12, False, {}

    def observe(self):
        obs = self.observation_space.sample()
        self.mask = obs["action_mask"]
        self.mask[[self.steps % 3, 3, 5]] = 1
        return obs


def config_of(name):
    """Between them: every core, both heads, and every kind of input and output."""
    return {
        "mlp": lambda: tfrl.DQNConfig(env=CART_POLE, model=tfrl.MLPConfig(hidden=[8])),
        "lstm": lambda: tfrl.PPOConfig(
            env=Tangle,
            model=tfrl.LSTMConfig(units=8, hidden=[8], use_prev_reward=True, shortcut=True),
        ),
        "gru": lambda: tfrl.IMPALAConfig(
            env=PENDULUM,
            model=tfrl.GRUConfig(
                units=8, hidden=[8], activation="gelu", use_episode_step=True, shortcut=True
            ),
        ),
        "gtrxl": lambda: tfrl.PPOConfig(
            env=CART_POLE,
            model=tfrl.GTrXLConfig(memory=4, width=8, hidden=[8], attention_penalty=0.1),
        ),
        "lru": lambda: tfrl.A2CConfig(env=CART_POLE, model=tfrl.LRUConfig(units=8, hidden=[8])),
        "dnc": lambda: tfrl.A2CConfig(
            env=CART_POLE, model=tfrl.DNCConfig(units=8, num_cells=4, cell_size=3, hidden=[8])
        ),
        "sac": lambda: tfrl.SACConfig(
            env=PENDULUM, model=tfrl.GRUConfig(units=8, hidden=[8]), critic_hidden=[8]
        ),
        "dt": lambda: tfrl.DTConfig(
            env=PENDULUM, max_seq_len=4, embed_dim=8, num_layers=1, horizon=30, target_return=-3
        ),
    }[name]().replace(xla=False, seed=0)


NAMES = ["mlp", "lstm", "gru", "lru", "gtrxl", "dnc", "sac", "dt"]


def signatures_of(name):
    """Those of its SavedModel."""
    return ["serving_default", "sample", "override", "describe", *["obs_only"] * (name == "mlp")]


def env_of(config):
    return gymnasium.make(config.env) if isinstance(config.env, str) else config.env()


def random_network(config, seed=0):
    """Heads start at zero, which would make every policy the same."""
    env, rng = env_of(config), np.random.default_rng(seed)
    network = make_actor(ResolvedPolicy(config, Task(env.observation_space, env.action_space)))
    for name, variable in weights.named_variables(network).items():
        if variable.trainable:
            fan_in = np.prod(variable.shape[:-1]) if len(variable.shape) > 1 else 100
            variable.assign(variable.numpy() + rng.normal(0, fan_in**-0.5, variable.shape))
        elif name.endswith("/std"):
            variable.assign(variable.numpy() * (0.05 if config.env == CART_POLE else 2))
    if config.env == CART_POLE:
        _balance(network, rng)
    return network


def _balance(network, rng):
    """Shifts the head so that each of two actions is the greedy one about half of the time."""
    obs = rng.normal(0, 0.05, (8, 16, 2)).astype("f4")
    action = rng.integers(2, size=(8, 16, 1)).astype("f4")
    rows = np.zeros((8, 16), "f4"), np.arange(128).reshape(8, 16) < 16, action
    outputs, _ = network.unroll([obs], *rows, network.initial_state(16))
    scores = getattr(outputs.policy, "q", outputs.policy.logits)
    bias = next(w for w in reversed(network.head.action.weights) if len(w.shape) == 1)
    bias.assign(bias.numpy() - np.median(scores, (0, 1, 2)))


def episode(policy, config, seed, **options):
    """Each step's action and state as one row, for 40 steps of episodes one after another."""
    env, about, rows = env_of(config), policy.description, []
    policy.seed(seed)
    (obs, _), state, reward = env.reset(seed=seed), None, None
    for step in range(40):
        action, state = policy.act(obs, state, reward=reward, **options)
        assert action in env.action_space
        parts = [*about.task.action.flatten(action), state[: about.state_size]]
        rows.append(np.concatenate([np.ravel(x) for x in parts]))
        obs, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            (obs, _), state, reward = env.reset(seed=seed + step), None, None
    return np.array(rows, float)
