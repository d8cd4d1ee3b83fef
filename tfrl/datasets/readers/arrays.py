"""Named arrays: data frames, HDF5 and `.npz` as other libraries write them, and tfrl's `.npz`."""

import functools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfrl.base import files
from tfrl.base.errors import DataError, check_version, import_extra
from tfrl.datasets import columns, fitting, limits, mapping
from tfrl.datasets.columns import Chunk, Roles, Tree, rows_from
from tfrl.datasets.table import Table
from tfrl.specs.spaces import Layout, from_json, to_json

FORMAT_VERSION = 1  # Of the files that `Episodes.save` writes.
_HEADER = "tfrl"
_SPACES = {"obs": "observation_space", "action": "action_space"}
_CHUNK_BYTES = 1 << 19


def read_frame(frame: Any, table: Table) -> None:
    index = getattr(frame, "index", None)
    if index is not None and (any(index.names) or index.dtype.kind == "M"):
        frame = frame.reset_index(drop=set(index.names) <= set(frame.columns))
    by_name = {str(name): name for name in frame.columns}
    roles = mapping.resolve(map(str, frame.columns), table.given, "the data frame")
    table.add(Chunk(roles, lambda name: frame[by_name[name]], rows_from("the data frame", 0)))


def read_hdf5(name: str, stream: IO[bytes], given: Any, budget: limits.Budget) -> Iterator[Chunk]:
    with import_extra("h5py", "data").File(stream, "r") as file:
        check_hdf5(name, file, budget)
        if "num_episodes" in file and "observations" not in file:
            yield from _d3rlpy_episodes(name, file)
            return
        if "episode_0" in file:
            raise DataError(f"{name} is part of a Minari data set, and needs its metadata.json.")
        yield from _table(name, _spread(_group(file), given), given)


def _spread(group: dict[str, Tree], given: Any, prefix: str = "") -> dict[str, Tree]:
    """A group that has no role stands for its members, with names such as `infos/goal`."""
    found: dict[str, Tree] = {}
    for key, item in group.items():
        has_role = mapping.role_of((prefix + key).removeprefix("next_"), given)
        opens = isinstance(item, dict) and not has_role
        found |= _spread(item, given, f"{prefix}{key}/") if opens else {prefix + key: item}
    return found


def check_hdf5(name: str, file: Any, budget: limits.Budget) -> None:
    """Refuses a file that expands too far, or that takes its data from other files."""
    h5py = import_extra("h5py", "data")

    def problem(key: bytes) -> str | None:
        if file.id.links.get_info(key).type == h5py.h5l.TYPE_EXTERNAL:
            return key.decode()
        item = h5py.h5o.open(file.id, key)
        if isinstance(item, h5py.h5d.DatasetID):
            layout = item.get_create_plist()
            if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
                return key.decode()
            budget.spend(math.prod(item.shape or ()) * item.dtype.itemsize)
        return None

    cache = file.id.get_mdc_config()  # It would grow by several kilobytes with each array.
    cache.set_initial_size, cache.initial_size = True, 1 << 17
    cache.min_size = cache.max_size = cache.initial_size
    file.id.set_mdc_config(cache)
    keys: list[bytes] = []
    file.id.links.visit(keys.append)
    for key in filter(None, map(problem, keys)):
        raise DataError(f"{name} takes {key!r} from another file. Copy the data into it.")


def _group(item: Any, depth: int = 0) -> Tree:
    if depth > limits.MAX_DEPTH:
        raise ValueError(f"its groups are nested more than {limits.MAX_DEPTH} deep")
    return item if hasattr(item, "dtype") else {key: _group(item[key], depth + 1) for key in item}


def _as_marked(actions: np.ndarray, is_discrete: bool | None = None) -> np.ndarray:
    """d3rlpy stores the index of a discrete action in a column, often as a float.

    Its version 2 leaves no mark, and takes whole numbers for indices.
    """
    if is_discrete is False:
        return actions.reshape(len(actions), -1).astype(float) if actions.ndim == 1 else actions
    whole = (actions == actions.round()).all() and ((actions >= 0) & (actions < 2**31)).all()
    if whole and actions.size == len(actions):
        return actions.astype(np.int64)
    return actions.reshape(-1) if is_discrete else actions


