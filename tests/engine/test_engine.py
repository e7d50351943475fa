"""The whole engine on the byte model, against the NumPy network and against solo runs."""

import concurrent.futures
import functools
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest

from t5x_lite import Predictor
from t5x_lite.constraints import Regex
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny

CONFIG = tiny.make_config()
NUM_IDS = 259


def random_requests(rng, count):
    sources = [[*rng.choices(range(3, NUM_IDS), k=rng.choice([1, 9, 39])), 1] for _ in range(4)]
    stem = rng.choices(range(3, NUM_IDS), k=20)
    prompts = [
        stem[: rng.choice([0, 1, 6, 7, 8, 20])] + rng.choice([[], [9]]) for _ in range(count)
    ]
    return rng.choices(sources, k=count), prompts, rng.choices([1, 4, 14], k=count)


@pytest.mark.parametrize(
    ("kernels", "settings"),
    [
        ("off", {"max_batch_size": 3, "prefill_chunk_size": 7, "decode_buckets": [10]}),
        ("on", {"max_batch_size": 8, "prefill_buckets": [8], "prefix_cache_bytes": 480_000}),
    ],
)
def test_any_mix_gives_each_request_its_solo_result(tmp_path, monkeypatch, kernels, settings):
    monkeypatch.setenv("T5X_LITE_CPU_KERNELS", kernels)
    config = tiny.make_config(272, emb_dim=32, head_dim=32, mlp_dim=32)
    load = functools.partial(
        Predictor.from_pretrained,
        tiny.write_folder(tmp_path, config),
        vocabulary=ByteVocabulary(),
        max_input_tokens=40,
        max_length=40,
    )
    predictor, solo = load(**settings), load(prefix_cache_bytes=0)
    for seed in range(3):
        rng = random.Random(seed)
        sources, prompts, limits = random_requests(rng, 14)
        sampling = {
            "temperature": [rng.choice([0, 0.7, 1.5]) for _ in sources],
            "min_new_tokens": [rng.choice([0, limit]) for limit in limits],
            "seed": rng.sample(range(2**40), 14),
        }
        sampling["top_k"] = [rng.choice([None, 5]) if t else None for t in sampling["temperature"]]
        shared = {"prompts": prompts, "max_new_tokens": limits}
        with concurrent.futures.ThreadPoolExecutor() as threads:
            samples = threads.submit(predictor.generate, sources, **shared, **sampling)
            t5x = {"early_stopping": "never", "allow_unknown": True}
            beams = predictor.generate(
                sources, num_beams=3, num_return_sequences=2, **t5x, **shared
            )
        for row, (source, prompt, limit) in enumerate(zip(sources, prompts, limits, strict=True)):
            own = {name: values[row] for name, values in sampling.items()}
            sample = samples.result()[row]
            alone = solo.generate(source, prompts=prompt, max_new_tokens=limit, **own)
            assert (sample.tokens, sample.finish_reason) == (alone.tokens, alone.finish_reason)

            finished, live = tiny.beam_search(
                config, source, prompt, limit, 3, lambda _: range(259)
            )
            live = [(score / tiny.penalty(len(prompt) + limit), new) for score, new in live]
            expected = sorted(finished + live, reverse=True)[:2]
            assert [each.tokens for each in beams[row].hypotheses] == [new for _, new in expected]
            np.testing.assert_allclose(beams[row].score, expected[0][0], rtol=1e-4)
            for result in (sample, beams[row]):
                plain = tiny.token_log_probs(config, source, prompt, result.tokens)
                np.testing.assert_allclose(result.token_log_probs, plain, atol=1e-4)
    assert predictor.stats.prefix_cache_tokens > 0


def test_rows_cached_at_different_shapes_are_restored_together(byte_predictor):
    predictor, sources, prompts = byte_predictor(), [[7] * 40, [8], [9]], [[], [5] * 33, [6] * 4]
    for source, prompt in zip(sources, prompts, strict=True):
        predictor.generate(source, prompts=prompt, max_new_tokens=1)
    prompts = [[*prompt, 4, 4] for prompt in prompts]
    results = predictor.generate(sources, prompts=prompts, max_new_tokens=3)
    assert (predictor.stats.admissions, predictor.stats.prefix_cache_tokens) == (4, 37)
    for source, prompt, result in zip(sources, prompts, results, strict=True):
        assert result.tokens == tiny.greedy(CONFIG, source, prompt, 3, NUM_IDS)


def test_a_shrinking_batch_keeps_its_requests(byte_predictor):
    sources = [[token, 1] for token in range(10, 74)]
    limits = [40 if index % 9 == 0 else 2 for index in range(64)]
    results = byte_predictor().generate(sources, max_new_tokens=limits)
    for source, limit, result in zip(sources, limits, results, strict=True):
        assert result.tokens == tiny.greedy(CONFIG, source, [], limit, NUM_IDS)


