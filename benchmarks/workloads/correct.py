"""What drafts save on grammar correction, and what they cost on translation."""

import dataclasses

from benchmarks.bench import Bench
from benchmarks.protocol import Job
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_pairs
from benchmarks.workloads.forced import TASK

SENTENCES = 32
TASKS = {"correction": "Fix the grammar:", "translation": TASK}


def run(bench: Bench) -> None:
    pairs = read_pairs(bench)
    sentences = [english for english, _ in pairs[:: len(pairs) // SENTENCES][:SENTENCES]]
    trials = []
    for worker in bench.start_workers():
        for case in filter(bench.wants, TASKS):
            inputs = bench.model.encode_inputs([f"{TASKS[case]} {each}" for each in sentences])
            job = Job(inputs, max_new_tokens=128, one_at_a_time=True)
            drafted = dataclasses.replace(job, draft=True)
            trials += [Trial(worker, [job], case), Trial(worker, [drafted], f"{case}, draft")]
    bench.measure(trials)
