"""The kernels under a whole model."""

import functools

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite.backends.cpu import library, processor
from t5x_lite.engine import compiler
from t5x_lite.engine.model import Model
from tests import tiny

SOURCES = [[9, 8, 1], [7, 1], [*range(20, 45), 1], [6, 5, 4, 1]]
PROMPTS = [[4] * 3, [], [*range(50, 61)], [5] * 2]


@pytest.mark.parametrize(
    ("precision", "beams", "error"), [("float32", 1, 1e-5), ("bfloat16", 1, 0.1), ("int8", 3, 0.25)]
)
def test_a_result_is_the_same_to_the_bit_however_it_is_computed(
    kernels, byte_predictor, precision, beams, error
):
    def generate(predictor, rows, prompts=PROMPTS, new=6):
        options = {"num_beams": beams, "min_new_tokens": new, "max_new_tokens": new}
        results = predictor.generate(SOURCES[rows], prompts=prompts[rows], **options)
        return [(each.tokens, each.token_log_probs) for each in results]

    solo = byte_predictor(precision=precision, prefix_cache_bytes=0)
    library.load(kernels).set_threads(1)
    try:
        alone = [generate(solo, slice(row, row + 1))[0] for row in range(len(SOURCES))]
    finally:
        library.load(kernels).set_threads(processor.usable_cores())
    buckets = {"prefill_buckets": [5], "decode_buckets": [12], "prefill_chunk_size": 5}
    crowded = byte_predictor(precision=precision, max_batch_size=3, **buckets)
    assert generate(crowded, slice(None)) == alone
    assert generate(crowded, slice(None)) == alone  # From the prefix cache.
    for source, prompt, (tokens, log_probs) in zip(SOURCES, PROMPTS, alone, strict=True):
        exact = tiny.token_log_probs(tiny.make_config(), source, prompt, tokens)
        assert 0 < np.abs(np.subtract(log_probs, exact)).mean() < error
    # The tokens that went through steps go through a prefill.
    longer = [prompt + tokens[:5] for prompt, (tokens, _) in zip(PROMPTS, alone, strict=True)]
    assert generate(crowded, slice(None), longer, 1) == [(t[5:], p[5:]) for t, p in alone]


@pytest.mark.parametrize("beams", [1, 3])
def test_no_row_of_logits_is_written_unless_a_processor_needs_it_whole(
    kernels, tiny_folder, monkeypatch, beams
):
    lower, writes_rows = Model.lower, {}

    def noting(self, program):
        lowered = lower(self, program)
        writes_rows[program.plan.__name__] = "x32128xf32" in lowered.as_text()
        return lowered

    monkeypatch.setattr(Model, "lower", noting)
    monkeypatch.setattr(compiler, "_compilations", {})
    predictor = t5x_lite.Predictor.from_pretrained(tiny_folder, precision="int8")
    options = {"num_beams": beams, "min_new_tokens": 3, "max_new_tokens": 9, "stop": ["zz"]}
    picked = predictor.generate(SOURCES, **options)
    predictor.score(SOURCES[0], "a b")
    predictor.rank(SOURCES[0], ["a", "b"])
    assert not any(writes_rows[name] for name in ("Decode", "Score", "Rank"))
    whole = predictor.generate(SOURCES, no_repeat_ngram_size=20, **options)
    assert writes_rows["Decode"]
    assert [(r.tokens, r.token_log_probs) for r in whole] == [
        (r.tokens, r.token_log_probs) for r in picked
    ]


def test_a_model_that_is_loaded_with_a_precision_predicts_and_scores_but_does_not_train(
    tiny_folder,
):
    targets = np.array([[4, 5, 6, 1, 0, 0], [7, 1, 0, 0, 0, 0]])
    batch = {
        "encoder_input_tokens": np.array([[9, 8, 1], [7, 1, 0]]),
        "decoder_input_tokens": np.roll(targets, 1, axis=1),
        "decoder_target_tokens": targets,
    }

    def results(model, params):
        options = {"num_decodes": 2, "prompt_with_targets": True}
        predict = jax.jit(functools.partial(model.predict_batch_with_aux, **options))
        tokens, aux = predict(params, batch)
        return np.c_[tokens, aux["scores"], model.score_batch(params, batch)]

    plain, packed = (t5x_lite.load(tiny_folder, precision=each) for each in (None, "float32"))
    np.testing.assert_allclose(results(*packed), results(*plain), atol=1e-4)
    model, params = t5x_lite.load(tiny_folder, precision="int8")
    np.testing.assert_allclose(results(model, params)[:, -1], results(*plain)[:, -1], rtol=0.05)
    with pytest.raises(t5x_lite.Error, match="without `precision`"):
        model.loss_fn(params, batch, None)
