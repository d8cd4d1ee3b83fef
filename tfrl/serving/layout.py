"""An export on the disk: numbered versions, each a model with its description and checksums."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError, suggest
from tfrl.configs.common import Config
from tfrl.configs.sizes import MAX_STATE
from tfrl.configs.wrappers import ONLY_WATCH, parts
from tfrl.specs.description import Description
from tfrl.specs.roles import Role
from tfrl.specs.spaces import Layout
from tfrl.specs.task import Task

DESCRIPTION = "assets.extra/tfrl.json"
CHECKSUMS = "assets.extra/SHA256SUMS"
WARM_UP = "assets.extra/tf_serving_warmup_requests"
START = "assets.extra/checkpoint"  # See `origin`.
MODEL_FILES = {"saved_model": "saved_model.pb", "litert": "model.tflite", "onnx": "model.onnx"}
MAX_TEXT_BYTES = 64 << 20
USED = ".used"  # Beside the versions: an empty file for each number that has been given out.
WITHDRAWN = ".withdrawn"  # Beside them too: those that were rolled back.


def format_of(version: Path) -> str | None:
    return next((name for name, file in MODEL_FILES.items() if (version / file).exists()), None)


def find(path: Path) -> Path | None:
    """`path` if it is one version of an export or its model file, or else its highest version."""
    if path.name in MODEL_FILES.values() and path.is_file():
        return path.parent
    versions = [path, *reversed(files.numbered(path))]
    return next((v for v in versions if format_of(v) or (v / DESCRIPTION).exists()), None)


def require_room(base: Path, format: str) -> None:
    """Refuses, before any work is done, a directory that should not get a version in `format`."""
    if not isinstance(format, str) or format not in MODEL_FILES:
        raise ConfigError(f"Unknown export format {format!r}. {suggest(format, MODEL_FILES)}")
    files.require_writable(base, "export_dir")
    if format_of(base):
        raise ConfigError(f"`export_dir` is {base}, which is one version. Give its parent.")
    latest = find(base)
    if latest and format_of(latest) not in (format, None):  # A server could not load the newest.
        raise ConfigError(
            f"{base} holds {format_of(latest)} exports. Give {format} an `export_dir` of its own."
        )


def find_team(path: Path) -> list[Path]:
    """The highest version of each policy, if `path` holds a directory for each."""
    return [version for x in _directories(path) if (version := _policy_in(x))]


def _directories(path: Path) -> list[Path]:
    return (
        sorted(x for x in path.iterdir() if x.is_dir() and x.name != WITHDRAWN)
        if path.is_dir()
        else []
    )


def _policy_in(path: Path) -> Path | None:
    version = find(path) if not path.name.isdecimal() and files.numbered(path) else None
    return version if version and (version / DESCRIPTION).is_file() and read_role(version) else None


def read_role(version: Path) -> Role | None:
    return description(version).role


def description(version: Path) -> Description:
    with reading(version):
        text = files.read_at_most(version / DESCRIPTION, MAX_TEXT_BYTES)
        return Description.from_text(text, version)


def require_same_spaces(base: Path, task: Task, config: Config) -> None:
    """A server goes over to a new version by itself, and its clients would send the old inputs."""
    for version in reversed(files.numbered(base)):
        try:
            served = description(version).task
        except CheckpointError:  # Damaged, so the one before it is what clients know.
            continue
        # Without an environment, the bounds of actions are just the range of this data.
        bounds_differ = config.env is not None and _bounds(served) != _bounds(task)
        for kind, old, new in (
            ("observation", served.obs, task.obs),
            ("action", served.action, task.action),
        ):
            if _form(old) != _form(new) or (kind == "action" and bounds_differ):
                raise ConfigError(
                    f"{version} has the {kind} space {old.space}, and this policy has {new.space}, "
                    "which would break that version's clients. Give a new `export_dir`, or add "
                    "the version anyway with `tfrl export --force`."
                )
            if _names_differ(old, new):
                raise ConfigError(
                    f"{version} has other {kind} columns or categories, or another order of them, "
                    "which would mislead that version's clients. List them in its order in "
                    "`columns`, give a new `export_dir`, or use `tfrl export --force`."
                )
        return


def _names_differ(old: Layout, new: Layout) -> bool:
    """Clients that send a vector, or read an index, rely on the order of a log's names."""
    pairs = [(a.categories, b.categories) for a, b in zip(old.fields, new.fields, strict=True)]
    return any(a and b and a != b for a, b in [(old.names, new.names), *pairs])


