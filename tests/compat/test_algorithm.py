"""RLlib's algorithm object, in the driver."""

import json

import numpy as np
import pytest
import yaml

import tfrl
from examples.custom_encoder import Fourier
from examples.rllib import ported_model
from tests.compat.test_translate import Q_CASES
from tests.games import Volley
from tests.helpers import Toy, cli, same_weights, shake
from tfrl.compat import rllib
from tfrl.configs import text

TINY = {"num_workers": 0, "num_envs_per_worker": 2, "seed": 0, "compile": False}
TINY |= {"train_batch_size": 12, "sample_batch_size": 6, "model": {"fcnet_hiddens": [4]}}


def build(env=Toy, **config):
    return rllib.get_agent_class("PG")(config=TINY | config, env=env)


class Counting(rllib.DefaultCallbacks):
    def on_episode_start(self, *, worker, base_env, policies, episode, env_index, **kwargs):
        episode.user_data["times"] = []

    def on_episode_step(self, *, worker, base_env, episode, env_index):
        episode.user_data["times"].append(episode.last_info_for()["t"])

    def on_episode_end(self, *, episode, base_env, env_index, **kwargs):
        episode.custom_metrics["sum"] = sum(episode.user_data["times"])
        episode.custom_metrics["earned"] = episode.total_reward
        episode.custom_metrics["t"] = base_env.get_sub_environments()[env_index].t

    def on_train_result(self, *, trainer, result, **kwargs):
        result["lengths"] = trainer.foreach_env(lambda env: env.length)

    def on_sample_end(self, **kwargs):
        raise AssertionError


def test_results_callbacks_and_a_checkpoint_that_names_the_bare_environment(tmp_path, caplog):
    with build(env_config={"length": 3, "reward": 2.0}, callbacks=Counting, lr=0.25) as algo:
        result = algo.train()
        saved = algo.save(tmp_path)
    assert result["learners"]["default_policy"]["default_optimizer_learning_rate"] == 0.25
    assert result["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"] == 0.25
    assert result["env_runners"]["episode_return_mean"] == result["episode_reward_max"] == 6
    assert result["timesteps_this_iter"] == result["num_env_steps_sampled_lifetime"] == 10
    custom = result["custom_metrics"]
    assert (custom["sum_mean"], custom["earned_min"], custom["t_max"]) == (6, 6, 3)
    assert result["lengths"] == [3, 3]
    assert caplog.text.count("`on_sample_end`") == 1
    assert tfrl.evaluate(saved, 1)["returns"] == [6]


def test_the_calls_of_newer_scripts(tmp_path):
    with build() as algo:
        result = algo.train()
        assert yaml.safe_load(yaml.safe_dump(result))["done"] is False
        assert json.loads(json.dumps(result))["config"]["env"] == "tests.helpers:Toy"
        assert result["config"]["model"]["use_lstm"] is False
        assert result.pop("config")["train_batch_size"] == 12
        assert algo.save_to_path(tmp_path) == str(tmp_path)
        algo.train()
        algo.restore_from_path(tmp_path)
        result = algo.train()
        assert (result["training_iteration"], result["iterations_since_restore"]) == (2, 1)
        obs = np.zeros(2)
        action = algo.compute_single_action(obs, explore=False, clip_action=True)
        assert algo.compute_actions({"a": obs}, explore=False) == {"a": action}
        assert list(algo.get_policy().compute_actions([obs] * 2, explore=False)[0]) == [action] * 2
        for ask, advice in [
            (lambda: algo.workers, "foreach_env"),
            (lambda: algo.get_module(), "compute_single_action"),
            (lambda: algo.get_policy().model, "algo.network"),
            (lambda: algo.config.num_sgd_itr, "num_sgd_iter"),
            (lambda: algo.compute_single_action(obs, full_fetch=True)[2]["vf_preds"], "network"),
            (lambda: result.pop("timers"), "time_learn_s"),
            (lambda: result["evaluation"], "evaluation_interval"),
            (lambda: result["env_runners"]["episode_return_avg"], "episode_return_m"),
        ]:
            with pytest.raises((AttributeError, KeyError), match=advice):
                ask()


