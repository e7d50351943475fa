"""What `/metrics` reports."""

import dataclasses
from collections.abc import Iterator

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
        where = {"namespace": "t5x_lite", "registry": self.registry}
        self.requests = prometheus.Counter("requests", "By status.", ["status"], **where)  # type: ignore[arg-type]
        self.tokens = prometheus.Counter("tokens", "Of answered requests.", ["kind"], **where)  # type: ignore[arg-type]
        self.first_token = prometheus.Histogram(
            "first_token_seconds",
            "Until the first text could be sent.",
            **where,  # type: ignore[arg-type]
        )
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        for name, value in self._predictor.engine.load._asdict().items():
            yield GaugeMetricFamily(f"t5x_lite_{name}", _GAUGES[name], value)
        for name, value in dataclasses.asdict(self._predictor.stats).items():
            yield CounterMetricFamily(f"t5x_lite_{name}", f"Predictor.stats.{name}.", value)
