import importlib.metadata
import os
import shutil
import tempfile

import pytest


def pytest_configure(config):
    """Nearly all of the tests' time is compilation, so it is made quick and is shared.

    Set XLA_FLAGS to an empty string to test with the compiler's usual settings.
    """
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    # torch's threads spin while they wait, which is ruinous when workers share the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if not hasattr(config, "workerinput") and "T5X_LITE_COMPILATION_CACHE" not in os.environ:
        folder = os.environ["T5X_LITE_COMPILATION_CACHE"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A Hugging Face folder with a tiny random model and T5's real tokeniser."""
    from huggingface_hub import hf_hub_download

    from tests import tiny

    folder = tiny.write_folder(tmp_path_factory.mktemp("tiny"), tiny.make_config(32128))
    for name in ("spiece.model", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("google/flan-t5-small", name), folder)
    return folder


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    """The model of `tiny.make_config()`, for the byte vocabulary."""
    from tests import tiny

    return tiny.write_folder(tmp_path_factory.mktemp("bytes"), tiny.make_config())


@pytest.fixture(scope="session")
def byte_predictor(byte_folder):
    """Makes a new predictor on the byte model, with the given options."""
    from t5x_lite import Predictor
    from t5x_lite.vocabulary import ByteVocabulary

    def make(**options):
        return Predictor.from_pretrained(byte_folder, vocabulary=ByteVocabulary(), **options)

    return make


@pytest.fixture(scope="session")
def flan_predictor():
    from t5x_lite import Predictor

    return Predictor.from_pretrained("google/flan-t5-small")
