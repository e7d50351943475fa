"""The table that compares this checkout with the one that `--baseline` names."""

from benchmarks.report.records import Row, figure, grouped, seconds, select, table, title
from benchmarks.results import Record

MOST_TIME = 1.05


def baseline_table(records: list[Record]) -> str:
    rows = []
    for group in grouped(records, "case", "precision"):
        for baseline in select(group, family="baseline"):
            same_jax = [r for r in group if r["versions"].get("jax") == baseline["versions"]["jax"]]
            rows += [_row(ours, baseline) for ours in select(same_jax, family="t5x_lite")]
    return table(rows)


def _row(ours: Record, baseline: Record) -> Row:
    ratio = seconds(ours) / seconds(baseline)
    pairs = list(zip(ours.get("outputs", ()), baseline.get("outputs", ()), strict=True))
    return {
        "workload": title(ours),
        "precision": ours["precision"],
        "seconds": figure(seconds(ours)),
        "baseline's": figure(seconds(baseline)),
        "time over baseline's": f"**{ratio:.2f}, slower**" if ratio > MOST_TIME else f"{ratio:.2f}",
        "of the quickest runs": f"{min(ours['seconds']) / min(baseline['seconds']):.2f}",
        "runs": f"{len(ours['seconds'])} / {len(baseline['seconds'])}",
        "same output": f"{sum(a == b for a, b in pairs)} of {len(pairs)}" if pairs else "-",
    }
