"""What a run chooses for itself, and that no stored run is changed by it."""

import logging
import shutil
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.games import Signal
from tests.helpers import Toy, same_weights, shake, tiny
from tests.promises.stored import ROOT
from tfrl.configs import continuing, plain
from tfrl.configs.models import MemoryConfig
from tfrl.configs.resolve import Facts, resolve
from tfrl.envs import probe
from tfrl.envs.games import open_game
from tfrl.rollout.noise import HeldNoise
from tfrl.specs.fragment import Fragment
from tfrl.specs.roles import Role
from tfrl.specs.task import Task
from tfrl.storage import checkpoint, migrations

RELEASE = ROOT / "0.1.0"
BOX, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)


def chosen(obs=BOX, action=BOX, most_envs=None, cls=tfrl.PPOConfig, lengths=(), **settings):
    facts = Facts(most_envs=most_envs, episode_lengths=lambda: lengths)
    return resolve(cls(**settings), Task(obs, action), facts).config


def test_the_reach_follows_the_episodes_and_the_horizon_adapts_unless_gamma_is_given():
    def reach(model, lengths):
        config = chosen(BOX, CHOICE, model=model, lengths=lengths)
        assert not config.notices()
        return config.rollout_fragment_length, config.model.context_steps

    assert reach("gru", [9, 14, 15, 30, 60]) == (16, 0) and reach("gru", [21] * 8) == (32, 0)
    assert reach("gtrxl", [51] * 8) == (32, 64) and reach("lru", [256] * 2) == (128, 0)
    assert chosen().adaptive_horizon and chosen(cls=tfrl.IMPALAConfig, lambda_=1).gamma == 0.9999
    given = chosen(BOX, CHOICE, model="gru", gamma=0.99)
    assert (given.adaptive_horizon, given.gamma, given.reward_loss_coeff) == (False, 0.99, 1)


@pytest.mark.parametrize("name", ["pg", "a2c", "a3c", "ppo", "impala", "dqn", "apex", "sac"])
@pytest.mark.parametrize("obs", [BOX, spaces.Box(0, 1, (7, 7, 3))])
def test_every_algorithm_and_space_gets_sequences_that_cover_an_episode(name, obs):
    for action in BOX, CHOICE:
        config = chosen(obs, action, cls=plain.CONFIGS[name], model="lru", lengths=[61])
        assert config.sequence_length == 64 and not config.notices()


def test_a_small_replay_buffer_gets_sequences_that_fit():
    config = chosen(cls=tfrl.DQNConfig, model="lru", lengths=[200], replay_capacity=2000)
    assert 16 <= config.sequence_length < 128


def test_episodes_are_probed_by_a_count_of_steps():
    assert probe.episode_lengths(Toy({"length": 30})) == [30] * 8
    assert probe.episode_lengths(Toy({"length": 999})) == [256] * 2
    assert probe.episode_lengths(open_game(Signal())) == [3] * 8


def test_sizes_follow_the_spaces_and_the_cost():
    assert [chosen(spaces.Box(0, 1, (n,))).model.hidden[0] for n in (3, 99, 400)] == [64, 128, 256]
    assert chosen(model="gru").separate_critic and not chosen(BOX, CHOICE, model="gru").has_critic
    grid = spaces.Box(0, 255, (9, 9, 3), np.uint8)
    assert not chosen(grid, model=tfrl.MLPConfig(image_encoder="halving")).has_critic
    assert chosen().batch_rows > chosen(most_envs=4).batch_rows
    assert chosen(most_envs=4, cls=tfrl.DQNConfig).envs_per_sampler == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"train_batch_size": 16},
        {"train_batch_size": 100_000},
        {"minibatch_size": 1000},
        {"num_envs_per_worker": 500},
        {"num_envs_per_worker": 3, "num_workers": 7},
        {"rollout_fragment_length": 700},
        {"separate_critic": False, "num_epochs": 2, "lr": 0.1, "lr_kl_target": 0.5},
    ],
)
@pytest.mark.parametrize(("model", "action"), [("mlp", BOX), ("gru", BOX), ("lru", CHOICE)])
def test_a_given_setting_is_kept_and_the_rest_fit_it(settings, model, action):
    config = chosen(action=action, lengths=[200], model={"name": model, "hidden": [5]}, **settings)
    assert dict(config).items() >= settings.items() and config.model.hidden == (5,)
    assert not [notice for notice in config.notices() if not any(x in notice for x in settings)]


