"""Time and peak memory of loading a data set, at 1 and at 10 million steps.

    python benchmarks/loading.py [--formats npz csv] [--steps 1000000 10000000]

Each load runs in a new process. Memory is the growth of its peak resident size (Linux), after the
libraries are imported and a small file has been read. Time is that process's CPU time.
"""

import argparse
import base64
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from gymnasium import spaces

from tfrl.datasets.episodes import Episodes
from tfrl.datasets.readers import minari_sets

FORMATS = ["npz", "hdf5", "parquet", "json", "csv", "csv-sites", "minari"]
LENGTH = 1000  # Of an episode.
SITES = {"obs": ["A", "B", "C", "D"], "action": "Order", "reward": "Margin"}
SITES |= {"episode": "Site", "time": "Date"}


def write(kind: str, path: Path, steps: int) -> None:
    """Data shaped like the cart-pole's, whose rows are so small that any overhead shows."""
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((steps + 1, 4), np.float32)
    data = {
        "obs": obs[:-1],
        "actions": rng.integers(2, size=steps),
        "rewards": np.ones(steps, np.float32),
        "truncateds": np.arange(1, steps + 1) % LENGTH == 0,
        "eps_id": np.arange(steps) // LENGTH,
    }
    episodes = ({k: v[i : i + LENGTH] for k, v in data.items()} for i in range(0, steps, LENGTH))
    if kind == "npz":
        with path.open("wb") as file:
            np.savez(file, **data)
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(data)
    elif kind == "parquet":
        lists = pa.FixedSizeListArray.from_arrays(data["obs"].ravel(), 4)
        pyarrow.parquet.write_table(pa.table(data | {"obs": lists}), path)
    elif kind == "csv":
        columns = {f"obs_{i}": column for i, column in enumerate(data.pop("obs").T)}
        pyarrow.csv.write_csv(pa.table(columns | data), path)
    elif kind == "csv-sites":  # Named columns, with every site's row for a day before the next day.
        day, site = np.divmod(np.arange(steps), steps // LENGTH)
        columns = dict(zip(SITES["obs"], data["obs"].T, strict=True))
        columns |= {"Order": data["actions"], "Margin": data["rewards"], "Site": site}
        pyarrow.csv.write_csv(pa.table(columns | {"Date": day.astype("datetime64[D]")}), path)
    elif kind == "json":
        with path.open("w") as file:
            for episode in episodes:
                packed = base64.b64encode(lz4.frame.compress(pickle.dumps(episode.pop("obs"), 5)))
                line = {key: column.tolist() for key, column in episode.items()}
                print(json.dumps(line | {"obs": packed.decode()}), file=file)
    else:
        recordings = (
            minari_sets.Recording(obs[: LENGTH + 1], x["actions"], x["rewards"], True)
            for x in episodes
        )
        minari_sets.write(path, recordings, spaces.Box(-9, 9, (4,)), spaces.Discrete(2))


def status(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


def measure(kind: str, small: str, path: str) -> dict[str, float]:
    columns = SITES if kind == "csv-sites" else None
    Episodes.load(small, columns=columns)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = status("VmRSS"), time.process_time()
    data = Episodes.load(path, columns=columns)
    seconds, peak = time.process_time() - began, status("VmHWM") - before
    arrays = data.observations, data.actions, data.rewards, data.terminated, data.truncated
    ratio = peak / sum(array.nbytes for array in arrays)
    return {"steps": data.steps, "seconds": round(seconds, 2), "peak_over_arrays": round(ratio, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--steps", nargs="+", type=int, default=[10**6, 10**7])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*args.measure)))
        return
    for kind in args.formats:
        for steps in args.steps:
            with tempfile.TemporaryDirectory() as folder:
                small, path = Path(folder, "small"), Path(folder, "large")
                write(kind, small, LENGTH)
                write(kind, path, steps)
                command = [sys.executable, __file__, "--measure", kind, small, path]
                print(json.dumps({"format": kind} | json.loads(subprocess.check_output(command))))


if __name__ == "__main__":
    main()
