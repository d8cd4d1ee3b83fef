import csv
import gzip
import json
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path

import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import files
from tests.data.files import STEPS, WRITERS, assert_is_steps
from tfrl import DataError, Error
from tfrl.datasets import limits
from tfrl.datasets.columns import map_leaves
from tfrl.datasets.episodes import Episodes
from tfrl.datasets.fitting import bound_actions
from tfrl.datasets.readers import minari_sets
from tfrl.datasets.summary import summarize
from tfrl.specs.spaces import Layout

CSV = files.csv_text(STEPS)
JSON = "".join(json.dumps(row) + "\n" for row in files.rows(STEPS))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"  # No extension: the content decides.


def real(name):
    if "TFRL_TEST_DATA" not in os.environ:
        pytest.skip("TFRL_TEST_DATA is not set")
    return Path(os.environ["TFRL_TEST_DATA"], name)


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "returns"),
    [
        ("rllib_json/cartpole_small.json", 3, 102, (34, 20, 56)),
        ("rllib_json/cartpole_small_rows.jsonl", 3, 102, (34, 20, 56)),
        ("rllib_json/cartpole_large.json", 21, 4137, (197, 137, 200)),
        ("rllib_parquet/cartpole-v1_large", 21, 4137, (197, 137, 200)),
        ("rllib_json/pendulum_expert_sac_50eps.zip", 50, 10000, (-174.734, -359.19, -1.34)),
        ("rllib_json/pendulum_large.json", 30, 6000, (-209.729, -515.47, -0.47)),
        ("rllib_json/pendulum_small.json", 0, 40, (None, None, None)),
        ("minari/D4RL/door/human-v2", 25, 6729, (802.813, 234.87, 1504.95)),
        ("d3rlpy/pendulum_v1.1.0.h5", 500, 99500, (-180.481, -1778.23, -0.70)),
    ],
)
def test_real_files_have_their_published_counts(name, episodes, steps, returns):
    facts = summarize(Episodes.load(real(name)))
    assert (facts["episodes"], facts["steps"]) == (episodes, steps)
    assert facts["unfinished_steps"] == (0 if episodes else steps)
    found = facts["return_mean"], facts["return_min"], facts["return_max"]
    assert found == pytest.approx(returns, abs=0.006)


def test_the_real_normalized_actions_scale_to_their_space():
    stored = Episodes.load(real("rllib_json/pendulum_expert_sac_50eps.zip")).actions
    layout = Layout(spaces.Box(-2, 2, (1,)), "action")
    scaled = bound_actions(stored, layout, "a", normalized=True, clip=False)
    np.testing.assert_allclose(scaled, 2 * stored, atol=1e-6)


def test_the_arrow_packing_of_2019_is_refused_by_name():
    with pytest.raises(DataError, match=r"packed\.json, line 1.*pyarrow\.serialize"):
        Episodes.load(real("rllib_json/cartpole_2019_arrow_packed.json"))


@pytest.mark.parametrize("kind", WRITERS)
def test_episodes_of_one_two_and_three_steps_read_back(kind, path):
    WRITERS[kind](path, STEPS)
    episodes = Episodes.load(path)
    assert_is_steps(episodes)
    assert episodes.returns.tolist() == [1.5, 1, 1255.75]
    assert episodes.action_space == spaces.Discrete(3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.sampled_from(sorted(WRITERS)))
def test_any_episodes_read_back_across_chunks(tmp_path_factory, lengths, kind):
    rng, size = np.random.default_rng(lengths), sum(lengths)
    last = np.isin(np.arange(size), np.cumsum(lengths) - 1)
    terminated = last & (rng.random(size) < 0.5)
    steps = {
        "obs": rng.normal(size=(size, 2)).astype(np.float32),
        "actions": rng.integers(3, size=size),
        "rewards": rng.normal(size=size).astype(np.float32),
        "terminateds": terminated,
        "truncateds": last & ~terminated,
        "eps_id": np.repeat(rng.permutation(len(lengths)), lengths),
    }
    path = tmp_path_factory.mktemp("any") / "log"
    WRITERS[kind](path, steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "CHUNK_ROWS", 3)
        patch.setattr("tfrl.datasets.readers.arrays._CHUNK_BYTES", 64)
        assert_is_steps(Episodes.load(path), steps)


