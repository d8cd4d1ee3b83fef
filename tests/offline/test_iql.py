from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import same_weights
from tests.offline.tasks import Match, log_of, random_log
from tfrl.datasets.sampling import UNKNOWN, FragmentSampler, Steps
from tfrl.estimation import estimate, memory, simulation
from tfrl.learning.batch import unroll
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import setup

QUICK = {"updates_per_iteration": 300, "holdout": 0, "seed": 0, "critic_hidden": [32, 32]}
TINY = {"updates_per_iteration": 3, "train_batch_size": 32, "xla": False, "critic_hidden": [8]}


def trained(data, iterations=1, **settings):
    with tfrl.IQLConfig(data=data, **QUICK | settings).build() as algo:
        for _ in range(iterations):
            result = algo.train()
    return algo, result


def mostly_wrong(**env_config):
    """Right at one step in four, so that cloning is always wrong."""
    random = np.random.default_rng(0)
    env = Match(env_config)
    return log_of(env, lambda *_: int((env.x > 0) == (random.random() < 0.25)), 200)


def test_batches_side_by_side_go_on_from_each_other_and_mark_unknown_ends():
    rows = np.arange(7.0)[:, None]
    data = tfrl.Episodes.from_arrays(
        rows, [0, 1] * 3 + [0], rows[:, 0], episode_ids=[0] * 3 + [1] * 4
    )
    steps = Steps(data, Task(data.observation_space, data.action_space))
    sampler = FragmentSampler(steps, np.arange(2), (4, 2), 0, has_memory=True)
    both, second = sampler.sample(5, np.zeros((4, 0)), count=2), sampler.sample(6, np.zeros((2, 0)))
    np.testing.assert_array_equal(both.obs[0][:, 2:], second.obs[0])
    np.testing.assert_array_equal(both.obs[0][-1, :2], second.obs[0][0])
    np.testing.assert_array_equal(both.extras[UNKNOWN], both.is_last)
    assert both.is_last.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "weight", "score"), [(1, None, 6), (1e-4, None, 6), (1e5, None, 6), (1, 0, 0)]
)
def test_it_improves_on_a_poor_log_in_any_unit_where_cloning_does_not(scale, weight, score):
    settings = {} if weight is None else {"advantage_weight": weight}
    algo, _ = trained(mostly_wrong(scale=scale), **settings)
    found = tfrl.evaluate(algo.policy, 20, env=Match, seed=0)["episode_reward_mean"]
    assert found == pytest.approx(score, abs=0.3)


@pytest.mark.slow
def test_the_value_is_the_expectile_of_what_the_logged_actions_earn():
    """Half of the actions pay 1 and the rest 0, so the expectile is its own setting."""
    actions = np.arange(400) % 2
    data = tfrl.Episodes.from_arrays(
        np.arange(400)[:, None] // 200.0, actions, 50 + actions, np.ones(400, bool)
    )
    _, result = trained(data, 3, expectile=0.9)
    assert result["learner/value"] == pytest.approx(50.9, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "low", "high"), [("gru", 0.95, 1), ("mlp", 0, 0.5)])
def test_a_cue_is_learned_from_random_answers_only_with_a_memory(model, low, high):
    env, random = "tfrl/Recall-v0", np.random.default_rng(0)
    data = log_of(gymnasium.make(env), lambda *_: random.integers(4), 600)
    algo, _ = trained(data, 2, model=model, train_batch_size=256)
    assert low <= tfrl.evaluate(algo.policy, 60, env=env, seed=0)["episode_reward_mean"] <= high


@pytest.mark.slow
def test_a_mixed_action_is_improved_within_its_mask():
    """The best choice is the highest legal one, and the best amount is the observation."""
    random, size = np.random.default_rng(0), 4000
    x, has_top = random.uniform(-0.5, 0.5, (size, 1)), random.random(size) < 0.5
    obs = {"x": x, "action_mask": np.int8([np.ones(size), np.ones(size), has_top]).T}
    actions = random.integers(2 + has_top), random.uniform(-1, 1, (size, 1))
    rewards = 0.3 * actions[0] - np.abs(actions[1] - x)[:, 0]
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
    data = tfrl.Episodes.from_arrays(obs, actions, rewards, np.ones(size, bool), action_space=space)
    policy = trained(data, 3)[0].policy
    for x, top in (-0.4, 0), (0.4, 1):
        (choice, amount), _ = policy.act({"x": [x], "action_mask": [1, 1, top]})
        assert (choice, amount[0]) == (1 + top, pytest.approx(x, abs=0.12))


@pytest.mark.parametrize(
    ("greedy", "sampled", "acts", "judged"),
    [(0.3, 0.01, "sampled", 0.01), (0.05, 0.01, "greedy", 0.05), (0.3, 0.2, "greedy", 0.3)],
)
def test_a_policy_is_stored_as_sampling_if_only_that_stays_in_the_log(
    greedy, sampled, acts, judged, tmp_path, monkeypatch
):
    def strays(log, world, replayed, seed):
        assert log.count == 200  # Not only those that are held out.
        return greedy if replayed.chosen.shape[1] == 1 else sampled

    def judge(log, replayed, seed, is_seen, share):
        assert (replayed.chosen.shape[1] > 1, share) == (acts == "sampled", judged)
        numbers = "estimate", "low", "high", "logged_mean", "can_tell", "effective_episodes"
        return dict.fromkeys(numbers, 1.0) | {"verdict": "unknown"}

    monkeypatch.setattr(memory, "summarize", lambda *_: mock.Mock())
    monkeypatch.setattr(simulation, "strays", strays)
    monkeypatch.setattr(estimate, "estimate", judge)
    config = tfrl.IQLConfig(data=mostly_wrong(), model=tfrl.GRUConfig(units=4), **TINY)
    result = tfrl.train(config, run_dir=tmp_path, stop_steps=1)
    assert result["estimate/sampled"] == (acts == "sampled")
    for stored in tmp_path, tmp_path / "best":
        assert tfrl.load_policy(stored).description.acts == acts


