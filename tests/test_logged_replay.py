"""Replay that starts from logged data."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tfrl
from tests.helpers import Toy, tiny
from tests.offline.tasks import Match, mixed_matches
from tfrl import api
from tfrl.configs.plain import CONFIGS
from tfrl.datasets import sampling
from tfrl.specs.task import Task

OBS, ACTION = spaces.Box(0, 1000, (1,)), spaces.Box(0, 1000, (1,))


def numbered(episodes):
    """Step i has the observation i, the action i + 0.25 and the reward i + 0.5."""
    lengths, terminated = np.array(episodes).T
    steps, ends = np.arange(lengths.sum(), dtype=np.float32), np.zeros((2, lengths.sum()), bool)
    ends[1 - terminated, lengths.cumsum() - 1] = True
    data = tfrl.Episodes.from_arrays(
        steps[:, None],
        steps[:, None] + 0.25,
        steps + 0.5,
        *ends,
        observation_space=OBS,
        action_space=ACTION,
    )
    # What followed the last action of an episode that was cut is not in a log.
    return data, {(i, bool(ends[0, i])) for i in range(len(steps)) if not ends[1, i]}


def transitions(rows, actions):
    found = set()
    for t, b in np.argwhere(~rows.is_last[:-1]):
        step, is_end = rows.obs[0][t, b, 0], bool(rows.terminated[t + 1, b])
        assert actions[t, b, 0] == pytest.approx(step + 0.25, abs=1e-3)
        assert rows.reward[t + 1, b] == step + 0.5
        assert is_end or rows.obs[0][t + 1, b, 0] == step + 1
        found.add((int(step), is_end))
    return found


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), min_size=1, max_size=8),
    st.integers(1, 5),
    st.integers(1, 6),
)
def test_streams_hold_every_logged_transition_and_no_other(episodes, count, length):
    data, expected = numbered(episodes)
    rounds = sampling.rounds(data, Task(OBS, ACTION), count, length, 2)
    assert set().union(*(transitions(rows, rows.action) for rows in rounds)) == expected


def test_a_final_observation_keeps_the_last_step_of_an_episode_that_was_cut():
    steps = np.arange(3.0)[:, None]
    spaces = {"observation_space": OBS, "action_space": ACTION}
    data = tfrl.Episodes.from_arrays(
        steps, steps + 0.25, steps + 0.5, None, [0, 0, 1], next_observations=steps + 1, **spaces
    )
    (rows,) = sampling.rounds(data, Task(OBS, ACTION), 1, 4, 0)
    assert transitions(rows, rows.action) == {(0, False), (1, False), (2, False)}


@pytest.mark.slow
def test_replay_gives_back_the_logged_transitions_with_the_actions_unscaled():
    data, expected = numbered([(7, 1), (1, 1), (12, 0), (1, 0), (30, 1)])
    env = {"obs": spaces.Box(900, 1000, (1,)), "action": ACTION}
    with tiny("sac", env=Toy, env_config=env, data=data, learning_starts=10**6).build() as algo:
        algo.train()
        rows = algo.source.replay.sample(5000, 0).windows
        rows = rows.columns(
            np.flatnonzero(rows.obs[0][0, :, 0] < 900), lambda x, i, axis: x.take(i, axis)
        )
        assert transitions(rows, algo.network.actions.apply(rows.action).numpy()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("dqn", "mlp"), ("sac", "gru")])
def test_a_task_is_learned_from_the_log_where_new_steps_would_not_do(name, model):
    def score(**data):
        settings = {"lr": 0.01, "gamma": 0.5, "learning_starts": 1000, "training_intensity": 8}
        with tiny(name, model, env=Match, **settings | data).build() as algo:
            while algo.train()["timesteps_total"] < 500:
                pass
            return tfrl.evaluate(algo.policy, env=Match, episodes=20, seed=0)["episode_reward_mean"]

    assert score(data=mixed_matches(), replay_capacity=10_000) > 5.5
    assert score() < 4


@pytest.mark.slow
def test_replay_that_only_a_log_fills_needs_no_workers(monkeypatch, tmp_path):
    class Offline(tfrl.DQNConfig):
        pass

    monkeypatch.setitem(CONFIGS, "offline", Offline)
    source = "tfrl.sources.replay:LoggedReplay"
    api.add_algorithm("offline", Offline, "tfrl.algos.dqn:DQNLearner", source)
    settings = {"lr": 0.01, "gamma": 0.5, "replay_capacity": 10_000, "training_intensity": 8}
    with tiny("offline", env=Match, data=mixed_matches(), **settings).build() as algo:
        results = [algo.train() for _ in range(30)]
        assert algo.workers is None and results[-1]["episodes_total"] == 0
        assert results[-1]["timesteps_total"] == results[-1]["learner/trained_rows"]
        assert (
            tfrl.evaluate(algo.policy, env=Match, episodes=20, seed=0)["episode_reward_mean"] > 5.5
        )
        algo.save(tmp_path)
    with tfrl.restore(tmp_path, data=mixed_matches()) as algo:
        assert algo.source.replay.filled() > 1800 and "learner/loss" in algo.train()


def test_replay_grows_for_the_data_or_says_that_it_cannot():
    config = tfrl.DQNConfig(env=Match, data=mixed_matches())
    with config.build() as algo:
        assert algo.config.replay_capacity > 100_000 + 1800
    with pytest.raises(tfrl.ConfigError, match=r"`replay_capacity` is 1,000.*needs"):
        config.replace(replay_capacity=1000).build()


@pytest.mark.thorough
@pytest.mark.slow
def test_a_resume_without_replay_reads_the_data_again(tmp_path):
    with tiny("dqn", env=Match, data=mixed_matches(), replay_capacity=5000).build() as algo:
        algo.train()
        algo.save(tmp_path)
    with tfrl.restore(tmp_path, data=mixed_matches()) as algo:
        assert "learner/loss" in algo.train() and algo.source.replay.filled() > 1800


def test_data_cannot_join_a_replay_that_was_saved(tmp_path):
    with tiny("dqn", env=Match, checkpoint_replay=True).build() as algo:
        algo.save(tmp_path)
    with pytest.raises(tfrl.ConfigError, match="with `init_from`"):
        tfrl.restore(tmp_path, data="logs.jsonl")
