import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import CART_POLE, Faulty, Toy, same_weights, shake, tiny
from tests.sampling import sampled
from tfrl.learning.batch import unroll
from tfrl.specs.fragment import join


class Counter(Toy):
    """Shows (episode, step) in one array that every instance reuses, and pays the step's number."""

    shared = np.zeros(2, np.float32)

    def reset(self, **kwargs):
        self.episode = getattr(self, "episode", -1) + 1
        return super().reset(**kwargs)

    def observe(self):
        self.shared[:] = self.episode + 100 * self.config.vector_index, self.t
        return self.shared

    def reward(self, action):
        return np.array([self.t])


def test_rows_line_up_though_the_environment_reuses_its_array():
    with tiny(env=Counter, env_config={"length": 3, "truncate": True}).build() as algo:
        (first,), (second,) = algo.workers.gather(4), algo.workers.gather(4)
    a, b = first.pieces[0].fragment, second.pieces[0].fragment
    assert a.obs[0][:, 2].tolist() == [[200, 0], [200, 1], [200, 2], [200, 3], [201, 0], [201, 1]]
    assert a.reward[:, 2].tolist() == [0, 1, 2, 3, 0, 1]
    assert a.is_first[:, 2].tolist() == [1, 0, 0, 0, 1, 0]
    assert a.is_last[:, 2].tolist() == [0, 0, 0, 1, 0, 0] and not a.terminated.any()
    np.testing.assert_array_equal(a.obs[0][-1], b.obs[0][0])
    assert a.count_steps() == 16
    assert [(episode.reward, episode.length) for episode in first.episodes] == [(6, 3)] * 4


@pytest.mark.parametrize(("stagger", "phases"), [(True, 3), (False, 1)])
def test_episodes_of_one_length_come_to_fill_a_batch_with_all_their_parts(stagger, phases):
    with tiny(env=Counter, env_config={"length": 19}, stagger_envs=stagger).build() as algo:
        samples = [algo.workers.gather(4)[0] for _ in range(12)]
    fragments = [piece.fragment for sample in samples for piece in sample.pieces]
    assert [fragment.width for fragment in fragments] == [4] * 12
    assert len(set(fragments[-1].obs[0][0, :, 1])) == phases
    episodes = [episode for sample in samples for episode in sample.episodes]
    assert len(episodes) >= 8 and {episode.length for episode in episodes} == {19}


def test_the_clock_counts_an_episodes_steps_across_fragments():
    model = tfrl.GRUConfig(hidden=[], units=4, use_episode_step=True)
    with tiny(model=model, env=Counter, num_envs_per_worker=3).build() as algo:
        rows, network = join([sampled(algo, 4) for _ in range(4)]), algo.network
    steps = rows.obs[0][..., 1]
    assert steps[0].max() > 2 and rows.is_first[1:].any()
    inputs = network.core_inputs(rows.obs, rows.reward, rows.is_first, rows.action, rows.state)
    angles = steps[..., None] * np.pi / 2 / 2.5 ** np.arange(8)
    expected = 0.5 * np.concatenate([np.sin(angles), np.cos(angles)], -1)
    np.testing.assert_allclose(inputs[..., -16:], expected, atol=1e-5)
    np.testing.assert_array_equal(unroll(network, rows)[1][:, 1], steps[-1] + 1)


@pytest.mark.slow
def test_the_shortcut_reads_standardised_changes_within_an_episode():
    class Drift(Toy):
        """Each episode starts far from the last, and then moves by 0.01 or 0.03 a step."""

        def observe(self):
            moved = self.t and self.x + self.np_random.choice([0.01, 0.03])
            self.x = moved or self.np_random.uniform(10, 20)
            return np.float32([self.x])

    model = tfrl.GRUConfig(hidden=[], units=4, use_prev_action=False, shortcut=True)
    space = {"obs": spaces.Box(0, 30, (1,))}
    with tiny("a2c", model, env=Drift, env_config=space).build() as algo:
        for _ in range(30):
            algo.train()
        rows, network = join([sampled(algo, 4) for _ in range(4)]), algo.network
    inputs = network.core_inputs(rows.obs, rows.reward, rows.is_first, rows.action, rows.state)
    change, first = inputs[..., 1].numpy(), rows.is_first
    assert first[1:].any() and not first[0].all() and not change[first].any()
    expected = (np.diff(rows.obs[0][..., 0], axis=0) - 0.02) / 0.01
    np.testing.assert_allclose(change[1:][~first[1:]], expected[~first[1:]], atol=0.15)
    # A fragment's first row compares with the state.
    np.testing.assert_allclose(np.abs(change[0][~first[0]]), 1, atol=0.15)


@pytest.mark.thorough_except("4-20-4")
@pytest.mark.slow
@pytest.mark.parametrize(("envs", "rows", "columns"), [(4, 20, 4), (3, 33, 7), (8, 15, 3)])
def test_a_batch_has_its_size_and_only_real_steps_are_counted(envs, rows, columns, caplog):
    config = tiny(
        "a2c", env=Toy, num_envs_per_worker=envs, train_batch_size=rows, info_metrics=["t"]
    )
    with config.build() as algo:
        assert sampled(algo, columns).width == columns
        for _ in range(3):
            result = algo.train()
        steps = algo.foreach_env(lambda env: len(env.actions))
    assert result["timesteps_total"] == sum(steps) and min(steps) > 0
    assert result["custom_metrics/t"] == result["episode_len_mean"]
    assert caplog.text.count("rounded up to 35") == (rows == 33)


