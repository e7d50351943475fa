"""The project's goals for speed, memory and quality, and whether the records meet them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from benchmarks.report.records import (
    CTRANSLATE2,
    PEERS,
    apart,
    fastest,
    group_by,
    in_order,
    jax_version,
    seconds,
    select,
    short_model,
    table,
    version_numbers,
)
from benchmarks.results import Record
from benchmarks.workloads.engine import SEARCHES

Measure = Callable[[Record, Record], float | None]
Filter = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Goal:
    """`measure` compares the fastest record that matches `ours` with that matching `other`."""

    workload: str
    text: str
    ours: Filter
    other: Filter
    measure: Measure
    at_least: float | None = None
    at_most: float | None = None
    models: tuple[str, ...] = ("",)  # Parts of the names of the models that it is set for.

    def is_met(self, value: float) -> bool:
        return value >= self.at_least if self.at_least is not None else value <= (self.at_most or 0)


def speed_up(ours: Record, other: Record) -> float:
    return seconds(other) / seconds(ours)


def slow_down(ours: Record, other: Record) -> float:
    return seconds(ours) / seconds(other)


def bleu_lost(ours: Record, other: Record) -> float:
    return other["bleu"] - ours["bleu"]


def bleu_distance(ours: Record, other: Record) -> float:
    return abs(bleu_lost(ours, other))


def share(field: str) -> Measure:
    return lambda ours, other: ours[field] / other[field] if ours[field] and other[field] else None


def own(field: str, scale: float = 1) -> Measure:
    return lambda ours, _: None if ours[field] is None else ours[field] * scale


def _ours(precision: str = "float32", **more: Any) -> Filter:
    return {"family": "t5x_lite", "precision": precision, **more}


def _against_peers() -> list[Goal]:
    small, main_case = ("t5-small",), ("", "early-stopping")
    ours, best = _ours(case=main_case), {"family": "t5x_lite", "case": main_case}
    peers, ctranslate2 = ({"family": f, "precision": "float32"} for f in (PEERS, CTRANSLATE2))
    text = "float32: speed over CTranslate2 float32"
    exact = {"greedy1": 0.9, "beam8": 1.3, "corpus": 1.2, "typing": 5}
    modes = {"greedy1": 1.2, "beam8": 1.5, "prompt8": 10, "long1": 1.2, "wide8": 1.2, "corpus": 1.5}
    best_text, best_peer = "fastest mode: speed over CTranslate2's", {"family": CTRANSLATE2}
    script, replay = {"family": "transformers"}, {"family": "replay", "precision": "float32"}
    random, exact_text = ("random",), "float32: speed over the fastest float32 peer"
    return [
        *(Goal(w, text, ours, ctranslate2, speed_up, x, models=small) for w, x in exact.items()),
        Goal("prompt8", exact_text, ours, peers, speed_up, 8, models=small),
        *(Goal(w, best_text, best, best_peer, speed_up, x) for w, x in modes.items()),
        Goal(
            "corpus", "sacreBLEU below CTranslate2 float32", ours, ctranslate2, bleu_lost, None, 0.2
        ),
        Goal("startup", "time over a transformers script's", ours, script, slow_down, None, 1),
        Goal(
            "beam8",
            "fastest mode: speed over transformers'",
            best,
            script,
            speed_up,
            5,
            None,
            random,
        ),
        Goal("prompt8", "float32: speed over replay", ours, replay, speed_up, 20, None, random),
        Goal(
            "constraints",
            "77 labels: speed over transformers",
            _ours(case="labels"),
            {"family": "transformers", "case": "labels"},
            speed_up,
            at_least=3,
        ),
    ]


def _against_ourselves() -> list[Goal]:
    early, once, ten_times = (_ours(case=case) for case in ("early-stopping", "1x", "10x"))
    memory, gigabytes = "int8: peak memory over float32's", own("peak_bytes", 1e-9)
    goals = [
        Goal("prompt8", "float32: peak GB", _ours(), _ours(), gigabytes, None, 2, ("t5-small",)),
        Goal("beam8", memory, _ours("int8"), _ours(), share("peak_bytes"), None, 0.6, ("t5-base",)),
        Goal("corpus", "compilations, first run", early, early, own("cold_compilations"), None, 20),
        Goal("scaling", "ten times the inputs: time", ten_times, once, slow_down, None, 11),
        Goal(
            "scaling",
            "ten times the inputs: memory",
            ten_times,
            once,
            share("run_peak_bytes"),
            None,
            1.1,
        ),
    ]
    for precision in ("bfloat16", "int8"):
        reduced = _ours(precision, case="early-stopping")
        text = f"{precision}: sacreBLEU away from float32"
        goals.append(Goal("corpus", text, reduced, early, bleu_distance, at_most=0.3))
    for search in SEARCHES:
        generous, tight = (_ours(case=f"{search}, limit {limit}") for limit in (1024, 32))
        text = f"{search}: time under a limit of 1,024 over 32"
        goals.append(Goal("limit", text, generous, tight, slow_down, at_most=1.25))
    costs = {"labels": 1.05, "names": 1.05, "json-sampling": 1.15, "json-beam4": 1.3}
    for case, most in costs.items():
        free, text = _ours(case=f"{case}, unconstrained"), f"{case}: time over unconstrained"
        goals.append(Goal("constraints", text, _ours(case=case), free, slow_down, at_most=most))
    return goals


GOALS = (*_against_peers(), *_against_ourselves())


def goals_table(records: list[Record]) -> str:
    versions = {jax_version(record) for record in records} - {""}
    newest_first = sorted(versions, key=version_numbers, reverse=True)
    rows = []
    for (workload, model, _), group in group_by(
        in_order(records), "workload", "model", "variant"
    ).items():
        for goal in GOALS:
            if goal.workload != workload or not any(part in model for part in goal.models):
                continue
            verdicts = {f"JAX {version}": verdict(goal, group, version) for version in newest_first}
            if any(verdicts.values()):
                bound = f"≥ {goal.at_least}" if goal.at_least else f"≤ {goal.at_most}"
                where = {"workload": f"`{workload}`", "model": short_model(group[0])}
                rows.append(where | {"measure": goal.text, "goal": bound} | verdicts)
    return table(rows)


def verdict(goal: Goal, records: list[Record], version: str) -> str:
    records = [record for record in records if jax_version(record) in (version, "")]
    ours, other = fastest(select(records, **goal.ours)), fastest(select(records, **goal.other))
    if ours is None or other is None or (value := goal.measure(ours, other)) is None:
        return ""
    text = format(value, "d" if isinstance(value, int) else ".2f") + apart(ours, other)
    return text if goal.is_met(value) else f"**{text}, missed**"
