"""Starts and stops the two servers, and watches the export directory."""

import asyncio
import contextlib
import logging
import re
import threading
from pathlib import Path
from typing import Any, Self

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError, import_extra
from tfrl.serving import layout

_GRACE_S = 5.0
_log = logging.getLogger("tfrl")


class Host:
    """Serves from threads of its own while its `with` block lasts. Port 0 takes any free one."""

    def __init__(
        self,
        export_dir: str | Path,
        model_name: str,
        *,
        host: str = "127.0.0.1",
        rest_api_port: int = 8501,
        port: int = 8500,
        num_versions: int = 4,
        max_request_mb: float = 64,
        poll_s: float = 1.0,
    ) -> None:
        base = Path(export_dir).expanduser()
        if not re.fullmatch(r"[\w.-]+", model_name, re.ASCII):
            raise ConfigError(
                f"`model_name` must be letters, digits, _ . or -, not {model_name!r}."
            )
        for name, value, least, most in [
            ("rest_api_port", rest_api_port, 0, 65_535),
            ("port", port, 0, 65_535),
            ("num_versions", num_versions, 1, 1000),
            ("max_request_mb", max_request_mb, 0.001, 2047),
        ]:
            if not least <= value <= most:
                raise ConfigError(f"`{name}` must be from {least} to {most}, not {value}.")
        if not host.strip():  # A socket would take this for every interface.
            raise ConfigError("`host` is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
        _require_saved_models(base)
        for module in ("aiohttp", "prometheus_client", "tensorflow_serving.apis.predict_pb2"):
            import_extra(module, "serving")
        from tfrl.serving.server.models import Models

        self.models = Models(model_name, base, num_versions)
        self._host, self._ports, self._poll_s = host.strip("[]"), (rest_api_port, port), poll_s
        self._max_bytes = int(max_request_mb * 2**20)

    def __enter__(self) -> Self:
        self.models.refresh()
        self.models.require_any()
        host = f"[{self._host}]" if ":" in self._host else self._host
        with contextlib.ExitStack() as stack:
            rest_port = self._start_rest(stack, self._ports[0])
            grpc_port = self._start_grpc(stack, f"{host}:{self._ports[1]}")
            stopping = threading.Event()
            _start_thread(stack, lambda: self._watch(stopping))
            stack.callback(stopping.set)
            self._stack = stack.pop_all()
        self.rest_address = f"http://{host}:{rest_port}/v1/models/{self.models.name}"
        self.grpc_address = f"grpc://{host}:{grpc_port}/{self.models.name}"
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start_rest(self, stack: contextlib.ExitStack, port: int) -> int:
        from aiohttp import web

        from tfrl.serving.server import rest

        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        _start_thread(stack, loop.run_forever)
        stack.callback(loop.call_soon_threadsafe, loop.stop)

        def wait(coroutine: Any) -> None:
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        app = rest.application(self.models, self._max_bytes)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_GRACE_S)
        wait(runner.setup())
        stack.callback(lambda: wait(runner.cleanup()))
        try:
            wait(web.TCPSite(runner, self._host, port).start())
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {self._host}:{port}: {error.strerror}. Choose another "
                "--rest_api_port or --host."
            ) from None
        return runner.addresses[0][1]

    def _start_grpc(self, stack: contextlib.ExitStack, target: str) -> int:
        from tfrl.serving.server import rpc

        server = rpc.server(self.models, self._max_bytes)
        try:
            port = server.add_insecure_port(target)
        except RuntimeError:
            raise ConfigError(
                f"Cannot listen on {target}: is it in use? Choose another --port."
            ) from None
        server.start()
        stack.callback(lambda: server.stop(_GRACE_S).wait())
        return port

    def _watch(self, stopping: threading.Event) -> None:
        while not stopping.wait(self._poll_s):
            try:
                self.models.refresh()
            except OSError as error:
                _log.warning("Cannot look for new versions: %s", error)


def _start_thread(stack: contextlib.ExitStack, target: Any) -> None:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    stack.callback(thread.join)


def _require_saved_models(base: Path) -> None:
    formats = {layout.format_of(version) for version in files.numbered(base)} - {None}
    if "saved_model" in formats:
        return
    if formats:
        raise ConfigError(f"{base} holds {formats.pop()} exports; a server needs saved_model.")
    if layout.format_of(base):
        raise ConfigError(f"`export_dir` is {base}, which is one version. Give its parent.")
    if team := [str(version.parent) for version in layout.find_team(base)]:
        raise ConfigError(f"{base} holds a team. Serve each of its policies: {', '.join(team)}.")
    reason = "holds no export" if base.exists() else "does not exist"
    raise CheckpointError(f"{base} {reason}. Write one with `tfrl export`.")
