import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.helpers import SMALL, Toy, shake, tiny
from tfrl.analysis import heatmaps
from tfrl.analysis.evaluation import open_policy
from tfrl.analysis.inspection import inspect
from tfrl.envs.playing import play

image = pytest.importorskip("matplotlib.image")


class Counter(keras.layers.Layer):
    def initial_state(self, batch_size):
        return {"steps": tf.zeros([batch_size], tf.int32), "grid": (tf.zeros([batch_size, 2, 3]),)}

    def call(self, inputs, is_first, state):
        return inputs, {"steps": state["steps"] + 1, "grid": (state["grid"][0] - 2,)}


class Forgetful(keras.layers.Layer):
    def initial_state(self, batch_size):
        return ()

    def call(self, inputs, is_first, state):
        return inputs, state


def saved(path, model, env="tfrl/Recall-v0", **settings):
    with tiny("pg", model, env=env, compile=False, **settings).build() as algo:
        shake(algo)
        algo.save(path / "saved")
    return path / "saved"


@pytest.fixture
def drawn(monkeypatch):
    """The titles of the context's strips, in place of a picture, which takes a second."""
    titles = []
    monkeypatch.setattr(heatmaps, "draw", lambda *given: titles.extend(s.title for s in given[2]))
    return titles


@pytest.mark.slow
def test_the_state_drawn_is_the_one_that_acted(tmp_path, drawn):
    obs = spaces.Dict(eye=spaces.Box(0, 1, (65,)), arm=spaces.Discrete(3, start=2))
    action = spaces.Tuple([spaces.Box(0, 5, (2,)), spaces.Discrete(3, start=-1)])
    model = SMALL["lstm"].replace(use_prev_reward=True, use_episode_step=True)

    def env(_):
        return Toy({"obs": obs, "action": action, "length": 6})

    path = saved(tmp_path, model, env)
    hidden, cell = inspect(path, tmp_path / "a.png", env=env, seed=3, explore=True)
    policy, instance = open_policy(path, env, None)
    policy.seed(3)
    seen = []

    def act(running):
        ((obs, state, reward),) = running
        seen.append(policy.act(obs, state, reward=reward, explore=True))
        return seen[-1:]

    play(act, [instance], 3, 1000)
    states = np.array([state for _, state in seen])
    np.testing.assert_allclose(np.c_[hidden.values, cell.values], states[:, -16:], atol=1e-5)
    assert (hidden.title, cell.title) == ("state.hidden", "state.cell")
    assert drawn == ["obs['arm']", "action[0]", "action[1]", "reward"]


@pytest.mark.slow
def test_attention_is_by_distance_within_the_episode_and_the_window(tmp_path, drawn):
    path = saved(tmp_path, SMALL["gtrxl"].replace(num_layers=2))
    maps = inspect(path, tmp_path / "a.png", seed=0)
    assert [m.title[:15] for m in maps] == [f"Layer {i}, head {j}" for i in "12" for j in "12"]
    for each in maps:
        np.testing.assert_array_equal(np.isfinite(each.values), np.tri(5, 4))
        np.testing.assert_allclose(np.nansum(each.values, 1), 1, atol=1e-5)
    ringed = next(each for each in maps if each.ring)  # A head may attend only to the present.
    step, back = ringed.ring
    assert f"step {step}, to step {step - back} ({ringed.values[step, back]:.2f})" in ringed.title


def test_a_dnc_uses_what_it_wrote(tmp_path, drawn):
    writes, *reads, usage = inspect(saved(tmp_path, "dnc"), tmp_path / "a.png")
    assert len(reads) == 2 and all(each.values.shape == (5, 4) for each in reads)
    assert not usage.values[0].any() and writes.values[0].sum() > 0.01
    assert (usage.values[1] > 0).all() and (usage.values[1] <= writes.values[0]).all()


def test_a_custom_state_of_any_form_and_an_episode_that_is_cut_off(tmp_path, drawn, caplog):
    maps = inspect(saved(tmp_path, Counter), tmp_path / "a.png", max_steps=3)
    assert {each.title: each.values.tolist() for each in maps} == {
        "state.steps": [[1], [2], [3]],
        "state.grid.0": [[-2] * 6, [-4] * 6, [-6] * 6],
    }
    assert "cut off at 3 steps" in caplog.text


@pytest.mark.parametrize("step", [600, 1000])
def test_one_cell_in_a_million_is_visible(tmp_path, step):
    values = np.where(np.tri(1001), 0.0, np.nan)
    values[step, 250 if step == 600 else step] = 1
    heatmaps.draw(tmp_path / "a.png", "", [], [heatmaps.Heatmap("", "", values, weights=True)])
    pixels = image.imread(tmp_path / "a.png")[:, :1020]  # Without the colour bar.
    brightest = np.abs(pixels[..., :3] - [0.988, 0.998, 0.645]).max(-1) < 0.02
    assert 12 <= brightest.sum() <= 40


def test_a_block_keeps_its_value_farthest_from_zero():
    values = np.array([[1, -3, np.nan], [2, 0, np.nan], [-1, 4, 0.5]])
    np.testing.assert_array_equal(heatmaps.shrink(values, 2, 2), [[-3, np.nan], [4, 0.5]])


def test_what_has_no_memory_to_draw_is_refused(tmp_path):
    data = tfrl.Episodes.from_arrays(np.ones((8, 1)), [0, 1] * 4, np.ones(8), episode_length=4)
    with tfrl.DTConfig(data=data, holdout=0.5, compile=False).build() as algo:
        algo.save(tmp_path / "dt")
    for source, reason in [
        (saved(tmp_path / "a", "mlp"), "is an MLP"),
        (saved(tmp_path / "b", Forgetful), "keeps no state"),
        (tmp_path / "dt", "is a Decision Transformer"),
        ("grpc://localhost:1/demo", "an export or a server"),
        ("math:sin", "is a controller"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=reason):
            inspect(source, tmp_path / "a.png")
    assert not (tmp_path / "a.png").exists()


def test_an_lru_shows_each_head_with_how_fast_it_fades(tmp_path, drawn):
    maps = inspect(saved(tmp_path, "lru"), tmp_path / "a.png")
    horizons = [int(each.title.split()[5].replace(",", "")) for each in maps]
    np.testing.assert_allclose(np.log(horizons), np.log([32, 127, 504, 2000]), atol=0.9)
    for each in maps:
        np.testing.assert_allclose(each.values.sum(1), 1, atol=1e-5)
