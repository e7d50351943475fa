import contextlib
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

KEY = "a-key-for-the-tests"


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    model: str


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


@pytest.fixture(scope="module")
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
