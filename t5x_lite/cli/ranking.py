"""What `rank` writes for a row."""

from collections.abc import Sequence

from t5x_lite.cli.layouts import Answer
from t5x_lite.text.results import Ranked


def table_fields(count: int) -> list[str]:
    suffixes = ["", *(f"_{place}" for place in range(2, count + 1))]
    return [name + suffix for suffix in suffixes for name in ("label", "probability")]


def empty_answer(output_format: str) -> Answer:
    return (
        {"ranking": ""}
        if output_format == "text"
        else {"label": "", "probability": None, "ranking": []}
    )


def answer_of(ranking: Sequence[Ranked], output_format: str) -> Answer:
    if output_format == "text":
        return {"ranking": "\t".join(f"{each.text}\t{each.probability:.4g}" for each in ranking)}
    cells = [cell for each in ranking for cell in (each.text, each.probability)]
    if output_format != "jsonl":
        return dict(zip(table_fields(len(ranking)), cells, strict=True))
    return {"label": cells[0], "probability": cells[1], "ranking": [e._asdict() for e in ranking]}
