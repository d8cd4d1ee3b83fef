"""Sources whose batches are learned from once, soon after they were sampled."""

import collections
import statistics
from collections.abc import Mapping

import numpy as np

from tfrl.configs.common import OnlineConfig
from tfrl.configs.on_policy import A3CSettings, IMPALASettings
from tfrl.ops.weights import prefixed
from tfrl.rollout.spec import Piece, Sample
from tfrl.sources.base import Metrics, Source
from tfrl.specs.fragment import Columns, Fragment, part_of


class Fresh(Source[OnlineConfig]):
    """A batch by the current weights.

    Agents that act together fill one exactly. Where they take turns or come and go, the columns in
    flight at an update go into the next one, with the probabilities that they had.
    """

    def size_up(self) -> None:
        self._waiting = Columns()

    def gather(self) -> list[Sample]:
        if self.policy.role:  # How many columns a round of games fills is not known beforehand.
            return self.workers.gather_round()
        return self.workers.gather(self.own.batch_columns)

    def add(self, piece: Piece) -> None:
        self._waiting.add(piece.fragment)

    def take(self) -> Fragment | None:
        batch = self._waiting.take(self.own.batch_columns)
        return batch and self.priced(batch)

    def arrays(self) -> dict[str, np.ndarray]:
        waiting = self._waiting.arrays() if self.config.exact_resume else {}
        return prefixed(f"{self.policy.prefix}waiting", waiting)

    def load_arrays(self, arrays: Mapping[str, np.ndarray], is_exact: bool) -> None:
        if is_exact:
            self._waiting = Columns(part_of(arrays, f"{self.policy.prefix}waiting/"))


class Gradients(Source[A3CSettings]):
    """Workers compute gradients, and the driver applies each as it arrives."""

    has_job = True

    def size_up(self) -> None:
        self.width, self.updates_per_step = self.own.batch_columns, self.config.grads_per_step
        self._arrived = collections.deque[Piece]()
        self._lags = collections.deque[int](maxlen=self.updates_per_step)

    def gather(self) -> list[Sample]:
        return self.workers.stream(self.config.batch_columns, self.wait_s)

    def add(self, piece: Piece) -> None:
        self._arrived.append(piece)

    def take(self) -> Piece | None:
        return self._arrived.popleft() if self._arrived else None

    def learn(self, piece: Piece, timesteps: int) -> Metrics:
        self._lags.append(self.updates - piece.version)
        metrics = super().learn((piece.fragment, piece.result), timesteps)
        return metrics | {"policy_lag": statistics.fmean(self._lags)}


class Queue(Source[IMPALASettings]):
    """Workers fill a bounded queue, and a learner thread drains it. A full queue pauses them."""

    is_threaded = True
    wait_s = 0.02

    def size_up(self) -> None:
        self._waiting, self._versions = Columns(), list[int]()  # Of each waiting column.
        self._taken = self._learned = 0  # Batches. Each count is one thread's to change.

    def gather(self) -> list[Sample]:
        return self.workers.stream(self.config.envs_per_sampler, self.wait_s)

    def add(self, piece: Piece) -> None:
        self._waiting.add(piece.fragment)
        self._versions += [piece.version] * piece.fragment.width

    def is_full(self) -> bool:
        return self._waiting.width >= self.own.batch_columns

    def take(self) -> tuple[Fragment, float] | None:
        has_room = self._taken - self._learned <= self.config.learner_queue_size
        if not (has_room and (batch := self._waiting.take(self.own.batch_columns))):
            return None
        self._taken += 1
        version = statistics.fmean(self._versions[: batch.width])
        del self._versions[: batch.width]
        return batch, version

    def learn(self, batch: tuple[Fragment, float], timesteps: int) -> Metrics:
        lag = self.updates - batch[1]
        metrics = super().learn(batch[0], timesteps)
        self._learned += 1
        return metrics | {"policy_lag": lag}

    def status(self) -> Metrics:
        return {"learner/queue_size": max(self._taken - self._learned - 1, 0)}
