"""SAC against known answers."""

import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, same_weights, shake, tiny, train_until_update
from tests.offline.tasks import log_of
from tests.test_critic import Secret
from tfrl.learning.batch import unroll
from tfrl.ops.distributions import Gaussian, Squashed
from tfrl.ops.weights import get_weights, named_variables

BOX = spaces.Box(-2, 2, (1,))
ONE_STATE = {"obs": spaces.Discrete(1), "length": 1}


def train(algo, steps):
    while (result := algo.train())["timesteps_total"] < steps:
        pass
    return result


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.8, 0.3), (-1.5, 0.6)])
def test_the_squashed_density_against_numerical_integration(mean, std):
    def squashed(count):
        return Squashed(Gaussian(tf.fill([count, 1], float(mean)), tf.constant([math.log(std)])))

    grid = np.linspace(-1, 1, 200_001, dtype=np.float32)[1:-1]
    log_p = squashed(len(grid)).log_prob(grid[:, None]).numpy()
    mass = np.exp(log_p) * 1e-5
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert float(squashed(1).entropy()[0]) == pytest.approx(-(mass * log_p).sum(), abs=3e-3)

    policy = squashed(20_000)
    noise = np.random.default_rng(0).random((20_000, policy.noise_size), np.float32)
    samples, log_probs = policy.sample_with_log_prob(noise)
    np.testing.assert_allclose(log_probs, policy.log_prob(samples), atol=0.01)
    for edge in -0.9, 0, 0.7:
        assert np.mean(samples < edge) == pytest.approx(mass[grid < edge].sum(), abs=0.01)


class Menu(Toy):
    """One state. The third dish would pay most, and is masked."""

    def observe(self):
        return {"action_mask": np.int8([1, 1, 0])}

    def reward(self, action):
        return [0.0, 1.0, 9.0][action]


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("truncate", [True, False])
def test_the_soft_value_of_one_state_with_masked_choices(truncate):
    """V = temperature * log(sum(exp(Q / temperature))), and only a time limit bootstraps."""
    obs = spaces.Dict(action_mask=spaces.MultiBinary(3))
    env = {"obs": obs, "action": spaces.Discrete(3), "length": 1, "truncate": truncate}
    fixed = {"initial_temperature": 2, "temperature_lr": 0, "gamma": 0.5, "tau": 0.2}
    fixed |= {"normalize_rewards": False, "hold_noise": False}
    with tiny("sac", env=Menu, env_config=env, lr=[[0, 0.02], [3000, 1e-4]], **fixed).build() as a:
        result = train(a, 3000)
        rows = a.source.replay.sample(3, 0).windows.map_rows(lambda x: x[:1])
        values = unroll(a.learner.model, rows)[0].value(np.eye(3, dtype=np.float32)[None])
    share = 1 / (1 + math.exp(-1 / 2))
    value = 2 * math.log(1 + math.exp(1 / 2)) / (1 - 0.5)
    assert result["episode_reward_mean"] == pytest.approx(share, abs=0.12)
    expected = np.array([[0, 1]] * 2) + 0.5 * value * truncate
    np.testing.assert_allclose(np.array(values)[:, 0, :2], expected, atol=0.02)
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    assert result["learner/entropy"] == pytest.approx(entropy, abs=0.01)


@pytest.mark.slow
def test_the_soft_value_of_one_state_with_a_continuous_action():
    """Every action pays 1, so the policy is as near uniform as it can be: 0.684 of log 2."""
    env = ONE_STATE | {"action": BOX, "reward": 1.0, "truncate": True}
    fixed = {"initial_temperature": 2, "temperature_lr": 0, "gamma": 0.5, "tau": 0.2}
    with tiny("sac", env=Toy, env_config=env, lr=[[0, 0.02], [3000, 1e-4]], **fixed).build() as a:
        result = train(a, 3000)
    assert result["learner/q"] == pytest.approx((1 + 0.5 * 2 * 0.684) / (1 - 0.5), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "n_step"), [("mlp", 1), ("mlp", 3), ("gru", 3)])
def test_td_errors_match_a_slow_oracle(model, n_step):
    settings = {"gamma": 0.7, "lr": 0, "n_step": n_step, "train_batch_size": 100, "tau": 1e-9}
    config = tiny("sac", model, env=Toy, env_config={"action": BOX}, **settings)
    with config.replace(initial_temperature=0.5).build() as algo:
        config, learner = algo.config, algo.learner
        shake(algo)
        train_until_update(algo)  # The target critics now have these weights...
        shake(algo)  # ...and the online ones have others.
        windows = (batch := algo.source.replay.sample(config.batch_columns, 0)).windows
        noise = learner.random().random((*windows.reward.shape, 2), np.float32)
        _, errors = learner.update(batch, 0)
        temperature = math.exp(learner.log_temperature.numpy())

        start = config.burn_in_rows
        state = unroll(learner.model, windows.map_rows(lambda x: x[:start]))[1] if start else None
        rows = windows.map_rows(lambda x: x[start:], state)
        (policy, q), _ = unroll(learner.model, rows)
        critics = rows._replace(state=learner.model.state_of("critic", rows.state))
        slow = unroll(learner.target, critics)[0].value
        action, log_prob = policy.sample_with_log_prob(noise[start:])
        values, taken = np.minimum(*slow(action)), np.array(q(rows.action))

    checked = set()
    for t, b in np.ndindex(errors.shape):
        if rows.is_last[t, b]:
            continue
        end, total = t, 0.0
        while end == t or (end - t < n_step and not rows.is_last[end, b]):
            bonus = -temperature * log_prob[end + 1, b] * (not rows.terminated[end + 1, b])
            total += 0.7 ** (end - t) * (rows.reward[end + 1, b] + 0.7 * bonus)
            end += 1
        total += 0.7 ** (end - t) * values[end, b] * (not rows.terminated[end, b])
        assert errors[t, b] == pytest.approx(np.abs(taken[:, t, b] - total).mean(), abs=1e-4)
        checked.add((bool(rows.is_last[end, b]), bool(rows.terminated[end, b])))
    assert len(checked) == 3


