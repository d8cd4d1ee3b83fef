import math

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

import tfrl
from tests.helpers import ROOT, Toy, tiny
from tfrl.configs import plain, reference, text
from tfrl.envs.making import EnvContext, make_env
from tfrl.specs.task import Task
from tfrl.training.runtime import is_small


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tfrl.PPOConfig(learning_r=1, gama=1), "no setting 'learning_r'"),
        (lambda: tfrl.PPOConfig(gama=0.9), "Did you mean 'gamma'"),
        (lambda: tfrl.PPOConfig(model={"name": "gtrx", "memory": 2}), "Did you mean 'gtrxl'"),
        (lambda: tfrl.PPOConfig(model="gtrxk"), "Did you mean 'gtrxl'"),
        (lambda: tfrl.PPOConfig(model={"name": "gtrxl", "memry": 2}), "Did you mean 'memory'"),
        (lambda: tfrl.PPOConfig(env="CartPol-v1").build(), "Did you mean 'CartPole-v1'"),
        (lambda: tfrl.PPOConfig(env="no_such_module:Env").build(), "no module 'no_such_module'"),
        (lambda: tfrl.PPOConfig(env="tests.helpers:Toyy").build(), "Did you mean 'Toy'"),
        (lambda: tiny(env="tfrl/Recall-v0", env_config={"dely": 1}).build(), "mean 'delay'"),
        (lambda: tiny(env="tfrl/Recall-v0", env_config={"delay": 0}).build(), "`delay` must be"),
        (lambda: tfrl.PPOConfig().build(), "No environment"),
        (lambda: tfrl.PPOConfig(env=3), "a name, a class or a function"),
        (lambda: tfrl.PPOConfig(gamma=1.5), "`gamma` is 1.5, but should be less than or equal"),
        (lambda: tfrl.PPOConfig(num_workers=True), "`num_workers` is True"),
        (lambda: tfrl.PPOConfig(lr=math.nan), "`lr` is nan"),
        (lambda: tfrl.PPOConfig(lr=[[5, 1], [2, 0]]), "rising steps"),
        (lambda: tfrl.PPOConfig(train_batch_size=64, minibatch_size=65), "more than the batch"),
        (lambda: tfrl.PPOConfig(kl_target=0.01), "`kl_coeff`, which is 0"),
        (lambda: tfrl.PGConfig(num_epochs=2), "PGConfig has no setting 'num_epochs'"),
        (lambda: tfrl.MLPConfig(use_prev_action=True), "MLPConfig has no setting"),
        (lambda: tfrl.GTrXLConfig(width=33), "must be even"),
        (lambda: tfrl.DQNConfig(burn_in=4), "no memory"),
        (lambda: tfrl.DQNConfig(epsilon=2), "between 0 and 1"),
        (lambda: tfrl.DQNConfig(replay_capacity=10), "must be at least"),
        (lambda: tiny(learner="tests.helpers:Toy").build(), "subclass of PPOLearner"),
        (lambda: tiny(model="tests.helpers:Toy").build(), "Toy is not a core"),
        (lambda: plain.from_plain({"algo": "impale"}), "Did you mean 'impala'"),
        (lambda: plain.from_plain({"format_version": 3}), "format version 3"),
        (lambda: tfrl.PPOConfig(join_fragments=True), "no longer a setting: .* Remove it"),
        (lambda: tfrl.DQNConfig(rescale_values=False), "no longer a setting: .* Remove it"),
        (lambda: plain.from_plain({"algo": "impala", "weighted_baseline": False}), "Remove it"),
        (lambda: tfrl.train(tiny(), stop_steps=0), "`stop_steps` must be a number above 0"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(make, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        make()


def test_impalas_minibatch_error_is_worded_exactly():
    with pytest.raises(ValueError) as caught:
        tfrl.IMPALAConfig(minibatch_size=100, rollout_fragment_length=30)
    assert (
        "`minibatch_size` (100) must either be None or a multiple of `rollout_fragment_length` (30)"
        in str(caught.value)
    )


def test_a_config_is_frozen():
    config = tfrl.PPOConfig()
    with pytest.raises(AttributeError, match=r"replace\(lr="):
        config.lr = 1
    assert config.replace(lr=1).lr == 1 != config.lr


@pytest.mark.parametrize(
    "name", [name for name in plain.CONFIGS if name not in ("dt", "bc", "iql")]
)
def test_a_config_reads_back_from_its_yaml(name):
    odd = {"a": "no", "b": "3e-4", "c": {1: math.inf}, "d": "010", "e": 1e-7, "f": "é: #"}
    odd |= {"walls": {(1, 2): [(3, 4)]}}
    config = tiny(name, "gtrxl", lr=[[0, 1e-3], [10, 0]], env_config=odd)
    assert dict(plain.from_plain(text.parse(text.dump(plain.to_plain(config)), "it"))) == dict(
        config
    )


def test_overrides_reach_into_the_model_and_a_new_model_keeps_what_it_can(caplog):
    values = plain.override({"model": "gtrxl", "env_config": {"a": 1}}, "model.memory", 3)
    values = plain.override(values, "env_config.b.c", 2)
    assert values == {
        "model": {"name": "gtrxl", "memory": 3},
        "env_config": {"a": 1, "b": {"c": 2}},
    }
    assert plain.override(values, "model", "gtrxl") == values
    values = plain.override(values, "model.use_prev_action", False)
    assert plain.override(values, "model", "gru")["model"] == {
        "name": "gru",
        "use_prev_action": False,
    }
    assert "left out: memory" in caplog.text


@pytest.mark.parametrize("value", [np.zeros(2), math.sin, Toy])
def test_an_argument_that_a_file_cannot_hold_must_be_given_again(value):
    stored = plain.from_plain(plain.to_plain(tiny(env_config={"goal": value})))
    with pytest.raises(tfrl.ConfigError, match=r"`env_config.goal`.*Give it again"):
        stored.build()


def test_a_class_in_gymnasiums_style_gets_keywords():
    assert make_env(PendulumEnv, EnvContext({"g": 1.0})).g == 1
    with pytest.raises(tfrl.ConfigError, match="no `env_config` key 'gravity'"):
        make_env(PendulumEnv, EnvContext({"gravity": 1.0}))


def test_the_settings_page_is_current_and_every_setting_is_explained():
    page = reference.as_markdown()
    assert "|  |" not in page
    assert (ROOT / "docs/settings.md").read_text() == page + "\n"


@pytest.mark.parametrize(
    ("model", "shape", "small"),
    [("gtrxl", (4,), True), (tfrl.GTrXLConfig(width=256), (4,), False), ("mlp", (84, 84), False)],
)
def test_only_a_small_model_is_kept_to_one_thread(model, shape, small):
    task = Task(spaces.Box(0, 1, shape), spaces.Discrete(2))
    assert is_small(tfrl.PPOConfig(model=model, separate_critic=False), task) == small
