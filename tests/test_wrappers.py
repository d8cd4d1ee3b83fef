import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, same_weights, tiny
from tfrl.analysis.collecting import collect
from tfrl.compat import rllib
from tfrl.compat.rllib.translate import translate
from tfrl.configs import plain, sharing, text
from tfrl.envs import suites
from tfrl.envs.making import EnvContext, find_env, make_env
from tfrl.envs.wrapping import find_wrapped
from tfrl.storage import checkpoint
from tfrl.training.setup import resume_from, with_model_of

STACK = {"FrameStackObservation": {"stack_size": 3}}


class Paid(gym.RewardWrapper):
    def __init__(self, env, amounts=(7,)):
        super().__init__(env)
        self.amounts = amounts

    def reward(self, reward):
        return self.amounts[0]


def made(env, wrappers, **env_config):
    maker = find_wrapped(env, tfrl.PPOConfig(wrappers=wrappers).wrappers)
    return make_env(maker, EnvContext(env_config))


def test_the_first_wrapper_is_the_innermost():
    assert made("CartPole-v1", [STACK, "FlattenObservation"]).observation_space.shape == (12,)
    assert made("CartPole-v1", ["FlattenObservation", STACK]).observation_space.shape == (3, 4)


def test_a_shape_may_be_a_list_as_yaml_gives_it():
    env = made("CartPole-v1", [{"ReshapeObservation": {"shape": [2, 2]}}])
    assert env.observation_space.shape == (2, 2)


def test_a_stored_config_keeps_a_class_and_the_types_of_its_arguments():
    config = tiny(wrappers=[STACK, {Paid: {"amounts": (1, 2)}}])
    again = plain.from_plain(text.parse(text.dump(plain.to_plain(config)), "config"))
    assert again.wrappers == (STACK, {"tests.test_wrappers:Paid": {"amounts": (1, 2)}})


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        (["FrameStack"], "Unknown wrapper 'FrameStack'.*FrameStackObservation"),
        (["FrameStackObservation"], "Its arguments are: stack_size"),
        ([{"FrameStackObservation": 4}], "should be a wrapper's name"),
        ([{"ClipAction": {}, "atari": {}}], "should be a wrapper's name"),
        (["atari"], "for ALE's games"),
        (["builtins:str"], "not an environment"),
    ],
)
def test_a_bad_wrapper_is_refused(wrappers, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        made("CartPole-v1", wrappers)


@pytest.mark.parametrize(
    ("env", "env_config", "limits", "length"),
    [
        ("Pendulum-v1", {}, [230], 230),
        ("Pendulum-v1", {}, [30], 30),
        (lambda _: gym.make("Pendulum-v1"), {}, [230], 230),
        ("Pendulum-v1", {"max_episode_steps": 20}, [230], 20),
        ("Pendulum-v1", {}, [210, 230], 210),
    ],
)
def test_a_time_limit_replaces_the_id_s_own_and_no_other(env, env_config, limits, length):
    env = made(env, [{"TimeLimit": {"max_episode_steps": x}} for x in limits], **env_config)
    env.reset(seed=0)
    assert [env.step([0.0])[3] for _ in range(length)] == [False] * (length - 1) + [True]


def test_statistics_are_refused_in_a_new_run_and_a_stored_one_still_opens(tmp_path, caplog):
    refused = pytest.raises(tfrl.ConfigError, match="NormalizeObservation keeps statistics")
    with refused:
        tiny(wrappers=["NormalizeObservation"]).build()
    with tiny(compile=False).build() as algo:
        saved = checkpoint.read(algo.save(tmp_path))
        weights = algo.get_weights()
    config = plain.from_plain(saved.config).replace(wrappers=["NormalizeObservation"])
    with refused:
        resume_from(checkpoint.read(saved.path), config)
    saved.config["wrappers"] = ["NormalizeObservation"]  # As 0.2.0 let a run be stored.
    with resume_from(saved, config) as algo:
        assert same_weights(algo.get_weights(), weights) and "takes a new run" in caplog.text
        assert tfrl.evaluate(algo.policy, 1)["episodes"] == 1


def test_a_vector_environment_is_not_wrapped_in_part():
    with pytest.raises(tfrl.ConfigError, match="cannot reach into a vector"):
        made(lambda _: gym.make_vec("CartPole-v1", 2), [STACK])


@pytest.mark.thorough
def test_training_evaluation_recording_and_exports_all_have_the_wrappers(tmp_path):
    settings = {"env_config": {"max_episode_steps": 3}, "evaluation_interval": 1}
    config = tiny(env="CartPole-v1", wrappers=[STACK, Paid], evaluation_episodes=1, **settings)
    result = tfrl.train(config, run_dir=tmp_path / "run", stop_steps=1, export_dir=tmp_path / "out")
    assert result["episode_reward_mean"] == result["evaluation/episode_reward_mean"] == 21
    assert tfrl.evaluate(tmp_path / "run", 1)["returns"] == [21]
    assert collect(tmp_path / "run", tmp_path / "data", 1) == [21]
    exported = tfrl.load_policy(tmp_path / "out")
    assert exported.description.wrappers == [STACK, "tests.test_wrappers:Paid"]
    assert tfrl.evaluate(exported, 1)["returns"] == [21]
    assert tfrl.evaluate(exported, 1, wrappers=[STACK])["returns"] == [3]

    # What an export names is neither imported nor called.
    for name, message in [
        ("this:Wrapper", "imports nothing"),
        ("builtins:print", "not a gym"),
        ("RecordVideo", "writes files"),
    ]:
        exported.description.wrappers[1] = name
        with pytest.raises(tfrl.ConfigError, match=message):
            tfrl.evaluate(exported, 1)
    saved = checkpoint.read(tmp_path / "run")
    saved.config["wrappers"][1] = "this:Wrapper"
    with pytest.raises(tfrl.ConfigError, match="imports nothing"):
        with_model_of(saved, tiny(env="CartPole-v1"))
    assert "this" not in sys.modules


def test_an_export_marks_an_argument_that_json_cannot_hold():
    wrappers = [{"TransformReward": {"func": lambda r: r}}, {"ClipReward": {"max_reward": np.inf}}]
    with tiny(env=Toy, wrappers=wrappers).build() as algo:
        described = json.loads(algo.policy.description.to_text())["wrappers"]
    assert all(sharing.WITHHELD in str(entry) for entry in described) and len(described) == 2


def test_a_missing_suite_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    monkeypatch.setattr(suites, "_registered", set())
    with pytest.raises(tfrl.ConfigError, match="pip install minigrid"):
        find_env("MiniGrid-Unheard-v0")
    monkeypatch.setattr(suites, "_registered", {"popgym"})
    monkeypatch.setitem(sys.modules, "mazelib", None)
    with pytest.raises(tfrl.ConfigError, match="pip install mazelib"):
        suites.register("popgym-LabyrinthEscapeEasy-v0")


def test_a_missing_keras_file_is_not_taken_for_an_encoder_s_name():
    with pytest.raises(tfrl.ConfigError, match=r"x.keras cannot be read"):
        tiny(model={"name": "mlp", "encoder": "x.keras"}).build()


@pytest.mark.parametrize(
    ("env", "env_config"),
    [
        ("ALE/Pong-v5", {}),
        ("ALE/Pong-v5", {"frameskip": 4}),
        (lambda _: gym.make("Pong-v4", frameskip=4), {}),
    ],
)
def test_atari_skips_four_frames_whoever_does_the_skipping(env, env_config):
    find_env("ALE/Pong-v5")
    env = made(env, ["atari"], **env_config)
    assert env.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    obs, info = env.reset(seed=0)
    after = env.step(0)[-1]
    assert after["episode_frame_number"] - info["episode_frame_number"] == 4
    assert obs.std() > 5


def test_atari_s_time_limit_counts_actions():
    env = made("ALE/Pong-v5", ["atari"], max_episode_steps=9)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(9)] == [False] * 8 + [True]
    env = made("ALE/Pong-v5", ["atari"], max_episode_steps=-1)
    env.reset(seed=0)
    assert not env.step(0)[3]