def test_the_shortcut_is_chosen_unless_the_user_gives_the_head():
    def is_chosen(action, **model):
        config = tfrl.PPOConfig(model=tfrl.GRUConfig(**model))
        return "model.shortcut" in resolve(config, Task(BOX, action)).chosen

    assert is_chosen(BOX) and not is_chosen(spaces.Discrete(2))
    assert not is_chosen(BOX, head_hidden=[]) and not is_chosen(BOX, shortcut=False)


@pytest.mark.thorough
def test_the_learning_rate_follows_the_divergence_unless_it_is_given():
    def rates(**settings):
        with tiny(**settings).build() as algo:
            shake(algo)  # Or a first batch in which nothing ends would teach nothing.
            return [algo.train()["learner/lr"] for _ in range(3)]

    assert chosen().lr_kl_target and chosen(lr=1e-3).lr_kl_target is None
    np.testing.assert_allclose(rates(lr=0.01, lr_kl_target=1e-9), [0.01, 0.007, 0.0049], rtol=1e-5)
    assert rates(lr=0.01, lr_kl_target=100) == [0.01] * 3


@pytest.mark.thorough
@pytest.mark.slow
def test_a_run_says_and_stores_its_choices_and_an_extended_one_equals_an_unbroken_one(
    tmp_path, caplog
):
    caplog.set_level(logging.INFO, "tfrl")
    small = {"xla": False, "train_batch_size": 256, "num_epochs": 2, "exact_resume": True}
    config = tfrl.PPOConfig(env="Pendulum-v1", model="gru", seed=0, **small)
    tfrl.train(config, run_dir=tmp_path / "whole", stop_steps=1000)
    for steps in (300, 1000):
        tfrl.train(config, run_dir=tmp_path / "parts", stop_steps=steps, resume=True)
    whole, parts = (checkpoint.read(tmp_path / x) for x in ("whole", "parts"))
    assert same_weights(whole.arrays("model"), parts.arrays("model"))
    assert "num_envs_per_worker=16" in caplog.text and whole.config["num_envs_per_worker"] == 16


def test_nothing_is_chosen_for_a_stored_config_that_its_weights_would_not_fit():
    config = plain.from_plain(migrations.read_config(RELEASE / "run/config.yaml"))
    assert not (config.separate_critic or config.adaptive_horizon or config.model.shortcut)
    for action in BOX, CHOICE:
        facts = Facts(most_envs=1, episode_lengths=lambda: [99])
        assert resolve(config, Task(BOX, action), facts).chosen == {}


def test_a_resume_keeps_every_stored_value_that_is_left_out():
    first = {"clip_param": 0.1, "env_config": {"length": 3}, "tracking": "mlflow", "seed": 5}
    stored = plain.to_plain(chosen(env=Toy, model={"name": "gru", "units": 3}, **first))
    same = plain.to_plain(continuing.resumed(tfrl.PPOConfig(env=Toy, seed=None), stored))
    assert {key for key in stored if same[key] != stored[key]} == {"tracking"}
    other = continuing.resumed(tfrl.PPOConfig(env="Pendulum-v1", lr=0.5), stored)
    assert (other.env_config, other.lr_kl_target, other.clip_param) == ({}, None, 0.1)


def test_a_new_core_states_what_it_can_afford():
    class Cheap(MemoryConfig):
        name: str = "gru"
        longest_sequence: ClassVar[int] = 256

    assert chosen(BOX, CHOICE, model=Cheap(), lengths=[200]).rollout_fragment_length == 256


@pytest.mark.parametrize("name", ["ppo", "a3c", "impala", "dqn", "apex", "sac"])
def test_each_policy_of_a_team_gets_its_own_settings_and_no_environment(name):
    team = {Role("pair", ("a", "b")): Task(BOX, CHOICE), Role("third", ("c",)): Task(BOX, CHOICE)}
    run = resolve(tiny(name, env=Toy, policies_to_train="pair"), team)
    pair, third = run.policies
    assert run.team == team and (pair.is_trained, third.is_trained) == (True, False)
    assert (pair.config.envs_per_sampler, third.config.envs_per_sampler) == (8, 4)
    assert pair.config.batch_rows == (20 if name in ("dqn", "apex", "sac") else 40)
    assert pair.config.seed != third.config.seed and pair.config.env is None
    assert run.config.env is Toy and not run.config.holds_noise
    with pytest.raises(tfrl.ConfigError, match="this environment has one"):
        resolve(run.config, Task(BOX, CHOICE))


