"""Selecting, comparing and formatting records."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.results import Record
from benchmarks.workloads import WORKLOADS

PEERS = ("transformers", "ctranslate2", "ctranslate2-parallel")
CTRANSLATE2 = PEERS[1:]
FAMILY_ORDER = ("t5x_lite", "replay", *PEERS, "machine")
PRECISION_ORDER = ("float32", "bfloat16", "int8")
APART = "†"


def select(records: Iterable[Record], **wanted: Any) -> list[Record]:
    """The records whose fields have these values; a tuple stands for any of its items."""
    allowed = {key: one if isinstance(one, tuple) else (one,) for key, one in wanted.items()}
    return [r for r in records if all(r.get(key) in values for key, values in allowed.items())]


def group_by(records: Iterable[Record], *fields: str) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return groups


def in_order(records: Iterable[Record]) -> list[Record]:
    records = list(records)
    models = list(dict.fromkeys(record["model"] for record in records))

    def place(record: Record) -> tuple[Any, ...]:
        return (
            models.index(record["model"]),
            list(WORKLOADS).index(record["workload"]),
            record["variant"],
            FAMILY_ORDER.index(record["family"]),
            [-part for part in version_numbers(jax_version(record))],
            PRECISION_ORDER.index(record.get("precision", "float32")),
            record["case"].rjust(4),
        )

    return sorted(records, key=place)


def jax_version(record: Record) -> str:
    return record["versions"].get("jax", "")


def version_numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


def seconds(record: Record) -> float:
    """The figure that is compared. A minimum would favour the tool that had more runs."""
    return statistics.median(record["seconds"])


def fastest(records: Iterable[Record]) -> Record | None:
    return min(records, key=seconds, default=None)


def beside(records: Iterable[Record], record: Record, **wanted: Any) -> list[Record]:
    """The records of the same model and workload as `record`."""
    same = {field: record[field] for field in ("model", "workload", "variant")}
    return select(records, **same, **wanted)


def apart(first: Record, second: Record) -> str:
    """Marks a comparison whose two sides did not take turns in one run."""
    return "" if first["run"] == second["run"] else APART


def time_ratio(first: Record | None, second: Record | None) -> str:
    if first is None or second is None:
        return ""
    return f"{seconds(first) / seconds(second):.2f}{apart(first, second)}"


def short_model(record: Record) -> str:
    return " ".join(filter(None, [record["model"].rpartition("/")[2], record["variant"]]))


def figure(value: float | None, scale: float = 1.0) -> str:
    """Three significant digits or whole units, or nothing for what was not measured."""
    if value is None:
        return ""
    value *= scale
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Markdown, without the columns that have nothing in them."""
    cells = [{key: "" if one is None else str(one) for key, one in row.items()} for row in rows]
    names = dict.fromkeys(name for row in cells for name in row)
    columns = [name for name in names if any(row.get(name) for row in cells)]
    if not columns:
        return ""
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
