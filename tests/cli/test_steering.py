import csv
import json
from pathlib import Path

import pytest

import t5x_lite
from t5x_lite.constraints import Span


def table(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_flags_for_terms_and_spans_reach_the_predictor(cli, fake):
    Path("terms.tsv").write_text("house\tHaus\n")
    cli("predict a --glossary terms.tsv --ban x --ban 'y z' --placeholders %s")
    (options,) = fake.options
    assert options["glossary"] == {"house": ("Haus",)} and options["placeholders"] == "%s"
    assert options["terms"] == t5x_lite.Terms(banned=["x", "y z"])
    Path("in.csv").write_text("input,passage\nwho,Anna won\n")
    cli("predict -i in.csv --prefix q: --span")
    cli("predict -i in.csv --span-column passage")
    assert [each["constraint"] for each in fake.own] == [Span("who"), Span("Anna won")]
    assert "Workbooks are not written" in cli("predict a -o out.xlsx").error


def test_a_translation_prefix_chooses_a_glossarys_columns(cli, fake):
    Path("terms.csv").write_text("de,fr,en\nHaus,maison,house\n")
    cli("predict a --glossary terms.csv --prefix 'translate English to French: '")
    assert fake.options[0]["glossary"] == {"house": ("maison",)}


def test_other_hypotheses_have_scores_and_an_earlier_table_without_them_is_finished(cli, fake):
    line = "predict a b --num-beams 2 --num-return-sequences 2 -o"
    cli(f"{line} new.csv")
    assert [row["score_2"] for row in table("new.csv")] == ["-1.25"] * 2
    earlier = [each.rpartition(",")[0] + "\n" for each in Path("new.csv").read_text().splitlines()]
    Path("old.csv").write_text("".join(earlier[:2]))
    assert cli(f"{line} old.csv --resume").status == 0
    assert Path("old.csv").read_text() == "".join(earlier)


def test_rank_writes_labels_and_probabilities_in_every_format(cli, tiny_folder):
    Path("labels.txt").write_text("yes\nno\nnot yet\n")
    best = t5x_lite.Predictor.from_pretrained(tiny_folder).rank("Is it?", ["yes", "no", "not yet"])[
        :2
    ]
    line = f"rank 'Is it?' -m {tiny_folder} --choices-file labels.txt --top-k 2"
    cli(f"{line} -o out.csv")
    ((_, *cells),) = (row.values() for row in table("out.csv"))
    ranking = json.loads(cli(f"{line} --output-format jsonl").out)["ranking"]
    flat = [each[name] for each in ranking for name in ("text", "probability")]
    for found in (cells, flat, cli(line).out.split("\t")):
        assert found[::2] == [each.text for each in best]
        assert list(map(float, found[1::2])) == pytest.approx([e.probability for e in best], 1e-3)


def test_lost_characters_are_reported_once(cli, tiny_folder):
    outcome = cli(f"predict '{{a' b 'Öl {{' -m {tiny_folder} --max-new-tokens 4 --max-batch-size 1")
    assert (
        outcome.err.count("cannot read") == 1
        and "2 input(s)" in outcome.err
        and "'Ö'" in outcome.err
    )
