import pytest

from t5x_lite import Predictor
from tests import tiny
from tests.steering.letters import CONFIG, Letters


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    folder = tiny.write_folder(tmp_path_factory.mktemp("letters"), CONFIG)
    return Predictor.from_pretrained(folder, vocabulary=Letters(), max_length=32)
