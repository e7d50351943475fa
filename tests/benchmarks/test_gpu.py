"""`scripts/check-gpu` must notice wrong numbers, and go on after a part that fails."""

import os
import time

from benchmarks.gpu import __main__ as driver
from benchmarks.gpu import checks
from t5x_lite.backends.xla import XlaBackend
from tests.backends.conftest import kernels  # noqa: F401


@pytest.mark.usefixtures("kernels")
def test_a_slightly_wrong_number_fails_its_case_and_the_others_still_run(
    tmp_path, monkeypatch, capsys
):
    cases = dict(checks.family("tiny", tmp_path))
    normaliser = XlaBackend.log_normaliser
    monkeypatch.setattr(XlaBackend, "log_normaliser", lambda b, x: normaliser(b, x * 1.1))
    # Only float16 has no CPU kernels, and so meets the fault.
    chosen = [(name, cases[name]) for name in ("float16, 4 beams", "bfloat16, greedy")]
    assert not checks.run(iter([("crash", lambda: 1 / 0), *chosen]))
    verdicts = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["FAILED", "FAILED", "ok"]


def test_every_part_is_run_and_one_that_hangs_is_ended(tmp_path, capsys):
    assert {*checks.PARTS, "speed"} == set(driver.PARTS)
    hang = ["-c", "import time; time.sleep(60)"]
    assert not driver.run_part("slow", hang, os.environ, tmp_path, time.monotonic() + 0.1)
    assert "slow: FAILED to end in time" in capsys.readouterr().out
