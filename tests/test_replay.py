import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import tfrl
from tests.helpers import Toy, tiny
from tfrl.replay.buffer import Replay, ReplaySpec
from tfrl.replay.priorities import SumTree
from tfrl.specs.fragment import Fragment, join
from tfrl.specs.roles import Role
from tfrl.specs.task import Task

TASK = Task(spaces.Box(0, 1e6, (3,)), spaces.Discrete(2))


def labelled(length, envs, launch, first_row):
    """A fragment whose observations and states say (environment, launch, row)."""
    fragment = Fragment.zeros(TASK, length + 1, envs, 3)
    fragment.obs[0][..., 0] = np.arange(envs)
    fragment.obs[0][..., 1] = launch
    fragment.obs[0][..., 2] = first_row + np.arange(length + 1)[:, None]
    return fragment._replace(state=fragment.obs[0][0])


def filled(rounds, errors=None, **settings):
    config = tiny(
        "dqn", **{"replay_capacity": 80, "num_envs_per_worker": 2, "n_step": 1} | settings
    )
    replay = Replay(0, 0, ReplaySpec(config, 3), TASK, 1)
    for i in range(rounds):
        replay.add(labelled(5, 2, 0, 5 * i), (0, i), errors)
    return replay


@given(
    st.sampled_from(["mlp", "gru"]),
    st.integers(1, 5),
    st.integers(0, 7),
    st.integers(1, 4),
    st.lists(st.sampled_from([False] * 5 + [True]), min_size=1, max_size=30),
)
def test_exactly_the_unbroken_windows_can_be_drawn(model, length, burn_in, n, restarts):
    sizes = {"rollout_fragment_length": length, "n_step": n, "burn_in": burn_in * (model != "mlp")}
    config = tiny("dqn", model, num_envs_per_worker=2, replay_capacity=60, **sizes)
    replay, owners, launch = Replay(0, 0, ReplaySpec(config, 3), TASK, 1), [], 0
    for restart in restarts:
        launch += restart
        number = len(owners) // length + launch
        stored = replay.add(labelled(length, 2, launch, len(owners)), (0, number))
        owners += [launch] * length

        oldest, window = max(len(owners) - 30 // length * length, 0), config.window_rows
        starts = range(oldest, len(owners) - window + 1, config.sequence_length)
        whole = {start for start in starts if owners[start] == owners[start + window - 1]}
        assert bool(stored) == bool(whole)
        if whole:
            draw = replay.sample(1000, 0)
            obs = draw.windows.obs[0]
            assert set(obs[0, :, 2]) == whole
            assert (np.diff(obs, axis=0) == [0, 0, 1]).all()
            np.testing.assert_array_equal(draw.keys, obs[0, :, ::2].T)
            if model != "mlp":
                np.testing.assert_array_equal(draw.windows.state, obs[0])


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=5), min_size=1, max_size=12))
def test_each_stream_goes_on_at_its_own_pace(pieces):
    config = tiny("dqn", "gru", num_envs_per_worker=2, replay_capacity=120, n_step=1, burn_in=2)
    spec = ReplaySpec(config, 3, Role("trio", ("a", "b", "c")))
    replay, written = Replay(0, 0, spec, TASK, 1), [0] * 6
    for number, ids in enumerate(pieces):
        columns = []
        for i in ids:
            columns.append(labelled(5, 6, 0, written[i]).columns([i]))
            written[i] += 5
        stored = replay.add(join(columns), (0, number))
    whole = {
        (i, x) for i, rows in enumerate(written) for x in range(max(rows - 20, 0), rows - 7, 5)
    }
    assert stored == (sum(written) if whole else 0)
    if whole:
        windows = replay.sample(1000, 0).windows
        assert {(i, x) for i, _, x in windows.obs[0][0]} == whole
        assert (np.diff(windows.obs[0], axis=0) == [0, 0, 1]).all()
        np.testing.assert_array_equal(windows.state, windows.obs[0][0])


