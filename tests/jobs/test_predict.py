"""The eval and infer jobs."""

import functools
import json
import re
import shutil
import signal

import gin
import numpy as np
import pytest
import safetensors.numpy
import seqio
import tensorflow as tf

from t5x_lite import decoding, load
from t5x_lite.base.errors import FileError, InputError
from t5x_lite.jobs import inference, outputs
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.checkpoints.helpers import DATA
from tests.families.table import POSITIONS, saved
from tests.jobs.child import die_before
from tests.jobs.forking import finish, fork
from tests.jobs.running import CONFIG, WORDS, read_lines, run, scalars, write_rows

BYTES = ByteVocabulary()
TARGETS = [word[:4].upper() for word in WORDS]
BEAMS = {"EncoderDecoderModel.predict_batch_with_aux.num_decodes": 3, "beam_search.alpha": 0.9}


def infer(jobs, folder, bindings=()):
    (path,) = run(jobs.infer(folder, bindings))
    return read_lines(path)


def direct(jobs, prompts):
    """The model's own results for WORDS, in one padded batch."""
    model, params = load(jobs.model, vocabulary=BYTES)
    inputs = [[*BYTES.encode(word), 1] for word in WORDS]
    batch = tiny.make_batch(inputs, map(BYTES.encode, prompts), 12, 32)
    options = {"decoder_params": {"alpha": 0.9}, "num_decodes": 3, "prompt_with_targets": True}
    return model.predict_batch_with_aux(params, batch, **options)


def test_infer_continues_the_targets_as_the_model_does(jobs, tmp_path, caplog):
    bindings = BEAMS | {
        "infer.mode": "predict_with_aux",
        "infer.output_ids": True,
        "EncoderDecoderModel.predict_batch_with_aux.prompt_with_targets": True,
        "EncoderDecoderModel.prefill_chunk_size": 3,
        "EncoderDecoderModel.decode_buckets": [8],
    }
    lines = infer(jobs, tmp_path, bindings)
    tokens, aux = direct(jobs, TARGETS)
    assert (tmp_path / "files-predict_with_aux.jsonl-00000-of-00001.COMPLETED").exists()
    assert [line["inputs"]["inputs_pretokenized"] for line in lines] == WORDS
    assert [line["prediction_tokens"] for line in lines] == tokens.tolist()
    assert [line["prediction"] for line in lines] == list(map(BYTES.decode, tokens))
    np.testing.assert_allclose([line["aux"]["scores"] for line in lines], aux["scores"], rtol=1e-4)
    unfinished = sum(BYTES.eos_id not in row for row in tokens.tolist())
    assert f"{unfinished} of {len(WORDS)} predictions did not end" in caplog.text


def test_eval_scores_only_what_follows_the_prompt(jobs, tmp_path):
    prompts = [target[: index % 3] for index, target in enumerate(TARGETS)]
    outputs = list(map(BYTES.decode, direct(jobs, prompts)[0]))
    targets = outputs[:3] + [f"{prompt} wrong" for prompt in prompts[3:]]
    rows = [
        {"input": word, "start": prompt, "target": target}
        for word, prompt, target in zip(WORDS, prompts, targets, strict=True)
    ]
    data = {"TEST_FILE": write_rows(tmp_path / "rows.jsonl", rows), "PROMPT_COLUMN": "start"}
    assert run(jobs.eval(tmp_path, BEAMS | data))[0]["files"]["exact_match"] == 30
    lines = read_lines(tmp_path / "inference_eval" / "files-000000.jsonl")
    assert [line["output"] for line in lines] == outputs
    assert [line["target"] for line in lines[3:]] == ["wrong"] * 7
    assert scalars(tmp_path / "inference_eval" / "files", "eval/exact_match") == {0: 30}


def test_scores_are_the_targets_log_probabilities_in_each_precision(jobs, tmp_path):
    expected = []
    for word, target in zip(WORDS, TARGETS, strict=True):
        ids = BYTES.encode(target)
        table = tiny.log_probs(CONFIG, [*BYTES.encode(word), 1], ids)
        expected.append(table[np.arange(len(ids) + 1), [*ids, 1]].sum())
    errors = {}
    for precision in ("float32", "bfloat16", "int8"):
        lines = infer(jobs, tmp_path / precision, {"infer.mode": "score", "PRECISION": precision})
        errors[precision] = np.abs(np.array([line["score"] for line in lines]) / expected - 1).max()
    assert errors.pop("float32") < 1e-4 < min(errors.values()) < max(errors.values()) < 0.1