def test_an_evaluation_explores_and_plays_elsewhere_if_asked():
    actions = set()

    class Other(Toy):
        def step(self, action):
            actions.add(int(action))
            return super().step(action)

    overrides = {"env": Other, "explore": True, "env_config": {"length": 20}}
    config = {"evaluation_interval": 2, "evaluation_duration": 2, "evaluation_config": overrides}
    with build(env_config={"reward": 2.0}, lr=0, **config) as algo:
        assert "evaluation" not in algo.train()
        scores = algo.train()["evaluation"]
    assert scores["hist_stats"]["episode_reward"] == [40, 40] and actions == {0, 1}
    assert scores["env_runners"]["episode_return_max"] == 40


def test_an_evaluation_is_greedy_however_the_run_acts(monkeypatch):
    actions = set()
    monkeypatch.setattr(Toy, "reward", lambda self, action: actions.add(int(action)) or 0.0)
    with build() as algo:
        algo.tfrl.set_acts("sampled")
        actions.clear()
        algo.evaluate()
    assert len(actions) == 1


def test_restored_weights_keep_the_activation_that_they_were_trained_with(tmp_path):
    with build() as old, build(model={"fcnet_hiddens": [4], "fcnet_activation": None}) as new:
        new.restore(old.save(tmp_path))
        assert new.tfrl.config.model.activation == "tanh"


@pytest.mark.slow
def test_callbacks_as_a_dict_of_functions():
    def end(info):
        info["episode"].custom_metrics["n"] = info["episode"].length

    with build(env_config={"length": 2}, callbacks={"on_episode_end": end}) as algo:
        assert algo.train()["custom_metrics"]["n_mean"] == 2


def test_a_callback_that_needs_more_is_refused():
    class Needy(rllib.DefaultCallbacks):
        def on_episode_end(self, *, episode, metrics_logger, **kwargs): ...

    with pytest.raises(tfrl.ConfigError, match="needs `metrics_logger`"):
        build(callbacks=Needy)


