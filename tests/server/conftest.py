import contextlib
import re
import subprocess
import sys
from typing import NamedTuple

import openai
import pytest

KEY = "a-key-for-the-tests"


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    model: str

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])


@contextlib.contextmanager
def serving(folder, *flags):
    script = "import sys; from t5x_lite.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve", "--model", folder, "--vocabulary", "bytes"]
    sizes = ["--max-input-tokens=32", "--max-length=32", "--max-batch-size=2", "--warm-up-beams=1"]
    with subprocess.Popen(
        [*command, "--port=0", *sizes, *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            log = ""
            while not (ready := re.search(r"Ready at (\S+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield Server(ready[1], process, folder.name)
        finally:
            process.terminate()
            log += process.communicate(timeout=60)[1]
    assert process.returncode == 0 and KEY not in log and "Traceback" not in log, log


@pytest.fixture(scope="package")
def server(byte_folder, tmp_path_factory):
    (key_file := tmp_path_factory.mktemp("server") / "key").write_text(KEY + "\n")
    limits = [
        "--max-body-bytes=50000",
        "--max-inputs=600",
        "--max-queue=1000",
        "--max-grammar-seconds=2",
    ]
    with serving(byte_folder, f"--api-key-file={key_file}", *limits) as running:
        yield running


@pytest.fixture(scope="package")
def library(byte_predictor):
    return byte_predictor(max_input_tokens=32, max_length=32, max_batch_size=2)


@pytest.fixture
def client(server):
    # With this flag, the client checks each response against its types, which are the spec's.
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **options) as opened:
        yield opened
