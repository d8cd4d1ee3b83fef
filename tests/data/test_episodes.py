import numpy as np
import pytest
from gymnasium import spaces

from tests.data import files
from tfrl import ConfigError, DataError
from tfrl.datasets import fitting
from tfrl.datasets.episodes import Episodes
from tfrl.datasets.summary import describe, summarize
from tfrl.specs.spaces import Layout
from tfrl.specs.task import Task


def counting(size, **kwargs):
    """Steps whose observation and reward are their row number."""
    rows = np.arange(size, dtype=float)
    return Episodes.from_arrays(rows[:, None], np.zeros(size, int), rows, **kwargs)


def load(tmp_path, *logs):
    """Loads one file for each log, which is a dict of columns. Rewards count the rows."""
    count = 0
    for index, log in enumerate(logs):
        size = len(next(iter(log.values())))
        rewards = list(range(count, count := count + size))
        record = log | {"obs": [[0.5]] * size, "actions": [0] * size, "rewards": rewards}
        files.write_lines(tmp_path / f"{index}.json", [record])
    episodes = Episodes.load(tmp_path)
    parts = np.split(episodes.rewards, episodes.ends[:-1])
    return [part.tolist() for part in parts], episodes.finished.tolist()


def test_a_change_of_id_ends_an_episode_on_its_last_row_alone():
    episodes = counting(6, episode_ids=list("abbccc"), terminated=np.zeros(6))
    assert episodes.truncated.tolist() == [1, 0, 1, 0, 0, 1]
    assert not episodes.terminated.any()
    assert episodes.returns.tolist() == [0, 3, 12]


def test_where_flags_are_used_the_last_episode_needs_one():
    episodes = counting(6, episode_ids=[1, 2, 2, 3, 3, 3], terminated=[1, 0, 0, 0, 0, 0])
    assert episodes.finished.tolist() == [True, True, False]
    assert summarize(episodes)["unfinished_steps"] == 3


def test_interleaved_episodes_are_taken_apart(tmp_path):
    log = {"eps_id": [5, 4, 5, 4, 6, 4], "dones": [0, 0, 1, 0, 0, 1]}
    assert load(tmp_path, log) == ([[0, 2], [1, 3, 5], [4]], [True, True, False])


def test_each_workers_file_may_stop_within_an_episode(tmp_path):
    logs = [{"eps_id": ids, "dones": [1, 0]} for ids in ([1, 2], [3, 4])]
    assert load(tmp_path, *logs) == ([[0], [1], [2], [3]], [True, False, True, False])


def test_files_may_each_count_their_episodes_from_zero(tmp_path):
    flagged = {"eps_id": [0, 1], "dones": [1, 0]}
    assert load(tmp_path, flagged, flagged)[0] == [[0], [1], [2], [3]]
    counted = {"eps_id": [0, 0, 1], "t": [0, 1, 0]}
    assert load(tmp_path, counted, counted)[0] == [[0, 1], [2], [3, 4], [5]]
    with pytest.raises(DataError, match=r"1\.json, line 1, row 0.*one episode or two"):
        load(tmp_path, {"eps_id": [0, 1]}, {"eps_id": [0, 1]})


def test_joining_files_without_ids_is_said_aloud(tmp_path, caplog):
    assert load(tmp_path, {"dones": [1, 0]}, {"dones": [1]})[0] == [[0], [1, 2]]
    assert "1.json, line 1, row 0 follows an unfinished episode" in caplog.text


def test_step_numbers_find_ends(tmp_path):
    assert load(tmp_path, {"t": [0, 0, 1, 0]})[0] == [[0], [1, 2], [3]]


