"""Logs with their owners' names: the mapping, the columns that it leaves, and ordinary layouts."""

import io
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from tests.data import files
from tfrl import ConfigError, DataError, Episodes
from tfrl.configs import text
from tfrl.datasets import limits, training_data
from tfrl.datasets.summary import describe, summarize
from tfrl.specs.task import Task

DEPOT = """Date,Site,Sold,Stock,Weather,Order,Margin,Chance,Notes
2024-01-15,Oslo,3,13.5,sun,none,20,0.5,
2024-01-15,Bonn,6,22.5,rain,large,200,0.25,"late, again"
2024-01-14,Oslo,2,12.5,rain,small,10,0.5,
2024-01-14,Bonn,5,21.5,sun,none,100,0.5,
2024-01-13,Bonn,4,20.5,sun,small,50,0.25,
"""
COLUMNS = {"obs": ["Stock", "Sold"], "action": "Order", "reward": "Margin", "episode": "Site"}
COLUMNS |= {"time": "Date", "action_prob": "Chance"}
KINDS = ["csv", "parquet", "json", "npz", "hdf5", "frame"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a CSV's table in any format, and has it read two rows at a time."""
    monkeypatch.setattr(limits, "CHUNK_ROWS", 2)
    monkeypatch.setattr("tfrl.datasets.readers.arrays._CHUNK_BYTES", 64)

    def write(table, kind="csv", name="log"):
        frame, path = pd.read_csv(io.StringIO(table)), tmp_path / name
        arrays = {
            key: x.to_numpy() if x.dtype.kind in "bif" else np.array(x.fillna("").tolist(), "S")
            for key, x in frame.items()
        }
        if kind == "csv":
            path.write_text(table)
        elif kind == "parquet":
            frame.to_parquet(path)
        elif kind == "json":
            frame.to_json(path, orient="records", lines=True)
        elif kind == "npz":
            np.savez(path := path.with_suffix(".npz"), **arrays)
        elif kind == "hdf5":
            files.hdf5(path, arrays)
        return frame if kind == "frame" else path

    return write


def proposed(path, **options):
    """The mapping in the error, as a shell and the flag would read it."""
    with pytest.raises(DataError) as caught:
        Episodes.load(path, **options)
    (flag,) = shlex.split(re.search(r"--columns=(.*)", str(caught.value))[1])
    return text.parse(flag, "--columns")


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapping_reads_interleaved_sites_that_are_newest_first(kind, write):
    data = Episodes.load(write(DEPOT, kind), columns=COLUMNS)
    assert data.observations.tolist() == [[20.5, 4], [21.5, 5], [22.5, 6], [12.5, 2], [13.5, 3]]
    assert data.observation_space.names == ["Stock", "Sold"]
    assert data.action_space.names == ["large", "none", "small"]
    assert data.actions.tolist() == [2, 1, 0, 2, 1]
    assert data.returns.tolist() == [350, 30]
    assert data.action_probs.tolist() == [0.25, 0.5, 0.25, 0.5, 0.5]
    assert sorted(summarize(data)["ignored_columns"]) == ["Notes", "Weather"]
    assert re.search(r"obs +Stock, Sold\n(.*\n)*ignored .*Weather", describe(data))


def test_one_name_gives_its_own_space_and_text_among_several_gives_a_dict(write):
    def space(obs, **more):
        return Episodes.load(write(DEPOT), columns=COLUMNS | {"obs": obs} | more).observation_space

    assert (space("Weather"), space("Sold")) == (spaces.Discrete(2), spaces.Discrete(7))
    assert space("Stock").shape == space(["Sold"]).shape == (1,)
    assert space(["Weather", "stock"]).names == ["Weather", "Stock"]
    assert space(["S*d", "Stock"]).names == ["Sold", "Stock"]
    assert space("Sold", categories={"Sold": [6, 5, 4, 3, 2]}).names == list("65432")


@pytest.mark.parametrize(
    ("dates", "form"),
    [
        (["2024-03-31T03:30+02:00", "2024-03-31T01:45Z"], None),
        (["2024/01/09 23:00", "2024/01/10 01:00"], None),
        (["31.01.2024", "01.02.2024"], "%d.%m.%Y"),
        (["09:59:00", "10:00:00"], None),
        (["1700000000001", "1700000000002"], None),
    ],
)
def test_times_are_ordered_as_times(dates, form, write):
    path = write(f"at,obs,action,reward\n{dates[1]},1,0,2\n{dates[0]},1,0,1\n")
    assert Episodes.load(path, columns={"time": "at", "time_format": form}).rewards.tolist() == [
        1,
        2,
    ]


def test_a_data_frames_index_may_be_its_time(write):
    frame = write(DEPOT, "frame")
    frame = frame.set_index(pd.to_datetime(frame.pop("Date")).dt.tz_localize("CET"))
    assert Episodes.load(frame, columns=COLUMNS).rewards.tolist() == [50, 100, 200, 10, 20]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"reward": "Margn"}, DataError, "no column 'Margn'.*Did you mean 'Margin'"),
        ({"rewards": "Margin"}, ConfigError, "Did you mean 'reward'"),
        ({"obs:Stock": None}, ConfigError, "space after each colon"),
        ({"reward": ["Margin", "Sold"]}, ConfigError, "should be a name"),
        ({"obs": ["Sold", "Sold"]}, ConfigError, "each name once"),
        ({"obs": ["Sold", "Margin"]}, DataError, "'Margin' is the reward"),
        ({"action_prob": "Stock"}, DataError, "20.5 is not a probability"),
        ({"categories": {"Order": ["none", "small"]}}, DataError, "line 3: Order is 'large'"),
    ],
)
def test_a_wrong_mapping_is_refused(columns, error, message, write):
    with pytest.raises(error, match=message):
        Episodes.load(write(DEPOT), columns=COLUMNS | columns)


