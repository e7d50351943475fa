import pytest

from benchmarks import report, results
from benchmarks.protocol import BenchmarkError
from benchmarks.report import chart


def record(family, precision, seconds, *, jax=None, run="2026-01-01", **fields):
    return {
        "run": run,
        "command": "scripts/benchmark",
        "commit": None,
        "hardware": "A processor",
        "model": "google/flan-t5-small",
        "workload": "beam8",
        "variant": "",
        "case": "",
        "tool": " ".join(filter(None, [family, precision, jax])),
        "family": family,
        "precision": precision,
        "versions": {"jax": jax} if jax else {},
        "seconds": seconds,
        "outputs": ["a", "b"],
        **dict.fromkeys(["load_seconds", "cold_seconds", "peak_bytes", "device_peak_bytes"]),
        **fields,
    }


RECORDS = [
    record("t5x_lite", "float32", [0.1, 1.0, 9.0], jax="0.12.1"),
    record("t5x_lite", "int8", [0.5], jax="0.12.1", outputs=["a", "c"]),
    record("t5x_lite", "float32", [4.0], jax="0.9.2"),
    record("ctranslate2", "float32", [2.0]),
    record("ctranslate2", "int8", [1.5]),
]


def cells(text, words):
    (line,) = [line for line in text.splitlines() if words in line]
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_goals_are_judged_for_each_jax_and_a_miss_is_said():
    text = report.render(RECORDS)
    assert cells(text, "speed over CTranslate2 float32")[-2:] == ["2.00", "**0.50, missed**"]
    assert cells(text, "fastest mode")[-2:] == ["3.00", "**0.38, missed**"]


def test_a_row_is_compared_with_the_best_peer():
    assert cells(report.render(RECORDS), "t5x_lite int8")[-2:] == ["3.00", "1 of 2"]


def test_a_ratio_across_runs_is_marked():
    later = record("t5x_lite", "float32", [1.0], jax="0.12.1", run="2026-01-02")
    assert "†" not in report.render(RECORDS)
    assert cells(report.render([later, *RECORDS[3:]]), "over CTranslate2 float32")[-1] == "2.00†"


def test_a_part_of_a_workload_is_not_compared_with_the_whole():
    part = record("t5x_lite", "float32", [0.1], jax="0.12.1", variant="250 sentences")
    assert chart.speed_ups([part, *RECORDS[3:]]) == {}


def test_the_chart_has_the_newest_jax_against_the_best_peer():
    assert list(chart.speed_ups(RECORDS).values()) == [{"float32": 1.5, "int8": 3.0}]


def test_the_newest_record_wins_even_if_it_is_slower(tmp_path):
    path = tmp_path / "results.jsonl"
    results.append(path, record("ctranslate2", "int8", [2.0], run="2026-01-02"))
    results.append(path, record("ctranslate2", "int8", [1.0]))
    assert [each["seconds"] for each in results.read_latest([path])] == [[2.0]]


def test_only_the_text_between_the_markers_is_replaced():
    page = f"Before\n{report.START}\nold\n{report.END}\nAfter\n"
    assert report.with_figures(page, "new") == page.replace("old", "\nnew\n")
    with pytest.raises(BenchmarkError):
        report.with_figures("No markers", "new")


def test_the_recorded_command_has_no_local_path(tmp_path):
    model = tmp_path / "mine"
    model.mkdir()
    words = f"corpus --data={tmp_path} --python /a/python /b/python --models {model} google/t5"
    assert results.public_command(words.split()) == (
        "scripts/benchmark corpus --data DATA --python PYTHON PYTHON --models mine google/t5"
    )