@pytest.mark.parametrize("kind", ["csv", "json", "json-steps", "parquet", "hdf5", "npz"])
@pytest.mark.parametrize("rows", [[5, 4, 3, 2, 1, 0], [0, 2, 1, 5, 4, 3], [4, 2, 5, 0, 3, 1]])
def test_episode_and_step_columns_give_the_order(kind, rows, tmp_path, caplog):
    steps = files.STEPS | {"eps_id": np.array([2, 9, 9, 10, 10, 10]), "t": np.r_[0, 0:2, 0:3]}
    steps, path = {key: value[rows] for key, value in steps.items()}, tmp_path / "log"
    if kind == "csv":
        lines = zip(["step", *steps["t"]], files.csv_text(steps).splitlines(), strict=True)
        path.write_text("".join(f"{step},{line}\n" for step, line in lines))
    elif kind == "npz":
        np.savez(path := tmp_path / "log.npz", **steps)
    else:
        (files.WRITERS | {"hdf5": files.hdf5})[kind](path, steps)
    files.assert_is_steps(Episodes.load(path))
    assert not caplog.text


def test_a_log_that_is_newest_first_may_stop_within_its_newest_episode(tmp_path):
    log = {"eps_id": [3, 2, 2, 1, 1], "t": [0, 1, 0, 1, 0], "dones": [0, 0, 0, 1, 0]}
    assert load(tmp_path, log) == ([[4, 3], [2, 1], [0]], [True, True, False])
    assert load(tmp_path, log, log)[0] == [[4, 3], [2, 1], [0], [9, 8], [7, 6], [5]]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ({"t": [0, 1, 1, 2]}, "row 2: step 1 of episode a is repeated"),
        ({"t": [0, 0, 1, 2]}, "step 0 of episode a is repeated"),
        ({"t": [2, 1, 0, 1]}, "step 1 of episode a is out of order"),
        ({"t": [0, 1, 2, 2], "dones": [0, 0, 1, 1]}, "row 3: step 2 of episode a is repeated"),
        ({"t": [3, 2, 1, 0], "dones": [0, 0, 0, 1]}, "row 3 ends its episode.*rising `time`"),
        ({"t": [0, 0.5, 0.5, 2]}, "step 0.5 of episode a is repeated"),
    ],
)
def test_repeated_and_missing_steps_are_named(log, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load(tmp_path, log | {"eps_id": ["a"] * 4})


def test_a_log_that_is_newest_first_needs_ids(tmp_path):
    with pytest.raises(DataError, match=r"row 1: step 0 is out of order.*`episode`"):
        load(tmp_path, {"t": [1, 0, 1, 0], "dones": [1, 0, 1, 0]})


@pytest.mark.parametrize(
    ("ids", "t", "episodes", "warning"),
    [
        ("aaab", [0, 4, 8, 0], [[0, 1, 2], [3]], ""),  # Frames that are skipped.
        ("aaab", [0.3, 0.1, 0.25, 0.1], [[1, 2, 0], [3]], ""),  # A clock.
        ("aaba", [0, 1, 2, 3], [[0, 1, 3], [2]], ""),  # One count for all.
        ("aabb", [0, 1, 2, 3], [[0, 1], [2, 3]], ""),
        ("aaaa", [0, 1, 4, 5], [[0, 1, 2, 3]], "step 4 of episode a comes after a missing"),
        ("aaaa", [0, 4, 8, 16], [[0, 1, 2, 3]], "skips: 1, in 1 of 1 episodes"),
        ("aaaa", [0, 1, 0, 1], [[0, 1], [2, 3]], "the start of another episode"),
        ("aabb", [0, 1, 1, 2], [[0, 1], [2, 3]], "step 1 of episode b comes after a missing"),
    ],
)
def test_other_ways_to_count_steps_are_read(ids, t, episodes, warning, tmp_path, caplog):
    assert load(tmp_path, {"eps_id": list(ids), "t": t})[0] == episodes
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_keys_are_ignored_in_arrays_and_in_spaces():
    obs, box = {"x": [0.5, 1], "y": [2, 3], "mission": ["go", 3]}, spaces.Box(-9, 9, ())
    with pytest.raises(ConfigError, match="Did you mean 'mission'"):
        Episodes.from_arrays(obs, [0, 1], [0, 0], ignore_keys=["mission", "mision"])
    with pytest.raises(ConfigError, match="leaves no observation"):
        Episodes.from_arrays(obs, [0, 1], [0, 0], ignore_keys=obs)
    episodes = Episodes.from_arrays(obs, [0, 1], [0, 0], ignore_keys=["mission"])
    with pytest.raises(DataError, match="ignore_keys"):
        episodes.in_spaces(spaces.Dict(x=box), spaces.Discrete(2))
    space = spaces.Dict(x=box, mission=spaces.Text(9))
    fitted = episodes.in_spaces(space, spaces.Discrete(2), ignore_keys=["mission", "y"])
    assert fitted.observation_space == spaces.Dict(x=box)
    assert fitted.observations["x"].tolist() == [0.5, 1]


def test_a_log_with_no_ends_needs_episode_length():
    with pytest.raises(DataError, match=r"no finished episode.*row 6.*episode_length"):
        counting(7).require_finished()
    episodes = counting(7, episode_length=3)
    assert (episodes.returns.tolist(), episodes.ends.tolist()) == ([3, 12], [3, 6, 7])
    assert counting(5, terminated=[1, 0, 0, 0, 0], episode_length=2).ends.tolist() == [1, 3, 5]
    with pytest.raises(ConfigError, match="episode_length"):
        counting(7, episode_length=0)


def test_nested_spaces_and_unfinished_episodes_survive_saving(tmp_path):
    obs = {"arm": (np.ones((5, 2)), np.arange(5)), "action_mask": np.ones((5, 3), bool)}
    actions = {"grip": [0, 1, 2, 0, 1], "push": np.linspace(-1, 3, 10).reshape(5, 2)}
    before = Episodes.from_arrays(obs, actions, np.ones(5), episode_length=2)
    before.save(tmp_path / "new" / "a.npz")

    after = Episodes.load([tmp_path / "new" / "a.npz"] * 2)

    assert after.observation_space == before.observation_space
    assert after.observation_space["action_mask"] == spaces.MultiBinary(3)
    assert after.action_space["grip"] == spaces.Discrete(3)
    assert after.action_space["push"].low[0] == -1
    np.testing.assert_array_equal(after.actions["push"][5:], before.actions["push"])
    assert after.ends.tolist() == [2, 4, 5, 7, 9, 10]
    assert after.finished.tolist() == [True, True, False] * 2


def test_a_long_column_keeps_its_order_when_whole_numbers_turn_to_fractions(tmp_path):
    obs = np.arange(600_000).reshape(-1, 2)
    for name, values in ("1.npz", obs), ("2.npz", obs + 0.5):
        np.savez(
            tmp_path / name,
            obs=values,
            actions=obs[:, 0] % 2,
            rewards=obs[:, 0],
            eps_id=obs[:, 0] * 0,
        )
    np.testing.assert_array_equal(Episodes.load(tmp_path).observations, np.r_[obs, obs + 0.5])


def test_the_pandas_recipe():
    pandas = pytest.importorskip("pandas")
    log = pandas.DataFrame({"day": list("aab"), "x": [1.0, 2, 3], "v": [4, 5, 6], "u": [0, 1, 0]})
    episodes = Episodes.from_arrays(log[["x", "v"]], log["u"], -log["x"], episode_ids=log["day"])
    assert episodes.observations.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert episodes.returns.tolist() == [-3, -3]


def test_named_columns_are_a_dict_or_fill_a_vector_in_their_order(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("obs_x,obs_arm_0,obs_arm_1,action,action_prob,reward\n1,2,3,0.5,0.1,1\n")
    episodes = Episodes.load(path)
    assert {k: v.tolist() for k, v in episodes.observations.items()} == {"x": [1], "arm": [[2, 3]]}
    assert episodes.actions.tolist() == [[0.5]]
    vector = Episodes.load(path, observation_space=spaces.Box(-9, 9, (3,)))
    assert vector.observations.tolist() == [[1, 2, 3]]


def test_observations_that_rllib_flattened_get_their_structure_back():
    space = spaces.Dict(b=spaces.Box(-9, 9, (2,)), a=spaces.Discrete(3, start=1))
    flat = [[0, 0, 1, 0.5, 2], [1, 0, 0, 3, 4]]
    obs = Episodes.from_arrays(flat, [0, 0], [0, 0], observation_space=space).observations
    assert (obs["a"].tolist(), obs["b"].tolist()) == ([3, 1], [[0.5, 2], [3, 4]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"observation_space": spaces.Box(0, 1, (3,))}, r"obs has shape \[2\].*Box"),
        ({"observation_space": spaces.Discrete(2)}, r"obs has shape \[2\].*Discrete"),
        ({"action_space": spaces.Discrete(2)}, r"row 1: action holds 2.*Discrete\(2\)"),
    ],
)
def test_data_is_checked_against_given_spaces(given, message):
    with pytest.raises(DataError, match=message):
        Episodes.from_arrays(*list(files.STEPS.values())[:3], **given)


