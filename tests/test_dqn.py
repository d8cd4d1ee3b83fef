import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import SMALL, Toy, same_weights, shake, tiny, train_until_update
from tests.sampling import sampled
from tfrl.learning.batch import unroll
from tfrl.specs.fragment import Fragment


class Chain(gym.Env):
    """Three states. Action 1 moves on, and pays 1 at the end; action 0 quits for 0.5."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        if action == 0 or self.at == 2:
            return self.at, 1.0 if action else 0.5, True, False, {}
        self.at += 1
        return self.at, 0.0, False, False, {}


def q_values(algo, obs):
    rows = Fragment.zeros(algo.network.task, 1, len(obs[0]), algo.network.state_size)
    outputs, _ = unroll(algo.network, rows._replace(obs=tuple(np.array([x]) for x in obs)))
    unit = algo.learner.unit(algo.config.gamma)
    return outputs.policy.q[0, :, 0] * unit["reward_scale"] + unit["level"], outputs


@pytest.mark.thorough_except("True")
@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_q_values_on_a_chain_are_the_known_ones(plain):
    switches = dict.fromkeys(["double_q", "dueling", "prioritized_replay"], not plain)
    lr = [[0, 0.02], [4000, 1e-4]]
    config = tiny("dqn", env=Chain, gamma=0.9, n_step=1, epsilon=1, lr=lr, **switches)
    with config.replace(target_network_update_freq=50).build() as algo:
        while algo.train()["timesteps_total"] < 4000:
            pass
        q, _ = q_values(algo, [[0, 1, 2]])
    np.testing.assert_allclose(q, [[0.5, 0.81], [0.5, 0.9], [0.5, 1]], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_td_errors_match_a_slow_oracle(model):
    """Double Q, n steps that stop at an episode's end, burn-in, and a mask on the successor."""
    obs = spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.Box(1, 1, (3,)))
    env = {"obs": obs, "action": spaces.Discrete(3)}
    model = SMALL[model].replace(use_episode_step=True) if model == "gru" else model
    with tiny(
        "dqn", model, env=Toy, env_config=env, gamma=0.7, lr=0, tau=1e-9, train_batch_size=100
    ).build() as algo:
        config, learner = algo.config, algo.learner
        shake(algo)
        algo.train()  # The target network now has these weights...
        shake(algo)  # ...and the online one has others.
        windows = (batch := algo.source.replay.sample(config.batch_columns, 0)).windows
        windows.obs[0][..., 0] = np.random.default_rng(0).random(windows.reward.shape) < 0.5
        legal = windows.obs[0] > 0
        _, errors = learner.update(batch, 0)
        online, target = (
            unroll(n, windows)[0].policy.q[:, :, 0].numpy() for n in (algo.network, learner.target)
        )

    checked = set()
    for i, b in np.ndindex(errors.shape):
        t = end = config.burn_in_rows + i
        if windows.is_last[t, b]:
            continue
        total = 0.0
        while end == t or (end - t < 3 and not windows.is_last[end, b]):
            total += 0.7 ** (end - t) * windows.reward[end + 1, b] * 10  # Q is in tenths.
            end += 1
        best = np.where(legal[end, b], online[end, b], -np.inf).argmax()
        total += 0.7 ** (end - t) * target[end, b, best] * (not windows.terminated[end, b])
        taken = online[t, b, int(windows.action[t, b, 0])]
        assert errors[i, b] == pytest.approx(abs(taken - total), abs=1e-5)
        checked.add((end - t < 3, bool(windows.terminated[end, b])))
    assert len(checked) == 4


def test_the_dueling_mean_is_over_legal_actions():
    obs = spaces.Dict(action_mask=spaces.Box(1, 1, (3,), np.int8))
    with tiny(
        "dqn", env=Toy, env_config={"obs": obs, "action": spaces.Discrete(3)}
    ).build() as algo:
        weights = algo.get_weights()
        algo.set_weights(weights | {"head/action/bias0": [1, 100, 3], "head/value/bias0": [10]})
        q, outputs = q_values(algo, [np.int8([[1, 0, 1]])])
    np.testing.assert_allclose(tf.gather(q[0], [0, 2]), [0.9, 1.1], rtol=1e-6)  # From tenths.
    assert outputs.value == 11


@pytest.mark.thorough_except("dqn")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "apex"])
def test_a_checkpoint_between_target_updates_gives_the_same_td_errors(name, tmp_path, caplog):
    with tiny("dqn").build() as other:
        other.train()
        draw = other.source.replay.sample(other.config.updates_per_call * 20, 0)
    config = tiny(name, lr=0.01, target_network_update_freq=10**6, checkpoint_replay=True)
    with config.build() as algo:
        train_until_update(algo)
        result = algo.train()
        with algo.lock:
            algo.save(tmp_path)
            targets = algo.learner.target.get_weights()
            assert not np.array_equal(targets[-1], algo.network.get_weights()[-1])
            _, expected = algo.learner.update(draw, 0)
            weights, replay = algo.get_weights(), algo.loop.arrays()
    with tfrl.restore(tmp_path) as algo:
        np.testing.assert_array_equal(algo.learner.update(draw, 0)[1], expected)
        assert same_weights(algo.get_weights(), weights)
        for key, array in algo.loop.arrays().items():
            np.testing.assert_array_equal(array, replay[key])
        assert algo.network.head.epsilon == np.float32(
            config.epsilon_at(result["timesteps_total"], 0)
        )
    assert "Replay starts empty" not in caplog.text