def test_a_site_that_is_spelt_in_two_ways_is_refused(write):
    with pytest.raises(DataError, match="both 'OSLO' and 'Oslo'"):
        Episodes.load(write(DEPOT.replace("Oslo", "OSLO", 1)), columns=COLUMNS)


def test_a_format_that_names_its_own_roles_refuses_a_mapping(tmp_path):
    files.WRITERS["saved"](tmp_path / "log", files.STEPS)
    with pytest.raises(DataError, match="says itself what is what"):
        Episodes.load(tmp_path / "log", columns=COLUMNS)


def table(**columns):
    """Six steps whose rewards are 1, 2, 4 and so on. None leaves a usual column out."""
    usual = {"obs_0": [0.5, 3, 1, 2, 7, 4], "action": [0, 1] * 3, "reward": 2 ** np.arange(6)}
    found = {key: list(x) for key, x in (usual | columns).items() if x is not None}
    return pd.DataFrame(found).to_csv(index=False)


IDS, NOISE, DAYS = "aabbbb", [0.3, 0.1, 0.4, 0.1, 0.5, 0.9], [f"2024-01-0{i}" for i in range(1, 7)]
DOUBTS = {
    "time limit": (table(terminated="000001", **{"TimeLimit.truncated": "010000"}), [3, 60]),
    "flag": (table(game_over="010001"), [3, 60]),
    "flag with any name": (table(episode=IDS, Crashed="010001"), [3, 60]),
    "start": (table(first="101000"), [3, 60]),
    "stream": (table(env_id="010101", terminated="000011"), [21, 42]),
    "stream with any name": (table(Depot="xyxyxy", terminated="000011"), [21, 42]),
    "agents": (table(episode="000000", agent="ababab"), [21, 42]),
    "sites on the same days": (table(Lager="xyxyxy", t=np.repeat(DAYS[:3], 2)), [21, 42]),
    "vague flag": (table(finished="001001"), [7, 56]),
    "clock": (table(episode=IDS, created=DAYS[::-1]), [3, 60]),
    "count": (table(episode=IDS, day=[2, 1, 4, 3, 2, 1]), [3, 60]),
    "input": (table(episode=IDS, speed=NOISE, capacity=[7] * 6), [3, 60]),
    "probability": (table(episode=IDS, propensity=NOISE), [3, 60]),
    "text input": (table(episode=IDS, weather="xyyxxy"), [3, 60]),
    "two prefixes": (table(episode=IDS, state_battery=NOISE), [3, 60]),
    "plain names": (table(obs_0=None, Speed=NOISE, Site=IDS), [3, 60]),
    "part of an action": (table(episode=IDS, action_amount=NOISE), [3, 60]),
    "about an action": (table(episode=IDS, action_time_ms=NOISE), [3, 60]),
    "next": (table(episode=IDS, obs_next_0=NOISE), [3, 60]),
    "mask": (table(episode=IDS, action_mask_0="111111", action_mask_1="011111"), [3, 60]),
    "done": (table(done="001001"), [7, 56]),
}
PROPOSALS = {
    "time limit": {"truncated": "TimeLimit.truncated"},
    "flag": {"terminated": "game_over"},
    "flag with any name": {"terminated": "Crashed"},
    "start": {"start": "first"},
    "stream": {"episode": "env_id"},
    "stream with any name": {"episode": "Depot"},
    "agents": {"episode": ["episode", "agent"]},
    "sites on the same days": {"episode": "Lager"},
    "vague flag": {"terminated": "finished", "truncated": "finished"},
    "probability": {"action_prob": "propensity"},
    "clock": {"time": "created"},
    "count": {"time": "day"},
    "input": {"obs": ["obs_0", "speed", "capacity"]},
    "text input": {"obs": ["obs_0", "weather"]},
    "two prefixes": {"obs": ["obs_0", "state_battery"]},
    "plain names": {"obs": ["Speed"], "episode": "Site"},
    "part of an action": {"action": ["action", "action_amount"]},
    "about an action": {"action": "action", "ignore": ["action_time_ms"]},
    "next": {"obs": ["obs_0"], "next_obs": ["obs_next_0"]},
    "mask": {"obs": {"observation": ["obs_0"], "action_mask": ["action_mask_0", "action_mask_1"]}},
    "done": {"terminated": "done", "truncated": "done"},
}


