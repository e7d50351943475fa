"""`Transcript`: joins the outputs of a recording's windows into one `Result`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from t5x_lite.text.results import Result, Segment, Word


def selected(result: Result, indices: Sequence[int]) -> Result:
    """Keeps only some of a result's tokens."""
    lists: dict[str, Any] = {
        name: [values[index] for index in indices]
        for name in ("tokens", "token_log_probs", "pieces", "top_log_probs")
        if (values := getattr(result, name)) is not None
    }
    completion = "".join(lists["pieces"])
    text = result.text[: len(result.text) - len(result.completion)] + completion
    log_prob = math.fsum(lists["token_log_probs"])
    return dataclasses.replace(result, text=text, completion=completion, log_prob=log_prob, **lists)


@dataclasses.dataclass
class Transcript:
    """`parts` has the kept tokens of each window that had speech."""

    prompt: str
    words: list[Word] | None
    language: str | None
    parts: list[Result] = dataclasses.field(default_factory=list)
    segments: list[Segment] = dataclasses.field(default_factory=list)

    def result(self, duration: float, *, truncated: bool) -> Result:
        parts = self.parts
        pieces = [piece for part in parts for piece in part.pieces]
        has_top = parts and parts[0].top_log_probs is not None
        reasons = [part.finish_reason for part in parts] or ["no_speech"]
        result = Result(
            text=self.prompt + "".join(pieces),
            completion="".join(pieces),
            tokens=[token for part in parts for token in part.tokens],
            token_log_probs=[value for part in parts for value in part.token_log_probs],
            log_prob=math.fsum(part.log_prob for part in parts),
            score=math.fsum(part.score for part in parts),
            finish_reason=next((each for each in reasons if each != "eos"), "eos"),
            truncated=truncated,
            forced_close=any(part.forced_close for part in parts),
            pieces=pieces,
            top_log_probs=[t for p in parts for t in p.top_log_probs or ()] if has_top else None,
            words=self.words,
            span=parts[0].span if parts else None,
            language=self.language,
            segments=self.segments,
            duration=duration,
        )
        return dataclasses.replace(result, hypotheses=[result])
