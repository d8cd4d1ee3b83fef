"""Actors on Ray, through its public API."""

import collections
import contextlib
import logging
import math
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import psutil
import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tfrl.base import reaper
from tfrl.base.errors import ConfigError, WorkerError
from tfrl.base.global_random import Stream
from tfrl.base.imports import Imports
from tfrl.cluster.hosts import ActorShell, Failure
from tfrl.cluster.ray_private import private_settings

_log = logging.getLogger("tfrl")
_WORKER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",  # Ray leaves every GPU visible to an actor that asks for none.
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class _Process(NamedTuple):
    actor: Any
    key: str  # Under which it publishes its heartbeat.


class HeartbeatMonitor:
    """An actor that carries messages between the driver and actors that are busy with a call.

    They cannot be asked directly: Ray takes the main thread, which some simulators need, from an
    actor that answers two calls at once.
    """

    def __init__(self) -> None:
        self._beats = collections.Counter[str]()
        self._interrupted: set[str] = set()

    def report(self, key: str, has_progressed: bool) -> bool:
        """Gives whether that actor should abandon its call."""
        self._beats[key] += has_progressed
        return key in self._interrupted

    def beats(self, key: str) -> int:
        return self._beats[key]

    def interrupt(self, key: str) -> None:
        self._interrupted.add(key)


class RayActorShell(ActorShell):
    """A shell in a process of its own, which is made to look like the driver's."""

    def __init__(
        self,
        monitor: Any,
        key: str,
        period: float,
        threads: int,
        imports: Imports,
        specs: list[bytes],
    ) -> None:
        super().__init__()
        os.environ.update(_WORKER_ENVIRONMENT, TF_NUM_INTRAOP_THREADS=str(threads))
        # Only XLA runs here, and oneDNN would announce itself.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        imports.adopt()
        self._specs = specs
        _unblock_sigterm()
        threading.Thread(target=self._beat, args=(monitor, key, period), daemon=True).start()

    def run(self, method: str, *args: Any) -> Any:
        if method == "start":  # Unpickled here, so that a failed import is reported like any error.
            result = super().run(method, self._start, *args)
        else:
            result = super().run(method, *args)
        return result._replace(cause=None) if isinstance(result, Failure) else result

    def _start(self, pickled: bytes) -> Any:
        for spec in self._specs:
            with contextlib.suppress(Exception):  # This node may lack an unrelated environment.
                loaded = cloudpickle.loads(spec)
                gymnasium.registry.setdefault(loaded.id, loaded)
        with Stream(0):  # This imports modules, which may draw.
            factory, *args = cloudpickle.loads(pickled)
        return factory(*args)

    def _beat(self, monitor: Any, key: str, period: float) -> None:
        last = None
        while True:
            progress = getattr(self.actor, "progress", lambda: None)()
            if ray.get(monitor.report.remote(key, progress is None or progress != last)):
                getattr(self.actor, "abandon", lambda: None)()
            last = progress
            time.sleep(period)


class RayHosts:
    """Uses the Ray that is running, joins `address`, or starts a private one."""

    _users = 0  # Of a Ray that tfrl connected, and so must disconnect.
    _session = contextlib.ExitStack()

    def __init__(
        self,
        address: str | None,
        count: int,
        cpus: float,
        timeout: float,
        start_timeout: float = 600,
    ) -> None:
        """Is for `count` workers of `cpus` each, which may wait `start_timeout` for those CPUs."""
        self._cpus, self._period = cpus, min(timeout / 8, 0.5)
        self._counted = not ray.is_initialized() or RayHosts._users > 0
        if not ray.is_initialized():
            RayHosts._session.close()
            RayHosts._users = 0
            RayHosts._session.enter_context(connected(address, math.ceil(count * cpus)))
        elif address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise ConfigError(
                f"`ray_address` is {address!r}, but this process is already connected to Ray at "
                f"{ray.get_runtime_context().gcs_address}. Leave it out, or call ray.shutdown()."
            )
        RayHosts._users += self._counted
        if self._counted and not address and not os.environ.get("RAY_ADDRESS"):
            self._cpus = 0  # A private Ray has room for whatever tfrl asks of it.
        self._count, self._deadline = count, time.monotonic() + start_timeout
        self._pending: list[Any] = []  # For each worker that may lack CPUs, a call that awaits it.
        self._is_short = bool(shortage := _shortage(count, self._cpus))
        if shortage:
            _log.warning("%s Waiting up to %g s for more.", shortage, start_timeout)
        self._threads = max(math.floor(cpus), 1)
        # Ray's server would keep 3 kB about every call, up to hundreds of megabytes.
        self._shell = ray.remote(enable_task_events=False)(RayActorShell)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._monitor: Any = ray.remote(
            num_cpus=0,
            scheduling_strategy=here,  # So that it outlives any other node.
            max_restarts=-1,
            max_task_retries=-1,
            enable_task_events=False,
        )(HeartbeatMonitor).remote()

    def spawn(self, is_light: bool) -> _Process:
        key = uuid.uuid4().hex
        actor = self._shell.options(num_cpus=0 if is_light else self._cpus, num_gpus=0).remote(
            self._monitor, key, self._period, self._threads, Imports.here(), _registered_specs()
        )
        if self._is_short and not is_light:  # Asked for anyway, so that an autoscaler adds nodes.
            self._pending.append(actor.run.remote("close"))  # It has nothing to close yet.
        return _Process(actor, key)

    def call(self, process: _Process, method: str, *args: Any) -> Any:
        return process.actor.run.remote(method, *([_pickled(args)] if method == "start" else args))

    def wait(self, handles: Sequence[Any], timeout: float) -> list[Any]:
        ray.wait(list(handles), timeout=timeout)
        if self._pending:
            self._check_pending()
        return ray.wait(list(handles), num_returns=len(handles), timeout=0)[0]

    def _check_pending(self) -> None:
        self._pending = ray.wait(self._pending, num_returns=len(self._pending), timeout=0)[1]
        self._is_short = bool(self._pending)
        if self._pending and time.monotonic() > self._deadline:
            waiting, self._pending = len(self._pending), []
            raise WorkerError(
                f"{self._count} workers need {self._count * self._cpus:g} CPUs, and {waiting} of "
                "them found no room within `worker_start_timeout_s`: the Ray cluster has "
                f"{ray.cluster_resources().get('CPU', 0):g} in all. Add nodes, or lower "
                "`num_workers` or `num_cpus_per_worker`."
            )

    def result(self, handle: Any) -> Any:
        try:
            return ray.get(handle)
        except ray.exceptions.RayTaskError as error:
            return Failure(str(error))
        except ray.exceptions.RayError as error:
            return Failure(f"its process was lost. {' '.join(str(error).split())}", lost=True)

    def heartbeat(self, process: _Process) -> object:
        return ray.get(self._monitor.beats.remote(process.key))

    def share(self, value: Any) -> Any:
        try:
            return ray.put(value)
        except TypeError as error:
            raise ConfigError(f"{value!r} cannot be sent to Ray workers: {error}") from None

    def interrupt(self, process: _Process) -> None:
        self._monitor.interrupt.remote(process.key)

    def kill(self, process: _Process) -> None:
        if ray.is_initialized():
            ray.kill(process.actor)

    def close(self) -> None:
        self._monitor = None  # Ray ends an actor that nothing refers to.
        if self._counted:
            self._counted = False
            RayHosts._users -= 1
            if not RayHosts._users:
                RayHosts._session.close()


