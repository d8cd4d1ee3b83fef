"""Where a pool's actors live: the interface, and the host that is the driver itself."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tfrl.base.errors import ConfigError, DataError, WorkerError


class Failure(NamedTuple):
    """What a call gives in place of its result."""

    message: str
    lost: bool = False  # The process is gone or stuck, as opposed to having raised.
    kind: type[Exception] | None = None  # Set where the error is tfrl's own, and says it all.
    cause: BaseException | None = None  # Only within one process.


class ActorShell:
    """Holds one actor, and turns what it raises into a `Failure`."""

    def __init__(self) -> None:
        self.actor: Any = None

    def run(self, method: str, *args: Any) -> Any:
        """Calls a method of the actor. `start` makes a new one from a factory and its arguments."""
        try:
            if method == "start":
                with contextlib.suppress(Exception):  # It has failed once already.
                    self._close()
                self.actor = args[0](*args[1:])
                return None
            return self._close() if method == "close" else getattr(self.actor, method)(*args)
        except (ConfigError, DataError, WorkerError) as error:
            return Failure(str(error), kind=type(error))
        except Exception as error:
            frames = "".join(traceback.format_exception(error)).rstrip()
            return Failure(f"{type(error).__name__}: {error}\n\n{frames}", cause=error)

    def _close(self) -> None:
        actor, self.actor = self.actor, None
        if hasattr(actor, "close"):
            actor.close()


class Hosts(Protocol):
    """Makes processes that each run a `ActorShell`, and carries calls to them, in order."""

    def spawn(self, is_light: bool) -> Any: ...

    def call(self, process: Any, method: str, *args: Any) -> Any:
        """Starts a call, and gives a handle to it."""

    def wait(self, handles: Sequence[Any], timeout: float) -> list[Any]:
        """The handles that are done, as soon as any is."""

    def result(self, handle: Any) -> Any: ...

    def heartbeat(self, process: Any) -> object:
        """A value that keeps changing while the process makes progress."""

    def share(self, value: Any) -> Any:
        """Stores an argument once, as it is now, for many calls."""

    def interrupt(self, process: Any) -> None:
        """Calls the actor's `abandon`, if it has one, without waiting for the call in progress."""

    def kill(self, process: Any) -> None: ...

    def close(self) -> None: ...


class _Deferred:
    def __init__(self, run: Callable[[], Any]) -> None:
        self.run, self.value = run, None


class LocalHosts:
    """Actors in the driver. A call runs when it is waited for."""

    def spawn(self, is_light: bool) -> ActorShell:
        return ActorShell()

    def call(self, process: ActorShell, method: str, *args: Any) -> _Deferred:
        return _Deferred(lambda: process.run(method, *args))

    def wait(self, handles: Sequence[_Deferred], timeout: float) -> list[_Deferred]:
        for handle in handles:
            handle.value = handle.run()
        return list(handles)

    def result(self, handle: _Deferred) -> Any:
        return handle.value

    def heartbeat(self, process: ActorShell) -> object:
        return object()

    def share(self, value: Any) -> Any:
        return value

    def interrupt(self, process: ActorShell) -> None:
        pass

    def kill(self, process: ActorShell) -> None:
        process.run("close")

    def close(self) -> None:
        pass