def _d3rlpy_episodes(name: str, file: Any) -> Iterator[Chunk]:
    """From version 2, d3rlpy writes the arrays of each episode apart."""
    for index in range(int(file["num_episodes"][()])):
        if f"observations_{index}" in file:
            obs = file[f"observations_{index}"][()]
        else:
            obs = (file[f"observations_{index}_0"][()],)
            while (key := f"observations_{index}_{len(obs)}") in file:
                obs += (file[key][()],)
        actions, rewards = (file[f"{key}_{index}"][()] for key in ("actions", "rewards"))
        actions = _as_marked(actions)  # One fraction in any episode makes all floats again.
        terminated = bool(file[f"terminated_{index}"][()])
        yield episode_chunk(f"{name}, episode {index}", obs, actions, rewards, terminated)


def episode_chunk(
    place: str, obs: Tree, actions: Tree, rewards: Any, terminated: bool, *more: Any, **extra: Any
) -> Chunk:
    """One finished episode."""
    last = np.arange(len(rewards)) == len(rewards) - 1
    values = {"obs": obs, "action": actions, "reward": rewards, **extra}
    values["terminated" if terminated else "truncated"] = last
    return columns.own_chunk(values, rows_from(place, 0), *more)


class _NpyStream:
    """An array in a zip file, read from start to end a slice at a time."""

    def __init__(self, archive: zipfile.ZipFile, title: str) -> None:
        self.stream, self._name = archive.open(f"{title}.npy"), f"{archive.filename}: {title}"
        version = np.lib.format.read_magic(self.stream)
        read_header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
        self.shape, fortran, self.dtype = read_header(self.stream)
        self.whole, size = None, math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            return
        if self.stream.tell() + size != archive.getinfo(f"{title}.npy").file_size:
            raise ValueError(f"{title} is not of the size that its header states")
        self.whole = self._read(self.shape[::-1]).T if fortran or not self.shape else None

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise DataError(
                f"{self._name} holds pickled objects, which tfrl never opens since they can run "
                "code. Save it as one array of numbers or text, with a row for each step."
            )
        data = self.stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self.whole is not None:
            return self.whole[rows]
        return self._read(self.shape if rows == () else (rows.stop - rows.start, *self.shape[1:]))


def read_npz(name: str, archive: zipfile.ZipFile, given: Any) -> Iterator[Chunk]:
    titles = [member.removesuffix(".npy") for member in archive.namelist()]
    found = {title: _NpyStream(archive, title) for title in titles}
    yield from _read_saved(name, found) if _HEADER in found else _table(name, found, given)


def _table(name: str, found: dict[str, Tree], given: Any) -> Iterator[Chunk]:
    roles = mapping.resolve(found, given, name)
    steps = {"reward": found[roles.sources["reward"]]}
    size, sources = columns.count_rows(steps, rows_from(name, 0)), roles.sources
    if "discrete_action" in found and isinstance(title := sources["action"], str):
        found[title] = _as_marked(found[title][()], bool(found["discrete_action"][()]))
    for title in found.keys() & {"indices", "episode_ends", "episode_lengths", "traj_lengths"}:
        if found[title].shape != (size,) and not sources.keys() & {"episode", "start"}:
            _split_episodes(name, title, found, sources, size)
    watched = [x for x in roles.watched if getattr(found[x], "shape", ())[:1] == (size,)]
    roles = roles._replace(watched=[x for x in watched if x not in mapping.listed(sources)])
    yield from _slices(name, roles, found)