def _form(layout: Layout) -> list[Any]:
    return [
        (f.path, f.shape, f.dtype, f.is_discrete and (f.counts.tolist(), f.starts.tolist()))
        for f in layout.fields
    ]


def _bounds(task: Task) -> list[Any]:
    return [np.array([f.space.low, f.space.high], "f4").tolist() for f in task.continuous]


def mention_wrappers(about: Description, source: object) -> None:
    listed = [str(name) for name, _ in map(parts, about.wrappers) if name not in ONLY_WATCH]
    if names := about.task.behind or listed:
        logging.getLogger("tfrl").warning(
            "%s was trained behind wrappers, which are not part of the policy: %s. Pass its "
            "observations and actions through the same ones.",
            source,
            ", ".join(names),
        )


def require_team_room(base: Path, names: Collection[str], format: str) -> None:
    """A single agent has no `names`, and its versions lie in `base` itself."""
    others = []
    for path in (x for x in _directories(base) if x.name not in names):
        with contextlib.suppress(OSError, CheckpointError):  # Such as lost+found: no team of ours.
            others += [path] if _policy_in(path) else []
    if found := (names and find(base)) or next(iter(others), None):
        raise ConfigError(f"{found} is another policy's export. Give a new `export_dir`.")
    for name in names:
        require_room(base / name, format)


@contextlib.contextmanager
def drafting(base: Path) -> Iterator[Path]:
    """An empty directory on the same disk as the versions, under a name that servers ignore."""
    made = [path for path in (base, *base.parents) if not path.exists()]
    base.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(files.PARTIAL, ".", base))
    try:
        (scratch / "draft").mkdir()  # Unlike `scratch`, readable by a server's own user.
        yield scratch / "draft"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):  # They are empty only if the export failed.
            for path in made:
                path.rmdir()


def seal(draft: Path, description: Description) -> None:
    """Adds the description, and then checksums of every file as `sha256sum` writes them."""
    (draft / DESCRIPTION).parent.mkdir(exist_ok=True)
    (draft / DESCRIPTION).write_text(description.to_text(), encoding="utf-8")
    lines = [f"{files.digest(draft / name)}  {name}\n" for name in _files(draft)]
    (draft / CHECKSUMS).write_text("".join(lines), encoding="utf-8")


def publish(draft: Path, base: Path) -> Path:
    """Makes `draft` the next version, in one step."""
    for path in [*draft.rglob("*"), draft]:
        if path.is_dir():
            files.sync_directory(path)
        else:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    version = base / str(_claim_number(base))
    draft.rename(version)
    files.sync_directory(base)
    return version


def _claim_number(base: Path) -> int:
    """Never one that was used: an episode in progress would send its state to other weights."""
    (used := base / USED).mkdir(exist_ok=True)
    names = [path.name for path in (*base.iterdir(), *used.iterdir())]
    number = max((int(name) for name in names if name.isdecimal()), default=0)
    while True:
        number += 1
        with contextlib.suppress(FileExistsError):  # Another exporter was first.
            (used / str(number)).touch(exist_ok=False)
            files.sync_directory(used)
            return number


def read(version: Path) -> Description:
    """A version's description, once its files are known to be those that were written."""
    if not (version / DESCRIPTION).is_file():
        raise CheckpointError(f"{version} is not a tfrl export: it has no {DESCRIPTION}.")
    with reading(version):
        about, present = description(version), _files(version)
        if max(about.state_size, about.noise_size) > MAX_STATE:
            raise ValueError(f"its state is past the limit of {MAX_STATE:,} numbers.")
        sums = version / CHECKSUMS
        listed = files.read_at_most(sums, MAX_TEXT_BYTES).decode() if sums.exists() else ""
        for digest, name in (line.split(maxsplit=1) for line in listed.splitlines() if line):
            if name not in present:
                raise ValueError(f"{name} is missing.")
            if files.digest(version / name) != digest:
                raise ValueError(f"{name} does not match its checksum in {CHECKSUMS}.")
        if not format_of(version):
            raise ValueError(f"it has none of {', '.join(MODEL_FILES.values())}.")
    return about


@contextlib.contextmanager
def reading(version: Path) -> Iterator[None]:
    """Damage shows in too many ways to list, and each runtime has its own."""
    try:
        yield
    except (CheckpointError, ConfigError):
        raise
    except Exception as error:
        reason = str(error).strip()[:500] or repr(error)
        raise CheckpointError(f"The export {version} is damaged: {reason}") from None


def _files(version: Path) -> list[str]:
    found = (path for path in version.rglob("*") if path.is_file())
    return sorted(path.relative_to(version).as_posix() for path in found)