@pytest.mark.parametrize("kind", ["csv", "json", "npz"])
@pytest.mark.parametrize("case", DOUBTS)
def test_a_column_that_could_change_the_result_stops_with_a_mapping_that_works(case, kind, write):
    path = write(DOUBTS[case][0], kind)
    assert (columns := proposed(path)) == PROPOSALS[case]
    assert Episodes.load(path, columns=columns).returns.tolist() == DOUBTS[case][1]


@pytest.mark.parametrize("case", list(DOUBTS)[:11])
def test_listing_the_inputs_does_not_silence_flags_ids_or_clocks(case, write):
    given = {"obs": "obs_0", "action": "action", "reward": "reward"}
    assert proposed(write(DOUBTS[case][0]), columns=given) == given | PROPOSALS[case]


@pytest.mark.parametrize(("depots", "role"), [("xxxyyy", "episode"), ("xyyxxx", "ignore")])
def test_text_stops_a_log_that_only_episode_length_divides(depots, role, write):
    path, given = write(table(Depot=depots, t=DAYS)), {"obs": "obs_0"}
    assert role in proposed(path, columns=given, episode_length=2)


ROWS = np.arange(20)
GIVEN = {"obs": ["obs_0"], "action": "action", "reward": "reward"}
BY_SITE = GIVEN | {"episode": "Site"}
ENDS, CUTS = ROWS % 10 == 9, ROWS % 10 == 4


def long_log(**columns):
    return pd.DataFrame({"obs_0": ROWS + 0.5, "action": ROWS % 2, "reward": 1} | columns)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cutoff", CUTS),
        ("info_timeout", CUTS),
        ("mask", ~(CUTS | ENDS)),
        ("Truncated_flag", np.where(CUTS, "Y", "N")),
    ],
)
@pytest.mark.parametrize("given", [{}, GIVEN])
def test_a_time_limit_is_noticed_however_it_is_written(name, values, given):
    log = long_log(terminated=ENDS, **{name: values})
    data = Episodes.load(log, columns=proposed(log, columns=given))
    assert (data.returns.tolist(), data.terminated.sum()) == ([5] * 4, 2)


def test_a_time_limit_is_noticed_inside_an_info(tmp_path):
    steps = long_log(terminated=ENDS, info=[{"TimeLimit.truncated": x} for x in CUTS.tolist()])
    steps.to_json(tmp_path / "a", orient="records", lines=True)
    assert proposed(tmp_path / "a") == {"truncated": "info.TimeLimit.truncated"}