def test_a_folder_a_glob_and_a_list_agree(tmp_path):
    folder = tmp_path / "logs [1]"
    folder.mkdir()
    (folder / "README.md").write_text("Not data.")
    rows = files.rows(STEPS)
    files.write_lines(folder / "a2.json", rows[:4])
    files.write_lines(folder / "a10.json", rows[4:])
    for source in folder, tmp_path / "*" / "a*.json", [folder / "a2.json", folder / "a10.json"]:
        assert_is_steps(Episodes.load(source))
    with pytest.raises(DataError, match="No file or folder matches"):
        Episodes.load(tmp_path / "*.csv")


def european(text):
    return text.replace(",", ";").replace(".", ",").replace("1250,5", "1.250,5")


def quoted(text):
    return re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]}"', text)


SAME = {
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16": CSV.encode("utf-16"),
    "title": ("Caf\xe9 log\n\n" + CSV).encode("cp1252"),
    "fence": f"```csv\n{CSV}```\n",
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", ", "),
    "quoted": quoted(CSV).replace("1250.5", "1,250.5"),
    "european": "sep=;\n" + european(CSV),
    "minus": CSV.replace("-0.75", "\N{MINUS SIGN}0.75"),
    "case": CSV.upper().replace("OBS_", "Obs "),
    "empty": CSV.replace("\n", ",\n") + ",,,,,,,\n \n",
    "reversed": "\n".join(",".join(line.split(",")[::-1]) for line in CSV.splitlines()),
    "joined": CSV.replace("\n9", "\n" + CSV.splitlines()[0] + "\n9", 1),
    "lists": re.sub(r"\n(\d),(.*?),(.*?),", r'\n\1,"[\2, \3]",', CSV).replace("_0,obs_1", ""),
    "printed": re.sub(r"\n(\d),(.*?),(.*?),", r"\n\1,[ \2  \3],", CSV).replace("_0,obs_1", ""),
    "json comment": "// log\n" + JSON.replace("\n", "\r\n\r\n"),
    "json text": re.sub(r"-?\d[\d.]*", r'"\g<0>"', JSON),
    "json array": json.dumps(files.rows(STEPS)),
    "json one policy": json.dumps(
        {"policy_batches": {"default_policy": {k: v.tolist() for k, v in STEPS.items()}}}
    ),
}


@pytest.mark.parametrize("variant", SAME)
def test_text_as_people_save_it_reads_the_same(variant, path):
    text = SAME[variant]
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    assert_is_steps(Episodes.load(path))


def write_cells(path, cells):
    with path.open("w") as file:
        rows = [[cell, 0, 1] for cell in cells]
        csv.writer(file).writerows([["obs", "action", "reward"], *rows])


