"""Recording the episodes of an evaluation as a GIF or an MP4."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfrl.base import files
from tfrl.base.errors import ConfigError, import_extra
from tfrl.envs.games import FromModule

# A GIF is held in memory until it is written.
MAX_FRAMES = {".gif": 1000, ".mp4": 20_000}
_log = logging.getLogger("tfrl")


def check_path(path: Path) -> Path:
    if path.suffix.lower() not in MAX_FRAMES or path.is_dir():
        raise ConfigError(f"`video` is {path}, but should be a file that ends in .gif or .mp4.")
    files.require_writable(path.parent, "video")
    import_extra("imageio_ffmpeg" if path.suffix.lower() == ".mp4" else "PIL.Image", "plot")
    return path


class Filmed:
    """An environment that draws a frame after each `reset` and `step`."""

    def __init__(self, env: Any, path: Path) -> None:
        self._env, self._path, self._count = env, path, 0
        self._limit = MAX_FRAMES[path.suffix.lower()]
        metadata = getattr(env, "metadata", None) or {}
        self._rate = metadata.get("render_fps") or metadata.get("video.frames_per_second") or 30
        self._writer: Any = None
        self._images: list[Any] = []
        self._partial = path.with_name(f"{path.stem}{files.PARTIAL}{path.suffix}")

    def reset(self, **options: Any) -> Any:
        result = self._env.reset(**options)
        self._draw()
        return result

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self._draw()
        return result

    def _draw(self) -> None:
        self._count += 1
        if self._count > self._limit:
            return
        frame = self._frame()
        if self._path.suffix.lower() == ".gif":
            pillow = import_extra("PIL.Image", "plot")
            self._images.append(pillow.fromarray(frame).quantize(method=pillow.Quantize.FASTOCTREE))
            return
        if self._writer is None:
            self._writer = import_extra("imageio_ffmpeg", "plot").write_frames(
                str(self._partial.absolute()),
                frame.shape[1::-1],
                fps=self._rate,
                macro_block_size=2,
                ffmpeg_log_level="error",
            )
            self._writer.send(None)
        with files.writing(self._path):
            self._writer.send(frame)

    def _frame(self) -> np.ndarray:
        try:
            drawn = self._env.render() if hasattr(self._env, "render") else None
        except NotImplementedError:
            drawn = None
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"Cannot draw the environment: {error}") from None
        frame = np.asarray(drawn)
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype.kind not in "iu":
            got = f"{frame.dtype} of shape {frame.shape}" if frame.ndim else "no picture"
            raise ConfigError(
                f"`video` needs an environment whose `render()` gives [height, width, 3] bytes, "
                f"as with render_mode='rgb_array', but this one gave {got}."
            )
        return np.ascontiguousarray(frame[..., :3], np.uint8)

    def finish(self) -> None:
        with files.writing(self._path):
            if self._writer:
                self._writer.close()
            else:  # Viewers slow down a GIF whose frames are shorter than 20 ms.
                first, *rest = self._images
                milliseconds = max(1000 / self._rate, 20)
                first.save(
                    self._partial, save_all=True, append_images=rest, duration=milliseconds, loop=0
                )
            self._partial.replace(self._path)
        share = f"the first {self._limit} of " if self._count > self._limit else ""
        _log.info("Wrote %s%d frames to %s", share, self._count, self._path)

    def discard(self) -> None:
        if self._writer:
            self._writer.close()
        self._partial.unlink(missing_ok=True)


def drawing(maker: Any, env_config: Mapping[str, Any] | None) -> Any:
    """`env_config` with the argument that makes a Gymnasium id draw, if it takes one."""
    if isinstance(maker, FromModule):
        return {**(env_config or {}), "render_mode": "rgb_array"}
    entry = getattr(getattr(maker, "spec", None), "entry_point", None)
    if isinstance(entry, str):
        entry = gymnasium.envs.registration.load_env_creator(entry)
    arguments = inspect.signature(entry).parameters if entry else {}
    takes = "render_mode" in arguments or any(a.kind is a.VAR_KEYWORD for a in arguments.values())
    return {**(env_config or {}), "render_mode": "rgb_array"} if takes else env_config


@contextlib.contextmanager
def filming(env: Any, path: Path) -> Iterator[Filmed]:
    """`env`, recorded. Only a whole video takes an old file's place."""
    inner = getattr(env, "unwrapped", env)
    if getattr(inner, "render_mode", "") is None:  # A callable made it, and took no such mode.
        with contextlib.suppress(AttributeError):
            inner.render_mode = "rgb_array"
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    filmed = Filmed(env, path)
    try:
        yield filmed
        filmed.finish()
    finally:
        filmed.discard()
