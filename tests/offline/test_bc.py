import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.offline.tasks import Match, log_of, random_log
from tfrl.datasets.sampling import FragmentSampler, Steps
from tfrl.specs.task import Task
from tfrl.training import setup


def test_fragments_read_on_through_episodes_as_a_workers_do():
    rows = np.arange(6.0)
    flags = {"terminated": [1, 0, 0, 0, 0, 0], "truncated": [0, 0, 1, 0, 0, 1]}
    data = tfrl.Episodes.from_arrays(rows[:, None], [0, 1] * 3, rows + 10, **flags)
    steps = Steps(data, Task(data.observation_space, data.action_space))
    sampler = FragmentSampler(steps, np.arange(3), (9, 5), 0, has_memory=True)
    before, fragment = (sampler.sample(number, np.zeros((5, 1))) for number in (0, 1))
    obs, going = fragment.obs[0][..., 0], ~fragment.is_last[:-1]

    np.testing.assert_array_equal(before.obs[0][-1], fragment.obs[0][0])
    np.testing.assert_array_equal(fragment.reward[1:][going], obs[:-1][going] + 10)
    np.testing.assert_array_equal(fragment.is_first[1:], ~going)
    assert set(obs[fragment.is_first]) == {0, 1, 3}
    assert set(obs[fragment.is_last]) == {0, 2, 5}
    assert set(obs[fragment.terminated]) == {0}
    assert fragment.count_steps() == 6 * 5
    assert steps.returns_to_go.tolist() == [10, 23, 12, 42, 29, 15]


def test_data_that_cannot_be_learned_from_is_refused():
    endless = tfrl.Episodes.from_arrays(np.zeros((5, 1)), [0, 1, 0, 1, 0], np.zeros(5))
    with pytest.raises(tfrl.DataError, match="no finished episode"):
        tfrl.BCConfig(data=endless).build()
    data = random_log(spaces.Discrete(2))
    with pytest.raises(tfrl.DataError, match=r"obs has shape \[3\].*Box"):
        tfrl.BCConfig(data=data, env="CartPole-v1").build()
    with pytest.raises(tfrl.ConfigError, match="`stop_return` needs an `env`"):
        tfrl.train(tfrl.BCConfig(data=data), stop_return=1)


def test_a_policy_with_inferred_spaces_acts_where_its_actions_are_allowed(caplog):
    def policy(reach):
        actions = np.linspace(-reach, reach, 8)
        data = tfrl.Episodes.from_arrays(np.ones((8, 3)), actions, np.ones(8), episode_length=4)
        return tfrl.BCConfig(data=data, compile=False).build().policy

    exact = policy(1.9993)
    assert exact.action_space == spaces.Box(-2, 2, (1,))
    tfrl.evaluate(exact, 1, env="Pendulum-v1", max_steps=1)
    assert "actions_in_input_normalized" not in caplog.text
    tfrl.evaluate(policy(1), 1, env="Pendulum-v1", max_steps=1)
    assert "actions_in_input_normalized" in caplog.text
    with pytest.raises(tfrl.ConfigError, match="action space"):
        tfrl.evaluate(policy(3), 1, env="Pendulum-v1")


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "low", "high"), [("gru", 0.95, 1), ("mlp", 0, 0.5)])
def test_a_memory_is_cloned_across_fragments(model, low, high):
    """An episode has five steps and a fragment eight, so half of the cues are in an earlier one."""
    env = "tfrl/Recall-v0"
    data = log_of(gymnasium.make(env), lambda seen, _: seen[0].argmax() * int(seen[-1][-1]), 100)
    settings = {"rollout_fragment_length": 8, "train_batch_size": 256, "lr": 3e-3}
    with tfrl.BCConfig(data=data, model=model, seed=0, **settings).build() as algo:
        first, last = algo.train(), algo.train()
        score = tfrl.evaluate(algo.policy, 60, env=env, seed=0)["episode_reward_mean"]
    assert low <= score <= high
    assert np.isnan(last["episode_reward_mean"])
    assert (last["holdout_loss"] < min(first["holdout_loss"], 0.05)) == (model == "gru")


@pytest.mark.parametrize(("settings", "is_separate"), [({}, True), ({"gamma": 0.99}, False)])
def test_ppo_shares_a_clones_layers_only_if_it_can_use_its_value(settings, is_separate, tmp_path):
    data = log_of(Match(), lambda seen, _: int(seen[-1][0] > 0), 10)
    with tfrl.BCConfig(data=data, seed=0).build() as clone:
        path = clone.save(tmp_path / "clone")
    with setup.start_from(path, tfrl.PPOConfig(env=Match, **settings)) as algo:
        assert algo.config.separate_critic == is_separate


@pytest.mark.thorough
@pytest.mark.slow
def test_ppo_starts_from_a_clone_with_its_skill_and_its_values(tmp_path):
    data = log_of(Match(), lambda seen, _: int(seen[-1][0] > 0), 100)
    tfrl.train(tfrl.BCConfig(data=data, seed=0, gamma=0.5), run_dir=tmp_path, stop_steps=1)
    config = tfrl.PPOConfig(env=Match, seed=0, gamma=0.5, num_epochs=1, lr=0)

    result = tfrl.train(config, init_from=tmp_path, stop_steps=1)

    assert result["episode_reward_mean"] > 5.7  # Guessing earns 3.
    # The observation does not show the step, so each value is near the mean over the six.
    assert result["learner/value"] == pytest.approx(np.mean(2 - 0.5 ** np.arange(6)), abs=0.15)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tfrl.BCConfig, {"model": tfrl.GRUConfig(units=8)}),
        (tfrl.DTConfig, {"embed_dim": 8, "num_layers": 1}),
    ],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(kind, settings, tmp_path):
    random_log(spaces.Box(-1, 1, (1,))).save(tmp_path / "log.npz")
    settings = settings | {"updates_per_iteration": 3, "train_batch_size": 32, "xla": False}
    with kind(data=tmp_path / "log.npz", seed=0, **settings).build() as unbroken:
        unbroken.train()
        unbroken.save(tmp_path / "saved")
        expected = unbroken.train()
    with tfrl.restore(tmp_path / "saved") as resumed:
        assert resumed.train()["holdout_loss"] == expected["holdout_loss"]
    for name, value in resumed.get_weights().items():
        np.testing.assert_array_equal(value, unbroken.get_weights()[name], name)