def test_actions_with_a_memory_are_the_policys_own():
    model = {"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [4], "max_seq_len": 6}
    with build("Pendulum-v1", model=model) as algo:
        shake(algo.tfrl)
        state, own = algo.get_policy().get_initial_state(), None
        obs, actions = np.ones(3, np.float32), []
        for _ in range(3):
            action, state, _ = algo.compute_single_action(obs, state, explore=False)
            expected, own = algo.policy.act(obs, own)
            assert action == expected
            actions.append(action.item())
        assert len(set(actions)) == 3
        by_hand = [np.zeros(4), np.zeros(4)]  # As RLlib's LSTM examples start an episode.
        assert algo.compute_single_action(obs, by_hand, explore=False)[0] == actions[0]
        assert algo.compute_single_action(obs, by_hand)[0] != actions[0]
        with pytest.raises(tfrl.DataError, match="get_initial_state"):
            algo.compute_single_action(obs)


@pytest.mark.slow
def test_restoring_takes_the_weights_and_keeps_the_new_config(tmp_path):
    with build() as first, build(lr=0.5, seed=1) as second:
        first.train()
        second.restore(first.save(tmp_path / "a"))
        assert same_weights(*(algo.get_weights()["default_policy"] for algo in (first, second)))
        result = second.train()
        assert (result["training_iteration"], result["learner/lr"]) == (2, 0.5)
        assert second.compute_single_action(np.zeros(2)) in (0, 1)
        assert len(second.evaluate()["evaluation"]["returns"]) == 10
        (tmp_path / "algorithm_state.pkl").touch()
        with pytest.raises(tfrl.CheckpointError, match="RLlib's checkpoints"):
            second.restore(tmp_path)


def test_a_checkpoint_that_does_not_fit_leaves_the_algorithm_running(tmp_path):
    with build(model={"fcnet_hiddens": [5], "fcnet_activation": "relu"}) as other:
        path = other.save(tmp_path)
    with build() as algo:
        with pytest.raises(tfrl.ConfigError, match="weight"):
            algo.restore(path)
        assert algo.train()["training_iteration"] == 1


def test_a_team_is_restored_in_place(tmp_path):
    config = rllib.PPOConfig().environment(lambda _: rllib.PettingZooEnv(Volley()))
    config.rollouts(num_rollout_workers=0).training(model={"fcnet_hiddens": [8]}, xla=False)
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    with config.build() as algo:
        path, before = algo.save(tmp_path), algo.get_weights()["b"]
        algo.set_weights({"b": {name: x + 1 for name, x in before.items()}})
        algo.restore(path)
        assert same_weights(algo.get_weights()["b"], before)


def test_saves_are_numbered_and_restored_by_any_of_their_names(tmp_path):
    with build() as algo:
        first = algo.save(tmp_path)
        algo.train()
        second = algo.save(tmp_path)
        assert (first, second) == tuple(str(tmp_path / f"checkpoint_00000{n}") for n in (0, 1))
        assert second.checkpoint.path == second
        algo.save_checkpoint(tmp_path / "tune")
        for source, n in [(first, 0), (tmp_path, 1), (first.checkpoint, 0), (tmp_path / "tune", 1)]:
            algo.restore(source)
            assert algo.iteration == n


def test_from_checkpoint_keeps_the_config_and_so_acts_greedily(tmp_path, caplog):
    config = rllib.PGConfig.from_dict(TINY | {"explore": False, "callbacks": Counting})
    with config.build(Toy, logger_creator=lambda config: None) as algo:
        algo.save(tmp_path)
        weights = algo.get_policy().get_weights()
    assert "`logger_creator`" in caplog.text
    with rllib.Algorithm.from_checkpoint(tmp_path, lr=0.5) as algo:
        assert same_weights(weights, algo.get_policy().get_weights())
        assert isinstance(algo.callbacks, Counting) and algo.tfrl.config.lr == 0.5
        for explore, kinds in [(None, 1), (True, 2)]:
            actions = [algo.compute_single_action(np.zeros(2), explore=explore) for _ in range(40)]
            assert len(set(map(int, actions))) == kinds


def test_from_checkpoint_asks_for_what_a_file_cannot_hold(tmp_path):
    with build(lambda config: Toy(config)) as algo:
        algo.save(tmp_path)
    with pytest.raises(tfrl.ConfigError, match="Give it again, as env="):
        rllib.Algorithm.from_checkpoint(tmp_path)
    with rllib.PGConfig().algo_class.from_checkpoint(tmp_path, env=Toy) as algo:
        assert algo.tfrl.config.model.hidden == (4,)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("A2C", {}), ("PG", {"model": {"fcnet_hiddens": [5]}}), ("PG", {"env": "Pendulum-v1"})],
)
def test_a_refused_checkpoint_leaves_the_algorithm_alive(name, changes, tmp_path):
    with rllib.get_agent_class(name)(TINY | {"env": Toy} | changes) as other:
        other.save(tmp_path)
    with build() as algo:
        with pytest.raises(tfrl.Error):
            algo.restore(tmp_path)
        assert algo.train()["training_iteration"] == 1


