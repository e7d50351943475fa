"""What required terms cost and gain, and how fast choices are ranked."""

import collections
import dataclasses
import functools
import json
import re
from typing import Any

from benchmarks.bench import Bench
from benchmarks.protocol import BenchmarkError, Job, Outcome
from benchmarks.trials import Trial
from benchmarks.workloads import constraints
from benchmarks.workloads.corpus import read_pairs, with_task

SENTENCES, TERMS, QUESTIONS = 200, 2, 4


def run_terms(bench: Bench) -> None:
    import sacrebleu

    pairs, vocabulary = read_pairs(bench), bench.model.vocabulary
    counts = collections.Counter(word for _, german in pairs for word in re.findall(r"\w+", german))

    def rarest(text: str) -> list[str]:
        words = {
            w for w in re.findall(r"\w+", text) if vocabulary.decode(vocabulary.encode(w)) == w
        }
        return sorted(filter(str.isalpha, words), key=lambda word: (counts[word], word))[:TERMS]

    usable = [pair for pair in pairs if len(rarest(pair[1])) == TERMS]
    chosen = usable[:: len(usable) // SENTENCES][:SENTENCES]
    required = [rarest(german) for _, german in chosen]

    def describe(outcome: Outcome) -> dict[str, Any]:
        texts = [vocabulary.decode(tokens) for tokens in outcome.tokens]
        rows = zip(texts, required, strict=True)
        whole = sum(set(words) <= set(re.findall(r"\w+", text)) for text, words in rows)
        bleu = sacrebleu.corpus_bleu(texts, [[german for _, german in chosen]]).score
        return {"bleu": bleu, "equal_texts": whole, "texts": len(texts)}

    free = Job(bench.model.encode_inputs(with_task(chosen)), num_beams=4, max_new_tokens=256)
    jobs = {"beam4": free, "beam4, terms": dataclasses.replace(free, required=required)}
    workers = bench.start_workers()
    bench.measure(
        [Trial(w, [job], case, describe=describe) for w in workers for case, job in jobs.items()]
    )


def run_rank(bench: Bench) -> None:
    labelled = constraints.make_jobs(bench)["labels"].select(list(range(QUESTIONS)))
    tokens = [
        [*bench.model.encode(each), bench.model.vocabulary.eos_id]
        for each in labelled.choices or ()
    ]
    job = dataclasses.replace(labelled, choice_tokens=tokens, ranks=True)
    trials = [Trial(worker, [job]) for worker in bench.start_workers()]
    for trial in trials:
        trial.describe = functools.partial(_agreement, trials[0], trial)
    bench.measure(trials)


def _agreement(reference: Trial, trial: Trial, outcome: Outcome) -> dict[str, Any]:
    if reference.first is None or trial.worker.setup.precision != reference.worker.setup.precision:
        return {}
    ours, theirs = (
        [x for row in each.texts for x in json.loads(row)] for each in (reference.first, outcome)
    )
    gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    if trial.worker.is_ours and gap > 1e-3:
        raise BenchmarkError(f"A log-probability is {gap:.2g} from {reference.name}'s.")
    return {"largest_gap": gap}