def test_actions_stored_in_unit_range_draw_a_warning_and_have_a_setting(caplog):
    layout, stored = Layout(spaces.Box(-2, 4, (1,)), "action"), np.array([[-1], [0], [1.0]])
    fitting.bound_actions(stored, layout, "a", normalized=False, clip=False)
    assert "actions_in_input_normalized" in caplog.text
    scaled = fitting.bound_actions(stored, layout, "a", normalized=True, clip=False)
    assert scaled.tolist() == [[-2], [1], [4]]


def test_actions_outside_their_space_are_refused_unless_clipped():
    layout, stored = Layout(spaces.Box(-2, 2, (1,)), "action"), np.array([[0], [7.0]])
    with pytest.raises(DataError, match=r"row 1.*clip_actions"):
        fitting.bound_actions(stored, layout, "a", normalized=False, clip=False)
    assert fitting.bound_actions(stored, layout, "a", normalized=False, clip=True).max() == 2


def test_the_description_has_a_histogram_of_every_return():
    text = describe(counting(40, episode_length=2))
    assert "mean 39, min 1, max 77" in text
    assert sum(int(line.split()[3]) for line in text.splitlines() if "#" in line) == 20
    assert "#" in describe(counting(2, episode_length=2))
    assert "No episode is finished" in describe(counting(2))


