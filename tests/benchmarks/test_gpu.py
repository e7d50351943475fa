"""`scripts/check-gpu` must notice wrong numbers, and go on after a part that fails."""

import os
import time

from benchmarks.gpu import __main__ as driver
from benchmarks.gpu import checks


def test_a_slightly_wrong_number_fails_its_case_and_the_others_still_run(tmp_path, capsys):
    model = checks.models.text_model("tiny", tmp_path)

    def search():
        return checks._search(model, "float32", rows=1, num_beams=1)

    def beside_other_weights():
        model.peer.decoder.final_layer_norm.weight.data *= 1.01
        return search()

    cases = [("crash", lambda: 1 / 0), ("right", search), ("wrong", beside_other_weights)]
    assert not checks.run(iter(cases))
    verdicts = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["FAILED", "ok", "FAILED"]


def test_every_part_is_run_and_one_that_hangs_is_ended(tmp_path, capsys):
    assert {*checks.PARTS, "speed"} == set(driver.PARTS)
    hang = ["-c", "import time; time.sleep(60)"]
    assert not driver.run_part("slow", hang, os.environ, tmp_path / "log", time.monotonic() + 0.1)
    assert "slow: FAILED to end in time" in capsys.readouterr().out
