"""Times whole processes that translate one sentence: our command, and a transformers script."""

import dataclasses
import json
import subprocess
import tempfile
import time
from typing import Any

from benchmarks.bench import Bench
from benchmarks.processes import CHECKOUT, child_environment, tool_label
from benchmarks.protocol import OURS, BenchmarkError

SENTENCE = "translate English to German: The house is small."
# What the installed `t5x-lite` command runs.
OUR_SCRIPT = "import sys; from t5x_lite.cli import main; sys.exit(main())"
TRANSFORMERS_SCRIPT = """
import sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

text, name, precision, device = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=precision).to(device)
tokens = model.generate(**tokenizer(text, return_tensors="pt").to(device), max_new_tokens=256)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
"""
VERSIONS_SCRIPT = """
import importlib.metadata, json, sys
print(json.dumps({name: importlib.metadata.version(name) for name in sys.argv[1:]}))
"""


@dataclasses.dataclass
class Program:
    family: str
    precision: str
    command: list[str]
    environment: dict[str, str]
    seconds: list[float] = dataclasses.field(default_factory=list)
    output: str = ""
    errors: str = ""

    def run(self, good_statuses: tuple[int, ...] = (0,)) -> None:
        start = time.perf_counter()
        done = subprocess.run(self.command, env=self.environment, capture_output=True, text=True)
        self.seconds.append(time.perf_counter() - start)
        if done.returncode not in good_statuses:
            raise BenchmarkError(f"{self.family} failed:\n{done.stderr}")
        self.output, self.errors = done.stdout.removesuffix("\n"), done.stderr

    def fields(self) -> dict[str, Any]:
        names = ["jax"] if self.family in OURS else [self.family.removesuffix("-parallel")]
        command = [self.command[0], "-c", VERSIONS_SCRIPT, *names]
        versions = json.loads(subprocess.check_output(command))
        tool = tool_label(self.family, self.precision, versions)
        own = {name: getattr(self, name) for name in ("family", "precision", "seconds")}
        return own | {"case": "", "tool": tool, "versions": versions}


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        programs = [
            Program(
                family,
                precision,
                [python, "-c", *_arguments(bench, family, precision)],
                offline(bench, family)
                | {"T5X_LITE_COMPILATION_CACHE": tempfile.mkdtemp(dir=folder)},
            )
            for family, precision in bench.tools
            for python in bench.pythons(family)
        ]
        for _ in range(1 + bench.repeats):
            for program in programs:
                program.run()
    outputs = {program.output for program in programs if program.precision == "float32"}
    if len(outputs) > 1:
        raise BenchmarkError(f"The programs printed different translations: {sorted(outputs)}.")
    for program in programs:
        first, *later = program.seconds
        bench.record(program.fields() | {"cold_seconds": first, "seconds": later})


def _arguments(bench: Bench, family: str, precision: str) -> list[str]:
    model = bench.model.source
    if family in OURS:
        return [OUR_SCRIPT, "predict", SENTENCE, "--model", model, "--precision", precision]
    return [TRANSFORMERS_SCRIPT, SENTENCE, model, precision, bench.options.device]


def offline(bench: Bench, family: str) -> dict[str, str]:
    """The models are already downloaded."""
    checkout = bench.options.baseline if family == "baseline" else CHECKOUT
    environment = child_environment(bench.options.device, bench.options.threads, checkout)
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return environment | {"HF_HUB_OFFLINE": "1"}
