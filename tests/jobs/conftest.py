import pytest

from tests import tiny
from tests.jobs.running import CONFIG, WORDS, Jobs, run, write_rows
from tests.training import conftest as training

quick_compilation = pytest.fixture(scope="package", autouse=True)(training.compile_quickly)


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    rows = [{"input": word, "target": word[:4].upper()} for word in WORDS]
    model = tiny.write_folder(tmp_path_factory.mktemp("model"), CONFIG)
    return Jobs(model, write_rows(tmp_path_factory.mktemp("data") / "words.jsonl", rows))


@pytest.fixture(scope="package")
def trained(jobs, tmp_path_factory):
    """The folder of six unbroken steps, with dropout, packing and shuffling."""
    folder = tmp_path_factory.mktemp("trained")
    run(jobs.train(folder, {"VALIDATION_FILE": jobs.data, "EVAL_PERIOD": 4}))
    return folder
