"""The tables of our speed over the peers': a run's, the manual's and the README's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.costs import floor
from benchmarks.report.records import (
    CTRANSLATE2,
    Bound,
    Row,
    fastest,
    figure,
    grouped,
    marks,
    seconds,
    select,
    table,
    time_ratio,
    title,
)
from benchmarks.results import Record
from benchmarks.workloads import WORKLOADS, reading


class Comparison(NamedTuple):
    ours: dict[str, Any]
    peer: dict[str, Any]


_EXACT = {"precision": "float32"}
# The peer runs these in only one of its modes, which may not be its fastest.
_FOR_QUALITY = ("beam5, hints", *reading.CASES[1:])
BEST = "fastest mode, against CTranslate2's"
EXACT = "float32, against CTranslate2's"
COMPARISONS = {
    BEST: Comparison({}, {"family": CTRANSLATE2}),
    EXACT: Comparison(_EXACT, {"family": CTRANSLATE2, **_EXACT}),
    "float32, against transformers": Comparison(_EXACT, {"family": "transformers", **_EXACT}),
}
# The least speed-up, by model, then by workload and case.
GOALS: dict[str, dict[str, dict[str, float]]] = {
    "google/flan-t5-small": {
        "greedy1": {BEST: 3, EXACT: 0.9},
        "beam8": {BEST: 2.5, EXACT: 1.3},
        "prompt8": {BEST: 14, **dict.fromkeys(list(COMPARISONS)[1:], 6)},
        "long1": {BEST: 4},
        "wide8": {BEST: 2.2},
        "rank": {EXACT: 8},
        "typing": {EXACT: 5},
    },
    "google/flan-t5-base": {
        "greedy1": {BEST: 1.2},
        "beam8": {BEST: 1.5},
        "prompt8": {BEST: 10},
        "long1": {BEST: 1.2},
        "wide8": {BEST: 1.2},
    },
    "google-t5/t5-small": {
        "corpus early-stopping": {BEST: 2, EXACT: 1.2},
        "corpus default-rule": {BEST: 2, EXACT: 1.2},
        "cold": {BEST: 1},
    },
    "facebook/bart-large-cnn": {"summarise no-prompt": {BEST: 2.4, EXACT: 1.1}},
    "openai/whisper-base": {
        "utterances beam5": {BEST: 1.8, EXACT: 1.3},
        "reading plain": {BEST: 1.5},
    },
    "random base": {
        "greedy1": {BEST: 2},
        "beam8": {BEST: 2},
        "prompt8": {BEST: 10},
        "batch256": {BEST: 1.5},
    },
    "random opus-mt": {"greedy1": {BEST: 1}, "beam8": {BEST: 1}},
    "random nllb-600m": {"greedy1": {BEST: 1}, "beam8": {BEST: 1}},
}
HEADLINES = {
    "prompt8": "8 prompts of 256 tokens, beam 4, 32 new tokens",
    "typing": "A translator typing: one more word, then the next 8 tokens",
    "beam8": "8 sentences, beam 4",
    "greedy1": "1 sentence, greedy",
    "corpus default-rule": "{variant} with t5-small, beam 4",
    "corpus early-stopping": "{variant} with t5-small, beam 4, `early_stopping=True`",
    "cold": "{variant} with t5-small as a whole process, with nothing compiled",
    "summarise no-prompt": "4 summaries with bart-large-cnn, beam 4, 64 new tokens",
    "utterances beam5": "{variant} with whisper-base, beam 5, against faster-whisper",
    "reading plain": "A reading of {variant} with whisper-base, beam 5, against faster-whisper",
}


class Line(NamedTuple):
    """Our records of one case, and their speed-ups."""

    ours: list[Record]
    ratios: dict[str, float | None]

    @property
    def key(self) -> str:
        return f"{self.ours[0]['workload']} {self.ours[0]['case']}".strip()


def lines(records: list[Record]) -> Iterator[Line]:
    compared = [name for name, each in WORKLOADS.items() if {*CTRANSLATE2} & {*each.families}]
    compared.remove("serve")  # There the peer is compared with our server, among the goals.
    for ours in grouped(select(records, family="t5x_lite", workload=tuple(compared)), "case"):
        if ours[0]["case"] in _FOR_QUALITY:
            continue
        same = {field: ours[0][field] for field in ("model", "workload", "variant", "case")}
        if same["case"] == "default-rule":  # The peers have only the other rule.
            same["case"] = "early-stopping"
        ratios = {
            name: time_ratio(fastest(records, **same, **each.peer), fastest(ours, **each.ours))
            for name, each in COMPARISONS.items()
        }
        # A fastest mode is known only if the narrowest numbers ran: on a GPU, half precision.
        peers = {each["precision"] for each in select(records, **same, family=CTRANSLATE2)}
        if not ((select(ours, precision="int8") and "int8" in peers) or "float16" in peers):
            ratios[BEST] = None
        if any(ratios.values()):
            yield Line(ours, ratios)


def speed_table(records: list[Record], *, judged: bool = False) -> str:
    """`judged` marks the ratios that miss their goals."""
    signs = marks(records)
    ceilings = {record["hardware"]: record for record in select(records, workload="ceilings")}

    def share_of_ceiling(record: Record) -> str:
        if "cost" not in record or record["hardware"] not in ceilings:
            return "-"
        least = floor(record["cost"], record["precision"], ceilings[record["hardware"]])
        return f"{least / seconds(record):.0%}"

    def row(line: Line) -> Row:
        first = line.ours[0]
        goals = GOALS.get(first["model"], {}).get(line.key, {}) if judged else {}
        modes = [fastest(line.ours, precision=precision) for precision in ("float32", "int8")]
        columns = {
            "seconds": lambda record: figure(seconds(record)),
            "peak GB": lambda record: figure(
                record.get("peak_bytes") and record["peak_bytes"] / 1e9
            ),
            "of the ceiling": share_of_ceiling,
        }
        return {
            "workload": title(first) + signs[first["hardware"]],
            **{name: _judged(ratio, goals.get(name)) for name, ratio in line.ratios.items()},
            **{
                name: " / ".join(cell(record) if record else "-" for record in modes)
                for name, cell in columns.items()
            },
        }

    return table([row(line) for line in lines(records)])


def _judged(ratio: float | None, goal: float | None) -> str:
    if ratio is None or goal is None or Bound(goal).is_met(ratio):
        return figure(ratio)
    return f"**{figure(ratio)}, missed {goal:g}**"


def headline_table(records: list[Record]) -> str:
    """The newest measurement of each headline, on its workload's usual model, and the machines."""
    oldest_first = sorted(lines(records), key=lambda line: line.ours[0]["run"])
    usual = [
        x for x in oldest_first if x.ours[0]["model"] == WORKLOADS[x.ours[0]["workload"]].model
    ]
    newest = {line.key: line for line in usual}
    shown = [newest[key] for key in HEADLINES if key in newest]
    signs = marks(line.ours[0] for line in shown)
    rows = [
        {"workload": HEADLINES[line.key].format(**line.ours[0]) + signs[line.ours[0]["hardware"]]}
        | {name: figure(ratio) for name, ratio in line.ratios.items()}
        for line in shown
    ]
    machines = " ".join(f"{sign or 'Measured on'} {name}.".strip() for name, sign in signs.items())
    return f"{table(rows)}\n\n{machines}"
