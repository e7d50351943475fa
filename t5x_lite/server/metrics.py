"""Collects the Prometheus metrics that `/metrics` reports."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from t5x_lite.text.predictor import Predictor

_GAUGES = {
    "waiting": "Inputs in the queue.",
    "running": "Inputs that have started.",
    "slots": "Slots that the batches hold.",
}


class Metrics:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.registry = predictor, prometheus.CollectorRegistry()
        where: dict[str, Any] = {"namespace": "t5x_lite", "registry": self.registry}
        self.requests = prometheus.Counter("requests", "Requests, by status.", ["status"], **where)
        self.tokens = prometheus.Counter(
            "tokens", "Tokens of answered requests.", ["kind"], **where
        )
        self.first_token = prometheus.Histogram(
            "first_token_seconds",
            "The time until a request's first text could be sent.",
            **where,
        )
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)

    def count_request(self, status: int) -> None:
        self.requests.labels(status).inc()

    def collect(self) -> Iterator[Metric]:
        for name, value in self._predictor.engine.load._asdict().items():
            yield GaugeMetricFamily(f"t5x_lite_{name}", _GAUGES[name], value)
        for name, value in dataclasses.asdict(self._predictor.stats).items():
            yield CounterMetricFamily(f"t5x_lite_{name}", f"Predictor.stats.{name}.", value)