@pytest.mark.parametrize(
    "search",
    [
        BEAMS | {"EncoderDecoderModel.predict_batch_with_aux.return_all_decodes": True},
        {"EncoderDecoderModel.decode_fn": "@decoding.temperature_sample"},
    ],
)
def test_the_engine_gives_what_the_models_own_batches_give(jobs, tmp_path, monkeypatch, search):
    widths, place = [], inference.place_batch

    def record_width(rows, mesh):
        widths.append(rows["encoder_input_tokens"].shape[1])
        return place(rows, mesh)

    monkeypatch.setattr(inference, "place_batch", record_width)
    bindings = search | {"infer.mode": "predict_with_aux", "infer.output_ids": True}
    bindings |= {"TASK_FEATURE_LENGTHS": {"inputs": 512, "targets": 12}}
    by_engine = infer(jobs, tmp_path / "engine", bindings)
    assert widths == []
    monkeypatch.setattr(inference.BoundSearch, "of", lambda model: None)
    in_batches = infer(jobs, tmp_path / "batches", bindings)
    assert widths == [16, 16, 32]
    for first, second in zip(by_engine, in_batches, strict=True):
        assert first["prediction_tokens"] == second["prediction_tokens"]
        assert first["aux"]["scores"] == pytest.approx(second["aux"]["scores"], rel=1e-4)


def test_a_search_of_the_users_own_does_not_go_through_the_engine():
    def own(**keywords):
        return decoding.beam_search(**keywords)

    wrapped = functools.partial(decoding.beam_search, alpha=0.0)
    assert inference.BoundSearch.of(tiny.make_model(CONFIG, decode_fn=wrapped))
    assert not inference.BoundSearch.of(tiny.make_model(CONFIG, decode_fn=own))


