"""What the server tells Prometheus. No label holds a client's text, so their number is bounded."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

PATH = "/monitoring/prometheus/metrics"  # As in TF Serving's documentation.
_BUCKETS = [x * 10.0**power for power in range(-4, 1) for x in (1, 2.5, 5)]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model, self._registry = model, prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "tfrl", "registry": self._registry}
        self._requests = Counter(
            "requests", "Predict requests.", ["model", "protocol", "status"], **own
        )
        self._seconds = Histogram(
            "request_seconds", "Their times.", ["model", "protocol"], buckets=_BUCKETS, **own
        )
        self._decisions = Counter("decisions", "Actions chosen.", ["model", "version"], **own)
        self._versions = Gauge(
            "version_available",
            "1 if it is served, and 0 if it failed to load.",
            ["model", "version"],
            **own,
        )

    @contextlib.contextmanager
    def request(self, protocol: str) -> Iterator[None]:
        began, status = time.perf_counter(), "OK"
        try:
            yield
        except Exception as error:
            status = getattr(getattr(error, "code", None), "name", "INTERNAL")
            raise
        finally:
            self._requests.labels(self._model, protocol, status).inc()
            self._seconds.labels(self._model, protocol).observe(time.perf_counter() - began)

    def decided(self, version: int, rows: int) -> None:
        self._decisions.labels(self._model, version).inc(rows)

    def text(self, versions: dict[int, bool]) -> bytes:
        self._versions.clear()
        for version, is_available in versions.items():
            self._versions.labels(self._model, version).set(is_available)
        return prometheus_client.generate_latest(self._registry)
