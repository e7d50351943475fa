"""A predictor with no model, whose answers show what it was asked.

`python -m tests.cli.fake ARGS` is the command with this predictor.
"""

import itertools
import sys
from unittest import mock

import t5x_lite
from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.cli import main
from t5x_lite.text.results import Ranked, Result

WINDOW = 4
LIMIT = 200


class FakePredictor:
    vocabulary = mock.Mock(**{"unknown_in.return_value": "", "source.unknown_in.return_value": ""})

    def __init__(self):
        self.loads, self.options, self.inputs, self.own = [], [], [], []

    def from_pretrained(self, source, **keywords):
        self.loads.append((source, keywords))
        return self

    def generate_iter(self, items, **options):
        self.options.append(options)
        numbered = enumerate(items)
        while window := list(itertools.islice(numbered, WINDOW)):
            for index, (text, prompt, *own) in window:
                self.own += own
                text = options.get("prefix", "") + text
                self._admit(index, text, options.get("truncate"))
                seed = f" #{options['seed'] + index}" if "seed" in options else ""
                completion = text.upper() + seed
                hypotheses = (
                    result(prompt, completion + "!" * rank)
                    for rank in range(options.get("num_return_sequences", 1))
                )
                yield result(prompt, completion, hypotheses)

    def score(self, inputs, targets, *, truncate=False, prefix=""):
        inputs = [prefix + text for text in inputs]
        for index, text in enumerate(inputs):
            self._admit(index, text, truncate)
        return [-len(text) - len(target) / 10 for text, target in zip(inputs, targets, strict=True)]

    def rank(self, inputs, choices, *, top_k, progress, prefix=""):
        self.options.append({"prefix": prefix})
        self.inputs += [prefix + text for text in inputs]
        return [[Ranked(each, -1.0, 1 / len(choices)) for each in choices[:top_k]] for _ in inputs]

    def _admit(self, index, text, truncate):
        if text == "ctrl-c":
            raise KeyboardInterrupt
        if len(text) > LIMIT and not truncate:
            problem = (
                f"is too long. Raise {named('max_input_tokens')}, or pass "
                f"{named('truncate', True)}."
            )
            error = InputError(f"Input {index} {problem}")
            error.index, error.problem = index, problem
            raise error
        self.inputs.append(text)


def result(prompt, completion, hypotheses=()):
    is_dead_end = completion == "DEAD END"
    return Result(
        text=prompt + completion,
        completion=completion,
        tokens=[5, 1],
        token_log_probs=[-1.0, -0.5],
        log_prob=-1.5,
        score=float("-inf") if is_dead_end else -1.25,
        finish_reason={"DEAD END": "dead_end", "ENDLESS": "length"}.get(completion, "eos"),
        truncated=False,
        forced_close=False,
        hypotheses=list(hypotheses),
    )


if __name__ == "__main__":
    t5x_lite.Predictor = FakePredictor()
    sys.exit(main())