@pytest.mark.slow
def test_a_run_without_an_environment_goes_by_estimates_and_ppo_goes_on_from_it(tmp_path):
    config = tfrl.IQLConfig(data=mostly_wrong(), **QUICK | {"holdout": 0.5})
    result = tfrl.train(
        config, run_dir=tmp_path / "a", stop_steps=1, export_dir=tmp_path / "served"
    )
    assert result["estimate/episode_reward_mean"] == pytest.approx(6, abs=0.6)
    assert result["estimate/logged_mean"] == pytest.approx(1.5, abs=0.3)
    best = checkpoint.read(tmp_path / "a/best").state
    assert best["estimated_score"] == result["estimate/episode_reward_mean"]
    assert result["estimate/verdict"] == 1
    assert tfrl.evaluate(tmp_path / "served", 10, env=Match)["episode_reward_mean"] > 5.7

    result = tfrl.train(
        tfrl.PPOConfig(env=Match, seed=0), init_from=tmp_path / "a", stop_steps=6000
    )
    assert result["final/episode_reward_mean"] > 5.7


@pytest.mark.slow
def test_episodes_that_end_early_without_a_flag_have_earned_all_they_will(caplog):
    """Action 1 pays 1.2 and ends four episodes in ten. Action 0 pays 1 and ends one in ten."""
    random = np.random.default_rng(0)
    actions = random.integers(2, size=4000)
    ids = np.r_[0, np.cumsum(random.random(4000) < 0.1 + 0.3 * actions)[:-1]]
    data = tfrl.Episodes.from_arrays(np.ones((4000, 1)), actions, 1 + actions / 5, episode_ids=ids)
    assert trained(data, 2)[0].policy.act([1.0])[0] == 0
    assert "No episode is marked as terminated" in caplog.text


@pytest.mark.slow
def test_a_start_on_other_rewards_takes_their_unit_and_knows_a_log_again(tmp_path, caplog):
    def run(name, scale, **more):
        config = tfrl.IQLConfig(data=mostly_wrong(scale=scale), seed=len(name), **TINY)
        return setup.start_from(more["start"], config) if more else config.build()

    with run("a", 1) as first:
        first.save(tmp_path)
    assert "was trained on this log" not in caplog.text
    with run("bb", 1000, start=tmp_path) as larger:
        assert larger.train()["learner/critic_loss"] < 10
    assert "was trained on this log" in caplog.text


@pytest.mark.slow
def test_sac_takes_over_the_critics_in_its_own_unit(tmp_path):
    algo, _ = trained(mostly_wrong(scale=7), updates_per_iteration=50)
    algo.save(tmp_path)
    rows = Fragment.zeros(algo.network.task, 1, 1, 1)
    action = np.float32([[[0, 1]]])

    def q(learner, of):
        unit, value = learner.unit(0.99), unroll(learner.model.valuer, rows)[0].value
        return float(of(value)[0][0, 0] * unit["reward_scale"] + unit["level"])

    expected = q(algo.learner, lambda features: algo.learner.critic.head.values(features, action))
    with setup.start_from(tmp_path, tfrl.SACConfig(env=Match)) as sac:
        assert q(sac.learner, lambda values: values(action)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    random_log(spaces.Box(-1, 1, (1,))).save(path := tmp_path / "log.npz")
    settings = TINY | {"model": tfrl.GRUConfig(units=8), "rollout_fragment_length": 4}
    with tfrl.IQLConfig(data=path, seed=0, holdout=0, **settings).build() as unbroken:
        unbroken.train()
        unbroken.save(tmp_path / "saved")
        unbroken.train()
    with tfrl.restore(tmp_path / "saved") as resumed:
        resumed.train()
    assert same_weights(resumed.get_weights(), unbroken.get_weights())


@pytest.mark.slow
def test_a_policy_that_it_starts_from_waits_for_the_critics(tmp_path, caplog):
    data = random_log(spaces.Discrete(3))
    tfrl.train(
        tfrl.BCConfig(data=data, updates_per_iteration=5, xla=False),
        run_dir=tmp_path / "bc",
        stop_steps=1,
    )
    config = tfrl.IQLConfig(data=data, **TINY)
    tfrl.train(config, run_dir=tmp_path / "iql", init_from=tmp_path / "bc", stop_steps=1)
    before, after = (checkpoint.read(tmp_path / x).arrays("model") for x in ("bc", "iql"))
    assert before["head/action/kernel0"].any()
    np.testing.assert_array_equal(after["head/action/kernel0"], before["head/action/kernel0"])
    assert after["critic/head/twins/0/kernel1"].any()
    assert "The return is not estimated" in caplog.text
