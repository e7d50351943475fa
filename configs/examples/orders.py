"""Generated sentences that order goods, the JSON to extract from them, and its metric.

`python -m t5x_lite.configs.examples.orders FOLDER` writes train.jsonl and test.jsonl there. No
item, city or wording of the test file is in the training file. With `--yaml` the targets have no
quotation marks, so that each value has the tokens that it has in the sentence.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ITEMS = """lamps chairs tables bicycles kettles pillows helmets ladders candles mirrors printers
blankets jackets tents clocks drills guitars baskets carpets cameras buckets shelves gloves plates
towels radios brushes boots fans maps ropes desks bottles hammers pencils sofas scarves tyres
speakers notebooks""".split()  # noqa: SIM905
CITIES = """Lisbon Oslo Madrid Dublin Vienna Prague Athens Nairobi Toronto Denver Lima Sydney Osaka
Mumbai Cairo Geneva Boston Leeds Munich Lyon Turin Seoul Austin Perth Bergen Porto Glasgow Dallas
Warsaw Zurich Naples Quebec Delhi Manila Havana Ankara Bristol Hamburg Seattle
Helsinki""".split()  # noqa: SIM905
WORDINGS = (
    "Please send {quantity} {item} to {city}.",
    "Our {city} shop needs {quantity} more {item}.",
    "We are out of {item} in {city}, so order {quantity}.",
    "Can you ship {quantity} {item} to our office in {city}?",
    "{city} called and asked for {quantity} {item}.",
    "Order for {city}: {item}, {quantity} of them.",
    "I would like {quantity} {item}, delivered to {city}.",
    "The {item} sold well, so get another {quantity} for {city}.",
    "{quantity} {item} are wanted in {city} by Friday.",
    "Next week, {city} should receive {quantity} new {item}.",
    "Put {quantity} {item} on the truck to {city}.",
    "Deliver to {city} a box of {item}; {quantity} will do.",
    "A customer from {city} wants to buy {quantity} {item}.",
    "How soon can {quantity} {item} reach {city}?",
    "The warehouse in {city} is short of {quantity} {item}.",
)


def orders(split: str, count: int, *, yaml: bool = False) -> Iterator[dict[str, str]]:
    """Every fifth item, city and wording is kept for the test split."""
    generator = random.Random(split)

    def pick(options: Sequence[str]) -> str:
        kept = [text for n, text in enumerate(options) if (n % 5 == 4) == (split == "test")]
        return generator.choice(kept)

    for _ in range(count):
        fields = {"item": pick(ITEMS), "quantity": generator.randint(2, 500), "city": pick(CITIES)}
        target = json.dumps(fields).replace('"', "") if yaml else json.dumps(fields)
        yield {"input": pick(WORDINGS).format(**fields), "target": target}


def field_accuracy(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """The share of fields with the right value, and of predictions that are a JSON object."""
    objects = [_json_object(text) for text in predictions]
    right = [
        (found or {}).get(name) == value
        for target, found in zip(targets, objects, strict=True)
        for name, value in json.loads(target).items()
    ]
    return {
        "field_accuracy": 100 * sum(right) / len(right),
        "valid_json": 100 * sum(found is not None for found in objects) / len(objects),
    }


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--yaml", action="store_true", help="write the targets as YAML")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": 2000, "test": 128}.items():
        lines = (json.dumps(order) + "\n" for order in orders(split, count, yaml=args.yaml))
        (args.folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
