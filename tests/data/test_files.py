import dataclasses
import itertools

import numpy as np
import pytest

from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.data import FileTask, TightPackingConverter, batches, bleu, exact_match
from t5x_lite.data.config import DatasetConfig
from t5x_lite.data.survey import survey
from t5x_lite.vocabulary import ByteVocabulary

BYTES = ByteVocabulary()


def task_of(tmp_path, text, name="rows.csv", **options):
    (tmp_path / name).write_text(text)
    return FileTask({"train": str(tmp_path / name)}, **options)


def first(task, config, count, *, shard=(0, 1), rows_read=0, converter=None):
    stream = batches.training_batches(
        task, config, converter, shard=batches.Shard(*shard), rows_read=rows_read
    )
    return np.concatenate([b["encoder_input_tokens"] for b in itertools.islice(stream, count)])


@pytest.fixture
def numbers(tmp_path):
    files = task_of(tmp_path, "input,target\n" + "".join(f"{n},x\n" for n in range(40)))
    lengths = {"inputs": 8, "targets": 8}
    return files.register(BYTES), DatasetConfig(files, lengths, batch_size=4, shuffle=True, seed=3)


def test_shards_share_out_each_epoch_in_a_new_order(numbers):
    halves = [first(*numbers, 20, shard=(index, 2)) for index in range(2)]
    read = [int(BYTES.decode(row)) for pair in zip(*halves, strict=True) for row in pair]
    assert sorted(read[:40]) == sorted(read[40:]) == list(range(40))
    assert read[:40] != read[40:]
    assert read == [int(BYTES.decode(row)) for row in first(*numbers, 20)]


@pytest.mark.parametrize("converter", [None, TightPackingConverter])
def test_reading_goes_on_from_any_position(numbers, converter):
    task, config = numbers[0], dataclasses.replace(numbers[1], pack=True)
    whole = first(task, config, 12, converter=converter)
    np.testing.assert_equal(first(task, config, 3, rows_read=36, converter=converter), whole[36:])


def test_examples_that_are_cut_are_counted(tmp_path, caplog):
    files = task_of(tmp_path, "input\ttarget\nabc\ta\nabcd\tb\nabcdefg\tcc\n", "rows.tsv")
    found = survey([files.register(BYTES)], DatasetConfig(files, {"inputs": 4}))
    assert found.lengths == {"inputs": 4, "targets": 3}
    assert "the inputs of 2 of 3 examples are cut to 4 tokens" in caplog.text


def test_only_a_file_that_has_spare_characters_gets_them(tmp_path, tiny_folder):
    t5 = open_checkpoint(tiny_folder).vocabulary
    plain = task_of(tmp_path, "input,target\na,b\n")
    assert plain.vocabulary_to_train("train", t5, 32128) == t5
    sql = task_of(tmp_path, '{"input": "young", "target": "age < 30"}\n', "rows.jsonl")
    taught = sql.vocabulary_to_train("train", t5, 32128)
    assert taught.decode(taught.encode("age < 30")) == "age < 30"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,target,start\na,bc,b\na,bc,c\n", "line 3: the target does not start with"),
        ("input,target,start\n", "no rows"),
        ("input,start\na,b\n", "target"),
        ("input,target,begin\na,b,b\n", "no column is named 'start'; found 'begin'"),
        ("input,target,start\na,bcdef,bcde\n", "prompt of example 1 .* 4 tokens"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, text, message):
    files = task_of(tmp_path, text, prompt_column="start")
    with pytest.raises(InputError, match=message):
        survey([files.register(BYTES)], DatasetConfig(files, {"targets": 4}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "input,target,Start\na,x y,x \nb,z,\nc,z\n"),
        (
            "rows.jsonl",
            '{"input": "a", "target": "x y", "start": "x "}\n'
            '{"input": "b", "target": "z", "start": null}\n{"input": "c", "target": "z"}\n',
        ),
    ],
)
def test_prompts_are_read_as_the_command_line_reads_them(tmp_path, caplog, name, text):
    columns = task_of(tmp_path, text, name, prompt_column="start").read("train")
    assert columns["prompts"] == ["x ", "", ""]
    assert not caplog.messages


def test_a_missing_column_names_its_macro(tmp_path):
    with pytest.raises(InputError, match="choose one with TARGET_COLUMN"):
        task_of(tmp_path, "input,label\na,b\n", "rows.csv").read("train")


def test_the_advice_for_an_ambiguous_file_works_in_a_job(tmp_path):
    text = 'input\ttarget\n"a\tb\nc"\td\n'
    with pytest.raises(InputError, match=r"line 2: .*--gin.FileTask.quotes=False"):
        task_of(tmp_path, text, "rows.tsv").read("train")
    assert task_of(tmp_path, text, "rows.tsv", quotes=False).read("train")["inputs"] == ['"a', 'c"']
    (tmp_path / "wide.csv").write_text("input,target\né,b\n", encoding="utf-16-le")
    files = {"train": str(tmp_path / "wide.csv")}
    with pytest.raises(InputError, match=r"--gin.FileTask.encoding=utf-16-le"):
        FileTask(files).read("train")
    assert FileTask(files, encoding="utf-16-le").read("train")["inputs"] == ["é"]


def test_a_long_example_at_the_end_of_a_file_is_not_cut_unseen(tmp_path):
    files = task_of(tmp_path, "input,target\na,b\nabcdef,b\n")
    assert survey([files.register(BYTES)], DatasetConfig(files), limit=1).lengths["inputs"] == 7


def test_examples_with_characters_that_the_vocabulary_lacks_are_counted(
    tmp_path, tiny_folder, caplog
):
    files = task_of(tmp_path, '{"input": "a", "target": "b"}\n', "rows.jsonl")
    t5 = open_checkpoint(tiny_folder).vocabulary
    survey([files.register(t5)], DatasetConfig(files))
    assert "lacks" not in caplog.text
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write('{"input": "east", "target": "\\u6771"}\n')
    survey([files.register(t5)], DatasetConfig(files))
    assert "1 example(s) have characters that the vocabulary lacks" in caplog.text


def test_metrics_run_from_0_to_100():
    targets = ["the cat sat on the mat", "yes"]
    assert exact_match(targets, [" the cat  sat on the mat", "Yes"]) == {"exact_match": 50}
    assert bleu(targets, targets)["bleu"] == pytest.approx(100)
    assert bleu(targets, ["a b c d e f", "no"])["bleu"] == 0
