import asyncio
import threading
import time

import pytest

import t5x_lite
from t5x_lite.engine.model import Model
from tests import tiny

SOURCES = [[9, 8, 1], [7, 1], [6, 5, 4, 1]]
ENDLESS = {"min_new_tokens": 30, "max_new_tokens": 30}


def wait_until_idle(predictor):
    for _ in range(3000):
        if predictor.engine.load == (0, 0, 0):
            return
        time.sleep(0.01)
    raise AssertionError(predictor.engine.load)


def test_tasks_and_streams_get_their_solo_results(byte_predictor):
    predictor = byte_predictor()

    async def streamed():
        return "".join([piece async for piece in predictor.astream(SOURCES[0], max_new_tokens=5)])

    async def together():
        calls = (predictor.agenerate(each, max_new_tokens=5) for each in SOURCES)
        return await asyncio.gather(streamed(), *calls)

    text, *results = asyncio.run(together())
    assert [r.tokens for r in results] == [
        tiny.greedy(tiny.make_config(), s, [], 5, 259) for s in SOURCES
    ]
    assert text == results[0].text


def test_a_cancelled_task_frees_its_slots_and_leaves_the_rest_undone(byte_predictor):
    predictor = byte_predictor(max_batch_size=1)

    async def cancelled():
        task = asyncio.create_task(predictor.agenerate(SOURCES * 3000, **ENDLESS))
        while not predictor.stats.decode_steps:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        return predictor.stats.decode_steps

    steps = asyncio.run(cancelled())
    wait_until_idle(predictor)
    assert predictor.stats.decode_steps - steps <= 30


def test_a_timeout_and_closing_end_a_call_that_waits(byte_predictor, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(Model, "compile", lambda *_: 1 / (not over.wait(30)))
    with byte_predictor(precision="float16") as predictor:
        for call in (predictor.generate, lambda *a, **k: asyncio.run(predictor.agenerate(*a, **k))):
            with pytest.raises(TimeoutError, match=r"timeout of 0\.05 s") as caught:
                call([5], timeout=0.05)
            assert isinstance(caught.value, t5x_lite.Error)
        wait_until_idle(predictor)
        threading.Timer(0.05, predictor.close).start()
        with pytest.raises(t5x_lite.Error, match="closed"):
            predictor.generate([5])
    over.set()
    with pytest.raises(t5x_lite.Error, match="closed"):
        predictor.score([5], [6])


def test_a_long_input_is_encoded_a_few_layers_at_a_time_with_the_same_result(tmp_path):
    config, source = tiny.make_config(num_encoder_layers=3), [3 + n % 250 for n in range(1200)]
    vocabulary = t5x_lite.vocabulary.ByteVocabulary()
    predictor = t5x_lite.Predictor.from_pretrained(
        tiny.write_folder(tmp_path, config), vocabulary=vocabulary
    )
    exact = tiny.token_log_probs(config, source, [], [6, 7])
    assert predictor.score(source, [6, 7], per_token=True) == pytest.approx(exact, abs=1e-4)


def test_past_the_limit_on_programs_the_least_recently_used_are_dropped(
    byte_predictor, monkeypatch
):
    monkeypatch.setattr(Model, "forget", lambda self: None)  # It would slow the other tests.
    predictor = byte_predictor(max_programs=4)
    scores = [predictor.score([5] * length, [6]) for length in (1, 40, 70, 1)]
    assert scores[0] == pytest.approx(scores[3], abs=1e-5)
    assert len(predictor._runner.compiler._own) <= 4 < predictor.stats.compilations
