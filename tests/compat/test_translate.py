"""Each of RLlib's keys is translated, reported or refused. Nothing here needs TensorFlow."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import tfrl
from tests.helpers import ROOT, python
from tfrl.compat import rllib
from tfrl.compat.rllib import files, keys, reference, unused_keys
from tfrl.compat.rllib.translate import translate
from tfrl.configs import plain, text


def settings(algo="PPO", **config):
    return translate(algo, config).config()


def notices(algo="PPO", **config):
    return " ".join(translate(algo, config).notices)


@pytest.mark.parametrize("algo", keys.ALGORITHMS)
def test_an_empty_config_is_valid_and_draws_no_notice(algo):
    assert settings(algo).algo == keys.ALGORITHMS[algo]
    assert notices(algo) == ""


def test_what_is_left_out_takes_rllibs_default():
    config = settings()
    assert (config.lr, config.batch_rows, config.minibatch_size) == (5e-5, 4000, 128)
    assert (config.num_epochs, config.grad_clip, config.model.hidden) == (30, None, (256, 256))


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        ({}, 1),
        ({"n_step": 3}, 3),
        ({"rollout_fragment_length": 4}, 4),
        ({"num_workers": 2, "num_envs_per_worker": 4}, 8),
    ],
)
def test_dqn_makes_one_update_for_each_round_of_sampling(config, steps):
    dqn = settings("DQN", **config)
    assert dqn.batch_rows / dqn.training_intensity == pytest.approx(steps)


# From the configs' constructors in RLlib 2.7.1, under tfrl's names.
A3C = {"lr": 1e-4, "lambda_": 1, "grad_clip": 40, "vf_loss_coeff": 0.5, "entropy_coeff": 0.01}
Q = {"lr": 5e-4, "grad_clip": 40, "double_q": True, "dueling": True, "prioritized_replay": True}
Q |= {"priority_alpha": 0.6, "priority_beta": 0.4}
RLLIB_DEFAULTS = {
    "PG": {"lr": 4e-4, "train_batch_size": 200, "grad_clip": None, "entropy_coeff": 0},
    "A2C": A3C | {"train_batch_size": 32, "num_workers": 2, "sample_async": False},
    "A3C": A3C | {"rollout_fragment_length": 10, "num_workers": 2},
    "PPO": {"lambda_": 1, "kl_coeff": 0.2, "kl_target": 0.01, "clip_param": 0.3, "gamma": 0.99}
    | {"vf_loss_coeff": 1, "entropy_coeff": 0, "timesteps_per_iteration": 0, "num_workers": 2},
    "IMPALA": A3C
    | {"lr": 5e-4, "rollout_fragment_length": 50, "train_batch_size": 500, "num_epochs": 1}
    | {"clip_rho": 1, "clip_pg_rho": 1, "clip_c": 1},
    "DQN": Q
    | {"n_step": 1, "replay_capacity": 50_000, "learning_starts": 1000, "train_batch_size": 32}
    | {"target_network_update_freq": 500, "epsilon": [[0, 1], [10_000, 0.02]]},
    "APEX": Q
    | {"n_step": 3, "replay_capacity": 2_000_000, "learning_starts": 50_000}
    | {"training_intensity": 1, "train_batch_size": 512, "rollout_fragment_length": 50},
    "SAC": {"lr": 3e-4, "critic_lr": 3e-4, "temperature_lr": 3e-4, "initial_temperature": 1}
    | {"tau": 5e-3, "train_batch_size": 256, "training_intensity": 256, "learning_starts": 1500}
    | {"critic_hidden": [256, 256], "prioritized_replay": False, "replay_capacity": 10**6},
    "DT": {"lr": 1e-4, "max_seq_len": 5, "embed_dim": 128, "num_layers": 2, "num_heads": 1}
    | {"attn_pdrop": 0.1, "betas": (0.9, 0.95), "weight_decay": 1e-4, "loss_coef_obs": 0},
    "BC": {"lr": 1e-4, "train_batch_size": 2000, "grad_clip": None, "clip_actions": False},
}


@pytest.mark.parametrize(("algo", "expected"), RLLIB_DEFAULTS.items())
def test_rllibs_defaults_are_stated_and_not_left_to_tfrls(algo, expected):
    values = translate(algo, {}).values
    assert {key: values[key] for key in expected} == expected
    assert {"hidden", "head_hidden", "activation"} <= values["model"].keys()


def test_a_new_run_gets_none_of_the_ways_that_are_kept_for_stored_runs():
    with pytest.raises(tfrl.ConfigError, match="`join_fragments` is no longer a setting"):
        translate("PPO", {"join_fragments": False})
    assert settings().model.image_encoder == "auto"
    assert not settings("DQN").checkpoint_replay  # As `store_buffer_in_checkpoints` is.


@pytest.mark.parametrize(
    ("model", "activation"),
    [
        ({"fcnet_activation": None}, "linear"),
        ({"fcnet_activation": None, "use_lstm": True}, "linear"),
        ({"fcnet_activation": "ReLU"}, "relu"),
        ({"fcnet_hiddens": [], "post_fcnet_hiddens": [4]}, "relu"),
        ({"fcnet_hiddens": [], "post_fcnet_activation": None}, "linear"),
    ],
)
def test_activations(model, activation):
    assert settings(model=model).model.activation == activation
    assert rllib.PPOConfig().training(model=model).to_tfrl().model.activation == activation


def test_evaluation_config_takes_any_key():
    overrides = {"explore": True, "env": "Other-v0", "horizon": 7, "lr": 0, "render_env": True}
    translation = translate("PPO", {"evaluation_config": overrides})
    assert translation.evaluation == {"explore": True, "env": "Other-v0"}
    assert translation.config().evaluation_max_steps == 7
    assert "`evaluation_config.lr`, `evaluation_config.render_env`" in translation.notices[0]
    other = rllib.PPOConfig().environment(env_config={"a": 1})
    assert settings(evaluation_config=other).evaluation_env_config == {"a": 1}
    assert notices(evaluation_config={"explore": False}) == ""


@pytest.mark.parametrize(
    ("algo", "config", "expected"),
    [
        ("PPO", {"sample_batch_size": 25}, {"rollout_fragment_length": 25}),
        ("PPO", {"sgd_minibatch_size": 64}, {"minibatch_size": 64}),
        ("PPO", {"minibatch_size": 64, "num_epochs": 3}, {"minibatch_size": 64, "num_epochs": 3}),
        ("PPO", {"num_sgd_iter": 3, "lambda": 0.5}, {"num_epochs": 3, "lambda_": 0.5}),
        ("PPO", {"num_rollout_workers": 5}, {"num_workers": 5, "rollout_fragment_length": 800}),
        ("PPO", {"num_env_runners": 0, "num_envs_per_env_runner": 7}, {"num_envs_per_worker": 7}),
        ("PPO", {"lr_schedule": [[0, 0.1], [1e3, 0]]}, {"lr": ((0, 0.1), (1000, 0))}),
        ("PPO", {"lr": 0.1, "lr_schedule": None}, {"lr": 0.1}),
        ("PPO", {"observation_filter": "NoFilter"}, {"normalize_observations": False}),
        ("PPO", {"num_gpus": 2}, {"num_learners": 2}),
        ("PPO", {"num_gpus": 2, "_fake_gpus": True}, {"num_learners": 0}),
        ("PPO", {"train_batch_size_per_learner": 500, "num_learners": 2}, {"batch_rows": 1000}),
        ("PPO", {"kl_coeff": 0}, {"kl_coeff": 0, "kl_target": None}),
        ("PPO", {"use_kl_loss": "no"}, {"kl_coeff": 0}),
        ("PPO", {"sample_batch_size": 3000}, {"batch_rows": 6000}),
        ("PPO", {"env": "CartPole-v1", "horizon": 9}, {"env_config": {"max_episode_steps": 9}}),
        ("PPO", {"env": "my.envs.Maze"}, {"env": "my.envs:Maze"}),
        ("PPO", {"recreate_failed_workers": True}, {"ignore_worker_failures": True}),
        (
            "PG",
            {"evaluation_config": {"env_config": {"a": 1}}},
            {"evaluation_env_config": {"a": 1}},
        ),
        ("PPO", {"worker_timeout_s": 5}, {"worker_timeout_s": 5}),
        ("A2C", {"model": {"use_lstm": True}}, {"batch_columns": 16}),
        ("A2C", {"grad_clip": None}, {"grad_clip": None}),
        ("A2C", {"min_time_s_per_iteration": None}, {"min_iter_time_s": 0}),
        ("A2C", {"min_time_s_per_iteration": None, "min_iter_time_s": 5}, {"min_iter_time_s": 5}),
        ("IMPALA", {"vtrace_clip_rho_threshold": None}, {"clip_rho": 1e30, "clip_pg_rho": 1}),
        ("IMPALA", {"vtrace_clip_pg_rho_threshold": None}, {"clip_pg_rho": 1e30, "clip_c": 1}),
        ("PPO", {"minibatch_size": None}, {"minibatch_size": 4000}),
        ("DQN", {"dueling": None, "double_q": None}, {"dueling": False, "double_q": False}),
        (
            "PPO",
            {"evaluation_duration": "auto", "evaluation_duration_unit": "timesteps"},
            {"evaluation_episodes": 10},
        ),
        ("A3C", {"optimizer": {"grads_per_step": 1}}, {"grads_per_step": 1, "batch_rows": 10}),
        ("IMPALA", {"vtrace_clip_rho_threshold": 2}, {"clip_rho": 2}),
        ("IMPALA", {"minibatch_size": "auto"}, {"minibatch_size": None}),
        ("IMPALA", {"minibatch_size": 50, "model": {"use_lstm": True}}, {"minibatch_size": 60}),
        ("DQN", {"exploration_config": {"final_epsilon": 0.1}}, {"epsilon": ((0, 1), (1e4, 0.1))}),
        ("DQN", {"schedule_max_timesteps": 1000}, {"epsilon": ((0, 1), (100, 0.02))}),
        ("DQN", {"final_prioritized_replay_beta": 1}, {"priority_beta": ((0, 0.4), (2e4, 1))}),
        ("DQN", {"replay_buffer_config": {"type": "ReplayBuffer"}}, {"prioritized_replay": False}),
        ("DQN", {"replay_buffer_config": {"capacity": 999}}, {"replay_capacity": 999}),
        ("APEX", {"optimizer": {"num_replay_buffer_shards": 2}}, {"num_replay_buffer_shards": 2}),
        ("APEX", {"training_intensity": 1}, {"training_intensity": 1}),
        (
            "DT",
            {"input": "a.json", "model": {"max_seq_len": 3}},
            {"data": "a.json", "max_seq_len": 3},
        ),
        ("DT", {"optimizer": {"weight_decay": 0.2}}, {"weight_decay": 0.2}),
        ("BC", {"input": "dataset", "input_config": {"paths": ["a"]}}, {"data": ("a",)}),
    ],
)
def test_keys_are_translated(algo, config, expected):
    translated = settings(algo, **config)
    assert {key: getattr(translated, key) for key in expected} == expected


def test_models_are_translated():
    lstm = {"use_lstm": True, "lstm_cell_size": 8, "lstm_use_prev_reward": True, "max_seq_len": 7}
    config = settings(model=lstm | {"fcnet_hiddens": [4], "fcnet_activation": "relu"})
    assert config.model == tfrl.LSTMConfig(
        hidden=[4], activation="relu", units=8, use_prev_reward=True, use_prev_action=False
    )
    assert config.rollout_fragment_length == 7
    model = settings(model={"use_attention": True, "attention_memory_inference": 9}).model
    assert (model.name, model.memory, model.width, model.num_heads) == ("gtrxl", 9, 64, 1)
    model = settings(model={"fcnet_hiddens": [4], "vf_share_layers": False}).model
    assert (model.hidden, model.head_hidden) == ((), (4,))

    rllib.ModelCatalog.register_custom_model("dnc", rllib.DNCMemory)
    model = settings(model={"custom_model": "dnc", "custom_options": {"nr_cells": 10}}).model
    assert model == tfrl.DNCConfig(num_cells=10, num_read_heads=4, use_prev_action=False)
    arguments = {"attention_dim": 8, "memory_inference": 5, "memory_training": 6}
    model = {"custom_model": rllib.GTrXLNet, "custom_model_config": arguments}
    assert (settings(model=model).model.width, settings(model=model).model.memory) == (8, 5)
    assert "`memory_training`" in notices(model=model)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"framework": "torch"}, "framework"),
        ({"_fake_gpus": True}, "_fake_gpus"),
        ({"_validate_config": False}, "_validate_config"),
        ({"_enable_new_api_stack": True}, "_enable_new_api_stack"),
        ({"lr": 0.1, "lr_schedule": [[0, 0.2]]}, "lr"),
        ({"model": {"lstm_cell_size": 3}}, "model.lstm_cell_size"),
        ({"model": {"use_lstm": True}, "sample_batch_size": 100}, "sample_batch_size"),
        ({"model": {"custom_model": "GTrXLNet", "fcnet_hiddens": [3]}}, "model.fcnet_hiddens"),
        ({"exploration_config": {"final_epsilon": 0.5}}, "exploration_config.final_epsilon"),
    ],
)
def test_keys_without_effect_are_reported(config, key):
    assert notices(**config).count(f"`{key}`") == 1


class Unported(rllib.TFModelV2):
    def forward(self, input_dict, state, seq_lens):
        return input_dict["obs"], state


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_sgd_iters": 3}, "Did you mean 'num_sgd_iter'"),
        ({"model": {"fcnet_hidens": [3]}}, "Did you mean 'model.fcnet_hiddens'"),
        ({"dueling": True}, "not a setting of PPO"),
        ({"multiagent": {"policies": {"a": None, "b": None}}}, "policy_mapping_fn"),
        ({"use_gae": False}, "GAE"),
        ({"use_gae": None}, "GAE"),
        ({"evaluation_duration_unit": "timesteps"}, "whole episodes"),
        ({"evaluation_config": {"explor": True}}, "Did you mean 'evaluation_config.explore'"),
        ({"evaluation_config": {"output": "logs"}}, "tfrl collect"),
        ({"exploration_config": {"type": "Curiosity"}}, "'Curiosity', which is not supported"),
        ({"num_workers": 1, "num_env_runners": 3}, "`num_workers` is 1 and `num_env_runners` is 3"),
        ({"num_env_runners": "many"}, "`num_env_runners` is 'many'"),
        ({"num_workers": 1.5}, "num_workers"),
        ({"train_batch_size": 0}, "train_batch_size"),
        ({"lr": {"grid_search": [1, 2]}}, "needs Ray Tune"),
        ({"observation_filter": "Mean"}, "MeanStdFilter"),
        ({"input": "a.json"}, "only DT and BC"),
        ({"env": rllib.StatelessCartPole, "horizon": 5}, "TimeLimit"),
        ({"model": "lstm"}, "should be a dict"),
        ({"model": {"use_lstm": True, "use_attention": True}}, "keep one"),
        ({"model": {"custom_model": "nobody"}}, "register_custom_model"),
        ({"model": {"custom_model": Unported}}, "Porting a TFModelV2"),
        ({"model": {"custom_model": "DNCMemory", "custom_options": {"num_layers": 2}}}, "only 1"),
        ({"model": {"custom_model": "DNCMemory", "custom_options": {"nr_cell": 2}}}, "nr_cells"),
    ],
)
def test_keys_are_refused_with_the_reason(config, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        settings(**config)


def test_other_algorithms_are_refused():
    with pytest.raises(tfrl.ConfigError, match="'TD3' is not supported"):
        rllib.get_agent_class("TD3")


def test_a_saved_configs_placeholders_and_repeats_are_harmless():
    saved = {"num_workers": 4, "num_rollout_workers": 2, "buffer_size": -1, "noisy": False}
    saved |= {"policies": {"default_policy": [None]}, "evaluation_interval": 0, "input": "sampler"}
    assert settings(**saved) == settings(num_workers=4)


def test_no_pattern_hides_a_key_that_has_a_meaning():
    own = {key for cls in plain.CONFIGS.values() for key in cls.model_fields}
    meant = own | set(keys.SPELLINGS) | set(" ".join(keys.CONVERTED).split())
    hidden = {key for key in meant if unused_keys.why_no_effect(key) or unused_keys.refusal(key)}
    assert hidden == {"framework", "tau"} and "tau" in keys.ALLOWED["sac"]


def test_the_builder_takes_any_name_and_the_last_wins():
    config = (
        rllib.PPOConfig()
        .environment("CartPole-v1", env_config={"a": 1})
        .rollouts(num_rollout_workers=3)
        .env_runners(num_env_runners=1)
        .training(lambda_=0.5, model={"use_lstm": True})
        .training(model={"max_seq_len": 8})
        .learners(num_learners=0)
        .resources(num_gpus=0)
    )
    config.gamma, config["num_sgd_iter"], config.model["lstm_cell_size"] = 0.9, 2, 4
    assert (config.num_workers, config["lambda"], config.lr) == (1, 0.5, 5e-5)
    own = config.to_tfrl()
    assert (own.num_workers, own.gamma, own.num_epochs, own.model.units) == (1, 0.9, 2, 4)
    assert own.rollout_fragment_length == 8
    assert rllib.PPOConfig.from_dict(config.to_dict()).to_tfrl() == own
    assert pickle.loads(pickle.dumps(config)).to_tfrl() == own
    config.copy().training(model={"max_seq_len": 9})
    assert config.model["max_seq_len"] == 8


def test_a_builder_reports_a_key_once(caplog):
    config = rllib.A2CConfig().framework("torch").experimental(_validate_config=False)
    config.validate()
    config.validate()
    assert (caplog.text.count("`framework`"), caplog.text.count("`_validate_config`")) == (1, 1)


def test_impala_refuses_a_minibatch_of_broken_fragments():
    config = rllib.IMPALAConfig().environment("CartPole-v1")
    config.env_runners(num_env_runners=0, rollout_fragment_length=30).training(minibatch_size=100)
    with pytest.raises(ValueError) as error:
        config.validate()
    assert (
        "`minibatch_size` (100) must either be None or a multiple of `rollout_fragment_length` (30)"
    ) in str(error.value)


def test_the_dncs_state_unpacks_and_packs():
    space = rllib.StatelessCartPole().action_space
    dnc = rllib.DNCMemory(space, space, 1, {}, "")
    random = np.random.default_rng(0)
    state = [random.random((3, *part.shape)) for part in dnc.get_initial_state()]
    [(h, c)], memory, reads = dnc.unpack_state(state)
    assert h.shape == c.shape == (1, 3, 64) and reads.shape == (3, 64)
    assert (memory["memory"].shape, memory["read_weights"].shape) == ((3, 32, 16), (3, 4, 32))
    for before, after in zip(state, dnc.pack_state([(h, c)], memory, reads), strict=True):
        np.testing.assert_array_equal(before, after)


def test_an_experiment_file_gives_settings_and_limits():
    values, stop = files.read(text.read(ROOT / "examples/rllib/cartpole-ppo.yaml"), "file")
    config = plain.from_plain(values)
    assert (config.env, config.num_epochs, config.model.hidden) == ("CartPole-v1", 6, (64,))
    assert stop == {"episode_reward_mean": 150, "timesteps_total": 200_000}


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("env_runners/episode_return_mean", "episode_reward_mean"),
        ("env_runner_results/episode_return_mean", "episode_reward_mean"),
        ("env_runners/num_env_steps_sampled_lifetime", "timesteps_total"),
        ("info/num_env_steps_trained", "timesteps_total"),
        ("iterations_since_restore", "training_iteration"),
        ("evaluation/sampler_results/episode_reward_mean", "evaluation/episode_reward_mean"),
        ("evaluation/env_runners/episode_len_mean", "evaluation/episode_len_mean"),
        ("info/learner/default_policy/learner_stats/total_loss", "learner/loss"),
        ("learners/default_policy/entropy", "learner/entropy"),
        ("custom_metrics/won_mean", "custom_metrics/won"),
        ("step_reward_mean", "step_reward_mean"),
    ],
)
def test_a_file_stops_at_any_key_of_a_result(name, key):
    config = {"evaluation_interval": 1, "info_metrics": ["won"]}
    assert files.read({"run": "PPO", "config": config, "stop": {name: 3}}, "file")[1] == {key: 3}


def test_limits_on_one_total_are_joined_and_trained_steps_converted():
    stop = {"time_total_s": 9, "num_env_steps_trained": 3200, "done": True}
    _, limits = files.read({"run": "DQN", "stop": stop, "time_budget_s": 5}, "file")
    assert limits == {"time_total_s": 5, "timesteps_total": 1100}


def test_every_key_of_tunes_experiment_is_known(caplog):
    tune = pytest.importorskip("ray.tune")
    names = [
        *inspect.signature(tune.Experiment).parameters,
        *inspect.signature(tune.run).parameters,
    ]
    others = {key: 1 for key in names if not key.startswith(("_", "run"))}
    others |= dict.fromkeys(("stop", "config", "restore", "scheduler", "search_alg"))
    others |= {"checkpoint_config": {"num_to_keep": 7}}
    assert files.read(others | {"run": "PPO"}, "file")[0]["keep_checkpoints"] == 7
    assert "`checkpoint_score_attr`" in caplog.text and "`log_to_file`" in caplog.text


def test_a_files_refusals_come_all_at_once():
    config = {"use_gae": False, "num_sgd_itr": 1, "gamma": 7, "num_workers": "x", "noisy": True}
    config |= {"model": {"custom_model": "nobody"}, "observation_filter": "Mean"}
    values = {"run": "PPO", "config": config, "confg": {}, "num_samples": 2, "stop": {"reward": 1}}
    with pytest.raises(tfrl.ConfigError) as error:
        files.read(values, "file")
    names = [*config.keys() - {"model"}, "custom_model", "confg", "num_samples", "reward"]
    assert len(str(error.value).splitlines()) == len(names)
    assert all(f"`{name}`" in str(error.value) for name in names)


def test_rllibs_classes_and_modules_can_be_imported():
    from tfrl.compat.rllib import ApexTrainer, ppo

    class Mine(ppo.PPOTrainer): ...

    assert (ApexTrainer, ppo.PPO, Mine.name) == ("APEX", "PPO", "ppo")
    assert isinstance(object.__new__(Mine), ppo.PPO) and ppo.PPOConfig is rllib.PPOConfig
    assert ppo.DEFAULT_CONFIG.copy()["clip_param"] == dict(ppo.PPOConfig())["clip_param"] == 0.3


def test_a_bare_config_is_told_from_one_of_tfrls():
    own = {"lr": 0.1, "env_config": {"run": 1}, "model": {"name": "gru"}}
    assert files.read(own, "file") == (own, {})
    values, _ = files.read({"model": {"use_lstm": True}}, "file", {"algo": "a2c"})
    assert (values["algo"], values["model"]["name"]) == ("a2c", "lstm")


@pytest.mark.parametrize(
    "values",
    [
        {"model": "gtrxl", "lambda": 0.9},
        {"model": {"name": "gtrxl"}, "lambda": 0.9},
        {"algo": "ppo", "lambda": 0.9},
        {"env": "CartPole-v1", "model": None, "memory": 64},
    ],
)
def test_a_slip_leaves_a_file_tfrls_own_and_is_refused(values):
    assert files.read(values, "file") == (values, {})
    with pytest.raises(tfrl.ConfigError, match=r"lambda|memory"):
        plain.from_plain(values)


def test_a_warning_names_the_key_that_makes_a_file_rllibs(caplog):
    files.read({"env": "CartPole-v1", "lambda": 0.95}, "file")
    [record] = caplog.records
    assert record.levelname == "WARNING" and "`lambda`" in record.message


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": {"run": "PPO"}, "b": {"run": "PG"}}, "one run trains one experiment"),
        ({"run": "PPO", "stop": {"timestep_total": 1}}, "Did you mean 'timesteps_total'"),
        ({"run": "PPO", "stop": {"timesteps_total": "1M"}}, "should be a number"),
        ({"run": "PPO", "stop": {"evaluation/episode_reward_mean": 1}}, "evaluation_interval"),
        ({"run": "PPO", "num_samples": 3}, "Ray Tune"),
        ({"run": "PPO", "confg": {"lr": 1}}, "Did you mean 'config'"),
        ({"run": "PPO", "config": [1]}, "`config` should hold"),
    ],
)
def test_a_bad_experiment_is_refused(values, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        files.read(values, "file")


def test_the_manuals_tables_are_current():
    assert (ROOT / "docs/rllib-keys.md").read_text() == reference.as_markdown() + "\n"


def test_checking_a_config_loads_neither_tensorflow_nor_ray(tmp_path):
    code = (
        "import sys; from tfrl.compat import rllib; rllib.PPOConfig().validate(); "
        "print({'tensorflow', 'ray'} & set(sys.modules))"
    )
    assert python("-c", code, cwd=tmp_path).stdout == "set()\n"


# From RLlib's tests of failing workers.
Q_CASES = {
    "DQN": {"timesteps_per_iteration": 1},
    "APEX": {
        "timesteps_per_iteration": 1000,
        "num_gpus": 0,
        "min_iter_time_s": 1,
        "explore": False,
        "learning_starts": 1000,
        "target_network_update_freq": 100,
        "optimizer": {"num_replay_buffer_shards": 1},
    },
}


@pytest.mark.parametrize(
    ("algo", "config", "expected"),
    [
        ("PG", {"optimizer": {}}, {}),
        ("PG", {"sample_async": True}, {"sample_async": True}),
        ("A2C", {}, {}),
        ("A3C", {"optimizer": {"grads_per_step": 1}}, {"grads_per_step": 1}),
        ("IMPALA", {}, {}),
        (
            "PPO",
            {"train_batch_size": 10, "sample_batch_size": 10, "sgd_minibatch_size": 1},
            {"rollout_fragment_length": 10, "minibatch_size": 1},
        ),
    ],
)
def test_rllibs_failing_worker_cases_become_those_of_test_workers(algo, config, expected):
    both = {"num_workers": 2, "ignore_worker_failures": True, "min_iter_time_s": 0}
    translated = settings(algo, **config, **both)
    assert {key: getattr(translated, key) for key in both | expected} == both | expected


def test_rllibs_failing_worker_cases_for_q_learning():
    both = {"num_workers": 2, "ignore_worker_failures": True}
    dqn, apex = (settings(algo, **case, **both) for algo, case in Q_CASES.items())
    for config in (dqn, apex):
        assert (config.num_workers, config.ignore_worker_failures) == (2, True)
    assert (dqn.timesteps_per_iteration, apex.timesteps_per_iteration) == (1, 1000)
    assert (apex.learning_starts, apex.target_network_update_freq) == (1000, 100)
    assert (apex.min_iter_time_s, apex.num_replay_buffer_shards, apex.num_learners) == (1, 1, 0)
    assert "`explore` (training is unaffected" in notices("APEX", **Q_CASES["APEX"])
    assert notices(explore=True) == ""


@pytest.mark.parametrize(
    ("algo", "own", "other"),
    [
        ("PPO", "StochasticSampling", "EpsilonGreedy"),
        ("DQN", "EpsilonGreedy", "StochasticSampling"),
        ("APEX", "PerWorkerEpsilonGreedy", "EpsilonGreedy"),
    ],
)
def test_each_algorithm_takes_only_its_own_exploration(algo, own, other):
    assert settings(algo, exploration_config={"type": own}) == settings(algo)
    with pytest.raises(tfrl.ConfigError, match=f"explores by {own}"):
        settings(algo, exploration_config={"type": other})


def test_a_name_that_gives_way_is_reported():
    expected = "No effect here: `num_workers` (`num_env_runners` names the same setting, and wins)."
    assert notices(num_workers=2, num_env_runners=4) == expected
    assert notices(num_env_runners=4, num_workers=2) == expected
    assert notices(num_env_runners=4, num_workers=4) == ""


def test_defaults_can_be_read_and_reading_sets_nothing():
    config = rllib.DQNConfig().rollouts(num_rollout_workers=3)
    for view in (config, config.to_dict(), copy.deepcopy(config.to_dict().copy())):
        assert (view["model"]["lstm_cell_size"], view["model"].get("max_seq_len")) == (256, 20)
        assert (view["num_workers"], view["replay_buffer_config"]["capacity"]) == (3, 50_000)
        assert view["model"]["conv_filters"] is None
        with pytest.raises(KeyError):
            view["model"]["lstm_size"]
    assert config.translate("dqn").notices == []
    assert config.to_tfrl() == settings("DQN", num_workers=3)

    values = rllib.DQNConfig().to_dict()
    values["replay_buffer_config"]["capacity"] = 999
    assert settings("DQN", **values).replay_capacity == 999
    assert type(pickle.loads(pickle.dumps(values))) is dict
    config.training(replay_buffer_config={"capacity": 888})
    assert config.buffer_size == 888 and notices("DQN", **config.to_dict()) == ""
    assert config.training(buffer_size=777).to_tfrl().replay_capacity == 777


def test_algo_class_is_the_name_that_tune_knows():
    for algo, builder in [("PPO", rllib.PPOConfig), ("APEX", rllib.ApexDQNConfig)]:
        assert pickle.loads(pickle.dumps(builder().algo_class)) == algo
        assert isinstance(builder().algo_class.get_default_config(), builder)


def test_sacs_policy_model_wins_over_the_model_that_is_saved_beside_it():
    groups = {"model": {"fcnet_hiddens": [256, 256]}, "policy_model_config": {"fcnet_hiddens": [9]}}
    translation = translate("SAC", groups)
    assert translation.config().model.hidden == (9,)
    assert "`model.fcnet_hiddens`" in translation.notices[0]
