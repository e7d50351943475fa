"""Turns result files into the figures of docs/performance.md."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.processes import CHECKOUT
from benchmarks.protocol import BenchmarkError
from benchmarks.report import chart, tables
from benchmarks.report.goals import goals_table
from benchmarks.report.records import group_by
from benchmarks.results import Record

START, END = "<!-- figures: start -->", "<!-- figures: end -->"
SECTIONS = {
    "Goals": goals_table,
    "Fixed shapes": tables.speed_table,
    "Corpus": tables.corpus_table,
    "Typing, limit, scaling and start-up": tables.engine_table,
    "Constraints": tables.constraints_table,
    "Ceilings": tables.ceilings_table,
    "Versions and commands": tables.provenance,
}


def render(records: list[Record]) -> str:
    parts = []
    for (hardware,), group in group_by(records, "hardware").items():
        parts.append(f"### {hardware}")
        for title, section in SECTIONS.items():
            if body := section(group):
                parts += [f"#### {title}", body]
    return "\n\n".join(parts)


def with_figures(page: str, figures: str) -> str:
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise BenchmarkError(f"The page needs the line {START}, and later {END}.")
    return f"{before}{START}\n\n{figures}\n\n{END}{after}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark report", description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="by default, benchmarks/measurements/*.jsonl"
    )
    parser.add_argument("--page", type=Path, default=CHECKOUT / "docs" / "performance.md")
    parser.add_argument("--print", action="store_true", help="show the tables and write nothing")
    options = parser.parse_args(arguments)
    try:
        records = results.read_latest(options.files or results.RESULTS_FOLDER.glob("*.jsonl"))
        page = "" if options.print else options.page.read_text(encoding="utf-8")
    except OSError as error:
        raise BenchmarkError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if not records:
        raise BenchmarkError("There are no results yet. Run scripts/benchmark first.")
    figures = render(records)
    if options.print:
        print(figures)
        return 0
    image = options.page.with_suffix(".svg")
    if chart.draw(records, image):
        figures = f"![Speed of t5x_lite against the fastest peer]({image.name})\n\n{figures}"
    options.page.write_text(with_figures(page, figures), encoding="utf-8")
    return 0