def test_logits_processors_are_set_from_gin_in_any_scope(jobs, tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text(
        "def count(tokens, length, logits):\n    return logits.at[100 + length].add(1e4)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(inference.Inference, "_in_batches", None)
    (tmp_path / "rules.gin").write_text(
        "from __gin__ import dynamic_registration\n"
        "import own_rules\n"
        "from t5x_lite import decoding\n"
        "from t5x_lite import models\n"
        "SEARCH = @mine/decoding.beam_search\n"
        "models.EncoderDecoderModel.decode_fn = %SEARCH\n"
        "mine/decoding.beam_search.logits_processors = [@own_rules.count]\n"
    )
    job, flags = jobs.infer(tmp_path / "out", {"infer.output_ids": True})
    (path,) = run((job, [*flags, f"--gin_file={tmp_path / 'rules.gin'}"]))
    assert {tuple(line["prediction_tokens"][:3]) for line in read_lines(path)} == {(100, 101, 102)}


@pytest.mark.parametrize("mode", ["predict", "score"])
def test_rows_that_are_wider_than_the_models_positions_are_refused(jobs, tmp_path, mode):
    bindings = {"CHECKPOINT_PATH": saved("bart").folder, "VOCABULARY": ..., "infer.mode": mode}
    bindings |= {"TASK_FEATURE_LENGTHS": {"inputs": POSITIONS + 1, "targets": 8}}
    with pytest.raises(InputError, match=f"positions end at {POSITIONS}"):
        infer(jobs, tmp_path, bindings)


def test_constraints_are_set_from_gin(jobs, tmp_path):
    choices = tmp_path / "labels.json"
    choices.write_text(json.dumps(["yes", "no", "süß"]))
    texts = tmp_path / "plain.txt"
    texts.write_text("one\ntwo\n")
    many = tmp_path / "many.txt"
    many.write_text("".join(f"line {n}\n" for n in range(12)))
    every = {"EncoderDecoderModel.predict_batch_with_aux.return_all_decodes": True}
    lines = infer(jobs, tmp_path, BEAMS | every | {"CHOICES_FILE": choices, "TEST_FILE": texts})
    assert [sorted(line["prediction"]) for line in lines] == [["no", "süß", "yes"]] * 2
    assert "süß" in next(tmp_path.glob("files-*00001")).read_text()
    regex = {
        "TEST_FILE": texts,
        "EncoderDecoderModel.decode_fn": "@decoding.temperature_sample",
        "CONSTRAINT": "@constraints.Regex()",
        "Regex.pattern": "'[0-9]{3}'",
    }
    lines = infer(jobs, tmp_path / "regex", regex)
    assert [bool(re.fullmatch("[0-9]{3}", line["prediction"])) for line in lines] == [True] * 2
    banned = {
        "Regex.pattern": "'yes|no'",
        "TERMS": "@constraints.Terms()",
        "Terms.banned": "['yes']",
    }
    lines = infer(jobs, tmp_path / "banned", regex | banned | {"TEST_FILE": many})
    assert {line["prediction"] for line in lines} == {"no"}
    terms = {"TEST_FILE": texts, "TERMS": "@constraints.Terms()", "Terms.required": "['Haus']"}
    lines = infer(jobs, tmp_path / "terms", BEAMS | terms)
    assert [bool(re.search(r"\bHaus\b", line["prediction"])) for line in lines] == [True] * 2


def test_eval_of_all_checkpoints_agrees_with_eval_in_training(jobs, trained, tmp_path):
    bindings = {"CHECKPOINT_PATH": trained, "RestoreCheckpointConfig.mode": "all"}
    assert list(run(jobs.eval(tmp_path, bindings | {"EVALUATOR_NUM_EXAMPLES": 4}))) == [2, 4, 6]
    name = "inference_eval/files-000004.jsonl"
    assert read_lines(tmp_path / name) == read_lines(trained / name)[:4]


def test_eval_again_in_one_folder_loses_nothing_even_if_it_fails(jobs, tmp_path, monkeypatch):
    # A metric of scores spares the test a search.
    scored = {"FileTask.metric_fns": "%MEAN_SCORE"}
    gin.constant("MEAN_SCORE", [lambda targets, scores: {"mean": float(np.mean(scores))}])
    folder = tmp_path / "inference_eval"
    for count in (4, 3):
        run(jobs.eval(tmp_path, scored | {"EVALUATOR_NUM_EXAMPLES": count}))

    def line_counts():
        return [len(read_lines(path)) for path in sorted(folder.glob("*.jsonl"))]

    assert len(read_lines(folder / "files-000000.jsonl")) == 3
    assert line_counts() == [4, 3, 2]  # The earlier predictions, the latest, and the metrics.

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("seqio.loggers.tfds.as_numpy", interrupt)  # Once its file is open.
    with pytest.raises(KeyboardInterrupt):
        run(jobs.eval(tmp_path, scored))
    assert line_counts() == [4, 3, 2]
    assert not list(folder.glob(".*"))


def test_shards_cover_the_examples_once(jobs, tmp_path):
    shards = [
        infer(jobs, tmp_path, {"infer.num_shards": 2, "infer.shard_id": n, "infer.mode": "score"})
        for n in range(2)
    ]
    inputs = [line["inputs"]["inputs_pretokenized"] for shard in shards for line in shard]
    assert inputs == WORDS[::2] + WORDS[1::2]
    assert (tmp_path / "files-score.jsonl-00001-of-00002").exists()


def test_infer_killed_midway_loses_and_doubles_nothing(jobs, tmp_path, caplog):
    sampling = {
        "infer.checkpoint_period": 1,
        "EncoderDecoderModel.decode_fn": "@decoding.temperature_sample",
        "temperature_sample.topk": 0,
    }
    killed = tmp_path / "killed"
    child = fork(die_before, "-000001.jsonl", jobs.infer(killed, sampling))
    assert finish(child) == [-signal.SIGKILL]
    assert not list(killed.glob("files-*"))
    with caplog.at_level("INFO", "t5x_lite"):
        resumed = infer(jobs, killed, sampling)
    assert caplog.text.count("Kept the results") == 1
    assert resumed == infer(jobs, tmp_path / "unbroken", sampling)
    assert [line["inputs"]["inputs_pretokenized"] for line in resumed] == WORDS
    assert not list(killed.glob("tmp-*"))


def test_finished_results_are_neither_redone_nor_overwritten(jobs, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input": "a", "target": "b"}])
    model = shutil.copytree(jobs.model, tmp_path / "model")
    job = jobs.infer(tmp_path, {"infer.mode": "score", "TEST_FILE": data, "CHECKPOINT_PATH": model})
    (tmp_path / "config.gin").write_text("# Of training.\n")
    (path,) = run(job)
    written = path.stat().st_mtime_ns
    run(job)
    assert [each.read_text() for each in tmp_path.glob("config-*.gin")] == ["# Of training.\n"]

    def assert_refused():
        with pytest.raises(FileError, match="results of another"):
            run(job)
        assert path.stat().st_mtime_ns == written

    tensors = safetensors.numpy.load_file(jobs.model / "model.safetensors")
    retrained = {name: values * 2 for name, values in tensors.items()}
    safetensors.numpy.save_file(retrained, model / "model.safetensors")
    assert_refused()
    shutil.copy(jobs.model / "model.safetensors", model)
    write_rows(data, [{"input": "another", "target": "b"}])
    assert_refused()
    next(tmp_path.glob("*.COMPLETED")).unlink()
    assert_refused()


def test_infer_stopped_just_before_its_marker_finishes(jobs, tmp_path, monkeypatch):
    write = outputs.written_whole

    def stop_at_the_marker(path):
        if path.suffix == ".COMPLETED":
            raise KeyboardInterrupt
        return write(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "written_whole", stop_at_the_marker)
        infer(jobs, tmp_path, {"infer.mode": "score"})
    assert len(infer(jobs, tmp_path, {"infer.mode": "score"})) == len(WORDS)


def test_checkpoints_whose_results_would_share_a_file_are_refused(jobs, tmp_path):
    with pytest.raises(InputError, match="same step"):
        run(jobs.eval(tmp_path, {"CHECKPOINT_PATH": [str(jobs.model)] * 2}))


def test_infer_gives_t5xs_scores_from_each_of_its_checkpoints(jobs, tmp_path):
    expected = json.loads((DATA / "t5x" / "expected.json").read_text())
    pairs = zip(
        *map(expected["batch"].get, ("encoder_input_tokens", "decoder_target_tokens")), strict=True
    )
    rows = [{"input": BYTES.decode(text), "target": BYTES.decode(target)} for text, target in pairs]
    bindings = {
        "infer.mode": "score",
        "TEST_FILE": write_rows(tmp_path / "rows.jsonl", rows),
        "TASK_FEATURE_LENGTHS": ...,
    }
    assert len(expected["checkpoints"]) == 3
    for name, checkpoint in expected["checkpoints"].items():
        source = {"CHECKPOINT_PATH": DATA / "t5x" / checkpoint["path"]}
        scores = [line["score"] for line in infer(jobs, tmp_path / name, bindings | source)]
        np.testing.assert_allclose(scores, checkpoint["scores"], rtol=1e-5)


def test_a_task_with_seqios_vocabulary_gets_the_braces_of_a_constraint(jobs, tiny_folder, tmp_path):
    pieces = seqio.SentencePieceVocabulary(str(tiny_folder / "spiece.model"), extra_ids=100)
    examples = tf.data.Dataset.from_tensors({"inputs": "a", "targets": "b"})
    seqio.TaskRegistry.add(
        "braces",
        seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: examples, ["test"]),
        dict.fromkeys(("inputs", "targets"), seqio.Feature(pieces)),
        [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        metric_fns=[lambda targets, predictions: {"braces": predictions.count("{a}")}],
    )
    bindings = {
        "CHECKPOINT_PATH": tiny_folder,
        "VOCABULARY": ...,
        "MIXTURE_OR_TASK_NAME": "braces",
        "CONSTRAINT": "@constraints.Choices()",
        "Choices.strings": ["{a}"],
    }
    assert [line["prediction"] for line in infer(jobs, tmp_path, bindings)] == ["{a}"]
    assert run(jobs.eval(tmp_path, bindings))[0]["braces"] == {"braces": 1}


def test_by_default_a_prediction_may_be_longer_than_its_input_and_its_target(jobs, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input": "x" * 99, "target": "four"}])
    bindings = {"TEST_FILE": data, "TASK_FEATURE_LENGTHS": ...}
    (line,) = infer(jobs, tmp_path, bindings | {"infer.output_ids": True})
    assert len(line["prediction_tokens"]) == 300
    longer = {"CONSTRAINT": "@constraints.Choices()", "Choices.strings": ["fourteen"]}
    run(jobs.eval(tmp_path, bindings | longer))
    (line,) = read_lines(tmp_path / "inference_eval/files-000000.jsonl")
    assert line["prediction"] == "fourteen"


def test_a_gin_file_may_have_a_byte_order_mark(jobs, tmp_path):
    (tmp_path / "mine.gin").write_text("INPUT_PREFIX = 'é '\r\n", encoding="utf-8-sig")
    job, arguments = jobs.infer(tmp_path, {"infer.mode": "score"})
    (path,) = run((job, [*arguments, f"--gin_file={tmp_path / 'mine.gin'}"]))
    assert read_lines(path)[0]["inputs"]["inputs_pretokenized"] == "é a"