class Aim(Toy):
    """Pays for an action near the observation."""

    def __init__(self, config=None):
        self.scale = (config or {}).get("scale", 1)
        super().__init__({"obs": spaces.Box(-1, 1, (1,)), "action": BOX, "length": 3})

    def observe(self):
        self.goal, self.shown = getattr(self, "shown", 0), super().observe()
        return self.shown

    def reward(self, action):
        return -self.scale * float(np.abs(action - self.goal).sum())


@pytest.mark.thorough
def test_the_temperature_steers_the_entropy_and_the_unit_of_reward_changes_nothing():
    def run(scale):
        settings = {"lr": 0.01, "temperature_lr": 0.05, "gamma": 0.5, "target_entropy": -0.5}
        with tiny("sac", env=Aim, env_config={"scale": scale}, **settings).build() as algo:
            return train(algo, 3000)

    small, large = run(1 / 1024), run(1024)
    assert small["learner/entropy"] == pytest.approx(-0.5, abs=0.15)
    assert small["episode_reward_mean"] * 1024 > -1.2  # Random actions earn -3.2.
    for key in "episode_reward_mean", "learner/temperature":
        assert large[key] == pytest.approx(small[key] * 1024**2, rel=0.05)


@pytest.mark.slow
def test_the_target_critics_move_a_share_tau_after_each_step():
    with tiny("sac", tau=0.25, lr=0.1, training_intensity=1).build() as algo:
        train_until_update(algo)
        networks = algo.learner.target, algo.learner.q
        before = get_weights(named_variables(networks[0]))
        algo.learner.update(algo.source.replay.sample(algo.config.batch_columns, 0), 0)
        after, online = (get_weights(named_variables(network)) for network in networks)
    kernels = [name for name in before if "kernel" in name]
    assert len(kernels) == 4
    for name in kernels:
        assert not np.allclose(before[name], online[name])
        np.testing.assert_allclose(after[name], 0.75 * before[name] + 0.25 * online[name], 0, 1e-6)


@pytest.mark.thorough
@pytest.mark.slow
def test_the_critics_alone_read_their_keys():
    def explained(**keys):
        with tiny("sac", env=Secret, lr=0.03, train_batch_size=100, **keys).build() as algo:
            result = train(algo, 1500)
            assert list(algo.policy.observation_space) == ["seen"]
        return result["learner/explained_variance"]

    assert explained(ignore_keys=["note"], critic_keys=["secret"]) > 0.8
    assert explained(ignore_keys=["note", "secret"]) < 0.2


def test_unbounded_actions_are_refused_with_the_reason():
    with pytest.raises(tfrl.ConfigError, match=r"squashes.*ClipAction.*finite `low` and `high`"):
        tiny("sac", env=Toy, env_config={"action": spaces.Box(0, np.inf, (1,))}).build()


@pytest.mark.thorough
@pytest.mark.slow
def test_a_cloned_policy_acts_the_same_and_waits_for_the_critics(tmp_path):
    data = log_of(Aim(), lambda seen, _: seen[-1], 100)
    model = tfrl.MLPConfig(hidden=[8])
    with tfrl.BCConfig(env=Aim, data=data, model=model, lr=0.02, xla=False, seed=0).build() as algo:
        algo.train()
        algo.save(tmp_path)
        clone = tfrl.evaluate(algo.policy, env=Aim, episodes=5, seed=0)["episode_reward_mean"]
    assert clone > -0.5
    config = tiny("sac", env=Aim, critic_warmup=20)
    with tfrl.training.setup.start_from(tmp_path, config) as algo:
        before = algo.get_weights()
        score = tfrl.evaluate(algo.policy, env=Aim, episodes=5, seed=0)["episode_reward_mean"]
        assert score == pytest.approx(clone, abs=1e-4)

        def actor(weights):
            return {name: x for name, x in weights.items() if name.startswith(("torso", "head"))}

        train_until_update(algo)
        assert same_weights(actor(algo.get_weights()), actor(before))
        assert not same_weights(algo.get_weights(), before)
        train(algo, 600)
        assert not same_weights(actor(algo.get_weights()), actor(before))


@pytest.mark.parametrize("given", [None, 5.0])
def test_a_start_from_sac_does_not_wait_and_takes_a_given_temperature(given, tmp_path):
    config = tiny("sac", env="Pendulum-v1", initial_temperature=0.5)
    with config.build() as algo:
        algo.save(tmp_path)
    with tfrl.training.setup.start_from(tmp_path, config.replace(initial_temperature=given)) as new:
        assert math.exp(new.learner.log_temperature.numpy()) == pytest.approx(given or 0.5)
        assert new.config.critic_warmup == 0
