import pytest

from t5x_lite import Predictor


@pytest.fixture(scope="package")
def whisper():
    """The real whisper-tiny, with one cache size, so that few programs are compiled."""
    sizes = {"prefill_buckets": [], "decode_buckets": []}
    with Predictor.from_pretrained("openai/whisper-tiny", **sizes) as predictor:
        yield predictor


@pytest.fixture
def encoder_passes(monkeypatch):
    """Lists the inputs that the engine encodes during a test."""
    from t5x_lite.engine.admission import Admission
    from t5x_lite.engine.plans import Encode

    record, inputs = Admission.record, []

    def noting(self, plan, outcome):
        if isinstance(plan, Encode) and plan.last == 1:
            inputs.extend(each.key for each in plan.inputs)
        record(self, plan, outcome)

    monkeypatch.setattr(Admission, "record", noting)
    return inputs