def _split_episodes(name: str, title: str, found: Any, sources: Any, size: int) -> None:
    """For a file that lists where episodes end. Flags may then have a row for each episode, and
    observations one more for each, as the `imitation` package writes them."""
    marks = found[title][()].astype(int)
    marks = np.cumsum(marks) if title.endswith("lengths") else marks
    if (np.diff(marks) <= 0).any() or ((marks < 0) | (marks > size)).any():
        raise DataError(f"{name}: {title} must rise, and stay within the {size} steps.")
    ends = np.union1d(marks[marks > 0], size)
    found[title] = np.isin(np.arange(1, size + 1), ends)
    sources["truncated"] = [*mapping.listed(sources.get("truncated")), title]
    episode = np.cumsum(found[title]) - found[title]
    for key in mapping.listed(
        {role: sources.get(role) for role in ("terminated", "truncated", "done")}
    ):
        if found[key].shape == ends.shape != (size,):
            found[key] = found[key][()].astype(bool)[episode] & found[title]
    for key in mapping.listed(sources["obs"]):
        if columns.count_rows({key: found[key]}, rows_from(name, 0)) == size + len(ends):
            obs, rows = columns.take(found[key], ()), np.arange(size) + episode
            found[key], found[f"after {key}"] = columns.take(obs, rows), columns.take(obs, rows + 1)
            sources.setdefault("next_obs", {})[key] = f"after {key}"


def _slices(
    name: str, roles: Roles, found: dict[str, Tree], declared: Any = (None, None)
) -> Iterator[Chunk]:
    used = {title: found[title] for title in mapping.listed(roles.sources)}
    size = columns.count_rows(used, rows_from(name, 0))
    row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in columns.leaves(used))
    step = max(1, _CHUNK_BYTES // max(1, row_bytes))
    for first in range(0, size, step):
        rows = slice(first, min(size, first + step))
        get = functools.partial(lambda rows, title: columns.take(found[title], rows), rows)
        yield Chunk(roles, get, rows_from(name, first), declared)


def _read_saved(name: str, found: dict[str, Any]) -> Iterator[Chunk]:
    header = json.loads(str(found[_HEADER].whole))
    check_version(header["format_version"], FORMAT_VERSION, name, DataError)
    obs, action = (Layout(from_json(header[key]), root) for root, key in _SPACES.items())
    own = {key: found[key] for key in ("terminated", "truncated", "cut")} | {
        "reward": found["rewards"]
    }
    own |= {"action_prob": found["probs"]} if "probs" in found else {}
    own |= {x.root: x.nest([found[field.name] for field in x.fields]) for x in (obs, action)}
    followed, finals = np.zeros(0, int), None
    if "final_rows" in found:
        followed = found["final_rows"][()]
        finals = obs.nest([found[f"final_{field.name}"][()] for field in obs.fields])
    # Inferring again gives the same space for one file, and one that covers all for several.
    stated, first = (obs.space, None if header.get("inferred") else action.space), 0
    for chunk in _slices(name, Roles({role: role for role in own}), own):
        values = {role: chunk.get(role) for role in own}
        values |= {x.root: fitting.with_names(values[x.root], x.space) for x in (obs, action)}
        here = np.flatnonzero((first <= followed) & (followed < first + len(values["reward"])))
        after = fitting.with_names(columns.take(finals, here), obs.space) if len(here) else None
        yield columns.own_chunk(values, chunk.where, stated, (followed[here] - first, after))
        first += len(values["reward"])


def write_saved(path: str, data: Any) -> None:
    """Writes the whole file of some `Episodes`, or nothing."""
    layouts = [Layout(getattr(data, key), root) for root, key in _SPACES.items()]
    header = {"format_version": FORMAT_VERSION, "inferred": data.inferred}
    header |= {_SPACES[layout.root]: to_json(layout.space) for layout in layouts}
    named = {key: getattr(data, key) for key in ("rewards", "terminated", "truncated")}
    named["cut"] = np.isin(np.arange(1, data.steps + 1), data.ends[~data.finished])
    named |= {} if data.action_probs is None else {"probs": data.action_probs}
    named |= {"final_rows": data.ends[data.has_final] - 1, _HEADER: np.array(json.dumps(header))}
    finals = columns.take(data.final_observations, data.has_final)
    for prefix, layout, tree in zip(
        ("", "", "final_"),
        (*layouts, layouts[0]),
        (data.observations, data.actions, finals),
        strict=True,
    ):
        for field in layout.fields:
            array = layout.pick(tree, field.path)
            named[prefix + field.name] = array.astype(bool) if field.is_binary else array
    target = Path(path).expanduser().absolute()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as file:
            np.savez(file, **named)
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}.") from None