@pytest.mark.slow
def test_a_resume_without_replay_says_so_and_refills_before_it_learns(tmp_path, caplog):
    with tiny("dqn", learning_starts=300, checkpoint_replay=False).build() as algo:
        train_until_update(algo)
        algo.save(tmp_path)
    with tfrl.restore(tmp_path) as algo:
        assert "Replay starts empty" in caplog.text
        assert "learner/loss" not in algo.train() | algo.train()
        assert "learner/loss" in algo.train() | algo.train()


@pytest.mark.slow
def test_apex_keeps_learning_between_its_bounds():
    config = tiny(
        "apex", training_intensity=4, min_training_intensity=3, timesteps_per_iteration=2000
    )
    with config.build() as algo:
        result = algo.train()
    assert 2.5 < result["learner/trained_rows"] / result["timesteps_total"] < 4.3


def test_each_apex_worker_has_its_own_epsilon():
    config = tfrl.ApexConfig(num_workers=8)
    np.testing.assert_allclose(
        [config.epsilon_at(0, i) for i in range(1, 9)], 0.4 ** np.arange(1, 9)
    )


def test_continuous_actions_are_refused_with_a_pointer_to_ppo():
    with pytest.raises(tfrl.ConfigError, match="Use PPO"):
        tiny("dqn", env="Pendulum-v1").build()


@pytest.mark.slow
def test_until_there_is_a_reward_every_action_is_tried():
    env = {"reward": 0.0, "action": spaces.Discrete(3)}
    with tiny("dqn", env=Toy, env_config=env, epsilon=0).build() as algo:
        for _ in range(6):
            algo.train()
        actions = np.concatenate(algo.foreach_env(lambda env: env.actions))
    np.testing.assert_allclose(np.bincount(actions) / len(actions), [1 / 3] * 3, atol=0.1)


@pytest.mark.parametrize("dueling", [False, True])
def test_a_new_unit_of_reward_moves_no_value(dueling):
    env = {"obs": spaces.Discrete(3), "length": 10**6}
    with tiny("dqn", env=Toy, env_config=env, dueling=dueling).build() as algo:
        rows = sampled(algo, 4)
        noise = np.random.default_rng(0).integers(2, size=rows.reward.shape).astype("f4")
        algo.learner.observe(rows._replace(reward=100 + noise), 0)
        algo.learner.state["updates"] = 1
        shake(algo)
        before, units = q_values(algo, [[0, 1, 2]])[0], [algo.learner.unit(0.99)]
        ended = rows._replace(reward=100 + noise, terminated=np.ones_like(rows.terminated))
        for changed in rows._replace(reward=50 + 1000 * noise), ended:
            algo.learner.observe(changed, 0)
            units.append(algo.learner.unit(0.99))
            np.testing.assert_allclose(q_values(algo, [[0, 1, 2]])[0], before, rtol=1e-4)
    # The offset is the reward nearest zero, and after a termination every step pays zero.
    assert [float(unit["level"]) for unit in units] == pytest.approx([10_000, 5000, 0])
    assert units[1]["reward_scale"] > 10 * units[0]["reward_scale"]


class Paid(gym.Env):
    """Pays its action and an offset, until a time limit."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, offset):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, float(action + self.offset), False, self.t == 10, {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_an_offset_of_the_rewards_is_added_to_the_values_and_changes_no_update(name):
    found = []
    for offset in 0, 100:
        with tiny(name, env=lambda context, offset=offset: Paid(offset)).build() as algo:
            train_until_update(algo)
            found.append(algo.train())
    plain, raised = found
    assert raised["learner/q"] - plain["learner/q"] == pytest.approx(10_000, abs=0.1)
    assert raised["learner/td_error"] == pytest.approx(plain["learner/td_error"], rel=0.01)


def test_the_burn_in_covers_all_that_attention_reaches():
    with tiny("dqn", SMALL["gtrxl"].replace(memory=12, num_layers=2)).build() as algo:
        assert algo.config.burn_in_rows >= 24


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(("paid", "epsilon"), [({"reward": 1.0}, 1.0), ({}, 0.02)])
def test_epsilon_is_shown_as_it_acts_and_a_search_that_ended_stays_so(paid, epsilon, tmp_path):
    env = paid | {"length": 10**6}
    with tiny("dqn", env=Toy, env_config=env).build() as algo:
        algo.stats.timesteps = 20_000
        assert algo.train()["epsilon"] == pytest.approx(epsilon)
        algo.save(tmp_path)
    with tfrl.restore(tmp_path) as algo:
        algo.foreach_env(lambda env: env.config.update(reward=0.0))
        assert algo.train()["epsilon"] == pytest.approx(epsilon)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"epsilon": 0.1, "hold_noise": True}, "hold_noise=false"),
        ({"priority_alpha": 0.3, "prioritized_replay": False}, "prioritized_replay=true"),
        ({"target_network_update_freq": 9, "tau": 0.1}, "tau=null"),
    ],
)
def test_a_setting_that_another_overrides_draws_a_notice(settings, fix):
    assert [fix in notice for notice in tfrl.DQNConfig(**settings).notices()] == [True]
    assert not tfrl.DQNConfig(**dict([*settings.items()][1:])).notices()