@pytest.mark.parametrize(
    "clock",
    [
        [f"{x + 1:02}/01/2024" for x in ROWS],
        [f"Jan {x + 1}, 2024" for x in ROWS],
        [f"{2000 + x}-01" for x in ROWS],
        [f"2024-01-01 {x:02}:00:00 UTC" for x in ROWS],
        1_700_000_000_000 + ROWS,
        ROWS / 10,
    ],
)
def test_a_clock_of_any_name_stops_only_a_log_that_is_newest_first(clock):
    log = long_log(Site=ROWS // 10, Wann=clock)
    back = Episodes.load(log[::-1], columns=proposed(log[::-1], columns=BY_SITE))
    assert (back.observations == Episodes.load(log, columns=BY_SITE).observations).all()


@pytest.mark.parametrize(
    ("columns", "change"),
    [
        ({"Site": ROWS // 5 % 2, "Region": ROWS // 10}, {"episode": ["Site", "Region"]}),
        ({"info_env_id": ROWS % 2}, {"episode": ["Site", "info_env_id"]}),
        ({"T": np.sin(ROWS)}, {"ignore": ["T"]}),
        ({"Terminal": ROWS // 10}, {"ignore": "Terminal"}),
        ({"discount": ROWS != 9}, {"terminated": "not discount"}),
        ({"obs_1": np.sin(ROWS)}, {"obs": ["obs_0", "obs_1"]}),
    ],
)
def test_a_mapped_log_is_not_changed_by_a_column_that_it_leaves_out(columns, change):
    log = long_log(**{"Site": ROWS // 10} | columns)
    assert proposed(log, columns=BY_SITE) == BY_SITE | change


def test_a_blank_row_is_a_gap_unless_every_episode_closes_with_one():
    blank = np.where(ROWS == 9, np.nan, 1)
    for marks in {"terminated": ENDS}, {"episode": ROWS // 5}, {}:
        with pytest.raises(DataError, match="gaps: 1,"):
            Episodes.load(long_log(action=blank, reward=blank, **marks))


def test_distinct_dates_are_sorted_across_an_end():
    log = long_log(t=pd.date_range("2024-01-01", periods=20), terminated=ENDS)
    data = Episodes.load(log.iloc[[*range(8), 9, 8, *range(10, 20)]])
    assert data.observations.ravel().tolist() == log.obs_0.tolist()


def test_columns_that_change_nothing_are_listed_and_do_not_stop(write):
    idle = {"timestamp": DAYS, "site": "xxyyyy", "row_id": range(6), "notes": "abcabc"}
    idle |= {"price": [9] * 6, "prev_action": "001010", "is_over": "010001", "speed": NOISE}
    path = write(table(episode=IDS, terminated="010001", **idle))
    assert summarize(Episodes.load(path, columns={"ignore": "speed"}))["ignored_columns"] == [*idle]


def test_every_named_part_of_an_observation_is_kept(write):
    parts = {f"obs_{x}": NOISE for x in ("price", "prev_price", "new_orders", "days_to_next_sale")}
    data = Episodes.load(write(table(obs_0=None, **parts)))
    assert [f"obs_{key}" for key in data.observation_space.names] == list(parts)


@pytest.mark.parametrize(
    ("columns", "terminated"),
    [({"terminated": "done"}, 4), ({"truncated": "done"}, 0), (PROPOSALS["done"], 1)],
)
def test_done_means_what_the_mapping_says(columns, terminated, write):
    rows = [f"1,0,1,{int(t == n - 1)}" for n in (3, 3, 1, 3) for t in range(n)]
    data = Episodes.load(write("\n".join(["obs,action,reward,done", *rows])), columns=columns)
    assert (data.terminated.sum(), data.truncated.sum()) == (terminated, 4 - terminated)


def test_rllibs_dones_at_a_common_length_are_a_time_limit(write):
    data = Episodes.load(write(table(eps_id="aaabbb", dones="001001"), "json"))
    assert (data.terminated.sum(), data.truncated.sum()) == (0, 2)


def test_each_row_may_be_an_episode(write):
    path = write(table(t=[1, 2, 2, 3, 4, 5]))
    assert Episodes.load(path, columns={"terminated": True}).terminated.all()


CLOSED = (
    "episode,obs,action,reward,terminated\na,1,2,1,0\na,2,0,2,{}\na,3,,,{}\nb,4,1,5,0\nb,5,,0,\n"
)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", [("1", ""), ("0", "1")])
def test_a_closing_row_is_the_final_observation(kind, flags, write):
    data = Episodes.load(write(CLOSED.format(*flags), kind))
    assert (data.returns.tolist(), data.actions.tolist()) == ([3, 5], [2, 0, 1])
    assert (data.final_observations.tolist(), data.has_final.all()) == ([3, 5], True)
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


def test_a_closing_line_may_lack_its_keys_and_be_all_that_marks_an_end(tmp_path):
    step = {"obs": [1.5], "action": {"grip": [1, 0]}, "reward": 2}
    files.write_lines(tmp_path / "a", [step, step, {"obs": [7]}, step, {"obs": [8]}])
    data = Episodes.load(tmp_path / "a")
    assert (data.returns.tolist(), data.final_observations.tolist()) == ([4, 2], [[7], [8]])
    assert data.action_space["grip"] == spaces.MultiDiscrete([2, 1])


def test_split_indices_and_start_flags(tmp_path):
    steps = {"acts": np.arange(7) % 2, "rews": np.ones(7), "infos": np.array([{}] * 7)}
    np.savez(tmp_path / "a", obs=np.arange(9.0), indices=[3], terminal=[True, False], **steps)
    data = Episodes.load(tmp_path / "a.npz")
    assert data.observations.ravel().tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (data.returns.tolist(), data.final_observations.tolist()) == ([3, 4], [[3], [8]])
    assert (data.terminated.argmax(), data.truncated.argmax()) == (2, 6)
    np.savez(tmp_path / "b", obs=np.arange(7.0), episode_starts=np.arange(7) % 5 == 0, **steps)
    assert Episodes.load(tmp_path / "b.npz").returns.tolist() == [5, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_gaps_are_counted_and_their_episodes_can_be_dropped(kind, write, caplog):
    path = write(
        table(episode="aabbcc", obs_0=[1, "", 3, 4, 5, 6], action=[0, 1, 1, 0, "", 1]), kind
    )
    with pytest.raises(DataError, match=r"obs_0 is empty.*gaps: 2, in 2 of 3 episodes"):
        Episodes.load(path)
    data = Episodes.load(path, columns=proposed(path))
    assert (data.returns.tolist(), data.action_space) == ([12], spaces.Discrete(2))
    assert "Those are dropped" in caplog.text


def test_episodes_that_skip_a_day_can_be_dropped(write, caplog):
    path = write(table(episode="aaabbb", t=[*DAYS[:5], "2024-01-09"]))
    assert len(Episodes.load(path)) == 2 and "--columns='{drop: skips}'" in caplog.text
    assert Episodes.load(path, columns={"drop": "skips"}).returns.tolist() == [7]


@pytest.mark.parametrize("kind", KINDS)
def test_final_observations_and_probabilities_are_kept_and_saved(kind, write, tmp_path):
    after = [3, 1, 2, 7, 9, ""]  # The first episode ends on what the second begins with.
    log = table(episode="aabbbc", next_obs_0=after, action_logp=np.log(NOISE))
    Episodes.load(write(log, kind)).save(tmp_path / "saved")
    data = Episodes.load(tmp_path / "saved")
    assert data.final_observations.tolist() == [[1], [9], [4]]
    assert data.has_final.tolist() == [True, True, False]
    np.testing.assert_allclose(data.action_probs, NOISE)


@pytest.mark.parametrize("obs", [["Stock", "Sold"], ["Stock", "Weather"]])
def test_files_and_data_frames_are_aligned_by_name(obs, write, tmp_path):
    frame = write(DEPOT, "frame")
    for name, rows, order in ("1", frame[:2], obs), ("2", frame[2:], obs[::-1]):
        Episodes.from_arrays(rows[order], rows.Order, rows.Margin).save(tmp_path / name)
    parts, whole = (
        Episodes.load(tmp_path),
        Episodes.from_arrays(frame[obs], frame.Order, frame.Margin),
    )
    np.testing.assert_equal(parts.observations, whole.observations)
    assert [parts.action_space.names[i] for i in parts.actions] == frame.Order.tolist()
    Episodes.from_arrays(frame[["Stock", "Chance"]], frame.Order, frame.Margin).save(tmp_path / "3")
    with pytest.raises(DataError, match=r"Chance|states the spaces|has the parts"):
        Episodes.load(tmp_path)


def test_the_next_file_needs_no_mapping_and_keeps_the_numbers_of_categories(write):
    first = Episodes.load(write(DEPOT), columns=COLUMNS)
    log = {"columns": first.columns, "inferred_actions": True}
    task = Task(first.observation_space, first.action_space, log=log)
    task = Task.from_json(json.loads(json.dumps(task.to_json())))
    more = "Order,Margin,Chance,sold,Stock,Site,Date\nsmall,1,1,2,30,Rome,2024-02-01\n"
    for columns in {}, {"obs": ["sold", "Stock"]}:
        data = training_data.read(write(more), task, columns)
        assert (data.observations.tolist(), data.actions.tolist()) == ([[30, 2]], [2])
    renamed = training_data.read(
        write(more.replace("Stock", "Lager")), task, {"obs": ["Lager", "sold"]}
    )
    assert renamed.observations.tolist() == [[30, 2]]
    with pytest.raises(DataError, match="no column 'Stock'"):
        training_data.read(write(more.replace("Stock", "Lager")), task, {})
    with pytest.raises(DataError, match="'huge', which is not among its categories"):
        training_data.read(write(more.replace("small", "huge")), task, {})