def test_actions_said_to_be_in_unit_range_must_be_so_unless_clipped():
    layout, stored = Layout(spaces.Box(-2, 2, (1,)), "action"), np.array([[1.005], [-2], [1.5]])
    with pytest.raises(DataError, match=r"row 1.*-2.*lies in \[-1, 1\].*clip_actions"):
        fitting.bound_actions(stored, layout, "a", normalized=True, clip=False)
    clipped = fitting.bound_actions(stored, layout, "a", normalized=True, clip=True)
    assert clipped.tolist() == [[2], [-2], [2]]


def test_ids_that_come_back_in_a_later_file_are_joined_aloud(tmp_path, caplog):
    logs = [{"eps_id": [0, 1], "terminateds": [done, done]} for done in (0, 1)]
    load(tmp_path, *[log | {"t": [t, t]} for t, log in enumerate(logs)])
    assert not caplog.text
    assert load(tmp_path, *logs)[0] == [[0, 2], [1, 3]]
    assert "one episode or two" in caplog.text


def test_a_file_with_no_true_flag_may_stop_within_an_episode(tmp_path):
    logs = {"eps_id": [1, 1], "dones": [0, 0]}, {"eps_id": [2], "dones": [1]}
    assert load(tmp_path, *logs) == ([[0, 1], [2]], [False, True])


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [(["done"], [1]), (["terminated"], [1, 4]), (["done", "terminated"], [1, 4])],
)
def test_a_bare_done_at_episode_length_is_a_time_limit(flags, terminated, tmp_path):
    steps = dict.fromkeys(["obs", "actions", "rewards"], np.zeros(5))
    np.savez(tmp_path / "a.npz", **steps, **dict.fromkeys(flags, np.array([0, 1, 0, 0, 1])))
    episodes = Episodes.load(tmp_path, episode_length=3)
    assert np.flatnonzero(episodes.terminated).tolist() == terminated
    assert np.flatnonzero(episodes.terminated ^ episodes.truncated).tolist() == [1, 4]
    assert Episodes.load(tmp_path).terminated.sum() == 2


