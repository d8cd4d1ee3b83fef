"""Compiled programs are kept between runs, for their user alone and within a bound."""

import os

import numpy as np
import pytest

from tests.helpers import cli, python
from tfrl.base import compile_cache
from tfrl.storage import checkpoint


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv(compile_cache.VARIABLE)
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / 'my "cache"'))
    return tmp_path / 'my "cache"/tfrl/compiled'


def test_it_is_on_by_default_and_private(root):
    compile_cache.use()
    assert compile_cache.in_use().parent == root and root.stat().st_mode & 0o777 == 0o700


def test_an_empty_variable_turns_it_off(root, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--other")
    compile_cache.use()  # As a parent would have.
    monkeypatch.setenv(compile_cache.VARIABLE, "")
    compile_cache.use()
    assert os.environ["TF_XLA_FLAGS"] == "--other"


def test_a_quota_turns_it_off_and_a_broken_package_does_not_matter(root, tmp_path):
    (tmp_path / "stale-1.0.dist-info").mkdir()
    script = "from tfrl.base import compile_cache as c; c.use(); print(bool(c.in_use()))"
    quota = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2**20, 2**20)); "
    said = [python("-c", x, cwd=tmp_path).stdout for x in (script, quota + script)]
    assert said == ["True\n", "False\n"]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_directory_that_others_could_fill_is_not_used(root, level):
    root.mkdir(parents=True)
    [root, *root.parents][level].chmod(0o777)
    compile_cache.use()
    assert compile_cache.in_use() is None


def test_a_home_that_cannot_be_written_does_not_stop_a_run(root):
    root.parents[1].write_text("a file")
    compile_cache.use()
    assert compile_cache.in_use() is None


def test_only_its_own_oldest_entries_are_deleted(root, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 250)
    root.mkdir(0o700, parents=True)
    (build := root / "build").mkdir()
    for age, name in enumerate(["notes", *(f"xla_compile_cache__{x}" for x in "abcd")]):
        (build / name).write_bytes(bytes(100))
        os.utime(build / name, (1000 * (name[-1] == "a"), age))  # `a` was read lately.
    compile_cache.use()
    assert sorted(x.name[-1] for x in build.iterdir()) == ["a", "d", "s"]


@pytest.mark.slow
def test_a_run_is_the_same_from_an_empty_a_full_and_a_damaged_cache(root, tmp_path):
    def train(name):
        flags = "--algo=pg --env=CartPole-v1 --set=train_batch_size=64 --seed=0 --stop_steps=100"
        done = cli(f"train {flags} --run_dir={name}", tmp_path)
        assert done.returncode == 0, done.stderr
        return checkpoint.read(tmp_path / name).arrays("model"), done.stderr

    cold, _ = train("cold")
    entries = {x: x.stat().st_mtime_ns for x in root.glob("*/*")}
    assert len(entries) >= 2  # Acting and learning.
    np.testing.assert_equal(train("warm")[0], cold)
    assert entries == {x: x.stat().st_mtime_ns for x in root.glob("*/*")}
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:1000])
    weights, said = train("damaged")
    np.testing.assert_equal(weights, cold)
    assert "cache was damaged" in said and not any(
        x.stat().st_size == 1000 for x in root.glob("*/*")
    )