def faulty_old_env(config):
    import gym

    class Faulty(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
        bad_indices = config["bad_indices"]

        def reset(self):
            return np.zeros(1, np.float32)

        def step(self, action):
            if config.worker_index in self.bad_indices:
                raise ValueError("the simulator broke")
            return np.ones(1, np.float32), 1.0, bool(action), {}

    return Faulty()


def test_a_registered_old_gym_environment_trains_until_it_fails():
    pytest.importorskip("gym")
    rllib.register_env("faulty", faulty_old_env)
    with build("faulty", env_config={"bad_indices": [1]}, ignore_worker_failures=True) as algo:
        assert algo.train()["timesteps_total"] > 0
        algo.foreach_env(lambda env: env.bad_indices.append(0))
        with pytest.raises(tfrl.WorkerError, match="the simulator broke"):
            algo.train()


@pytest.mark.parametrize("name", Q_CASES)
def test_rllibs_q_learning_cases_train_in_the_driver(name):
    config = Q_CASES[name] | {"num_workers": 0, "ignore_worker_failures": True, "xla": False}
    with rllib.get_agent_class(name)(config | {"model": {"fcnet_hiddens": [4]}}, Toy) as algo:
        assert algo.train()["timesteps_total"] >= config["timesteps_per_iteration"]


@pytest.mark.slow
def test_dqn_updates_once_for_each_step():
    config = {"learning_starts": 10, "timesteps_per_iteration": 20, "xla": False, "hiddens": None}
    config |= {"model": {"fcnet_hiddens": [4]}, "env_config": {"length": 100}}
    with rllib.DQN(config, Toy) as algo:
        first, second = algo.train(), algo.train()
    assert second["num_env_steps_trained"] - first["num_env_steps_trained"] == 20 * 32


def test_an_environment_learns_that_its_worker_is_a_replacement(tmp_path):
    class FailsAtFirst(Toy):
        def step(self, action):
            if not self.config.recreated_worker:
                raise ValueError("the simulator broke")
            return super().step(action)

    def context(env):
        return env.config.num_workers, env.config.remote, env.config.recreated_worker

    with build(FailsAtFirst, ignore_worker_failures=True) as algo:
        assert algo.foreach_env(context) == [(0, False, False)] * 2
        algo.train()
        assert algo.foreach_env(context) == [(0, False, True)] * 2
        algo.restore(algo.save(tmp_path))
        assert algo.foreach_env(context) == [(0, False, False)] * 2


def test_a_layer_without_a_state_becomes_the_encoder():
    rllib.ModelCatalog.register_custom_model("fourier", Fourier)
    with build(model={"custom_model": "fourier"}) as algo:
        assert any(isinstance(layer, Fourier) for layer in algo.network._flatten_layers())


@pytest.mark.slow
def test_impalas_schedule_and_thread():
    config = (
        rllib.IMPALAConfig()
        .environment(env="CartPole-v1")
        .learners(num_learners=0)
        .experimental(_validate_config=False)
        .training(lr=[[0, 0.05], [100_000, 1e-6]], train_batch_size=100, xla=False)
        .reporting(min_time_s_per_iteration=0.1)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    )
    with config.build() as algo:
        assert algo.learner_thread.is_alive()
        results = [algo.train()["learners"]["default_policy"] for _ in range(3)]
    first, second, third = (result["default_optimizer_learning_rate"] for result in results)
    assert 0.05 >= first > second > third
    assert not algo.learner_thread.is_alive()


@pytest.mark.thorough
@pytest.mark.slow
def test_the_ported_model_remembers():
    tfrl.testing.check_core(ported_model.MyRNN)
    with ported_model.make_config().debugging(seed=100).build() as algo:
        assert any(algo.train()["episode_reward_mean"] > 0.9 for _ in range(80))  # Chance: 0.25.


@pytest.mark.thorough
@pytest.mark.slow
def test_an_experiment_file_trains_and_the_run_shows_the_translation(tmp_path):
    (tmp_path / "old.yaml").write_text(
        "old:\n  run: PPO\n  env: ray.rllib.examples.env.stateless_cartpole.StatelessCartPole\n"
        "  stop: {training_iteration: 2, timesteps_total: 1e6}\n  checkpoint_freq: 1\n"
        "  config: {num_workers: 0, train_batch_size: 40, sgd_minibatch_size: 20, framework: tf,\n"
        "    num_sgd_iter: 2, model: {use_lstm: true, lstm_cell_size: 4, max_seq_len: 5}}\n"
    )
    done = cli("train --config=old.yaml --run_dir=a --set=xla=false --seed=3", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("`framework`") == done.stderr.count("`checkpoint_freq`") == 1
    config = text.read(tmp_path / "a/config.yaml")
    assert [config[key] for key in ("minibatch_size", "rollout_fragment_length", "seed")] == [
        20,
        5,
        3,
    ]
    lines = (tmp_path / "a/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["training_iteration"] == 2