@pytest.mark.parametrize(("length", "calls"), [(6, 1), (7, 1), (8, 2), (150, 22)])
def test_a_prompt_costs_its_chunks_once_and_nothing_the_second_time(byte_predictor, length, calls):
    predictor, prompt = byte_predictor(prefill_chunk_size=7), list(range(5, 5 + length))
    for repeat in (1, 2):
        result = predictor.generate([9, 1], prompts=prompt, max_new_tokens=1)
        assert result.tokens == tiny.greedy(CONFIG, [9, 1], prompt, 1, NUM_IDS)
        assert (predictor.stats.prefill_calls, predictor.stats.decode_steps) == (calls, repeat)
    assert predictor.stats.prefix_cache_tokens == length


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"temperature": 2.0, "seed": 4}])
def test_a_streams_pieces_join_to_the_completion(byte_predictor, options):
    predictor, options = byte_predictor(), {"min_new_tokens": 25, "max_new_tokens": 30, **options}
    for source in ("a", "bc", "def"):
        pieces = list(predictor.stream(source, prompts="é", **options))
        assert len(pieces) > 2 and all(pieces)
        assert "".join(pieces) == predictor.generate(source, prompts="é", **options).completion


def test_dropping_a_stream_frees_its_slot(byte_predictor):
    predictor = byte_predictor(max_batch_size=1)
    stream = predictor.stream("a", min_new_tokens=2000)
    next(stream)
    del stream
    predictor.generate("b", max_new_tokens=1)
    assert predictor.stats.decode_steps < 1000


def test_generate_iter_reads_a_bounded_way_ahead_and_keeps_nothing_behind(byte_predictor):
    predictor, read = byte_predictor(prefix_cache_bytes=0), itertools.count()
    endless = (([next(read) % 200 + 3, 1], [5]) for _ in itertools.count())
    results = predictor.generate_iter(endless, max_new_tokens=1)
    first = weakref.ref(next(results))
    expected = [tiny.greedy(CONFIG, [token + 3, 1], [5], 1, NUM_IDS) for token in range(200)]
    for index, result in enumerate(itertools.islice(results, 5000), 1):
        assert result.tokens == expected[index % 200]
    assert next(read) <= 5001 + 2048
    gc.collect()
    assert first() is None
    assert sum(type(each).__name__ == "Request" for each in gc.get_objects()) <= 3100


def test_generate_iter_gives_the_results_before_a_bad_item(byte_predictor):
    results = byte_predictor().generate_iter(["a", "b", None, "c"], max_new_tokens=1)
    assert len(list(itertools.islice(results, 2))) == 2
    with pytest.raises(ValueError, match="Input 2 is None"):
        next(results)


def test_a_device_error_after_the_state_was_donated_leaves_the_predictor_usable(
    byte_predictor, monkeypatch
):
    predictor = byte_predictor()

    def failing(progress):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(jax, "device_get", failing)
        predictor.generate("a")
    result = predictor.generate([9, 1], max_new_tokens=5)
    assert result.tokens == tiny.greedy(CONFIG, [9, 1], [], 5, NUM_IDS)


def test_ctrl_c_under_a_grammar_is_a_keyboard_interrupt(byte_predictor, request):
    # A shell starts a background job with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    predictor, endless = byte_predictor(max_length=64), Regex("[a-z]+")
    expected = predictor.generate("a", constraint=endless).tokens
    for delay in np.linspace(0.001, 0.05, 20):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(1000):
                predictor.generate("a", constraint=endless)
    assert predictor.generate("a", constraint=endless).tokens == expected


def test_a_dropped_predictor_takes_its_thread_and_its_weights_with_it(byte_predictor):
    before = set(threading.enumerate())
    predictor = byte_predictor()
    predictor.generate("a", max_new_tokens=1, progress=False)
    (thread,) = (each for each in set(threading.enumerate()) - before if "engine" in each.name)
    model = weakref.ref(predictor._runner._model)
    del predictor
    thread.join(30)
    assert not thread.is_alive() and model() is None


def test_a_process_ends_cleanly_in_the_middle_of_a_stream(byte_folder):
    code = (
        "import sys, t5x_lite as t, t5x_lite.vocabulary as v\n"
        "predictor = t.Predictor.from_pretrained(sys.argv[1], vocabulary=v.ByteVocabulary())\n"
        "stream = predictor.stream('a', min_new_tokens=2000)\n"
        "next(stream)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, byte_folder], capture_output=True, timeout=99
    )
    assert (done.returncode, done.stderr) == (0, b"")


SHARDED = """
import sys, jax, numpy as np, t5x_lite
from t5x_lite.constraints import Regex
from t5x_lite.vocabulary import ByteVocabulary

cases = {"float32": {"num_beams": 2}, "int8": {"constraint": Regex("[a-z]+")}}
for precision, options in cases.items():
    whole, split = (
        t5x_lite.Predictor.from_pretrained(
            sys.argv[1], vocabulary=ByteVocabulary(), precision=precision, num_partitions=count
        )
        for count in (None, 2)
    )
    for leaf in jax.tree.leaves(split._runner._model.params):
        assert len(leaf.addressable_shards) == 4
        assert leaf.ndim < 2 or leaf.addressable_shards[0].data.size * 2 == leaf.size
    first, second = (
        each.generate(["a", "bc", "def"], prompts=["x", "", "yz"], max_new_tokens=6, **options)
        for each in (whole, split)
    )
    assert [r.tokens for r in first] == [r.tokens for r in second]
np.testing.assert_allclose(whole.score("a", ["b", "cd"]), split.score("a", ["b", "cd"]), 1e-4)
"""


def test_four_devices_give_the_results_of_one(byte_folder):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    environment["T5X_LITE_CPU_KERNELS"] = "off"  # They cannot be sharded, and round differently.
    command = [sys.executable, "-c", SHARDED, byte_folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