@contextlib.contextmanager
def connected(address: str | None, cpus: int, shows_output: bool = True) -> Iterator[None]:
    address = address or os.environ.get("RAY_ADDRESS")  # As `ray job submit` sets it.
    before = set(psutil.Process().children(recursive=True))
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=shows_output)
        else:
            with _sigterm_blocked():
                start_locally(cpus, shows_output)
    except ConfigError:
        raise
    except (ConnectionError, ValueError) as error:
        raise WorkerError(f"Cannot reach Ray at {address}: {error}") from None
    started = set(psutil.Process().children()) - before
    try:
        if not address:  # Ray's agents would spend a minute looking for a server that is gone.
            reaper.watch((process.pid for process in _family(started)), grace_s=0)
        yield
    finally:
        family = _family(started)  # Ray's shutdown does not wait for its own processes' children.
        # It waits a second for each that SIGTERM does not reach, and needs none of those in Python.
        _kill([process for process in started if _runs_python(process)])
        ray.shutdown()
        _kill(family)


def start_locally(cpus: int, shows_output: bool) -> None:
    """Tries twice: on a busy machine one of Ray's processes now and then fails to come up."""
    before = set(psutil.Process().children())
    with private_settings():
        for _ in range(2):
            try:
                ray.init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    log_to_driver=shows_output,
                    logging_level=logging.ERROR,
                )
                return
            except Exception as error:  # Ray raises this very class, and leaves its processes.
                _kill(_family(set(psutil.Process().children()) - before))
                ray.shutdown()
                reason = str(error)
    raise WorkerError(f"Ray did not start on this machine: {reason}")


def _runs_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.exe() == psutil.Process().exe()
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def _family(parents: set[psutil.Process]) -> list[psutil.Process]:
    family = list(parents)
    for process in parents:
        with contextlib.suppress(psutil.Error):
            family += process.children(recursive=True)
    return family


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Processes that start inside the block leave SIGTERM to the driver.

    A scheduler sends it to every process of a job. If Ray obeyed, the driver would wait for Ray
    instead of saving.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unblock_sigterm() -> None:
    """A worker goes on ignoring it, but must not pass that on to a simulator that it starts."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _shortage(count: int, each: float) -> str | None:
    free = ray.available_resources().get("CPU", 0)
    # In a placement group, as in a Tune trial, they have been reserved.
    if free >= count * each or ray.util.get_current_placement_group():
        return None
    return (
        f"{count} workers need {count * each:g} CPUs, but the Ray cluster has {free:g} available, "
        f"of {ray.cluster_resources().get('CPU', 0):g}."
    )


def _registered_specs() -> list[bytes]:
    """The Gymnasium ids that the driver knows, which a user's own code may look up."""
    specs = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # If it is needed, its absence will be reported.
            specs.append(cloudpickle.dumps(spec))
    return specs


def _pickled(args: Any) -> bytes:
    try:
        return cloudpickle.dumps(args)
    except Exception as error:
        raise ConfigError(
            f"The environment, model or `env_config` cannot be sent to Ray workers: {error}. Make "
            "open files, locks and the like inside the environment, or set num_workers=0."
        ) from None