GRID = np.arange(60).reshape(2, 30) * 1e5 - 0.5


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("(0.5, -0.25)", [0.5, -0.25]),
        ("(0.5,-0.25)", [0.5, -0.25]),
        ("(1,2)", [1, 2]),
        ("(0.5,)", [0.5]),
        ("(14, 10, False)", [14, 10, 0]),
        ("[ True False]", [1, 0]),
        ("[+1.e-01 -2.e+00]", [0.1, -2]),
        ("np.float32(-0.5)", [-0.5]),
        ("[np.float64(0.5), np.int64(2), np.True_]", [0.5, 2, 1]),
        (repr(np.float32([0.5, -1])), [0.5, -1]),
        (repr(GRID), GRID),
        (str(GRID), GRID),
        ("tensor([0.5, 1.], device='cuda:0', grad_fn=<AddBackward0>)", [0.5, 1]),
        ("tf.Tensor([0.5 1. ], shape=(2,), dtype=float32)", [0.5, 1]),
        ("<tf.Tensor: shape=(1,), dtype=float32, numpy=array([0.5], dtype=float32)>", [0.5]),
        (str({"a": np.ones(2), "b": 0.5}), {"a": [1, 1], "b": 0.5}),
        (str(OrderedDict(a=np.ones(2))), {"a": [1, 1]}),
        (str((np.ones(2), 0.5)), ([1, 1], 0.5)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cells_are_read_as_they_were_printed(cell, value, path):
    write_cells(path, [cell])
    found = map_leaves(lambda rows: rows[0].tolist(), Episodes.load(path).observations)
    np.testing.assert_equal(found, map_leaves(lambda x: np.float32(x).tolist(), value))


def test_printed_cells_are_read_in_other_formats_too(path):
    pq.write_table(pa.table({"obs": ["(0.5, 2)"], "action": [0], "reward": [1]}), path)
    assert Episodes.load(path).observations.tolist() == [[0.5, 2]]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.zeros(2000)), "shortened"),
        ("array([nan, 1.])", "finite numbers"),
        ("(1, 2", "not a whole list"),
        ("[1 - 2]", "not a whole list"),
        ("array(exit(1))", "not a whole list"),
        ("[" * 5000, "not a whole list"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_printed_cell_is_refused(cell, message, path):
    write_cells(path, [cell])
    with pytest.raises(DataError, match=f"line 2.*{message}"):
        Episodes.load(path)


@pytest.mark.parametrize(
    ("kind", "actions", "mark", "space"),
    [
        ("d3rlpy-2", [0, 2, 1, 1, 0, 2], None, spaces.Discrete(3)),
        ("d3rlpy-2", [0, 2, 1, 1, 0.5, 2], None, spaces.Box(0, 2)),
        ("d3rlpy-2", [-1, 1, 1, 1, -1, 1], None, spaces.Box(-1, 1)),
        ("npz", [[0], [2], [1], [1], [0], [2]], True, spaces.Discrete(3)),
        ("d4rl", [0, 2, 1, 1, 0, 2], False, spaces.Box(0, 2)),
    ],
)
def test_d3rlpys_whole_floats_are_discrete_unless_marked(kind, actions, mark, space, path):
    WRITERS[kind](path, STEPS | {"actions": np.float32(actions), "discrete_action": mark})
    episodes = Episodes.load(path)
    assert episodes.action_space == space
    assert episodes.actions.ravel().tolist() == np.ravel(actions).tolist()
    assert Episodes.load(path, action_space=spaces.Box(-2, 2)).actions.shape == (6, 1)


@pytest.mark.parametrize("kind", ["minari", "json", "parquet", "hdf5", "csv", "csv-dicts"])
def test_a_key_of_text_is_a_category_or_is_ignored(kind, path):
    obs = {"x": np.float32([[0.5], [1], [2]]), "mission": ["go on, 1.5"] * 3}
    rows = [{"x": x.tolist(), "mission": "go on, 1.5"} for x in obs["x"][:2]]
    steps = {"obs": rows, "actions": [0, 1], "rewards": [1.0, 2.0]}
    if kind == "minari":
        space = spaces.Dict(x=spaces.Box(-9, 9), mission=spaces.Text(20))
        episode = minari_sets.Recording(obs, np.array([0, 1]), np.ones(2), True)
        minari_sets.write(path, [episode], space, spaces.Discrete(2))
    elif kind == "json":
        files.write_lines(path, [steps])
    elif kind == "parquet":
        pq.write_table(pa.table(steps), path)
    elif kind == "hdf5":
        del steps["obs"]
        files.hdf5(path, steps | {f"obs/{key}": value[:2] for key, value in obs.items()})
    elif kind == "csv":
        path.write_text("obs_x_0;obs_Mission;action;reward\n0,5;go on.;0;1\n1;stop;1;1\n")
    else:
        write_cells(path, rows)
    if kind == "minari":
        with pytest.raises(DataError, match=r"mission.*ignore_keys"):
            Episodes.load(path)
    else:
        assert Episodes.load(path).observation_space["mission"].names[0].startswith("go on")
    episodes = Episodes.load(path, ignore_keys=["mission"])
    assert list(episodes.observation_space) == ["x"]
    assert episodes.observations["x"].tolist() == [[0.5], [1]]


def test_bytes_of_another_encoding_are_refused_only_where_they_matter(path):
    path.write_bytes("obs,action,reward,Gr\xf6\xdfe\n1,0,1,3\n".encode("cp1252"))
    assert Episodes.load(path).steps == 1
    text = "obs,action,reward,notes\n1,0,1,\n2,1,1,\u0441\u0431\u043e\u0439\n"
    path.write_bytes(text.encode("cp1251"))
    assert Episodes.load(path).rewards.tolist() == [1, 1]
    with pytest.raises(DataError, match=r"line 3: notes .* Save the file as UTF-8"):
        Episodes.load(path, columns={"obs": "notes"})
    path.write_bytes("obs,action,reward\n1,0,1\nGr\xf6\xdfe\n".encode("cp1252"))
    with pytest.raises(DataError, match="line 3 has 1 cells"):
        Episodes.load(path)


def test_a_cell_may_be_longer_than_a_block_and_span_lines(path, monkeypatch):
    monkeypatch.setattr("tfrl.datasets.readers.csv_rows._BLOCK", 64)
    vector = np.arange(40_000) + 0.5
    write_cells(path, [str(vector.tolist()).replace(", 7", ",\n7")] * 3)
    np.testing.assert_array_equal(Episodes.load(path).observations[[0, -1]], [vector] * 2)


def test_a_late_line_of_a_long_file_keeps_its_number(path, monkeypatch):
    monkeypatch.setattr("tfrl.datasets.readers.csv_rows._BLOCK", 64)
    rows = "1;0;1;0\n" * 100 + "\n \n;;;\n" + "0,5;0;1;1\n" * 50
    path.write_text("Title\nobs;action;reward;terminated\n" + rows)
    assert Episodes.load(path).observations.sum() == 125
    path.write_text(path.read_text() + "1;0;;1\n")
    with pytest.raises(DataError, match="line 156: reward is empty"):
        Episodes.load(path)


def test_a_row_of_units_is_skipped_aloud(path, caplog):
    path.write_text(CSV.replace("\n", "\n,m,m/s2,,points,,\n", 1))
    assert_is_steps(Episodes.load(path))
    assert "line 2 has no numbers" in caplog.text


@pytest.mark.parametrize("cell", ["nan", "", "N/A", "-inf", "NULL", "#N/A", "-", "[nan nan]"])
def test_a_first_row_of_gaps_is_not_taken_for_units(cell, path):
    path.write_text(f"episode,obs,action,reward\n0,{cell},{cell},{cell}\n0,1,1,1\n")
    with pytest.raises(DataError, match="line 2"):
        Episodes.load(path)


def test_a_first_row_of_words_is_a_step(path):
    path.write_text("obs,action,reward\nyes,true,no\nno,false,yes\n")
    assert Episodes.load(path).rewards.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("-2.0", "NaN"), "line 3: reward is empty, NaN"),
        (CSV.replace("-2.0", "1e39"), "line 3: reward is .* too large"),
        (CSV.replace("-2.0", ""), "line 3: reward is empty"),
        (CSV.replace("-2.0", "#DIV/0!"), "line 3: reward is empty"),
        (CSV.replace("-2.0", "(2.0)"), r"line 3: reward is '\(2.0\)', not a plain number"),
        (CSV.replace("-0.5", "about 1"), "line 3: obs_0 is 'about 1', not a plain number"),
        ("obs,action,reward\n$5,0,1\n$7,0,1\n", "line 2: obs is '.5', not a plain number"),
        ("obs,action,reward\n1,0,high\n", "line 2: reward is 'high', not a number"),
        ("obs,action,reward\nSun,0,1\nsun,0,1\n", "line 3: obs is 'sun', but is 'Sun' elsewhere"),
        ("t,obs,action,reward\n01/02/2024,1,0,1\n", "line 2: t .* %d/%m/%Y or %m/%d/%Y"),
        ("t,obs,action,reward\n1/31/2024,1,0,1\n", 'time_format: "%m/%d/%Y"'),
        (CSV + "Total,1,1,6,1258.25,,\n", "row of totals"),
        (CSV.replace("episode", "reward"), "two columns called 'reward'"),
        (CSV[:-14], "line 7 has 5 cells"),
        (CSV.replace("True", "2", 1), "line 2: terminated is 2"),
        (CSV.replace("\n7", "\n"), "line 2: episode .* id is missing"),
        (CSV.replace("reward", "score"), "line 1 has no column for reward.*'score'"),
        (CSV.replace("obs_1", "obs_2"), "not clear how .'obs_0', 'obs_2'"),
        (CSV.replace("episode", "Reward"), "'reward' would not be used"),
        ("obs;action;reward\n1;0;1,250\n", "line 2.*decimals or thousands"),
        ("obs;action;reward\n0,5;0;1.5\n", "line 2.*one decimal mark"),
        (CSV.splitlines()[0], "no steps"),
        ("", "is empty"),
        (JSON[:-20], "line 6 is not valid JSON.*cut off"),
        (JSON.replace("-2.0", "NaN"), "line 2: rewards is empty, NaN"),
        (JSON.replace("-2.0", "null"), "line 2: rewards is empty"),
        (JSON.replace("}\n", ",}\n"), "line 1 is not valid JSON.*trailing comma"),
        (JSON.replace("[0.0, 0.25]", "[0.0]"), r"line 3: obs is \[0.0\], but must be shaped"),
        ('{"obs": [[1], [2]], "actions": [0], "rewards": [1, 1]}', "line 1, row 1.*unequal"),
        ('{"policy_batches": {"a": {}, "b": {}}}', "2 policies"),
        ("[" * 100_000, "nested too deeply"),
        ('{"actions":0,"rewards":1,"obs":' + '{"a":' * 40 + "1" + "}" * 41, "more than 16 deep"),
        ("\0\1\2", "no format that tfrl reads"),
    ],
    ids=lambda value: value[-25:],
)
def test_bad_text_is_refused_with_its_place(text, message, path):
    path.write_text(text)
    with pytest.raises(DataError, match=message) as caught:
        Episodes.load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("kind", ["d4rl", "npz", "json-packed", "parquet", "minari"])