def test_atari_refuses_frames_that_are_preprocessed_already():
    with pytest.raises(tfrl.ConfigError, match="needs the game's own screen"):
        made("ALE/Pong-v5", ["atari", "atari"])


@pytest.mark.parametrize(
    ("given", "arguments", "clips"),
    [
        ({}, {"screen_size": 84, "stack_size": 4}, True),
        ({"model": {"dim": 42, "framestack": False}}, {"screen_size": 42, "stack_size": 1}, True),
        ({"clip_rewards": False}, {"screen_size": 84, "stack_size": 4}, False),
        ({"env": "Pong-v4"}, {"screen_size": 84, "stack_size": 4}, True),
        ({"preprocessor_pref": "rllib"}, None, False),
        ({"preprocessor_pref": None}, None, False),
        ({"env_config": {"obs_type": "ram"}}, None, False),
        ({"env": "CartPole-v1", "clip_rewards": 2.0}, None, 2.0),
    ],
)
def test_an_rllib_config_is_preprocessed_where_rllib_did_it(given, arguments, clips):
    config = translate("PPO", {"env": "PongNoFrameskip-v4"} | given).config()
    assert config.wrappers == (({"atari": arguments},) if arguments else ())
    assert config.clip_rewards == clips


@pytest.mark.slow
@pytest.mark.thorough
def test_an_rllib_checkpoint_of_raw_frames_goes_on_as_it_was(tmp_path):
    keys = {"env": "ALE/Pong-v5", "num_workers": 0, "model": {"fcnet_hiddens": [4]}, "xla": False}
    released = rllib.PPO(keys | {"preprocessor_pref": "rllib"})
    released._settings = released._settings.replace(
        model={"image_encoder": "halving", "hidden": [4]}
    )
    with released._build(None) as old:
        released.stop()
        released.tfrl = old
        released.save(tmp_path / "old")
        weights = old.get_weights()
    with rllib.PPO(keys) as algo:
        assert algo.tfrl.network.task.obs.space.shape == (4, 84, 84)
        algo.restore(tmp_path / "old")
        algo.save(tmp_path / "again")
    with rllib.PPO.from_checkpoint(tmp_path / "again") as algo:
        assert same_weights(algo.tfrl.get_weights(), weights)
