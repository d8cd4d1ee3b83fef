"""What an export holds of its run, and what a directory of versions accepts."""

import json
import shutil

import gymnasium as gym
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, tiny
from tfrl.configs import plain, sharing
from tfrl.configs.sharing import WITHHELD
from tfrl.serving import layout
from tfrl.specs.task import Task


def test_all_text_is_withheld_but_that_of_shared_keys(tmp_path):
    arguments = {"size": 3, "pwd": "S1", "auth": ["S2", 7], "file": tmp_path / "S3", "raw": b"S4"}
    arguments |= {"level": "hard", "sim": {"map": "b", "level": "S5", "on": True}}
    config = tfrl.PPOConfig(
        env_config=arguments,
        evaluation_env_config={"pwd": "S6"},
        wrappers=["ClipAction", {"m:Feed": {"url": "S7", "level": "easy"}}],
        model={"name": "mlp", "encoder": "m:Net", "encoder_kwargs": {"token": "S8"}},
        shared_keys=["level", "sim.map", "misspelt"],
    )
    shared = sharing.shared(plain.to_plain(config))
    assert not any(f"S{i}" in json.dumps(shared) for i in range(1, 9))
    assert shared["env_config"] == {
        **dict.fromkeys(["pwd", "file", "raw"], WITHHELD),
        **{"size": 3, "auth": [WITHHELD, 7], "level": "hard"},
        "sim": {"map": "b", "level": WITHHELD, "on": True},
    }
    assert shared["wrappers"] == ["ClipAction", {"m:Feed": {"url": WITHHELD, "level": "easy"}}]
    assert sharing.unknown_keys(config) == ["misspelt"]


class Paid(Toy):
    """Its return shows which arguments it got."""

    def __init__(self, sim=None, level="", size=(0,)):
        super().__init__({"length": 1, "reward": float(len(str([sim, level, size])))})


class Tagged(gym.Wrapper):
    def __init__(self, env, tag):
        super().__init__(env)


@pytest.mark.slow
def test_an_export_holds_no_secret_and_asks_for_what_it_lacks(tmp_path, caplog):
    arguments = {"sim": {"port": 1, "key": "SECRET1"}, "level": "hard", "size": (2, 2)}
    wrappers = [{f"{__name__}:Tagged": {"tag": "SECRET2"}}]
    config = tiny(env=Paid, env_config=arguments, wrappers=wrappers, shared_keys="level")
    with config.build() as algo:
        version = algo.export(tmp_path)
    assert not any(b"SECRET" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    policy = tfrl.load_policy(version)
    assert caplog.text.count("behind wrappers, which are not part of the policy: Tagged.") == 2

    with pytest.raises(tfrl.ConfigError, match=r"env_config.sim.key=... --set=env_config.size="):
        tfrl.evaluate(policy, 1, env=Paid)
    with pytest.raises(tfrl.ConfigError, match="withholds values"):
        tfrl.evaluate(policy, 1, env=lambda config: Paid(**config))
    given = {"env": Paid, "env_config": {"sim": {"key": "SECRET1"}, "size": (2, 2)}}
    with pytest.raises(tfrl.ConfigError, match=r"Tagged\.tag"):
        tfrl.evaluate(policy, 1, **given)
    returns = tfrl.evaluate(policy, 1, **given, wrappers=wrappers)["returns"]
    assert returns == [Paid(**arguments).config["reward"]]


def test_an_export_names_the_wrappers_inside_a_factory(tmp_path, caplog):
    def make(config):
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), 0, 100)

    with tiny(env=make).build() as algo:
        tfrl.load_policy(algo.save(tmp_path))
    assert "not part of the policy: RescaleAction. " in caplog.text


def test_a_number_is_never_used_twice(tmp_path):
    def publish():
        with layout.drafting(tmp_path) as draft:
            return layout.publish(draft, tmp_path).name

    (tmp_path / "4").mkdir()
    assert [publish(), publish()] == ["5", "6"]
    for name in "456":
        shutil.rmtree(tmp_path / name)
    assert publish() == "7"


@pytest.mark.slow
def test_other_spaces_are_refused_unless_forced(tmp_path):
    served, bounded = tmp_path / "served", {"action": spaces.Box(0, 1, (1,))}
    with tiny(env=Toy, env_config=bounded).build() as algo:
        algo.export(served)
        same = algo.config
    wider = spaces.Box(-5, 5, (2,))
    layout.require_same_spaces(served, Task(wider, bounded["action"]), same)
    for task in (
        Task(spaces.Box(-1, 1, (3,)), bounded["action"]),
        Task(wider, spaces.Box(0, 9, (1,))),
    ):
        with pytest.raises(tfrl.ConfigError, match="--force"):
            layout.require_same_spaces(served, task, same)
    with pytest.raises(tfrl.ConfigError, match="--force"):
        tfrl.train(tiny(), export_dir=served, callback=pytest.fail)
    with tiny().build() as algo:
        other = algo.save(tmp_path / "other")
    with pytest.raises(tfrl.ConfigError, match="--force"):
        tfrl.export(other, served)
    assert tfrl.export(other, served, force=True) == served / "2"
