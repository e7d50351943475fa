"""scripts/setup and scripts/run, in a scratch checkout, with a Python that installs nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

FAKE_PYTHON = r"""#!/bin/bash
case "$*" in
    -c*) exit "${TOO_OLD:-0}" ;;
    "-m venv"*)
        echo venv >>"$LOG"
        rm -rf .venv && mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
    "-m pip install"*)
        echo "install ${!#}" >>"$LOG"
        echo "pip's chatter"
        printf '#!/bin/bash\nprintf "%%s\\n" "$PWD" "$@"; cat\n' >.venv/bin/t5x-lite
        chmod +x .venv/bin/t5x-lite
        exit "${PIP_STATUS:-0}" ;;
esac
"""


class Checkout:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "my checkout"
        shutil.copytree(Path(__file__).parents[2] / "scripts", self.root / "scripts")
        (self.root / "pyproject.toml").touch()
        (self.root / "setup.py").touch()
        (folder / "python").write_text(FAKE_PYTHON)
        (folder / "python").chmod(0o755)

    def run(self, script, *arguments, **env):
        """Returns the finished process, and what it asked of Python."""
        log = self.folder / "log"
        log.write_text("")
        process = subprocess.run(
            [self.root / "scripts" / script, *arguments],
            cwd=self.folder,
            env=os.environ | {"PYTHON": str(self.folder / "python"), "LOG": str(log)} | env,
            input="piped\n",
            capture_output=True,
            text=True,
            timeout=60,
        )
        return process, log.read_text().splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_setup_installs_only_when_something_has_changed(checkout):
    assert checkout.run("setup")[1] == ["venv", "install ."]
    assert checkout.run("setup")[1] == []
    assert checkout.run("setup", "test")[1] == ["install .[test]"]
    assert checkout.run("setup", "benchmark")[1] == ["install .[benchmark,test]"]
    assert checkout.run("setup", "test")[1] == checkout.run("setup")[1] == []
    (checkout.root / "pyproject.toml").write_text("# changed")
    assert checkout.run("setup")[1] == ["install .[benchmark,test]"]
    checkout.root = checkout.root.rename(checkout.folder / "moved")
    assert checkout.run("setup")[1] == ["venv", "install .[benchmark,test]"]


@pytest.mark.parametrize("status, retry", [("1", ["install ."]), ("137", ["venv", "install ."])])
def test_a_failed_install_is_retried_and_a_killed_one_starts_afresh(checkout, status, retry):
    assert checkout.run("setup", PIP_STATUS=status)[0].returncode == 1
    assert checkout.run("setup")[1] == retry


def test_an_old_python_is_refused(checkout):
    process, log = checkout.run("setup", TOO_OLD="1")
    assert (process.returncode, log) == (1, [])
    assert "3.11" in process.stderr


def test_run_keeps_the_callers_folder_arguments_and_streams(checkout):
    process, _ = checkout.run("run", "two words", "-i", "-")
    expected = [str(checkout.folder), "predict", "two words", "-i", "-", "piped"]
    assert process.stdout.splitlines() == expected


def test_run_without_arguments_shows_a_prompted_translation(checkout):
    assert "--prompt\nDas Haus\n" in checkout.run("run")[0].stdout
