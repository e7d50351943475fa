"""Selecting, comparing and formatting records."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.protocol import FASTER_WHISPER
from benchmarks.results import Record
from benchmarks.workloads import WORKLOADS

CTRANSLATE2 = ("ctranslate2", "ctranslate2-parallel", *FASTER_WHISPER)
Row = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Bound:
    """What a goal asks of a figure."""

    limit: float
    at_most: bool = False

    def __str__(self) -> str:
        return f"{'≤' if self.at_most else '≥'} {self.limit:g}"

    def is_met(self, value: float) -> bool:
        return value <= self.limit if self.at_most else value >= self.limit


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    """The records whose fields have these values; a tuple stands for any of its items."""
    allowed = {key: one if isinstance(one, tuple) else (one,) for key, one in wanted.items()}
    return [r for r in records if all(r.get(key) in values for key, values in allowed.items())]


def grouped(records: Iterable[Record], *fields: str) -> list[list[Record]]:
    """The records that share a model, a workload, a variant and `fields`, in the tables' order."""

    def place(record: Record) -> tuple[Any, ...]:
        workload = WORKLOADS[record["workload"]]
        model = "" if record["model"] == workload.model else record["model"]
        order = list(WORKLOADS).index(record["workload"])
        return model, order, record["variant"], *(record.get(field, "") for field in fields)

    groups: dict[tuple[Any, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(place(record), []).append(record)
    return [groups[key] for key in sorted(groups)]


def seconds(record: Record) -> float:
    """The figure that is compared. A minimum would favour the tool that had more runs."""
    return statistics.median(record["seconds"])


def fastest(records: Iterable[Record], **wanted: Any) -> Record | None:
    return min((r for r in select(records, **wanted) if "seconds" in r), key=seconds, default=None)


def time_ratio(first: Record | None, second: Record | None) -> float | None:
    """Nothing, unless both were measured and took turns in one run."""
    if first is None or second is None or first["run"] != second["run"]:
        return None
    return seconds(first) / seconds(second)


def title(record: Record, *, case: bool = True) -> str:
    """The workload, and whatever sets this measurement of it apart."""
    is_usual = record["model"] == WORKLOADS[record["workload"]].model
    model = "" if is_usual else record["model"].rpartition("/")[2]
    parts = [f"`{record['workload']}`", model, record["variant"], record["case"] * case]
    return ", ".join(filter(None, parts))


def marks(records: Iterable[Record]) -> dict[str, str]:
    """The sign that stands for each machine, the newest first. That one has none."""
    newest_first = sorted(records, key=lambda record: record["run"], reverse=True)
    machines = dict.fromkeys(record["hardware"] for record in newest_first)
    return {machine: f" {'†' * index}".rstrip() for index, machine in enumerate(machines)}


def figure(value: float | None) -> str:
    """Three significant digits or whole units, or a dash for what was not measured."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Row]) -> str:
    """Markdown, without the columns that have no figure in them."""
    if not rows:
        return ""
    columns = [name for name in rows[0] if any(row[name].strip("-/ ") for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
