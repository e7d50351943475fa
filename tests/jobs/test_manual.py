"""Runs the commands of docs/jobs.md, on a tiny model and a few rows."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from t5x_lite.configs.examples import orders

from t5x_lite.jobs import launch
from tests.jobs.running import CHECKOUT

PAGE = (CHECKOUT / "docs/jobs.md").read_text().replace("\\\n", "")
# The block for several processes has no whole command; test_devices.py runs its flags.
BLOCKS = [b for b in re.findall(r"```bash\n(python .*?)```", PAGE, re.DOTALL) if "..." not in b]
SMALL = {
    "train": ["--gin.TRAIN_STEPS=1", "--gin.BATCH_SIZE=2"],
    "eval": ["--gin.EVALUATOR_NUM_EXAMPLES=2", "--gin.BATCH_SIZE=2"],
    "infer": ["--gin.BATCH_SIZE=2"],
}


@pytest.mark.parametrize("block", BLOCKS, ids=["file", "intents", "json"])
def test_the_commands_run(block, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("banking77").mkdir()
    Path("banking77/categories.json").write_text(json.dumps(["card", "cash"]))
    for name in ("train.csv", "test.csv", "new.csv"):
        Path(name).write_text("input,target\nOne.,Eins.\nTwo.,Zwei.\n")
        Path("banking77", name).write_text("text,category\nMy card?,card\nCoins!,cash\n")
    block = block.replace("$X", "t5x_lite/configs/examples")
    for line in filter(None, block.replace("google/flan-t5-small", str(tiny_folder)).splitlines()):
        _, _, module, *flags = shlex.split(line)
        if module == orders.__name__:
            monkeypatch.setattr(sys, "argv", [module, *flags])
            orders.main()
            continue
        job = module.removeprefix("t5x_lite.")
        start = [f"--gin.INITIAL_CHECKPOINT_PATH={tiny_folder}"] if job == "train" else []
        assert launch.main(job, [*flags, *SMALL[job], *start]) == 0
        (folder,) = re.findall(r"_DIR=(\S+)", line)
        written = "checkpoint_1" if job == "train" else "**/*.jsonl*"
        assert list(Path(folder).glob(written))