def test_nan_in_a_binary_format_is_refused_with_its_row(kind, path):
    obs = STEPS["obs"].copy()
    obs[1, 1] = np.nan
    WRITERS[kind](path, STEPS | {"obs": obs})
    with pytest.raises(DataError, match=r"log.*(row 1|episode 1, row 0): obs\w* is empty, NaN"):
        Episodes.load(path)


@pytest.mark.parametrize("kind", ["d4rl", "npz"])
def test_unequal_arrays_are_refused(kind, path):
    WRITERS[kind](path, STEPS | {"rewards": STEPS["rewards"][:5]})
    with pytest.raises(DataError, match="log, row 5: the columns have unequal lengths"):
        Episodes.load(path)


def one_file(path):
    return max(path.rglob("*.[ph]*"), key=lambda x: x.stat().st_size) if path.is_dir() else path


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_off_file_is_refused(kind, path):
    WRITERS[kind](path, STEPS)
    file = one_file(path)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(DataError, match=r"log.*cut off"):
        Episodes.load(path)


def packed_obs(path, text):
    files.write_lines(path, [{key: x.tolist() for key, x in STEPS.items()} | {"obs": text}])


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("form", [np.array, np.asfortranarray, lambda x: x.astype(">f8")])
def test_packed_arrays_of_every_protocol_are_decoded(protocol, form, path):
    packed_obs(path, files.pack(form(STEPS["obs"]), protocol))
    assert_is_steps(Episodes.load(path))


