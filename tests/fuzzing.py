"""Seeded mutations of everything that tfrl reads, and what counts as a right result for each.

A target takes a scratch folder, and gives a function that makes and reads one mutation. That
returns if the result is right, raises a `tfrl.Error` if it is refused, and anything else is a bug.
Given `Control`, it reads the input unchanged, which must be accepted.
"""

import copy
import functools
import json
import pickle
import random
import shutil

import numpy as np

import tfrl
from tests.data import files
from tests.helpers import ROOT
from tests.promises import stored
from tfrl.analysis import curves
from tfrl.base.files import digest
from tfrl.compat.rllib import files as rllib_files
from tfrl.configs import plain, sizes, text
from tfrl.datasets import summary
from tfrl.specs.spaces import Layout
from tfrl.storage import checkpoint

RELEASE = stored.RELEASES[-1]
TOKENS = [
    *(bytes([byte]) for byte in b"09-[]{}:,&*!?\"' \n\t.e\0"),
    *(b"9e", b"9" * 30, b"&a ", b"*a", b"<<: ", b"!!int ", b"!!set ", b"!!float ", b"!!bool "),
]
ODD = [
    *(None, True, False, 0, 1, -1, 2, 3, 0.5, 65_536, 10**9, 2**63, 10**400, 1e308, float("nan")),
    *(float("inf"), "", "x", "a:b", "float16", "gtrxl", "\ud800", [], [0], [[]], [10**6, 10**6]),
    *([[0, 1], [0]], [None], ["x"], {}, {"x": 1}, {"name": []}),
]
CHECKSUMMED = ("json-zipped", "csv-gzip", "npz", "npz-compressed", "saved")


class Control(random.Random):
    """Chooses an input as any generator does, but makes no mutation."""


def mutate_bytes(data, rng):
    if isinstance(rng, Control):
        return data
    at, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 8, 40])
    if rng.random() < 0.1:
        return data[:at]
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 : at + size]
    old, token = data[at : at + size], rng.choice(TOKENS)
    new = rng.choice(
        [b"", rng.randbytes(size), old * 2, b"\xff" * size, flipped, token, token + old]
    )
    return data[:at] + new + data[at + size :]


def mutate_tree(tree, rng):
    """A copy with one part, at any depth, removed or replaced by an odd value."""
    tree = copy.deepcopy(tree)
    if isinstance(rng, Control):
        return tree
    places, pending = [], [tree]
    for part in pending:
        if isinstance(part, dict | list):
            keys = list(part) if isinstance(part, dict) else range(len(part))
            places += [(part, key) for key in keys]
            pending += [part[key] for key in keys]
    part, key = rng.choice(places)
    if rng.random() < 0.15:
        del part[key]
    else:
        part[key] = copy.deepcopy(rng.choice(ODD))
    return tree


def damaging(paths, read):
    """An attempt that damages one of `paths`, calls `read`, and repairs it."""
    originals = {
        path: path.read_bytes() for path in sorted(paths) if path.is_file() and path.stat().st_size
    }

    def attempt(rng):
        path = rng.choice(list(originals))
        path.write_bytes(mutate_bytes(originals[path], rng))
        try:
            read()
        finally:
            path.write_bytes(originals[path])

    return attempt


def _checkpoints():
    return [checkpoint.read(path) for path in sorted((RELEASE / "checkpoints").iterdir())]


def _read_config(path, task):
    """As `tfrl train --config` does. A config must survive being stored, and be measurable."""
    config = plain.from_plain(rllib_files.read(text.read(path), path)[0])
    once = text.dump(plain.to_plain(config))
    assert text.dump(plain.to_plain(plain.from_plain(text.parse(once, "it")))) == once
    sizes.require_room_to_train(config, task)


def _config_samples():
    examples = sorted((ROOT / "examples").rglob("*.yaml"))
    samples = [text.read(path) for path in examples if path.parent.name != "serving"]
    return samples + [saved.config for saved in _checkpoints()]


def config_bytes(folder):
    task = _checkpoints()[0].task
    samples = [text.dump(values).encode() for values in _config_samples()]

    def attempt(rng):
        (folder / "config.yaml").write_bytes(mutate_bytes(rng.choice(samples), rng))
        _read_config(folder / "config.yaml", task)

    return attempt


def config_values(folder):
    samples, task = _config_samples(), _checkpoints()[0].task

    def attempt(rng):
        (folder / "config.yaml").write_text(text.dump(mutate_tree(rng.choice(samples), rng)))
        _read_config(folder / "config.yaml", task)

    return attempt


def checkpoint_bytes(folder):
    """What is accepted must be exactly what was saved."""

    def contents():
        saved = checkpoint.read(folder / "saved")
        groups = [saved.arrays(group) for group in ("model", "learner", "plan")]
        return [saved.config, saved.task.to_json(), saved.state, groups]

    shutil.copytree(RELEASE / "checkpoints/dqn-mlp", folder / "saved")
    whole = contents()
    return damaging(folder.rglob("*"), lambda: np.testing.assert_equal(contents(), whole))


def _acts_soundly(source):
    policy, state = tfrl.load_policy(source), None
    policy.observation_space.seed(0)
    for _ in range(2):
        action, state = policy.act(policy.observation_space.sample(), state, reward=0)
        assert policy.action_space.contains(action), action


