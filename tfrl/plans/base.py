"""What every execution plan is, and the thread that some of them learn in."""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrl.plans.stats import RunStats

Metrics = dict[str, float]


class LearnerThread(threading.Thread):
    """Calls `learn` on each item of a bounded queue, holding `lock`."""

    def __init__(self, learn: Callable[[Any], Any], size: int, lock: Any) -> None:
        super().__init__(name="tfrl-learner", daemon=True)
        self.inbox: queue.Queue[Any] = queue.Queue(size)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._learn, self._weights_lock = learn, lock
        self._stopping, self._error = threading.Event(), None
        self.start()

    def run(self) -> None:
        try:
            while not self._stopping.is_set():
                with contextlib.suppress(queue.Empty):
                    item = self.inbox.get(timeout=0.05)
                    with self._weights_lock:
                        self._outbox.put(self._learn(item))
        except BaseException as error:
            self._error = error  # type: ignore[assignment]

    def results(self, timeout: float = 0) -> list[Any]:
        """What `learn` has returned since the last call. Raises what it raised."""
        results = []
        with contextlib.suppress(queue.Empty):
            results.append(self._outbox.get(timeout=timeout))
            while True:
                results.append(self._outbox.get_nowait())
        if self._error:
            raise self._error
        return results

    def stop(self) -> None:
        self._stopping.set()
        self.join()


class Plan:
    """Moves data to a learner. Whatever `open` starts goes on `self.cleanup`."""

    learner_thread: LearnerThread | None = None
    mid_iteration = False  # Stays true after an iteration that was cut short.
    is_sampling = False  # Only then may an iteration be cut short for lack of time.

    def __init__(
        self,
        config: Any,
        learner: Any,
        make_actor: Callable[[], Any],
        stats: RunStats,
        state: Mapping[str, Any],
    ) -> None:
        """`make_actor` works in any process. `state` is what `state()` gave, when resuming."""
        self.config, self.learner, self.stats = config, learner, stats
        self.make_actor = make_actor
        self.lock = threading.RLock()  # Whoever holds it may read or write the weights.
        with contextlib.ExitStack() as self.cleanup:
            self.open(state)
            self.cleanup = self.cleanup.pop_all()

    def open(self, state: Mapping[str, Any]) -> None:
        """Starts workers and threads."""

    def wait_until_ready(self) -> None:
        """Returns when the first step can be taken."""

    def step(self) -> Metrics:
        """Makes the least amount of progress that is worth reporting."""
        raise NotImplementedError

    def steps_taken(self) -> int | None:
        return None

    def local_envs(self) -> list[Any]:
        """Those that are being trained in, in this process."""
        return []

    def status(self) -> Metrics:
        return {"num_healthy_workers": 0, "num_worker_restarts": 0}

    def weights_changed(self) -> None:
        """Called after the weights were set from outside."""

    def state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        return {}

    def arrays(self) -> dict[str, np.ndarray]:
        """Bulk data for a checkpoint."""
        return {}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes back what `arrays()` gave."""

    def start_thread(self, learn: Callable[[Any], Any], size: int) -> LearnerThread:
        self.learner_thread = LearnerThread(learn, size, self.lock)
        self.cleanup.callback(self.learner_thread.stop)
        return self.learner_thread

    def close(self) -> None:
        self.cleanup.close()


def part_of(arrays: Mapping[str, np.ndarray], owner: object) -> dict[str, np.ndarray]:
    """The arrays named `<owner>/...`, without that prefix."""
    prefix = f"{owner}/"
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def learner_metrics(updates: list[Metrics]) -> Metrics:
    """The newest update's metrics, under their keys in a result."""
    return {f"learner/{name}": value for name, value in updates[-1].items()} if updates else {}
