import functools

import pytest

import t5x_lite


@pytest.fixture(scope="session")
def t5():
    """It has few buckets, so that few programs are compiled."""
    limits = {"max_input_tokens": 64, "max_length": 64, "max_batch_size": 4}
    return t5x_lite.Predictor.from_pretrained("google-t5/t5-small", precision="int8", **limits)


@pytest.fixture(scope="session")
def german(t5):
    return functools.partial(t5.generate, prefix="translate English to German: ", num_beams=4)
