"""The tables of the report. Each takes the records of one machine and returns Markdown."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.costs import WIDTHS, floor
from benchmarks.report.records import (
    PEERS,
    PRECISION_ORDER,
    beside,
    fastest,
    figure,
    group_by,
    in_order,
    seconds,
    select,
    short_model,
    table,
    time_ratio,
)
from benchmarks.results import Record
from benchmarks.workloads.forced import SHAPES

Row = dict[str, Any]


def speed_table(records: list[Record]) -> str:
    def row(record: Record) -> Row:
        return {
            "workload": f"`{record['workload']}`",
            "tool": record["tool"],
            **_times(record),
            "speed over best peer": _over_best_peer(records, record),
            **_start_and_memory(record),
            "same output": _agreement(records, record),
        }

    return _by_model(select(records, workload=tuple(SHAPES)), row)


def corpus_table(records: list[Record]) -> str:
    def row(record: Record) -> Row:
        return {
            "tool": record["tool"],
            "rule": record["case"],
            "batch": record["batch_size"],
            "seconds": figure(seconds(record)),
            "runs": len(record["seconds"]),
            "sacreBLEU": f"{record['bleu']:.2f}",
            "speed over best peer": _over_best_peer(records, record),
            **_start_and_memory(record),
            "compilations, first run": record["cold_compilations"],
            "compilations, timed run": record["counts"].get("compilations"),
        }

    return _by_model(select(records, workload="corpus"), row)


def engine_table(records: list[Record]) -> str:
    def row(record: Record) -> Row:
        return {
            "workload": f"`{record['workload']}`",
            "case": record["case"],
            "tool": record["tool"],
            **_times(record),
            "first run s": figure(record["cold_seconds"]),
            "steps": record["counts"]["decode_steps"] if record["workload"] == "limit" else None,
            "GB in the run": figure(record.get("run_peak_bytes"), 1e-9),
            "compilations, timed run": record.get("counts", {}).get("compilations"),
        }

    return _by_model(select(records, workload=("typing", "limit", "scaling", "startup")), row)


def constraints_table(records: list[Record]) -> str:
    def row(record: Record) -> Row:
        case = record["case"].partition(",")[0]
        free = fastest(beside(records, record, tool=record["tool"], case=f"{case}, unconstrained"))
        # Under beam search, the rows of the unconstrained run are longer than the best hypotheses.
        constrained = beside(records, record, tool=record["tool"], case=case) or [record]
        counts = record["counts"]
        grammar = [counts.get(f"grammar_{name}", 0) for name in ("checks", "rejections", "masks")]
        return {
            "case": record["case"],
            "tool": record["tool"],
            **_times(record),
            "ms a token": figure(seconds(record) / constrained[0]["new_tokens"], 1e3),
            "steps": counts.get("decode_steps"),
            "time over unconstrained": time_ratio(record, free),
            "checks / rejections / masks": " / ".join(map(str, grammar)) if any(grammar) else "",
        }

    return _by_model(select(records, workload="constraints"), row)


def best_ceilings(records: list[Record]) -> dict[str, Any] | None:
    """A ceiling is the machine's, so it is the best that any version of JAX reached."""
    measured = select(records, workload="ceilings")
    if not measured:
        return None
    return {
        "bytes_per_second": max(record["bytes_per_second"] for record in measured),
        "flops_per_second": {
            precision: max(record["flops_per_second"][precision] for record in measured)
            for precision in PRECISION_ORDER
        },
    }


def ceilings_table(records: list[Record]) -> str:
    ceilings = best_ceilings(records)
    if ceilings is None:
        return ""
    rates = [
        {"measured with": record["tool"], "memory, GB/s": figure(record["bytes_per_second"], 1e-9)}
        | {f"{name}, GFLOP/s": figure(x, 1e-9) for name, x in record["flops_per_second"].items()}
        for record in in_order(select(records, workload="ceilings"))
    ]

    def row(record: Record) -> Row:
        phases = record["cost"].values()
        least, bound = floor(record["cost"], record["precision"], ceilings)
        values = sum(phase["values"] for phase in phases)
        return {
            "workload": f"`{record['workload']}`",
            "tool": record["tool"],
            "GB read": figure(values * WIDTHS[record["precision"]], 1e-9),
            "GFLOP": figure(sum(phase["flops"] for phase in phases), 1e-9),
            "bound by": bound,
            "floor s": figure(least),
            "share of ceiling": f"{least / seconds(record):.0%}",
        }

    ours = select(records, family="t5x_lite", case=("", "early-stopping"))
    shares = _by_model([record for record in ours if "cost" in record], row)
    return f"{table(rates)}\n\n{shares}".strip()


def provenance(records: list[Record]) -> str:
    versions = {f"{name} {number}" for r in records for name, number in r["versions"].items()}
    signatures = {f"sacreBLEU `{r['bleu_signature']}`" for r in records if "bleu" in r}
    runs = [
        {"date": run[:10], "commit": group[0]["commit"], "command": f"`{group[0]['command']}`"}
        for (run,), group in group_by(records, "run").items()
    ]
    return f"{', '.join([*sorted(versions), *sorted(signatures)])}.\n\n{table(runs)}"


def _by_model(records: list[Record], row: Callable[[Record], Row]) -> str:
    groups = group_by(in_order(records), "model", "variant").values()
    return "\n\n".join(
        f"{short_model(group[0])}:\n\n{table([row(record) for record in group])}"
        for group in groups
    )


def _times(record: Record) -> Row:
    times = record["seconds"]
    return {
        "min s": figure(min(times)),
        "median s": figure(statistics.median(times)),
        "runs": len(times),
    }


def _start_and_memory(record: Record) -> Row:
    return {
        "load s": figure(record["load_seconds"]),
        "first run s": figure(record["cold_seconds"]),
        "peak GB": figure(record["peak_bytes"], 1e-9),
        "device GB": figure(record["device_peak_bytes"], 1e-9),
    }


def _over_best_peer(records: list[Record], record: Record) -> str:
    if record["family"] in PEERS:
        return ""
    return time_ratio(fastest(beside(records, record, family=PEERS)), record)


def _agreement(records: list[Record], record: Record) -> str:
    """How many rows equal those of transformers in float32, or failing that another peer's."""
    references = in_order(beside(records, record, family=PEERS, precision="float32"))
    if not references or references[0] is record:
        return ""
    pairs = list(zip(record["outputs"], references[0]["outputs"], strict=True))
    return f"{sum(one == other for one, other in pairs)} of {len(pairs)}"
