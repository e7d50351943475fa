"""Outputs recorded from T5X (commit cc342d4) on google/flan-t5-small."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite import decoding
from t5x_lite.models import EncoderDecoderModel

REFERENCE = json.loads((Path(__file__).parent / "reference" / "flan-t5-small.json").read_text())


@pytest.fixture(scope="module")
def flan():
    return t5x_lite.load(REFERENCE["model"])


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_matches_t5x(flan, case):
    loaded, params = flan
    model = EncoderDecoderModel(
        loaded.module,
        loaded.input_vocabulary,
        loaded.output_vocabulary,
        decode_fn=getattr(decoding, case["decode_fn"] or "beam_search"),
        **case["model_kwargs"],
    )
    batch = {name: np.array(values) for name, values in case["batch"].items()}
    if case["method"] == "loss_fn":
        np.testing.assert_allclose(model.loss_fn(params, batch, None)[0], case["loss"], rtol=1e-4)
    elif case["method"] == "score_batch":
        np.testing.assert_allclose(model.score_batch(params, batch), case["scores"], rtol=1e-4)
    else:
        predict = functools.partial(model.predict_batch_with_aux, **case["kwargs"])
        if case["name"] == "beam4_prompt":
            predict = jax.jit(predict)
        tokens, aux = predict(params, batch)
        np.testing.assert_array_equal(tokens, case["tokens"])
        np.testing.assert_allclose(aux["scores"], case["scores"], rtol=1e-4)


def test_the_compilers_usual_settings_give_t5xs_results_too():
    """The other tests turn optimisation off, to compile quickly. Users do not."""
    engine = Path(__file__).with_name("test_predictor.py")
    cases = [
        f"{__file__}::test_matches_t5x[beam4_prompt]",
        f"{engine}::test_beam_log_probs_sum_up_and_agree_with_score",
        f"{engine}::test_early_stopping_matches_transformers",
    ]
    command, usual = [sys.executable, "-m", "pytest", *cases], os.environ | {"XLA_FLAGS": ""}
    done = subprocess.run(command, env=usual, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
