import dataclasses
import itertools
import math
import types

import numpy as np
import pytest

from benchmarks.costs import floor, job_cost
from benchmarks.models import Model
from benchmarks.protocol import EOS_ID, BenchmarkError, Job
from benchmarks.random_model import CONFIGS, NumberVocabulary, write_random_model
from benchmarks.tools.ctranslate import decoding_lengths
from benchmarks.workloads import constraints, corpus, engine, forced
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.vocabulary import ByteVocabulary
from tests.tiny import param_shapes

SMALL = CONFIGS["small"]
BYTES = Model("bytes", "", SMALL, ByteVocabulary())
RANDOM = Model("random", "", SMALL, None)


@pytest.mark.parametrize("model", [BYTES, RANDOM], ids=["text", "random"])
def test_prompt8_has_eight_different_rows_of_the_stated_lengths(model):
    job = forced.make_job(forced.SHAPES["prompt8"], model)
    for rows in (job.inputs, job.prompts):
        assert [len(row) for row in set(map(tuple, rows))] == [256] * 8
    assert all(row.index(EOS_ID) == 255 for row in job.inputs)


def test_ctranslate2s_limit_includes_the_prompt():
    job = Job([[5], [6]], prompts=[[7, 8, 9]] * 2, max_new_tokens=32)
    assert decoding_lengths(job) == (3, 35)
    with pytest.raises(BenchmarkError):
        decoding_lengths(dataclasses.replace(job, prompts=[[7], [7, 8]]))


def test_typing_adds_one_word_a_call_and_never_repeats_a_text():
    pairs = [(f"source {n}", f"eins zwei drei Nummer{n}") for n in range(12)]
    first, second = itertools.islice(engine.typing_sessions(BYTES, pairs), 2)
    typed = [BYTES.decode(prompt).split() for prompt in first.prompts]
    assert typed == [typed[-1][: count + 1] for count in range(len(typed))]
    assert 90 <= len(first.prompts[-1]) <= 100
    assert first.inputs[0] == first.inputs[-1] != second.inputs[0]


def test_limit_takes_an_output_that_ends_by_itself_and_is_alike_under_both_limits():
    ended = [7] * 31 + [EOS_ID]
    outputs = [([7, EOS_ID],) * 2, ([7] * 32,) * 2, (ended, [8, *ended]), (ended, ended)]

    def run(job):
        return types.SimpleNamespace(tokens=[outputs[job.inputs[0][0]][job.limits[0] > 32]])

    worker = types.SimpleNamespace(run=run, label="")
    tight, generous = engine.same_output_under_both_limits(worker, Job([[0], [1], [2], [3]]))
    assert (tight.inputs, tight.limits, generous.limits) == ([[3]], [32], [1024])


@pytest.mark.parametrize("best", corpus.BATCH_SIZES)
def test_a_peer_gets_its_best_batch_size(best):
    def run(job):
        return types.SimpleNamespace(seconds=[abs(math.log((job.batch_size or 1) / best))])

    peer = types.SimpleNamespace(run=run, label="", setup=types.SimpleNamespace(threads=2))
    assert corpus.best_batch_size(peer, Job([[5]] * 9)) == best


def test_an_output_outside_the_choices_fails_the_run():
    outcome = types.SimpleNamespace(tokens=[BYTES.encode_input(text) for text in ("yes", "maybe")])
    with pytest.raises(BenchmarkError, match="maybe"):
        constraints.check_outputs(BYTES, Job([[5], [6]], choices=["yes", "no"]), outcome)


def test_one_token_costs_two_operations_for_each_weight():
    kernels = [shape for path, shape in param_shapes(SMALL).items() if path[-1] == "kernel"]
    weights = sum(map(math.prod, kernels))
    cost = job_cost(SMALL, Job([[EOS_ID]]), [1]).values()
    assert sum(phase["values"] for phase in cost) == pytest.approx(weights, rel=1e-3)
    assert sum(phase["flops"] for phase in cost) == pytest.approx(2 * weights, rel=1e-3)


@pytest.mark.parametrize(
    ("workload", "bound", "seconds"),
    [("greedy1", "memory", 32 * 154e6 / 25e9), ("prompt8", "arithmetic", 278e9 / 180e9)],
)
def test_the_floor_names_the_ceiling_that_bounds_a_workload(workload, bound, seconds):
    job = forced.make_job(forced.SHAPES[workload], RANDOM)
    ceilings = {"bytes_per_second": 25e9, "flops_per_second": {"float32": 180e9}}
    found = floor(job_cost(SMALL, job, job.limits), "float32", ceilings)
    assert found == (pytest.approx(seconds, rel=0.1), bound)


def test_random_weights_open_as_the_model_they_were_written_for(tmp_path):
    config = dataclasses.replace(SMALL, emb_dim=16, mlp_dim=24, head_dim=4, num_decoder_layers=2)
    write_random_model(config, tmp_path)
    checkpoint = open_checkpoint(tmp_path, vocabulary=NumberVocabulary())
    assert checkpoint.config == config
    assert checkpoint.vocabulary.vocab_size == config.vocab_size
    mlp = checkpoint.params["decoder"]["layers_1"]["mlp"]
    assert not np.allclose(np.asarray(mlp["wi_0"]["kernel"]), np.asarray(mlp["wi_1"]["kernel"]))
