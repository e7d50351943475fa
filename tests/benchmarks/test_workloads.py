import dataclasses
import itertools
import math
import types

import pytest

from benchmarks.costs import floor, job_cost
from benchmarks.models import Model
from benchmarks.protocol import BenchmarkError, Job, Setup
from benchmarks.tools import decoder_prefixes
from benchmarks.tools.numbers import NumberVocabulary
from benchmarks.workloads import constraints, corpus, engine, forced, summarise
from t5x_lite.network import T5Config
from t5x_lite.vocabulary import ByteVocabulary
from tests.tiny import param_shapes

EOS_ID = 1
SMALL = T5Config(32128, "float32", 512, 6, 8, 8, mlp_dim=1024, mlp_activations=("gelu", "linear"))
BYTES = Model("bytes", "", SMALL, ByteVocabulary())
RANDOM = Model("random", "", SMALL, NumberVocabulary(32128, start=0, end=EOS_ID, padding=0))


@pytest.mark.parametrize("model", [BYTES, RANDOM], ids=["text", "random"])
def test_prompt8_has_eight_different_rows_of_the_stated_lengths(model):
    job = forced.make_job(forced.SHAPES["prompt8"], model)
    for rows in (job.inputs, job.prompts):
        assert [len(row) for row in set(map(tuple, rows))] == [256] * 8
    assert all(row.index(EOS_ID) == 255 for row in job.inputs)


def test_random_inputs_end_with_the_models_own_id_and_hold_no_other_special_one():
    numbers = NumberVocabulary(9, start=8, end=0, padding=8)
    model = Model("marian", "", SMALL.replace(vocab_size=9), numbers)
    (row,) = forced.make_job(forced.SHAPES["long1"], model).inputs
    assert (set(row[:-1]), row[-1]) == ({1, 2, 4, 5, 6, 7}, 0)


def test_a_peer_counts_a_forced_first_token_as_new_only_without_a_prompt():
    setup, job = Setup("ctranslate2", "int8", "", forced_first=(0,)), Job([[5], [6]])
    assert decoder_prefixes(job, setup) == ([[0], [0]], 0)
    prompted = dataclasses.replace(job, prompts=[[7, 8], [9, 9]])
    assert decoder_prefixes(prompted, setup) == ([[0, 7, 8], [0, 9, 9]], 3)
    with pytest.raises(BenchmarkError):
        decoder_prefixes(dataclasses.replace(job, prompts=[[7], [7, 8]]), setup)


def test_an_article_is_the_lines_of_one_document():
    assert summarise.articles(["A.", "B.", "C."], ["z", "z", "a"]) == ["A. B.", "C."]


def test_typing_adds_one_word_a_call_and_never_repeats_a_text():
    pairs = [(f"source {n}", f"eins zwei drei Nummer{n}") for n in range(12)]
    first, second = itertools.islice(engine.typing_sessions(BYTES, pairs), 2)
    typed = [BYTES.vocabulary.decode(prompt).split() for prompt in first.prompts]
    assert typed == [typed[-1][: count + 1] for count in range(len(typed))]
    assert 90 <= len(first.prompts[-1]) <= 100
    assert first.inputs[0] == first.inputs[-1] != second.inputs[0]


def test_limit_takes_an_output_that_ends_by_itself_and_is_alike_under_both_limits():
    ended = [7] * 31 + [EOS_ID]
    outputs = [([7, EOS_ID],) * 2, ([7] * 32,) * 2, (ended, [8, *ended]), (ended, ended)]

    def run(job):
        return types.SimpleNamespace(tokens=[outputs[job.inputs[0][0]][job.limits[0] > 32]])

    worker = types.SimpleNamespace(run=run, label="", setup=Setup("", "", ""))
    tight, generous = engine.same_output_under_both_limits(worker, Job([[0], [1], [2], [3]]))
    assert (tight.inputs, tight.limits, generous.limits) == ([[3]], [32], [1024])


@pytest.mark.parametrize("best", corpus.BATCH_SIZES)
def test_a_peer_gets_its_best_batch_size(best):
    def run(job):
        return types.SimpleNamespace(seconds=[abs(math.log((job.batch_size or 1) / best))])

    peer = types.SimpleNamespace(run=run, label="", setup=types.SimpleNamespace(threads=2))
    assert corpus.best_batch_size(peer, Job([[5]] * 9)) == best


def test_an_output_outside_the_choices_fails_the_run():
    outcome = types.SimpleNamespace(tokens=BYTES.encode_inputs(["yes", "maybe"]))
    with pytest.raises(BenchmarkError, match="maybe"):
        constraints.check_outputs(BYTES, Job([[5], [6]], choices=["yes", "no"]), outcome)


def test_one_token_costs_two_operations_for_each_weight():
    kernels = [shape for path, shape in param_shapes(SMALL).items() if path[-1] == "kernel"]
    weights = sum(map(math.prod, kernels))
    cost = job_cost(SMALL, Job([[EOS_ID]]), [1]).values()
    assert sum(phase["values"] for phase in cost) == pytest.approx(weights, rel=1e-3)
    assert sum(phase["flops"] for phase in cost) == pytest.approx(2 * weights, rel=1e-3)


@pytest.mark.parametrize(
    ("workload", "seconds"),
    [("greedy1", 32 * 154e6 / 25e9), ("prompt8", 278e9 / 180e9)],
)
def test_the_floor_is_set_by_memory_for_one_row_and_by_arithmetic_for_many(workload, seconds):
    job = forced.make_job(forced.SHAPES[workload], RANDOM)
    ceilings = {"bytes_per_second": 25e9, "flops_per_second": {"float32": 180e9}}
    found = floor(job_cost(SMALL, job, job.limits), "float32", ceilings)
    assert found == pytest.approx(seconds, rel=0.1)
