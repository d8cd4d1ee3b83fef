"""Says that a run is alive, while its start or an iteration takes long."""

import logging
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tfrl.training.loops import Loop

_EVERY_S = 5.0
_log = logging.getLogger("tfrl")


class Watch:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tfrl-watch", daemon=True)
        self.begin(None)

    def begin(self, loop: "Loop | None") -> None:
        """Marks the beginning of an iteration, or with None of the start."""
        self._since = time.monotonic(), loop, loop and loop.workers and loop.workers.steps_taken()

    def _run(self) -> None:
        while not self._stopping.wait(_EVERY_S):
            began, loop, before = self._since
            if (seconds := time.monotonic() - began) < _EVERY_S:
                continue
            if loop is None:
                doing = "making the environments and the model"
            elif loop.workers and loop.workers.is_sampling:
                steps = loop.workers.steps_taken() - (before or 0)
                doing = f"sampling, {steps:,} steps so far" if steps else "sampling"
            elif loop.mid_iteration:
                doing = "learning" if loop.policies.updates else "compiling"
            else:
                doing = "evaluating, saving, exporting or waiting for workers"
            _log.info("Still %s (%.0f s).", doing, seconds)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._thread.join()