def test_a_packed_array_with_its_axes_in_another_order_is_decoded(path):
    obs = np.arange(72.0).reshape(3, 6, 4).transpose(1, 0, 2)
    packed_obs(path, files.pack(obs))
    np.testing.assert_array_equal(Episodes.load(path).observations, obs)


@pytest.mark.parametrize(
    "name",
    [
        b"numpy.core.numeric\n_frombuffer",
        b"ray.cloudpickle.cloudpickle_fast\n_numpy_frombuffer",
        b"ray.cloudpickle.cloudpickle\n_numpy_frombuffer",
    ],
)
def test_packed_arrays_of_other_versions_are_decoded(name, path):
    arguments = pickle.dumps((STEPS["obs"].tobytes(), np.dtype("f4"), (6, 2), "C"), 3)[2:-1]
    packed_obs(path, files.pack(b"\x80\x03c" + name + b"\n" + arguments + b"R."))
    assert_is_steps(Episodes.load(path))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_ever_run(path, tmp_path):
    trap = MakesFolder(tmp_path / "ran")
    for value in trap, np.array([trap]), [1, 2], {"a": 1}, "text", np.array(["a"]):
        packed_obs(path, files.pack(value))
        with pytest.raises(DataError, match=r"line 1.*not an array"):
            Episodes.load(path)
    files.npz(path, STEPS | {"obs": np.array([trap] * 6)})
    with pytest.raises(DataError, match="pickled objects"):
        Episodes.load(path)
    path.write_bytes(pickle.dumps(trap))
    with pytest.raises(DataError, match="is a pickle"):
        Episodes.load(path)
    assert not (tmp_path / "ran").exists()


