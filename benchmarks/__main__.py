"""`python -m benchmarks [WORKLOAD ...]` measures; `python -m benchmarks report` writes it up."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

import t5x_lite
from benchmarks import report, results
from benchmarks.bench import Bench, Session
from benchmarks.models import Model, open_model, random_model
from benchmarks.options import available_cores, parse_options, tools_for
from benchmarks.protocol import BenchmarkError
from benchmarks.workloads import WORKLOADS

logger = logging.getLogger("benchmarks")


def plan(options: argparse.Namespace) -> Iterator[tuple[Model, list[str]]]:
    """Each model with its workloads."""
    if options.random:
        yield from [(random_model(shape), options.workloads) for shape in options.random]
        return
    workloads: dict[str, list[str]] = {}
    for name in options.workloads:
        for source in options.models or [WORKLOADS[name].model]:
            workloads.setdefault(source, []).append(name)
    yield from [(open_model(source), names) for source, names in workloads.items()]


def run_workloads(session: Session, model: Model, names: Sequence[str]) -> None:
    options = session.options
    for name in names:
        logger.info("%s on %s", name, model.name)
        workload = WORKLOADS[name]
        repeats = options.repeats or workload.repeats
        bench = Bench(session, name, model, tools_for(name, options), repeats)
        try:
            workload.run(bench)
        except BenchmarkError as error:
            bench.fail(str(error))
        if not options.reuse_workers:
            session.close_workers()


def measure(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    if options.threads < available_cores():
        # Workers inherit this, and JAX sizes its thread pool by it.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    session = Session(options, results.describe_run(options.device, options.threads))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(session.close_workers)
        for model, names in plan(options):
            run_workloads(session, model, names)
            session.close_workers()
    print(report.summary(session.records))
    logger.info("`scripts/benchmark report %s` publishes these results.", options.output)
    for failure in session.failures:
        logger.error("FAILED: %s", failure)
    return 1 if session.failures else 0


def main(arguments: Sequence[str]) -> int:
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    try:
        if arguments and arguments[0] == "report":
            return report.main(arguments[1:])
        return measure(arguments)
    except (BenchmarkError, t5x_lite.Error) as error:
        logger.error("%s", error)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