@pytest.mark.thorough_except("gru-False")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "xla"),
    [
        ("mlp", True),
        ("lstm", False),
        ("dnc", False),
        ("gru", False),
        pytest.param("gtrxl", True, marks=pytest.mark.slow),
    ],
)
def test_the_learner_sees_what_the_actor_saw(model, xla):
    """Across fragment and episode boundaries, with environments taking turns, after updates."""
    config = tiny(
        "a2c",
        model,
        env=Toy,
        xla=xla,
        separate_critic=False,
        num_envs_per_worker=3,
        train_batch_size=10,
    )
    action = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 2, (2,))])
    memory = {"use_prev_reward": True, "use_episode_step": True} if model != "mlp" else {}
    memory |= {"shortcut": True} if model in ("gru", "gtrxl") else {}
    config = config.replace(env_config={"action": action}, model=config.model.replace(**memory))
    with config.build() as algo:
        shake(algo)
        algo.train()
        fragment = join([sampled(algo, 2) for _ in range(6)])
        actor = algo.workers.pool.local_actor(0).players[""].actor
        outputs, _ = unroll(algo.network, fragment)
    assert fragment.is_first[1:].any() and not fragment.is_first[0].all()
    log_prob = outputs.policy.log_prob(fragment.action)
    np.testing.assert_allclose(log_prob[:-1], fragment.log_prob[:-1], atol=1e-5)
    state = fragment.state
    for t in range(6):
        step, state = unroll(actor, fragment.map_rows(lambda x, t=t: x[t : t + 1], state))
        np.testing.assert_allclose(outputs.value[t], step.value[0], atol=1e-5)


@pytest.mark.slow
def test_ppos_first_ratio_is_one_in_every_iteration():
    far = {"obs": spaces.Box(990, 1010, (2,))}
    config = tiny(model="gtrxl", env=Toy, env_config=far, num_epochs=1, minibatch_size=20, lr=0.02)
    with config.build() as algo:
        results = [algo.train() for _ in range(5)]
    assert max(abs(result["learner/kl"]) for result in results) < 1e-6
    assert results[-1]["learner/entropy"] < results[0]["learner/entropy"] - 1e-3


@pytest.mark.slow
def test_equal_seeds_give_equal_weights_and_no_two_environments_share_a_seed(tmp_path):
    def run(seed):
        with tiny(env=Toy, seed=seed, sample_async=True).build() as algo:
            for _ in range(3):
                algo.train()
            algo.save(tmp_path)
            return algo.get_weights(), algo.foreach_env(lambda env: env.seeds[0])

    (a, seeds), (b, _), (c, other_seeds) = run(0), run(0), run(1)
    assert same_weights(a, b) and not same_weights(a, c)
    with tfrl.restore(tmp_path) as resumed:
        later_seeds = resumed.foreach_env(lambda env: env.seeds[0])
    assert len({*seeds, *other_seeds, *later_seeds}) == 12


class Broken(Toy):
    def observe(self):
        return self.config["obs_at"].get(self.t, np.zeros(2))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"obs_at": {0: np.zeros(3)}}, r"shape \(3,\), but its space has shape \(2,\)"),
        ({"obs_at": {2: np.zeros(1, np.float32)}}, r"shape \(1,\), but its space has shape \(2,\)"),
        ({"obs_at": {0: [0, np.nan]}}, r"obs holds nan.*worker 0, step 0"),
        ({"obs_at": {2: [0, np.inf]}}, r"obs holds inf.*worker 0, step 2"),
        ({"obs_at": {}, "reward": np.nan}, r"reward is nan.*worker 0, step 1"),
        ({"obs_at": {}, "reward": None}, "reward must be one number"),
    ],
)
def test_bad_values_from_an_environment_are_named(config, message):
    with pytest.raises(tfrl.DataError, match=message):
        tfrl.train(tiny(env=Broken, env_config={"length": 5, **config}), stop_steps=1)


@pytest.mark.slow
def test_an_environment_in_the_driver_is_retried_only_on_request(tmp_path):
    config = tiny("a2c", env=Faulty, env_config={"bad_indices": [0], "marker": tmp_path / "a"})
    with (
        config.build() as algo,
        pytest.raises(tfrl.WorkerError, match=r"Worker 0.*simulator broke"),
    ):
        algo.train()
    (tmp_path / "a").unlink()
    with config.replace(ignore_worker_failures=True).build() as algo:
        first = algo.foreach_env(lambda env: setattr(env, "level", 3) or env)
        with pytest.raises(tfrl.WorkerError, match="ZeroDivisionError"):
            algo.foreach_env(lambda env: 1 / 0)
        assert algo.train()["num_worker_restarts"] == 1
        second = algo.foreach_env(lambda env: env)
        assert [env.level for env in second] == [3] * 4 and all(env.closed for env in first)
    assert all(env.closed for env in second)


def test_the_stateless_tasks_show_part_of_gymnasiums():
    for own, whole, shown in [
        (CART_POLE, "CartPole-v1", [0, 2]),
        ("tfrl/StatelessPendulum-v0", "Pendulum-v1", [0, 1]),
    ]:
        a, b = gym.make(own), gym.make(whole)
        assert a.spec.max_episode_steps == b.spec.max_episode_steps
        np.testing.assert_array_equal(a.reset(seed=3)[0], b.reset(seed=3)[0][shown])
        action = a.action_space.sample()
        np.testing.assert_array_equal(a.step(action)[0], b.step(action)[0][shown])


def test_recall_pays_only_for_naming_the_cue_when_asked():
    env = gym.make("tfrl/Recall-v0", delay=3)
    for offset in (0, 1):
        cue = env.reset(seed=offset)[0].argmax()
        steps = [env.step((cue + offset) % 4) for _ in range(4)]
        assert [step[1:3] for step in steps] == [(0, False)] * 3 + [(1 - offset, True)]
        assert [step[0].tolist() for step in steps[:3]] == [[0] * 5, [0] * 5, [0, 0, 0, 0, 1]]
