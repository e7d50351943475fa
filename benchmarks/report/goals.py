"""The goals other than speed over CTranslate2: start-up, memory, quality and overheads."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.report.records import (
    CTRANSLATE2,
    Bound,
    grouped,
    marks,
    select,
    table,
    time_ratio,
    title,
)
from benchmarks.results import Record
from benchmarks.workloads import correct, engine, forced, infer, load, reading, speech

Measure = Callable[[Record, Record], float | None]
Filter = dict[str, Any]


class Goal(NamedTuple):
    """`measure` takes the record that matches `ours`, and the one that matches `other`."""

    workload: str
    text: str
    measure: Measure
    ours: Filter
    other: Filter
    bound: Bound | None = None


def _ours(precision: str = "float32", **more: Any) -> Filter:
    return {"family": "t5x_lite", "precision": precision, **more}


def _speed_up(ours: Record, other: Record) -> float | None:
    return time_ratio(other, ours)


def _own(field: str, scale: float = 1) -> Measure:
    return lambda ours, _: None if ours.get(field) is None else ours[field] * scale


def _share(field: str) -> Measure:
    return lambda ours, other: ours[field] / other[field] if ours.get(field) else None


def _bleu_lost(ours: Record, other: Record) -> float:
    return other["bleu"] - ours["bleu"]


def _percent_apart(ours: Record, other: Record) -> float:
    return abs(ours["log_prob"] / other["log_prob"] - 1) * 100


def _texts_apart(ours: Record, _: Record) -> int | None:
    return ours["texts"] - ours["equal_texts"] if "texts" in ours else None


def _total_ratio(first: Record, second: Record) -> float:
    """For runs that time each of the same calls."""
    return statistics.mean(first["seconds"]) / statistics.mean(second["seconds"])


def _outputs_apart(ours: Record, other: Record) -> int:
    return sum(a != b for a, b in zip(ours["outputs"], other["outputs"], strict=True))


def _at_most(limit: float) -> Bound:
    return Bound(limit, at_most=True)


def _start() -> Iterator[Goal]:
    ours, script = _ours(), {"family": "transformers"}
    yield Goal("startup", "seconds, with no compiled programs", _own("cold_seconds"), ours, ours)
    yield Goal(
        "startup", "time over a transformers script's", time_ratio, ours, script, _at_most(1)
    )
    ours = _ours(case="early-stopping")
    yield Goal("corpus", "seconds of the first run", _own("cold_seconds"), ours, ours)
    yield Goal("corpus", "compilations", _own("cold_compilations"), ours, ours, _at_most(20))


def _drafts() -> Iterator[Goal]:
    for precision, least in (("float32", 2.5), ("int8", 2)):
        for task in correct.TASKS:
            plain, drafted = (_ours(precision, case=task + end) for end in ("", ", draft"))
            name = f"{precision}, {task}:"
            if task == "correction":
                text, pair, bound = "speed-up from drafts", (plain, drafted), Bound(least)
            else:
                text, pair, bound = "time with drafts over without", (drafted, plain), _at_most(1.1)
            yield Goal("correct", f"{name} {text}", _total_ratio, *pair, bound)
        pair = _ours(precision, case="correction"), _ours(precision, case="correction, draft")
        yield Goal("correct", f"{precision}: outputs changed", _outputs_apart, *pair, _at_most(0))


def _quality() -> Iterator[Goal]:
    exact, peer = _ours(case="early-stopping"), {"family": CTRANSLATE2, "precision": "float32"}
    yield Goal("corpus", "sacreBLEU below CTranslate2's", _bleu_lost, exact, peer, _at_most(0.2))
    for precision in ("bfloat16", "int8"):
        ours, text = exact | {"precision": precision}, f"{precision}: sacreBLEU below float32's"
        yield Goal("corpus", text, _bleu_lost, ours, exact, _at_most(0.3))
    for precision in ("float32", "int8"):
        ours, name = _ours(precision, case="default-rule"), f"{precision}, default options:"
        pair = ours, peer | {"precision": precision}
        text = f"{name} sacreBLEU below CTranslate2's"
        yield Goal("corpus", text, _bleu_lost, *pair, _at_most(0.3))
        text = f"{name} translations with `<unk>`"
        yield Goal("corpus", text, _own("texts_with_unknown"), ours, ours, _at_most(0))
    narrow, exact = (_ours(each, case="no-prompt, scored") for each in ("int8", "float32"))
    text = "int8: % change in the mean log-probability of float32's summaries"
    yield Goal("summarise", text, _percent_apart, narrow, exact, _at_most(3))


def _memory() -> Iterator[Goal]:
    gigabytes, ours = _own("peak_bytes", 1e-9), _ours("int8", case="no-prompt")
    yield Goal("summarise", "int8: peak GB", gigabytes, ours, ours, _at_most(1.5))
    yield Goal("cold", "int8: peak GB", gigabytes, _ours("int8"), _ours("int8"), _at_most(0.8))
    pair = _ours(case="10x"), _ours(case="1x")
    yield Goal("scaling", "time of ten times the inputs", time_ratio, *pair, _at_most(11))
    memory = _share("run_peak_bytes")
    yield Goal("scaling", "memory of ten times the inputs", memory, *pair, _at_most(1.1))


def _overheads() -> Iterator[Goal]:
    for search in engine.SEARCHES:
        generous, tight = (_ours(case=f"{search}, limit {limit}") for limit in (1024, 32))
        text = f"{search}: time under a limit of 1,024 over 32"
        yield Goal("limit", text, time_ratio, generous, tight, _at_most(1.25))
    costs = {"labels": 1.05, "names": 1.05, "json-sampling": 1.15, "json-beam4": 1.3}
    for case, most in costs.items():
        free, text = _ours(case=f"{case}, unconstrained"), f"{case}: time over unconstrained"
        yield Goal("constraints", text, time_ratio, _ours(case=case), free, _at_most(most))
    ours, trie = _ours(case="labels"), {"family": "transformers", "case": "labels"}
    yield Goal("constraints", "labels: speed over transformers", _speed_up, ours, trie, Bound(3))
    for case in infer.BEAMS:
        job, command = ({"family": family, "case": case} for family in ("infer", "predict"))
        text = f"{case}: time over `t5x-lite predict`"
        yield Goal("infer", text, time_ratio, job, command, _at_most(1.2))
        yield Goal("infer", f"{case}: texts that differ", _texts_apart, job, command, _at_most(0))
    yield Goal("prompt8", "speed over replay", _speed_up, _ours(), {"family": "replay"})


def _instruction_sets() -> Iterator[Goal]:
    for workload in (*forced.SHAPES, "corpus"):
        for precision in ("float32", "bfloat16", "int8"):
            ours = _ours(precision, case="default-rule" if workload == "corpus" else "")
            text = f"{precision}: speed over the AVX2 kernels'"
            yield Goal(workload, text, _speed_up, ours, ours | {"family": "avx2"})
            text = f"{precision}: speed over XLA's alone"
            yield Goal(workload, text, _speed_up, ours, ours | {"family": "xla"})


def _steering() -> Iterator[Goal]:
    held, free = (_ours("int8", case=case) for case in ("beam4, terms", "beam4"))
    yield Goal("terms", "int8: results that lack a term", _texts_apart, held, free, _at_most(0))
    yield Goal("terms", "int8: sacreBLEU over the free search's", _bleu_lost, free, held, Bound(2))
    yield Goal("terms", "int8: time over the free search's", time_ratio, held, free, _at_most(1.5))
    pair = _ours(case="alternatives"), _ours(case="")
    yield Goal("typing", "`alternatives`: time over a keystroke's", time_ratio, *pair, _at_most(2))


def _percent(field: str) -> Measure:
    return lambda ours, _: 100 * ours[field] / ours["texts"]


def _translation() -> Iterator[Goal]:
    right, ours = _percent("equal_texts"), _ours("int8")
    yield Goal("links", "% of a dictionary's links that are right", right, ours, ours, Bound(95))
    measures: list[tuple[str, str, Measure, Bound | None]] = [
        ("align", "time over the free search's", time_ratio, _at_most(1.25)),
        ("tags", "results that are ill-formed", _own("ill_formed"), _at_most(0)),
        ("tags", "results that differ without them", _own("changed"), _at_most(0)),
        ("tags", "% around exactly the right words", right, Bound(90)),
        ("glossary that agrees", "results changed", _texts_apart, _at_most(0)),
        ("glossary of other nouns", "results that lack a term", _texts_apart, _at_most(0)),
        ("glossary of other nouns", "% without the own word", _percent("without_own"), Bound(90)),
        ("glossary of other nouns", "time over the free search's", time_ratio, _at_most(2)),
    ]
    for case, text, measure, bound in measures:
        pair = ours | {"case": case}, ours | {"case": "free"}
        yield Goal("translation", f"{case}: {text}", measure, *pair, bound)
    for text, measure in [
        ("entries in a file that passes `msgfmt --check`", _own("texts")),
        ("entries left untranslated", _own("unfilled")),
        ("chrF against its own translations", _own("chrf")),
        ("seconds for the whole process", lambda record, _: statistics.median(record["seconds"])),
    ]:
        yield Goal("catalogue", f"int8: {text}", measure, ours, ours)


def _serving() -> Iterator[Goal]:
    for case, counts in load.COUNTS.items():
        few, many = (_ours("int8", case=f"{count} {case}") for count in counts)
        text = f"int8: time of ten times the {case}"
        yield Goal("load", text, time_ratio, many, few, _at_most(15))
    server, peer = {"family": "server"}, {"family": CTRANSLATE2}
    pair = server, _ours("int8")
    yield Goal("serve", "int8: throughput over one `generate`'s", _speed_up, *pair, Bound(0.8))
    yield Goal("serve", "int8: texts that differ from it", _texts_apart, *pair, _at_most(0))
    yield Goal("serve", "int8: throughput over CTranslate2's", _speed_up, server, peer, Bound(2))
    for name, percent in (("median", 50), ("99th percentile", 99)):
        latency = _own(f"latency_{percent}")
        yield Goal("serve", f"int8: {name} of the latency, in seconds", latency, *pair)
    pair = server | {"case": "typing, beside a job"}, server | {"case": "typing"}
    text = "95th percentile of keystrokes over their idle median"
    yield Goal("contention", text, _slow_keystrokes, *pair, _at_most(5))
    text = "seconds from cancelling to idle"
    yield Goal("contention", text, _own("seconds_to_idle"), *pair, _at_most(1))


def _slow_keystrokes(busy: Record, idle: Record) -> float:
    return busy["latency_95"] / idle["latency_50"]


def _difference(field: str) -> Measure:
    return lambda ours, other: ours[field] - other[field] if field in ours else None


def _percent_fewer_listed_errors(hinted: Record, plain: Record) -> float | None:
    before = plain.get("listed_errors")
    return 100 * (1 - hinted["listed_errors"] / before) if before else None


def _word_errors() -> Iterator[Goal]:
    for workload, case in (("utterances", "beam5"), ("reading", "plain")):
        for precision in ("float32", "int8"):
            ours = _ours(precision, case=case)
            yield Goal(workload, f"{precision}: word errors, %", _own("word_errors"), ours, ours)
            text = f"{precision}: points of those above faster-whisper's"
            bound = _at_most(0.5) if workload == "utterances" else None
            peer = ours | {"family": "faster-whisper"}
            yield Goal(workload, text, _difference("word_errors"), ours, peer, bound)
        for precision in ("float16", "int8"):
            ours, peer = _ours("int8", case=case), {"family": "whisper.cpp", "precision": precision}
            name = f"whisper.cpp's {precision}"
            yield Goal(workload, f"int8: speed over {name}", _speed_up, ours, peer)
            yield Goal(workload, f"{name}: word errors, %", _own("word_errors"), peer, peer)


def _hints() -> Iterator[Goal]:
    measures = {
        "% fewer errors on listed words": (_percent_fewer_listed_errors, Bound(40)),
        "points more errors on the others": (_difference("unlisted_errors"), _at_most(0.5)),
        "time over that with none": (time_ratio, _at_most(1.15)),
    }
    for family, name in (
        ("t5x_lite", "`hints`"),
        ("faster-whisper", "faster-whisper's `hotwords`"),
    ):
        hinted, plain = (
            _ours("int8", family=family, case=f"beam5{end}") for end in (", hints", "")
        )
        for text, (measure, bound) in measures.items():
            own_bound = bound if family == "t5x_lite" else None
            yield Goal("utterances", f"int8, {name}: {text}", measure, hinted, plain, own_bound)


def _long_speech() -> Iterator[Goal]:
    rows = [("plain", "clips lost or repeated", "lost_or_repeated", _at_most(0))]
    rows += [("word-times", "% of words inside their clip's times", "words_in_place", Bound(95))]
    for case in reading.NOISE_LEVELS:
        rows += [(case, f"words added by 90 s of {case}", "added_words", _at_most(0))]
        rows += [(case, f"clips lost or repeated, with {case}", "lost_or_repeated", _at_most(0))]
    for case, text, field, bound in rows:
        ours, peer = (_ours("int8", family=f, case=case) for f in ("t5x_lite", "faster-whisper"))
        yield Goal("reading", f"int8: {text}", _own(field), ours, ours, bound)
        yield Goal("reading", "the same for faster-whisper", _own(field), peer, ours)
    ours, memory = _ours("int8", case="beam5"), _share("run_peak_bytes")
    yield Goal("hour", "int8: peak GB", _own("run_peak_bytes", 1e-9), ours, ours)
    others = {
        "that of a tenth of the length": ({"case": "beam5, a tenth"}, 1.2),
        "faster-whisper's": ({"family": "faster-whisper"}, 1),
    }
    for name, (other, most) in others.items():
        yield Goal("hour", f"int8: peak over {name}", memory, ours, ours | other, _at_most(most))


def _speech_checks() -> Iterator[Goal]:
    for case, name in (("rank", "under `rank`"), ("free", "with free decoding")):
        ours = _ours("int8", case=f"digits, {case}")
        yield Goal("digits", f"int8: % right {name}", _own("accuracy"), ours, ours)
    for name in ("features", "logits"):
        text = f"{name}: largest difference from transformers', in millionths"
        ours = _ours(case="greedy")
        yield Goal("parity", text, _own(f"{name}_error", 1e6), ours, ours, _at_most(1000))
    for case in speech.SEARCHES:
        ours, text = _ours(case=case), f"{case}: outputs that differ from transformers'"
        yield Goal("parity", text, _texts_apart, ours, ours, _at_most(0))


GOALS = (
    *_start(),
    *_drafts(),
    *_steering(),
    *_translation(),
    *_serving(),
    *_quality(),
    *_memory(),
    *_overheads(),
    *_instruction_sets(),
    *_word_errors(),
    *_hints(),
    *_long_speech(),
    *_speech_checks(),
)


def goals_table(records: list[Record], *, judged: bool = False) -> str:
    """`judged` adds the goals, and marks the figures that miss them."""
    rows, signs = [], marks(records)
    for group in grouped(records):
        for goal in (goal for goal in GOALS if goal.workload == group[0]["workload"]):
            ours, other = select(group, **goal.ours), select(group, **goal.other)
            if not (ours and other) or (value := goal.measure(ours[-1], other[-1])) is None:
                continue
            text = format(value, "d" if isinstance(value, int) else ".2f")
            is_missed = judged and goal.bound and not goal.bound.is_met(value)
            rows.append(
                {
                    "workload": title(ours[-1], case=False) + signs[ours[-1]["hardware"]],
                    "measure": goal.text,
                    "figure": f"**{text}, missed**" if is_missed else text,
                    "goal": str(goal.bound or "") if judged else "",
                }
            )
    return table(rows)
