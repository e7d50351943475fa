"""`t5x-lite info`."""

import jax
import pytest

import t5x_lite
from t5x_lite import backends


def lines_of(outcome):
    assert outcome.status == 0
    return {line[:17].strip(): line[18:] for line in outcome.out.splitlines()}


def test_it_names_the_versions_and_the_back_end_that_prediction_gets(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    outcome = cli("info --precision int8")
    lines, kernels = lines_of(outcome), backends.for_prediction("int8").kernels
    assert lines["t5x_lite"] == t5x_lite.__version__ and lines["precision"] == "int8"
    assert f"jax {jax.__version__}," in lines["packages"]
    assert lines["back end"] == (f"{kernels.name} kernels" if kernels else "XLA")
    assert "cores" in lines["threads"] and "GB" in lines["memory"]
    assert "a-secret" not in outcome.out


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="These are a CPU's reasons.")
def test_it_says_why_there_are_no_kernels(cli, monkeypatch):
    assert lines_of(cli("info --precision float16"))["why"] == "the CPU kernels have no float16"
    monkeypatch.setenv("T5X_LITE_CPU_KERNELS", "off")
    lines = lines_of(cli("info"))
    assert (lines["back end"], lines["why"]) == ("XLA", "T5X_LITE_CPU_KERNELS is off")
    assert "T5X_LITE_CPU_KERNELS=off" in lines["environment"]
