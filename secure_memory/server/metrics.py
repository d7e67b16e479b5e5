"""Prometheus metrics. Every label is a route's template, a code or a name that the operator chose."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_PREFIX = "secure_memory_"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self) -> None:
        # Not the library's global registry, since one process may hold several applications.
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests answered.", "route", "status")
        self._errors = self._counter("errors", "Requests that were refused or failed.", "code", "tenant")
        self._tasks = self._counter("scheduled_tasks", "Scheduled tasks that this node ran.", "task", "outcome")
        self._seconds = Histogram(
            _PREFIX + "request_seconds", "Time to answer.", ["route"], registry=self.registry, buckets=_SECONDS
        )
        # Looking labels up costs more than counting.
        self._by_route: dict[tuple[str | None, int], tuple[Counter, Histogram]] = {}
        self.in_flight = 0
        self.watch("requests_in_flight", "Requests that have no whole answer yet.", lambda: self.in_flight)

    def watch(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(_PREFIX + name, description, registry=self.registry).set_function(read)

    def count_request(self, route: str | None, status: int, seconds: float) -> None:
        if not (series := self._by_route.get((route, status))):
            series = self._requests.labels(route or "", status), self._seconds.labels(route or "")
            self._by_route[route, status] = series
        series[0].inc()
        series[1].observe(seconds)

    def count_error(self, code: str, tenant: str | None) -> None:
        """The tenant is that of a valid credential, never the one in the path."""
        self._errors.labels(code, tenant or "").inc()

    def count_task(self, task: str, outcome: str) -> None:
        self._tasks.labels(task, outcome).inc()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, description, labels, registry=self.registry)
