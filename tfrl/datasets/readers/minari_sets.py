"""Minari data sets, read and written through Minari's own library."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfrl.base.errors import ConfigError, DataError, import_extra
from tfrl.datasets import columns, limits
from tfrl.datasets.columns import Chunk, Tree
from tfrl.datasets.readers import arrays

_METADATA = "metadata.json"


class Recording(NamedTuple):
    """One finished episode."""

    observations: Tree  # [steps + 1, ...]: the last is the one that it ended on.
    actions: Tree  # [steps, ...]
    rewards: np.ndarray  # [steps]
    terminated: bool
    seed: int | None = None
    action_probs: Any = None  # [steps]


def data_folder(path: Path) -> Path | None:
    """The folder that Minari opens, if `path` is a data set or one of its two files."""
    if path.is_file():
        folders = [path.parent] if path.name in (_METADATA, "main_data.hdf5") else []
    else:
        folders = [path / "data", path]
    for folder in folders:
        if (folder / _METADATA).is_file() and b'"total_episodes"' in _metadata(folder):
            return folder
    return None


def _metadata(folder: Path) -> bytes:
    with (folder / _METADATA).open("rb") as file:
        return file.read(limits.MAX_LINE)


def local_path(dataset_id: str) -> Path | None:
    """Where Minari keeps the data set of this id, if it has been downloaded."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    return data_folder(root / dataset_id) if re.fullmatch(r"\w[-\w/]*-v\d+", dataset_id) else None


def read(folder: Path) -> Iterator[Chunk]:
    minari = import_extra("minari", "data")
    metadata = json.loads(_metadata(folder))
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise DataError(
            f"{folder / _METADATA} states no spaces. Minari would run the environment that it "
            "names to find them, and tfrl runs nothing that data names. Add them to that file."
        )
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    budget = limits.Budget(str(folder), size)
    budget.spend(8 * abs(metadata["total_episodes"]))  # Minari makes a list of that length.
    if metadata["data_format"] == "hdf5":
        with import_extra("h5py", "data").File(folder / "main_data.hdf5", "r") as file:
            arrays.check_hdf5(str(folder), file, budget)
    dataset = minari.MinariDataset(folder)
    declared = dataset.observation_space, dataset.action_space
    steps = 0
    # A few at a time, as Minari then closes the file, and HDF5 empties its cache.
    total = dataset.total_episodes
    groups = (range(start, min(start + 32, total)) for start in range(0, total, 32))
    for episode in itertools.chain.from_iterable(map(dataset.iterate_episodes, groups)):
        size, infos = len(episode.rewards), episode.infos or {}
        obs = columns.take(episode.observations, slice(-1))
        final = columns.map_leaves(lambda array: array[-1:].copy(), episode.observations)
        place, terminated = f"{folder}, episode {episode.id}", episode.terminations[-1:].any()
        probs = {key: infos[key][-size:] for key in infos.keys() & {"action_prob"}}
        more, steps = (declared, (np.array([size - 1]), final)), steps + size
        yield arrays.episode_chunk(
            place, obs, episode.actions, episode.rewards, terminated, *more, **probs
        )
    if steps != dataset.total_steps:
        raise DataError(
            f"{folder} has {steps} steps in {dataset.total_episodes} episodes, but its "
            f"{_METADATA} says {dataset.total_steps}. It may be cut off or damaged."
        )


def require_new(path: Path) -> None:
    """Raises unless a data set could be written there."""
    import_extra("minari", "data")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{path} is in use. Choose a new folder, or remove that one.")


def write(
    path: Path,
    episodes: Iterable[Recording],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    env_spec: Any = None,
) -> None:
    """Writes episodes as they come, so that a recording which is stopped keeps those it has."""
    minari = import_extra("minari", "data")
    storages = import_extra("minari.dataset.minari_storage", "data")
    buffers = import_extra("minari.data_collector", "data")
    require_new(path)
    _check_keys(spaces.Tuple([observation_space, action_space]))
    try:
        env_spec.to_json()
    except (AttributeError, TypeError, ValueError):  # None, or one that holds Python objects.
        env_spec = None
    name = re.sub(r"[^-\w]", "_", path.resolve().name)
    storage = None
    try:
        for episode in episodes:
            if storage is None:  # Not sooner, or a failure at the start would use up the name.
                path.mkdir(parents=True, exist_ok=True)
                folder = path.absolute() / "data"  # Minari would join a relative one to itself.
                storage = storages.MinariStorage.new(
                    folder, observation_space, action_space, env_spec, jpeg_encoding=False
                )
                dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
                storage.update_metadata(
                    {"dataset_id": dataset_id, "minari_version": minari.__version__}
                )
            storage.update_episodes([buffers.EpisodeBuffer(**_fields(episode))])
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error}.") from error


def _check_keys(space: Any) -> None:
    for key in space if isinstance(space, spaces.Dict) else ():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise ConfigError(f"Minari cannot store the key {key!r} of {space}. Rename it.")
        _check_keys(space[key])
    for part in space if isinstance(space, spaces.Tuple) else ():
        _check_keys(part)


def _fields(episode: Recording) -> dict[str, Any]:
    last, probs = np.arange(len(episode.rewards)) == len(episode.rewards) - 1, episode.action_probs
    return {
        "seed": episode.seed,
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": last & episode.terminated,
        "truncations": last & (not episode.terminated),
        "infos": {} if probs is None else {"action_prob": np.r_[np.nan, probs]},  # Reset is first.
    }
