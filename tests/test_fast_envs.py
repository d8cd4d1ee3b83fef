"""Vector environments, and environments in the graph."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from examples.graph_env import Homing
from tests.helpers import Toy, same_weights, shake, tiny
from tfrl.envs.batch import VectorBatch
from tfrl.learning.batch import unroll
from tfrl.specs.fragment import join
from tfrl.specs.task import Task

NESTED = {
    "obs": spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3)),
    "action": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,), np.float64)]),
}


@pytest.mark.thorough_except("SyncVectorEnv")
@pytest.mark.slow
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_vector_gives_what_single_environments_do(kind):
    def run(env):
        with tiny("a2c", env=env, train_batch_size=40, info_metrics=["t"]).build() as algo:
            results = [algo.train() for _ in range(3)]
            scores = tfrl.evaluate(algo.policy, 3, seed=0)
            counts = {k: v for k, v in results[-1].items() if not k.endswith("_s")}
            return algo.get_weights(), counts, scores

    single = run(lambda _: Toy(NESTED))
    vector = run(lambda _: kind([lambda: Toy(NESTED)] * 4))
    assert same_weights(single[0], vector[0]) and single[1:] == vector[1:]


def test_a_native_vector_sets_the_sizes(caplog):
    config = tiny("a2c", env=lambda _: gym.make_vec("CartPole-v1", 3), num_envs_per_worker=None)
    result = tfrl.train(config, stop_steps=400)
    assert "rounded up to 30" in caplog.text
    assert result["episode_reward_mean"] == result["episode_len_mean"] > 8
    with pytest.raises(tfrl.ConfigError, match="`num_envs_per_worker` is 2"):
        config.replace(num_envs_per_worker=2).build()


def test_another_autoreset_mode_is_refused():
    mode = gym.vector.AutoresetMode.SAME_STEP
    with pytest.raises(tfrl.ConfigError, match="`autoreset_mode`"):
        tiny(env=lambda _: gym.vector.SyncVectorEnv([Toy] * 4, autoreset_mode=mode)).build()


@pytest.mark.parametrize("name", ["StatelessCartPole", "StatelessPendulum", "Recall"])
def test_a_graph_task_steps_as_its_gymnasium_form(name):
    python, graph = gym.make(f"tfrl/{name}-v0"), gym.make(f"tfrl/{name}Graph-v0")
    python.action_space.seed(0)
    assert python.spec.max_episode_steps == graph.spec.max_episode_steps
    for seed in range(6):
        python.reset(seed=seed), graph.reset(seed=seed)
        inner, done = python.unwrapped, False
        while not done:  # From the same state each step: these systems are chaotic.
            state = [inner._cue, inner._step] if name == "Recall" else inner.state
            graph.unwrapped.state = tf.constant([state], graph.unwrapped.state.dtype)
            action = python.action_space.sample()
            expected, got = python.step(action), graph.step(action)
            np.testing.assert_allclose(np.hstack(got[:4]), np.hstack(expected[:4]), atol=1e-4)
            if name != "Recall":
                np.testing.assert_allclose(graph.unwrapped.state[0], inner.state, atol=1e-4)
            done = expected[2] or expected[3]
    starts = [[env.reset(seed=i)[0] for i in range(200)] for env in (python, graph)]
    np.testing.assert_allclose(np.std(starts[0], 0), np.std(starts[1], 0), rtol=0.2)


RIGHT, UP, LEFT, DOWN = range(4)


def walk(env, cue, actions):
    """The rows `[junction, side, reward, terminated, truncated]` of a T-maze with this cue."""
    next(seed for seed in range(50) if env.reset(seed=seed)[0].tolist() == [0, cue])
    return np.array([np.hstack(env.step(action)[:4]) for action in actions])


@pytest.mark.parametrize(
    ("cue", "actions", "obs", "rewards"),
    [
        (1, [RIGHT] * 4 + [UP], [(0, 0)] * 3 + [(1, 0), (1, 1)], [0, 0, 0, 0, 1]),
        (-1, [RIGHT] * 4 + [DOWN], [(0, 0)] * 3 + [(1, 0), (1, -1)], [0, 0, 0, 0, 1]),
        (-1, [RIGHT] * 4 + [UP], [(0, 0)] * 3 + [(1, 0), (1, 1)], [0] * 5),
        (1, [RIGHT] * 5, [(0, 0)] * 3 + [(1, 0)] * 2, [0] * 5),
        (1, [RIGHT] * 4 + [LEFT], [(0, 0)] * 3 + [(1, 0), (0, 0)], [0] * 5),
        (1, [RIGHT, UP] + [RIGHT] * 3, [(0, 0)] * 4 + [(1, 0)], [0, -0.25, -0.25, -0.25, 0]),
        (1, [LEFT] + [RIGHT] * 4, [(0, 0)] * 4 + [(1, 0)], [-0.25] * 4 + [0]),
        (1, [RIGHT, LEFT, UP, UP, UP], [(0, 0)] * 5, [0, -0.25, -0.25, -0.25, 0]),
    ],
)
def test_the_t_maze_gives_known_answers(cue, actions, obs, rewards):
    rows = walk(gym.make("tfrl/TMaze-v0", length=4), cue, actions)
    np.testing.assert_array_equal(rows, np.c_[obs, rewards, [0, 0, 0, 0, 1], [0] * 5])


@pytest.mark.parametrize("length", [1, 2])
def test_the_graph_t_maze_is_the_same_on_every_path(length):
    python, graph = (gym.make(f"tfrl/TMaze{form}-v0", length=length) for form in ("", "Graph"))
    for cue, *actions in itertools.product([-1, 1], *[range(4)] * (length + 1)):
        np.testing.assert_array_equal(walk(graph, cue, actions), walk(python, cue, actions))


@pytest.mark.parametrize("env_id", ["tfrl/TMaze-v0", "tfrl/TMazeGraph-v0"])
def test_the_t_maze_has_a_fair_cue_and_checks_its_length(env_id):
    env = gym.make(env_id, length=250)
    assert abs(np.mean([env.reset(seed=seed)[0][1] for seed in range(200)])) < 0.2
    assert walk(env, -1, [RIGHT] * 250 + [DOWN])[:, 2].sum() == 1
    with pytest.raises(tfrl.ConfigError, match="`length` must be a whole number from 1"):
        gym.make(env_id, length=0)


@pytest.mark.parametrize("env_config", [{}, {"max_episode_steps": 3}])
def test_a_graph_rollout_is_an_ordinary_fragment(env_config):
    config = tiny("a2c", "gru", env="tfrl/RecallGraph-v0", env_config=env_config)
    with config.replace(num_envs_per_worker=3).build() as algo:
        shake(algo)
        samples = [algo.workers.gather(2)[0] for _ in range(30)]
        rows = join([sample.pieces[0].fragment for sample in samples])
        log_prob = unroll(algo.network, rows)[0].policy.log_prob(rows.action)
    np.testing.assert_allclose(log_prob[:-1], rows.log_prob[:-1], atol=1e-5)
    np.testing.assert_array_equal(rows.is_first[1:], rows.is_last[:-1])
    np.testing.assert_array_equal(rows.obs[0][..., :4].any(-1), rows.is_first)
    np.testing.assert_array_equal(rows.terminated, rows.is_last & (not env_config))
    episodes = [episode for sample in samples for episode in sample.episodes]
    assert {episode.length for episode in episodes} == {3 if env_config else 5}
    assert sum(episode.reward for episode in episodes) == rows.reward[1:].sum()


@pytest.mark.slow
def test_a_graph_environment_follows_foreach_env_and_refuses_wrappers():
    with tiny("a2c", env=Homing, metrics_window=4, timesteps_per_iteration=50).build() as algo:
        assert algo.train()["episode_len_mean"] == 8
        algo.foreach_env(lambda env: setattr(env, "max_episode_steps", 2))
        result = algo.train()
    assert result["episode_len_mean"] == 2
    assert result["time_env_s"] == 0 < min(result["time_act_s"], result["time_learn_s"])
    with pytest.raises(tfrl.ConfigError, match="ClipAction is Python"):
        tiny(env=lambda _: gym.wrappers.ClipAction(Homing())).build()


@pytest.mark.thorough
def test_the_graph_example_is_learned_with_a_memory_only():
    config = tfrl.PPOConfig(env=Homing, model="gru", seed=0)
    learned = tfrl.train(config, stop_return=-1.5, stop_steps=400_000)
    control = tfrl.train(config.replace(model="mlp"), stop_steps=learned["timesteps_total"])
    assert learned["episode_reward_mean"] >= -1.5 > control["episode_reward_mean"] + 0.3


def test_a_vector_that_resets_in_the_same_step_is_found_even_if_it_does_not_say_so():
    vector = gym.vector.SyncVectorEnv([lambda: Toy({"length": 1})], autoreset_mode="SameStep")
    rows = VectorBatch(vector, Task.of(Toy()), 0, ())
    with pytest.raises(tfrl.DataError, match="next-step autoreset"):
        rows.step([np.zeros(1, np.int64)], [0])