def test_an_inferred_box_is_no_wider_than_the_true_one():
    low = np.array([-0.75, -np.pi, 0, 0, 0, 0, 0.3, -2])
    high = np.array([0.75, np.pi, 2 * np.pi, 255, 4095, 0, 0.3, 2])
    actions = np.array([low, high])
    actions[:, -1] = -1.9993, 1.995
    episodes = Episodes.from_arrays([[0.5]] * 2, actions, [0, 0])
    space = episodes.action_space
    np.testing.assert_array_equal([space.low, space.high], np.float32([low, high]))
    true = Task(episodes.observation_space, spaces.Box(low, high, dtype=np.float64))
    Task(episodes.observation_space, space).require_match(true, "it", narrower=True)


@pytest.mark.parametrize(
    ("mask", "actions", "space"),
    [
        (np.ones((2, 4)), [0, 1], spaces.Discrete(4)),
        (np.ones((2, 4)), {"a": [0, 1]}, spaces.Dict(a=spaces.Discrete(4))),
        (np.ones((2, 2, 3)), [[0, 1], [1, 0]], spaces.MultiDiscrete([3, 3])),
        ((np.ones((2, 3)), np.ones((2, 4))), [[0, 1], [1, 0]], spaces.MultiDiscrete([3, 4])),
    ],
)
def test_a_mask_counts_the_choices_that_were_never_taken(mask, actions, space):
    episodes = Episodes.from_arrays({"x": [0.5, 1], "action_mask": mask}, actions, [0, 0])
    assert episodes.action_space == space


def test_saving_keeps_whether_the_action_space_was_inferred(tmp_path):
    def saved(name, reach, **given):
        actions = {"push": [-reach, reach], "keys": np.eye(2, dtype=bool)}
        before = Episodes.from_arrays([[0.5]] * 2, actions, [0, 0], [0, 1], **given)
        before.save(tmp_path / name)
        after = Episodes.load(tmp_path / name)
        assert after.action_space == before.action_space
        return after

    narrow, wide = saved("a", 0.25), saved("b", 0.75)
    assert narrow.inferred
    assert Episodes.load(tmp_path).action_space == wide.action_space
    assert not saved("c", 0.25, action_space=wide.action_space).inferred


def test_named_columns_match_keys_whatever_their_case_and_punctuation(tmp_path):
    path, box = tmp_path / "a.csv", spaces.Box(-9, 9, ())
    path.write_text("obs_Speed,obs_max_gap,action,reward\n1,2,0,1\n")
    obs = Episodes.load(path, observation_space=spaces.Dict(Speed=box, maxGap=box)).observations
    assert {key: x.tolist() for key, x in obs.items()} == {"Speed": [1], "maxGap": [2]}
    with pytest.raises(DataError, match="does not fit"):
        Episodes.load(path, observation_space=spaces.Dict(Speed=box, speed=box))


def test_a_newest_first_log_with_no_clock_is_refused(tmp_path):
    with pytest.raises(DataError, match="newest first"):
        load(tmp_path, {"eps_id": [2, 2, 2, 1, 1], "terminateds": [1, 0, 0, 1, 0]})


def test_a_clock_that_restarts_at_each_end_is_not_sorted(tmp_path):
    log = {"eps_id": [1] * 5, "t": [0.1, 0.3, 0.2, 0.4, 0.5], "terminateds": [0, 1, 0, 0, 1]}
    assert load(tmp_path, log)[0] == [[0, 1], [2, 3, 4]]
