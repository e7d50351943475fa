"""Counts how many real JSON Schemas a model completes: `python -m benchmarks.schemas --data DIR`.

The exit status is 1 if any output that ended with EOS is not valid under its schema.
"""

import argparse
import collections
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonschema

import t5x_lite
from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import JsonSchema

INPUT = "Give an example as JSON."


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    """One of valid, invalid and refused, or the finish reason of an output that did not end."""
    text: str
    """The output, or the reason for a refusal."""
    forced_close: bool = False


def is_valid(text: str, schema: Any) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def measure(predictor: Any, records: Sequence[dict], max_new_tokens: int) -> list[Outcome]:
    """Greedy search under each record's `schema`. Refusals come first."""
    outcomes, accepted, constraints = [], [], []
    for record in records:
        try:
            constraints.append(JsonSchema(record["schema"]))
            accepted.append(record)
        except ConstraintError as error:
            outcomes.append(Outcome(record["name"], "refused", str(error)))
    results = predictor.generate(
        [INPUT] * len(accepted), constraint=constraints, max_new_tokens=max_new_tokens
    )
    for record, result in zip(accepted, results, strict=True):
        verdict = result.finish_reason
        if verdict == "eos":
            verdict = "valid" if is_valid(result.text, record["schema"]) else "invalid"
        outcomes.append(Outcome(record["name"], verdict, result.text, result.forced_close))
    return outcomes


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    lines = [f"{o.name}: {o.verdict}: {o.text[:300]}" for o in outcomes if o.verdict != "valid"]
    lines += [f"{verdict}: {count} of {len(outcomes)}" for verdict, count in counts.most_common()]
    lines.append(f"closed early: {sum(outcome.forced_close for outcome in outcomes)}")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder with schemas.jsonl")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--start", type=int, default=0, help="the first line to use, from 0")
    parser.add_argument("--stop", type=int, help="the line to stop before")
    parser.add_argument("--output", type=Path, help="a JSON Lines file for every outcome")
    options = parser.parse_args(arguments)
    source = options.data / "schemas.jsonl"
    if not source.is_file():
        parser.error(f"{source} does not exist; docs/constraints.md says where to get it")
    with source.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines][options.start : options.stop]
    predictor = t5x_lite.Predictor.from_pretrained(options.model)
    outcomes = measure(predictor, records, options.max_new_tokens)
    print(summary(outcomes))
    if options.output:
        rows = (json.dumps(dataclasses.asdict(outcome)) + "\n" for outcome in outcomes)
        options.output.write_text("".join(rows), encoding="utf-8")
    return int(any(outcome.verdict == "invalid" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
