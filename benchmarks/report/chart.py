"""The chart: our speed over the fastest peer's, on a scale that shows a loss as it does a win."""

from pathlib import Path
from typing import Any

from benchmarks.report.records import (
    PEERS,
    PRECISION_ORDER,
    fastest,
    group_by,
    in_order,
    jax_version,
    seconds,
    select,
    short_model,
    version_numbers,
)
from benchmarks.results import Record

COLOURS = dict(zip(PRECISION_ORDER, ("#0072b2", "#e69f00", "#009e73"), strict=True))
BAR_HEIGHT = 0.28

# By the label of a row, then by precision.
SpeedUps = dict[str, dict[str, float]]


def speed_ups(records: list[Record]) -> SpeedUps:
    """For each workload, with the newest JAX that it was run on."""
    rows = {}
    comparable = in_order(select(records, case=("", "early-stopping")))
    for (workload, _, _), group in group_by(comparable, "workload", "model", "variant").items():
        ours, peer = select(group, family="t5x_lite"), fastest(select(group, family=PEERS))
        if not ours or peer is None:
            continue
        newest = max(map(jax_version, ours), key=version_numbers)
        label = f"{workload}, {short_model(peer)}\nJAX {newest} against {peer['tool']}"
        rows[label] = {
            record["precision"]: seconds(peer) / seconds(record)
            for record in ours
            if jax_version(record) == newest
        }
    return rows


def draw(records: list[Record], path: Path) -> bool:
    """Writes the chart, if there is anything to compare."""
    machines = {key[0]: speed_ups(group) for key, group in group_by(records, "hardware").items()}
    machines = {name: rows for name, rows in machines.items() if rows}
    if not machines:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    heights = [0.55 * len(rows) + 1.2 for rows in machines.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    panels = figure.subplots(len(machines), squeeze=False, height_ratios=heights)
    for (axes,), (name, rows) in zip(panels, machines.items(), strict=True):
        _draw_bars(axes, rows)
        _draw_scale(axes, [value for row in rows.values() for value in row.values()])
        axes.set_title(name, fontsize=10)
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "t5x_lite", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
    return True


def _draw_bars(axes: Any, rows: SpeedUps) -> None:
    for offset, (precision, colour) in enumerate(COLOURS.items(), start=-1):
        values = {n: row[precision] for n, row in enumerate(rows.values()) if precision in row}
        if values:
            places = [place + offset * BAR_HEIGHT for place in values]
            widths = [value - 1 for value in values.values()]
            bars = axes.barh(places, widths, BAR_HEIGHT, left=1, color=colour, label=precision)
            axes.bar_label(bars, [f"{v:.2f}" for v in values.values()], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_scale(axes: Any, values: list[float]) -> None:
    low, high = min(1, *values) / 1.5, max(1, *values) * 1.5
    axes.set_xscale("log", base=2)
    ticks = [2.0**power for power in range(-8, 12) if low <= 2.0**power <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(low, high)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed of t5x_lite over the fastest peer's (left of 1 is a loss)", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