def checkpoint_forged(folder):
    """Changed on purpose, with checksums to match: `load_policy` must not trust it."""
    samples = _checkpoints()

    def attempt(rng):
        saved = rng.choice(samples)
        manifest = json.loads((saved.path / checkpoint.MANIFEST).read_text())
        arrays, part = folder / manifest["arrays"], rng.choice(["config", "manifest", "arrays"])
        config, values = saved.config | {"compile": False}, dict(np.load(saved.arrays_file))
        if part == "arrays" and not isinstance(rng, Control):
            name = rng.choice([name for name in values if name.startswith("model/")])
            changes = [np.ravel, np.transpose, np.isnan, np.str_, np.complex64, np.int8]
            values[name] = rng.choice([*changes, lambda x: x * np.nan])(values[name])
        np.savez(arrays, **values)
        if part == "arrays" and rng.random() < 0.5:
            arrays.write_bytes(mutate_bytes(arrays.read_bytes(), rng))
        del manifest["sha256"], manifest["config"]
        manifest["arrays_sha256"] = digest(arrays)
        manifest["state"]["tally"]["recent"] = []  # Or most mutations would land there.
        manifest = mutate_tree(manifest, rng) if part == "manifest" else manifest
        config = mutate_tree(config, rng) if part == "config" else config
        manifest["config"] = text.dump(config).splitlines()
        manifest["sha256"] = checkpoint._digest(manifest)
        (folder / checkpoint.MANIFEST).write_text(json.dumps(manifest))
        _acts_soundly(folder)

    return attempt


def export_bytes(format, folder):
    path, steps = f"exports/{format}", stored.recorded(RELEASE)[f"exports/{format}"]
    export = shutil.copytree(RELEASE / path, folder / "export")
    return damaging(
        export.rglob("*"), lambda: stored.assert_acts_as_recorded(tfrl.load_policy(export), steps)
    )


def export_forged(folder):
    """Its description changed, and its checksums removed."""
    export = shutil.copytree(RELEASE / "exports/onnx/1", folder / "export")
    (export / "assets.extra/SHA256SUMS").unlink()
    description = export / "assets.extra/tfrl.json"
    values = json.loads(description.read_text())

    def attempt(rng):
        description.write_text(json.dumps(mutate_tree(values, rng)))
        policy, state = tfrl.load_policy(export), None
        for step in stored.recorded(RELEASE)["run"][:2]:  # Its spaces may now be lies.
            obs = Layout(stored.Mixed().observation_space, "obs").nest(step["obs"])
            _, state = policy.act(obs, state, reward=0)
            assert np.isfinite(state).all()

    return attempt


def run_bytes(folder):
    def read():
        (found,) = curves.read_runs([run])
        curves.group([found])
        assert np.isfinite(found.series("timesteps_total", "learner/loss")).all()

    run = shutil.copytree(RELEASE / "run", folder / "run")
    return damaging([run / "config.yaml", run / "metrics.jsonl"], read)


def _read_data(path, exact=False):
    """Without a checksum a changed digit is just other data, which must be sound."""
    episodes = tfrl.Episodes.load(path)
    if exact:
        files.assert_is_steps(episodes)
    *arrays, ends = stored.columns(episodes)
    assert all(len(x) == episodes.steps == ends[-1] and np.isfinite(x).all() for x in arrays)
    assert (np.diff([0, *ends]) > 0).all() and summary.describe(episodes)


def data_bytes(kind, folder):
    files.WRITERS[kind](path := folder / "log", files.STEPS)
    return damaging(folder.rglob("*"), lambda: _read_data(path, kind in CHECKSUMMED))


def data_values(folder):
    """JSON of the right syntax and the wrong shape: steps, a batch, and both kinds of header."""
    batch = {key: x.tolist() for key, x in files.STEPS.items()}
    files.minari(folder / "minari", files.STEPS)
    metadata_file = folder / "minari/data/metadata.json"
    metadata, saved = json.loads(metadata_file.read_text()), dict(np.load(RELEASE / stored.DATA))

    def attempt(rng):
        path, kind = folder / "log.npz", rng.choice(["steps", "batch", "saved", "minari"])
        if kind == "saved":
            header = mutate_tree(json.loads(str(saved["tfrl"])), rng)
            np.savez(path, **saved | {"tfrl": json.dumps(header)})
        elif kind == "minari":
            key = rng.choice(["observation_space", "action_space", None])
            space = key and json.dumps(mutate_tree(json.loads(metadata[key]), rng))
            changed = metadata | {key: space} if key else mutate_tree(metadata, rng)
            metadata_file.write_text(json.dumps(changed))
            path = folder / "minari"
        else:
            lines = files.rows(files.STEPS) if kind == "steps" else [batch]
            files.write_lines(path, mutate_tree(lines, rng))
        _read_data(path)

    return attempt


def data_pickle(folder):
    batch = {key: x.tolist() for key, x in files.STEPS.items()}

    def attempt(rng):
        packed = files.pack(mutate_bytes(pickle.dumps(files.STEPS["obs"], rng.randrange(6)), rng))
        files.write_lines(folder / "log", [batch | {"obs": packed}])
        _read_data(folder / "log")

    return attempt


TARGETS = {
    "config/bytes": config_bytes,
    "config/values": config_values,
    "checkpoint/bytes": checkpoint_bytes,
    "checkpoint/forged": checkpoint_forged,
    "run/bytes": run_bytes,
    **{
        f"export/{x}": functools.partial(export_bytes, x) for x in ("saved_model", "litert", "onnx")
    },
    "export/forged": export_forged,
    **{f"data/{kind}": functools.partial(data_bytes, kind) for kind in files.WRITERS},
    "data/values": data_values,
    "data/pickle": data_pickle,
}


def is_refused(attempt, seed):
    try:
        attempt(random.Random(seed))
    except tfrl.Error as error:
        assert str(error)
        return True
    return False