def test_a_tasks_extras_are_stored_with_their_rows():
    task = TASK.with_extras(["cost"])
    replay = Replay(0, 0, ReplaySpec(tiny("dqn", num_envs_per_worker=2), 3), task, 1)
    fragment = labelled(5, 2, 0, 0)
    replay.add(fragment._replace(extras={"cost": 2 * fragment.obs[0][..., 2]}), (0, 0))
    windows = replay.sample(50, 0).windows
    np.testing.assert_array_equal(windows.extras["cost"], 2 * windows.obs[0][..., 2])


@given(st.integers(1, 5000), st.integers(0, 99))
def test_the_tree_draws_in_proportion_and_never_a_zero(size, seed):
    random, tree = np.random.default_rng(seed), SumTree(size)
    tree.set(np.arange(size), 1.0)
    tree.set(np.arange(size), 0.0)
    chosen = random.choice(size, min(size, 4), replace=False)
    values = random.random(len(chosen)) + 0.01
    tree.set(chosen, values)
    counts = np.bincount(tree.draw(20_000, random), minlength=size)
    assert counts[chosen].sum() == 20_000
    np.testing.assert_allclose(counts[chosen] / 20_000, values / values.sum(), atol=0.015)


@pytest.mark.parametrize("prioritized", [True, False])
def test_frequencies_and_importance_follow_the_priorities(prioritized):
    errors = np.arange(1.0, 11).reshape(5, 2)
    replay = filled(1, errors, prioritized_replay=prioritized, priority_alpha=0.5, priority_beta=1)
    draw = replay.sample(50_000, 0)
    expected = errors[:4] ** (0.5 * prioritized)  # Row 4 has no successor yet.
    counts = np.zeros((4, 2))
    np.add.at(counts, (draw.keys[1], draw.keys[0]), 1)
    np.testing.assert_allclose(counts / 50_000, expected / expected.sum(), atol=0.006)
    np.testing.assert_allclose(draw.importance, 1 / expected[draw.keys[1], draw.keys[0]], rtol=1e-4)


def test_a_sequences_priority_mixes_the_largest_and_the_mean_error_of_its_real_steps():
    config = tiny("dqn", "gru", num_envs_per_worker=1, burn_in=0, n_step=1, priority_alpha=1)
    replay, fragment = Replay(0, 0, ReplaySpec(config, 3), TASK, 1), labelled(5, 1, 0, 0)
    fragment.is_last[2] = True
    for i in range(2):
        replay.add(fragment, (0, i), np.array([[1.0], [2], [99], [3], [10]]))
    assert replay.contents()["priorities"].sum() == pytest.approx(0.9 * 10 + 0.1 * 4)


def test_an_update_for_an_overwritten_slot_is_dropped():
    replay = filled(2)
    keys = np.array([[0, 0], [1, 7]])
    for i in range(2, 9):  # The ring holds 40 rows, so rows 0 to 4 go.
        replay.add(labelled(5, 2, 0, 5 * i), (0, i))
    replay.update(keys, np.full((1, 2), 1e6))
    assert set(replay.sample(20, 0).keys[1]) == {7}


def test_rows_are_stored_once_in_their_own_type():
    task = Task(spaces.Box(0, 255, (10, 10, 1), np.uint8), spaces.Discrete(2))
    replay = Replay(0, 0, ReplaySpec(tiny("dqn", "gru", replay_capacity=10_000), 9), task, 1)
    assert replay.nbytes == pytest.approx(10_000 * (100 + 4 + 4 + 3 + (9 + 1) * 4 / 5), rel=0.01)


def test_a_replay_that_cannot_fit_is_refused_with_its_size():
    images = {"obs": spaces.Box(0, 255, (10, 10, 1), np.uint8)}
    with pytest.raises(tfrl.ConfigError, match=r"needs 115,3.* bytes.*Lower `replay_capacity`"):
        tiny("dqn", env=Toy, env_config=images, replay_capacity=10**12).build()