def test_minari_is_not_left_to_make_the_environment_that_a_file_names(path):
    files.minari(path, STEPS)
    metadata = json.loads((path / "data/metadata.json").read_text())
    del metadata["action_space"]
    (path / "data/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(DataError, match="states no spaces"):
        Episodes.load(path)


def test_hdf5_does_not_reach_into_other_files(path, tmp_path):
    files.hdf5(tmp_path / "other", {"x": STEPS["obs"]})
    link = h5py.ExternalLink(str(tmp_path / "other"), "x")
    files.hdf5(path, files.d4rl(STEPS) | {"observations": link})
    with pytest.raises(DataError, match="'observations' from another file"):
        Episodes.load(path)


@pytest.mark.parametrize("kind", ["zip", "gzip", "packed", "hdf5", "parquet"])
def test_a_file_that_expands_past_the_limit_is_refused(kind, path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1 << 20)
    monkeypatch.setattr(limits, "MAX_EXPANSION", 50)
    zeros = np.zeros(1 << 19)
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.json", b"\n" * zeros.nbytes)
    elif kind == "gzip":
        path.write_bytes(gzip.compress(b"\n" * zeros.nbytes))
    elif kind == "packed":
        packed_obs(path, files.pack(zeros))
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            file.create_dataset("observations", (1 << 40, 4), "f4", chunks=True)
    else:
        pq.write_table(pa.table(dict.fromkeys(["obs", "actions", "rewards"], zeros)), path)
    with pytest.raises(DataError, match="log expands to more than"):
        Episodes.load(path)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_BYTES", "takes more"), ("MAX_LINE", "longer")]
)
def test_data_past_a_limit_of_size_is_refused(limit, message, path, monkeypatch):
    monkeypatch.setattr(limits, limit, 50)
    path.write_text(JSON)
    with pytest.raises(DataError, match=message):
        Episodes.load(path)


def test_minari_opens_what_tfrl_writes_and_tfrl_finds_it_by_id(tmp_path, monkeypatch):
    image = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    obs = {"image": image, "pair": (np.array([0, 1, 1]), np.ones((3, 2), np.float32))}
    pair = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), pair=pair)
    episode = minari_sets.Recording(obs, np.array([1, 0]), np.array([1.0, 2.0]), False, seed=4)
    minari_sets.write(tmp_path / "demo-v0", [episode] * 2, space, spaces.Discrete(2))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    theirs, ours = minari.load_dataset("demo-v0"), Episodes.load("demo-v0")

    assert (theirs.spec.total_episodes, theirs.spec.total_steps) == (2, 4)
    np.testing.assert_array_equal(theirs[1].observations["image"], image)
    assert theirs[1].truncations.tolist() == [False, True]
    assert ours.observation_space == space
    np.testing.assert_array_equal(ours.observations["image"][2:], image[:2])
    with pytest.raises(Error, match="is in use"):
        minari_sets.write(tmp_path / "demo-v0", [episode], space, spaces.Discrete(2))


@pytest.mark.parametrize(("at", "new"), [(46, b"x"), (32, b"\xff")], ids=["name", "length"])
def test_damage_to_a_zips_index_does_not_drop_a_column_unseen(at, new, path):
    files.npz(path, STEPS)
    data = path.read_bytes()
    at += data.rindex(b"terminals.npy") - 46  # Where its entry begins.
    path.write_bytes(data[:at] + new + data[at + 1 :])
    with pytest.raises(DataError, match="damaged"):
        Episodes.load(path)
