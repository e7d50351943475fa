import pytest

from tests.jobs.running import WORDS, Jobs, run, write_rows


@pytest.fixture(scope="session")
def jobs(byte_folder, tmp_path_factory):
    rows = [{"input": word, "target": word[:4].upper()} for word in WORDS]
    return Jobs(byte_folder, write_rows(tmp_path_factory.mktemp("data") / "words.jsonl", rows))


@pytest.fixture(scope="session")
def trained(jobs, tmp_path_factory):
    """The folder of six unbroken steps, with dropout, packing and shuffling."""
    folder = tmp_path_factory.mktemp("trained")
    run(jobs.train(folder, {"VALIDATION_FILE": jobs.data, "EVAL_PERIOD": 4}))
    return folder
