"""Takes runs into benchmarks/results.jsonl, and writes the manual's and the README's tables."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.processes import CHECKOUT
from benchmarks.protocol import BenchmarkError
from benchmarks.report.baseline import baseline_table
from benchmarks.report.goals import goals_table
from benchmarks.report.records import marks, select
from benchmarks.report.speed import headline_table, speed_table
from benchmarks.results import Record

_PACKAGES = {"jax": "JAX", "ctranslate2": "CTranslate2", "transformers": "transformers"}
_PACKAGES["faster-whisper"] = "faster-whisper"


def machines(records: list[Record]) -> str:
    """Which machine each sign stands for, with the versions that ran on it."""
    items, signs = [], marks(records)
    unsigned = "No sign" if len(signs) > 1 else "Every figure"
    for hardware, sign in signs.items():
        own = select(records, hardware=hardware)
        found = {(name, r["versions"].get(key)) for key, name in _PACKAGES.items() for r in own}
        versions = ", ".join(sorted(f"{name} {number}" for name, number in found if number))
        items.append(f"- {sign.strip() or unsigned}: {hardware}; {versions}.")
    return "\n".join(items)


# The blocks that each page has, by the names in their markers.
PAGES = {
    "README.md": {"speed": headline_table},
    "docs/performance.md": {"machines": machines, "speed": speed_table, "figures": goals_table},
}


def summary(records: list[Record]) -> str:
    """The tables of one run, for the terminal. Only these show the goals."""
    judged = (table(records, judged=True) for table in (speed_table, goals_table))
    tables = *judged, baseline_table(records)
    return "\n\n".join(filter(None, tables))


def with_block(page: str, name: str, content: str) -> str:
    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    before, found_start, rest = page.partition(start)
    _, found_end, after = rest.partition(end)
    if not (found_start and found_end):
        raise BenchmarkError(f"The page needs the line {start}, and later {end}.")
    return f"{before}{start}\n{content}\n{end}{after}"


def published(records: list[Record], checkout: Path = CHECKOUT) -> dict[Path, str]:
    """What each file holds when it is in step with `records`."""
    files = {checkout / results.PUBLISHED_FILE: results.as_lines(records)}
    for name, blocks in PAGES.items():
        page = (checkout / name).read_text(encoding="utf-8")
        for block, render in blocks.items():
            page = with_block(page, block, render(records))
        files[checkout / name] = page
    return files


def main(arguments: Sequence[str], checkout: Path = CHECKOUT) -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files that runs wrote with --output")
    try:
        new = [
            record for path in parser.parse_args(arguments).runs for record in results.read(path)
        ]
        records = results.merged(results.read(checkout / results.PUBLISHED_FILE), new)
    except OSError as error:
        raise BenchmarkError(f"{error.filename} cannot be read: {error.strerror}.") from None
    for path, content in published(records, checkout).items():
        path.write_text(content, encoding="utf-8")
    return 0
