"""RLlib's Decision Transformer policy."""

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import shake
from tfrl.compat import rllib

OBS = spaces.Box(-1, 1, (3,))
CONFIG = {"model": {"max_seq_len": 4}, "horizon": 10, "target_return": 200.0, "seed": 0}
CONFIG |= {"embed_dim": 8, "num_layers": 1, "compile": False}
CONFIG |= {"embed_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
both_kinds = pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(4)])


def batched(input_dict):
    return {key: value[None] for key, value in input_dict.items()}


def training_batch(space, seed):
    random = np.random.default_rng(seed)
    return {
        "obs": random.normal(size=(1, 4, 3)),
        "actions": random.integers(2, size=(1, 4, *space.shape)),
        "returns_to_go": random.normal(size=(1, 5, 1)),
        "t": np.array([[0, 0, 0, 1]]),
        "attention_masks": np.array([[0.0, 0, 1, 1]]),
    }


def loss(policy, batch):
    return float(policy.loss(policy.model, policy.dist_class, batch))


@both_kinds
def test_input_dicts_count_steps_and_returns_to_go(space):
    policy = rllib.DTPolicy(OBS, space, CONFIG)
    first = policy.get_initial_input_dict(np.array([1.0, 2, 3]))
    assert {key: value.tolist() for key, value in first.items()} == {
        "obs": [[0, 0, 0]] * 3 + [[1, 2, 3]],
        "actions": np.zeros((3, *space.shape)).tolist(),
        "returns_to_go": [0, 0, 0],
        "rewards": 0,
        "t": [-1, -1, -1],
    }
    actions, state, extras = policy.compute_actions_from_input_dict(batched(first))
    assert space.contains(actions[0]) and state == []
    assert extras["returns_to_go"].tolist() == [200]

    taken = np.ones(space.shape)
    second = policy.get_next_input_dict(first, taken, 10.0, [4, 5, 6], {"returns_to_go": 200})
    assert (second["t"].tolist(), second["returns_to_go"].tolist()) == ([-1, -1, 0], [0, 0, 200])
    assert (second["obs"][:, 0].tolist(), second["actions"].ravel().tolist()) == (
        [0, 0, 1, 4],
        [0, 0, 1],
    )
    assert policy.compute_actions_from_input_dict(batched(second))[2]["returns_to_go"] == [190]
    with pytest.raises(tfrl.DataError, match="a batch first"):
        policy.compute_actions_from_input_dict(second)
    ends = policy.postprocess_trajectory({"rewards": np.ones(3)})["terminateds"]
    assert ends.tolist() == [False, False, True]


@both_kinds
def test_the_loss_sees_real_steps_and_not_padding(space):
    policy = rllib.DTPolicy(OBS, space, CONFIG)
    batch, other = training_batch(space, 0), training_batch(space, 1)
    padded = {key: np.concatenate([other[key][:, :2], batch[key][:, 2:]], 1) for key in batch}
    assert loss(policy, padded) == pytest.approx(loss(policy, batch))
    assert loss(policy, batch | {"obs": other["obs"]}) != pytest.approx(loss(policy, batch))


@pytest.mark.parametrize("term", ["actions", "obs", "returns_to_go"])
def test_each_coefficient_scales_its_term(term):
    space, config = spaces.Discrete(4), CONFIG | {"loss_coef_actions": 0}
    one = rllib.DTPolicy(OBS, space, config | {f"loss_coef_{term}": 1})
    ten = rllib.DTPolicy(OBS, space, config | {f"loss_coef_{term}": 10, "seed": 1})
    ten.set_weights(one.get_weights())
    batch = training_batch(space, 0)
    assert loss(ten, batch) / loss(one, batch) == pytest.approx(10)


@pytest.mark.slow
def test_input_dicts_act_as_tfrls_own_policy_does(tmp_path):
    random = np.random.default_rng(0)
    obs, actions = random.normal(size=(20, 3)), random.uniform(-2, 2, (20, 1))
    tfrl.Episodes.from_arrays(obs, actions, random.random(20), episode_length=10).save(
        tmp_path / "log.npz"
    )
    config = CONFIG | {"target_return": 4.0, "input": str(tmp_path / "log.npz")}
    with rllib.get_algorithm_class("DT")(config, "Pendulum-v1") as algo:
        shake(algo.tfrl, 0.1)
        policy = algo.get_policy()
        alone = rllib.DTPolicy(policy.observation_space, policy.action_space, config)
        alone.set_weights(policy.get_weights())
        input_dict, state = algo.get_initial_input_dict(obs[0]), None
        for t in range(6):
            action, _, extra = algo.compute_single_action(input_dict=input_dict)
            expected, state = algo.policy.act(obs[t], state, reward=0.5)
            np.testing.assert_allclose(action, expected, atol=1e-5)
            input_dict, last = (
                algo.get_next_input_dict(input_dict, action, 0.5, obs[t + 1], extra),
                input_dict,
            )
        assert 0 < abs(action[0]) < 2
        assert alone.compute_single_action(input_dict=last)[0] == action
