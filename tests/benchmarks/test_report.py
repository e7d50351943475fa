import re

import pytest

from benchmarks import report, results
from benchmarks.processes import CHECKOUT
from benchmarks.protocol import BenchmarkError
from benchmarks.report.speed import headline_table


def record(family, precision, seconds, **fields):
    return {
        "run": "2026-01-01",
        "hardware": "A processor",
        "model": "google/flan-t5-small",
        "workload": "beam8",
        "variant": "",
        "case": "",
        "family": family,
        "precision": precision,
        "versions": {"jax": "1.0"},
        "seconds": seconds,
        **fields,
    }


OURS = [record("t5x_lite", "float32", [0.1, 2.0, 9.0]), record("t5x_lite", "int8", [0.5])]
PEERS = [record("ctranslate2", "float32", [2.0]), record("ctranslate2", "int8", [1.5])]


def changed(records, **fields):
    return [each | fields for each in records]


def cells(text, words):
    (line,) = [line for line in text.splitlines() if words in line]
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_the_published_pages_are_in_step_with_the_results():
    records = results.merged(results.read(CHECKOUT / results.PUBLISHED_FILE), [])
    for path, content in report.published(records).items():
        assert path.read_text(encoding="utf-8") == content, "Run scripts/benchmark report."
        assert path.suffix != ".md" or not re.search("missed|goal", content)


def test_medians_are_compared_and_a_miss_is_said():
    row = cells(report.summary(OURS + PEERS), "beam8")
    assert row[1:] == ["3.00", "**1.00, missed 1.3**", "2.00 / 0.500"]


@pytest.mark.parametrize("field", ["run", "variant", "model", "case"])
def test_tools_are_compared_only_on_the_same_work_in_the_same_run(field):
    assert report.summary(OURS + changed(PEERS, **{field: "another"})) == ""


def test_a_peer_in_float32_alone_is_not_taken_for_its_fastest_mode():
    assert "fastest" not in report.summary(OURS + PEERS[:1])


def test_a_figure_from_an_earlier_machine_keeps_its_name():
    earlier = changed(OURS + PEERS, workload="greedy1", hardware="Old one", run="2025-01-01")
    text = headline_table(earlier + OURS + PEERS)
    assert "greedy † |" in text and "beam 4 |" in text
    assert text.endswith("Measured on A processor. † Old one.")


def test_generations_of_one_brand_have_names_of_their_own(tmp_path):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text(
        "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\nflags\t: fma avx2\n"
    )
    assert results.processor_name(cpuinfo) == "AMD EPYC (family 25, model 1) with AVX2"


def test_a_baseline_is_compared_in_each_precision_and_never_published():
    baselines = [record("baseline", "float32", [1.8]), record("baseline", "int8", [0.49])]
    records = changed(OURS, outputs=[1, 2]) + changed(baselines, outputs=[1, 3])
    text = report.summary(records)
    assert cells(text, "float32")[4:] == ["**1.11, slower**", "0.06", "3 / 1", "1 of 2"]
    assert cells(text, "int8")[4] == "1.02"
    assert {each["family"] for each in results.merged([], records)} == {"t5x_lite"}


def test_quality_goals_are_judged():
    scored = changed(OURS, workload="summarise", case="no-prompt, scored")
    job = record("infer", "float32", [3.0], texts=250, equal_texts=248)
    commands = changed([job, record("predict", "float32", [2.0])], workload="infer", case="beam4")
    text = report.summary(
        [scored[0] | {"log_prob": -0.5}, scored[1] | {"log_prob": -0.51}, *commands]
    )
    assert cells(text, "log-probability")[2:] == ["2.00", "≤ 3"]
    assert cells(text, "time over")[2] == "**1.50, missed**"
    assert cells(text, "texts that differ")[2] == "**2, missed**"


def test_the_newest_run_replaces_its_measurement_whole_even_if_it_is_slower(tmp_path):
    other = record("t5x_lite", "int8", [7.0], workload="long1")
    (tmp_path / "docs").mkdir()
    for name in report.PAGES:
        (tmp_path / name).write_bytes((CHECKOUT / name).read_bytes())
    for each in [*OURS, *PEERS, other]:
        results.append(tmp_path / results.PUBLISHED_FILE, each)
    newest = changed([OURS[1] | {"seconds": [3.0]}, PEERS[1]], run="2026-01-03")
    for each in newest + changed(OURS, run="2026-01-02"):
        results.append(tmp_path / "runs.jsonl", each)
    report.main([str(tmp_path / "runs.jsonl")], tmp_path)
    kept = results.read(tmp_path / results.PUBLISHED_FILE)
    assert sorted(each["seconds"] for each in kept) == [[1.5], [3.0], [7.0]]
    assert cells((tmp_path / "README.md").read_text("utf-8"), "8 sentences")[1:] == ["0.500"]


def test_only_the_text_between_the_markers_is_replaced():
    page = "Before\n<!-- speed: start -->\nold\n<!-- speed: end -->\nAfter\n"
    assert report.with_block(page, "speed", "new") == page.replace("old", "new")
    with pytest.raises(BenchmarkError):
        report.with_block(page, "goals", "new")


def test_half_precision_is_the_fastest_mode_on_a_gpu():
    records = [record("t5x_lite", "bfloat16", [1.0]), record("ctranslate2", "float16", [4.0])]
    assert cells(report.summary(records), "beam8")[1] == "4.00"
