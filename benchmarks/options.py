"""The benchmark's command line."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cache import cache_folder
from benchmarks.protocol import PRECISIONS
from benchmarks.random_model import SHAPES
from benchmarks.workloads import ACCELERATOR_TOOLS, CASES, WORKLOADS

DEFAULT_WORKLOADS = ("greedy1", "beam8", "prompt8")


def parse_tool(text: str) -> tuple[str, str]:
    family, _, precision = text.partition(":")
    if (precision or "float32") not in PRECISIONS.get(family, ()):
        known = ", ".join(f"{name}[:{'|'.join(modes)}]" for name, modes in PRECISIONS.items())
        raise argparse.ArgumentTypeError(f"unknown tool {text!r}; choose from {known}")
    return family, precision or "float32"


def tools_for(workload: str, options: argparse.Namespace) -> list[tuple[str, str]]:
    on_accelerator = options.random and options.device != "cpu"
    defaults = ACCELERATOR_TOOLS if on_accelerator else WORKLOADS[workload].tools
    tools = {}
    for family, precision in options.tools or map(parse_tool, defaults):
        tools[family, precision] = True
        if options.baseline and family == "t5x_lite":
            tools["baseline", precision] = True
    return [tool for tool in tools if tool[0] in WORKLOADS[workload].families]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Times t5x_lite beside its peers. `scripts/benchmark report` writes the docs.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default the first three")
    add("--tools", nargs="+", type=parse_tool, help="such as t5x_lite:int8 or transformers")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--models", nargs="+", help="hub names or Hugging Face folders")
    models.add_argument("--random", nargs="+", choices=SHAPES, help="random weights in this shape")
    add("--baseline", type=Path, help="another checkout, whose t5x_lite runs beside this one")
    add("--python", nargs="+", default=[sys.executable], help="interpreters for t5x_lite")
    add("--data", type=Path, help="the folder that holds ntrex/, banking77/ and speech/")
    add("--catalogue", type=Path, help="catalogue: a German .po file, or a .pot")
    add("--output", type=Path, default=cache_folder() / "runs.jsonl", help="file to add to")
    add("--repeats", type=_positive, help="timed runs of each tool")
    add("--budget", type=float, default=30.0, help="seconds of runs after which a tool stops")
    add("--threads", type=_positive, default=available_cores(), help="cores for every tool")
    add("--device", choices=("cpu", "cuda"), help="cpu, unless --random finds a GPU")
    add("--cases", nargs="+", choices=CASES, help="only these, where a workload has cases")
    add(
        "--every", type=_positive, default=1, help="every Nth sentence or clip; an Nth of a reading"
    )
    add("--batch-size", type=_positive, help="the peers' batch size, with no search")
    add("--short-warm-up", action="store_true", help="compile on a sample, with no whole cold pass")
    add("--concurrent", action="store_true", help="load and compile all workers at once")
    add("--reuse-workers", action="store_true", help="keep workers from workload to workload")
    return parser


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Refuses at once what would otherwise fail after minutes of work."""
    parser = _parser()
    options = parser.parse_args(arguments)
    options.workloads = list(dict.fromkeys(options.workloads or DEFAULT_WORKLOADS))
    has_gpu = options.random and shutil.which("nvidia-smi")
    options.device = options.device or ("cuda" if has_gpu else "cpu")
    options.baseline = options.baseline and options.baseline.resolve()
    if problem := _problem(options):
        parser.error(problem)
    return options


def _problem(options: argparse.Namespace) -> str | None:
    for name in options.workloads:
        if name not in WORKLOADS:
            return f"unknown workload {name!r}; choose from {', '.join(WORKLOADS)}"
        workload = WORKLOADS[name]
        if options.random and workload.needs_text:
            return f"{name} needs a real model; leave out --random"
        if not tools_for(name, options):
            return f"{name} runs with {', '.join(workload.families)}; add one to --tools"
        if name == "catalogue" and not (options.catalogue and options.catalogue.is_file()):
            return "catalogue needs --catalogue, a .po or .pot file; see benchmarks/README.md"
        for file in workload.files:
            if not (options.data and (options.data / file).is_file()):
                return f"{name} needs --data, a folder with {file}; see benchmarks/README.md"
    if options.baseline and not (options.baseline / "t5x_lite" / "__init__.py").is_file():
        return f"--baseline: {options.baseline} is not a checkout of t5x_lite"
    if not options.baseline and any(family == "baseline" for family, _ in options.tools or ()):
        return "the tool baseline needs --baseline, a checkout of t5x_lite"
    for python in options.python:
        if not shutil.which(python):
            return f"--python: {python} is not a program"
    if options.threads > available_cores():
        return f"--threads is {options.threads}, but there are {available_cores()} cores"
    if options.threads < available_cores() and not hasattr(os, "sched_setaffinity"):
        return "--threads needs Linux, as JAX can be limited only by CPU affinity"
    return None