@pytest.mark.slow
def test_a_released_program_resumes_and_starts_from_a_released_run(tmp_path):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    stored = checkpoint.read(run)
    model = {k: x for k, x in stored.config["model"].items() if k in ("name", "use_prev_reward")}
    values = {key: stored.config[key] for key in ("algo", "env", "xla")} | {"model": model}
    config, steps = plain.from_plain(values), stored.state["tally"]["timesteps"]
    tfrl.train(config, run_dir=run, resume=True, stop_steps=steps + 1)
    now = checkpoint.read(run).config
    assert now.pop("model").items() >= stored.config.pop("model").items()
    assert now.items() >= stored.config.items()

    for name, changes in {"same": {}, "critic": {"separate_critic": True}}.items():
        new = config.replace(lr=0, train_batch_size=64, **changes)
        tfrl.train(new, run_dir=tmp_path / name, init_from=RELEASE / "run", stop_steps=1)
        before, after = (
            checkpoint.read(RELEASE / "run").arrays("model"),
            checkpoint.read(tmp_path / name).arrays("model"),
        )
        assert ("head/value/bias0" in after) == (name == "same")
        assert all(np.array_equal(after[key], before[key]) for key in after if key in before)


@pytest.mark.thorough
def test_the_best_policy_is_kept_without_an_evaluation(tmp_path):
    class Peak(Toy):
        def reward(self, action):
            return -abs(len(self.actions) // 5 - 3.0)  # Best in each one's fourth five steps.

    config = tiny("a2c", env=Peak, env_config={"length": 1}, train_batch_size=40)
    result = tfrl.train(config, run_dir=tmp_path, stop_steps=200)
    assert checkpoint.read(tmp_path / "best").state["tally"]["iterations"] == 4
    assert result["training_iteration"] == 10
    tfrl.train(config, run_dir=tmp_path, stop_steps=240, resume=True)  # Worse, in new environments.
    assert checkpoint.read(tmp_path / "best").state["tally"]["iterations"] == 4


def test_noise_is_held_and_stays_uniform_until_an_environment_has_something_to_learn_from():
    random, held = np.random.default_rng(0), HeldNoise(4, True)
    rows = Fragment.zeros(Task(BOX, BOX), 2, 4, 0)
    rows.reward[1], rows.terminated[1, 2] = [-1, 1, -1, 0], True
    held.saw(rows)
    held.hold(noise := random.random((20_000, 4, 1)), random)
    np.testing.assert_allclose(
        (np.diff(noise, axis=0) == 0).mean(0)[:, 0], [0.9, 0.9, 0, 0.9], atol=0.01
    )
    np.testing.assert_allclose(np.quantile(noise[:, 0], [0.1, 0.5]), [0.1, 0.5], atol=0.03)
    held.begin(10**6)
    assert held.is_searching.tolist() == [False, False, False, True]


@pytest.mark.thorough
def test_a_far_prize_is_found_where_every_action_costs_and_not_with_fresh_noise():
    def score(**settings):
        config = tfrl.PPOConfig(env="MountainCarContinuous-v0", seed=0, **settings)
        with config.build() as algo:
            while algo.train()["timesteps_total"] < 40_000:
                pass
            return tfrl.evaluate(algo.policy, 2, seed=0)["episode_reward_mean"]

    assert score() > 80 and score(hold_noise=False) < 1


@pytest.mark.thorough
def test_a_resume_honours_a_given_rate_and_batch_and_spares_an_evaluated_best(tmp_path):
    config = tiny(env=Toy, lr_kl_target=1e-9, evaluation_interval=1, evaluation_episodes=1)
    tfrl.train(config, run_dir=tmp_path, stop_steps=40)
    best = checkpoint.read(tmp_path / "best").state
    changed = config.replace(lr=1e-4, evaluation_interval=None, train_batch_size=400)
    assert tfrl.train(changed, run_dir=tmp_path, resume=True, stop_steps=300)["learner/lr"] == 1e-4
    assert checkpoint.read(tmp_path / "best").state == best


def test_weights_pass_between_a_shared_value_and_a_separate_one(caplog):
    with tiny(separate_critic=False, seed=1).build() as shared, tiny().build() as separate:
        expected = shared.get_weights()["torso/kernel0"]
        separate.set_weights(shared.get_weights())
        shared.set_weights(separate.get_weights())
        assert (separate.get_weights()["torso/kernel0"] == expected).all()
    assert caplog.text.count("only their policy") == 2


def test_a_subclass_keeps_its_own_defaults():
    class Mine(tfrl.PPOConfig):
        num_epochs: int = 2

    assert chosen(cls=Mine).num_epochs == 2 and chosen(cls=Mine).lr_kl_target
