"""Going back to an earlier version of an export.

A server serves the highest number in its directory, so later versions are moved out of its sight.
They keep their numbers, and a state can never meet other weights.
"""

from pathlib import Path

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError
from tfrl.serving import layout, origin


def rollback(export_dir: str | Path, to: int) -> None:
    """Makes a version the one that is served, by withdrawing all later ones. None is deleted.

    Args:
      export_dir: The directory of versions, or that of a whole team.
      to: The version. It may be one that was withdrawn, which undoes a rollback.

    Raises:
      ConfigError: There is no such version.
      CheckpointError: It is damaged, or the directory cannot be written.
    """
    chosen = {}
    for base in _bases(Path(export_dir).expanduser()):  # All are checked before any is changed.
        known = _all(base)
        if isinstance(to, bool) or to not in known:
            raise ConfigError(f"{base} has no version {to!r}. Choose from {list(known)}.")
        layout.read(known[to])
        chosen[base] = known[to]
    for base, version in chosen.items():
        with files.writing(f"the export {base}"):
            version.rename(base / version.name)
            # The highest goes last, so that none in between is ever served.
            for later in (x for x in files.numbered(base) if int(x.name) > to):
                for folder in layout.WITHDRAWN, layout.USED:
                    (base / folder).mkdir(exist_ok=True)
                (base / layout.USED / later.name).touch()
                later.rename(base / layout.WITHDRAWN / later.name)
            files.sync_directory(base)


def listed(path: Path) -> list[str]:
    lines = []
    for base in _bases(path):
        for version in _all(base).values():
            try:
                about = origin.in_words(layout.description(version).origin)
            except CheckpointError:
                about = "damaged"
            is_served = version == layout.find(base)
            status = "served" if is_served else "" if version.parent == base else "withdrawn"
            lines.append(f"{base / version.name}  {status:<9}  {about}")
    return lines


def _bases(path: Path) -> list[Path]:
    if layout.format_of(path):
        raise ConfigError(f"{path} is one version. Give its parent, and the version as --to.")
    if layout.find(path):
        return [path]
    if team := layout.find_team(path):
        return [version.parent for version in team]
    raise CheckpointError(f"{path} holds no export. Give the `export_dir` that is served.")


def _all(base: Path) -> dict[int, Path]:
    found = [*files.numbered(base / layout.WITHDRAWN), *files.numbered(base)]
    return dict(sorted({int(x.name): x for x in found}.items()))
