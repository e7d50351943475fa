"""Cuts a text into sentences, for models that were trained on one at a time."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import regex

from t5x_lite.engine.request import Output, Request
from t5x_lite.text.placeholders import blanked
from t5x_lite.text.results import Result
from t5x_lite.text.tasks import Task

# Chinese and Japanese put no space between sentences. Thai and Korean do.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]")
_ENDS_UNSPACED = regex.compile(r"[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*\Z")


def split(
    text: str, language: str | None, placeholders: str | None = None
) -> tuple[list[str], list[str]]:
    """The sentences, and the white space before each and after the last. A line ends one too."""
    import langcodes  # Both are slow to import.
    import sentencex

    tag = (language or "en").replace("-", "_").partition("_")[0]
    rules = langcodes.Language.get(tag).language if langcodes.tag_is_valid(tag) else None
    sentences, gaps, position = [], [], 0
    plain = blanked(placeholders, text) if placeholders else text
    for line in plain.splitlines():
        for sentence in filter(None, map(str.strip, sentencex.segment(rules or "en", line))):
            start = plain.index(sentence, position)
            sentences.append(text[start : start + len(sentence)])
            gaps.append(text[position:start])
            position = start + len(sentence)
    return sentences, [*gaps, text[position:]]


@dataclasses.dataclass
class Document:
    """A task for each sentence, and the white space around them."""

    tasks: Sequence[Task]
    gaps: Sequence[str]

    @property
    def requests(self) -> list[Request]:
        return [request for task in self.tasks for request in task.requests]

    def gap_after(self, index: int, answer: str) -> str:
        """The white space after an answer. Inside a line, it is what the answer's script wants."""
        gap = self.gaps[index + 1]
        if not answer or index + 1 == len(self.tasks) or gap.strip(" \u3000"):
            return gap
        unspaced, letters = len(_UNSPACED.findall(answer)), sum(map(str.isalpha, answer))
        if _ENDS_UNSPACED.search(answer) or 2 * unspaced > letters:
            return gap.replace(" ", "")
        return gap.replace("\u3000", " ") or " "

    def result(self, found: Mapping[Request, list[Output]]) -> Result:
        parts = [task.result(found) for task in self.tasks]
        if len(self.gaps) == 2 and not any(self.gaps):
            return parts[0]
        gaps = [self.gaps[0], *(self.gap_after(n, part.text) for n, part in enumerate(parts))]
        texts = itertools.zip_longest(gaps, (part.text for part in parts), fillvalue="")
        text = "".join(itertools.chain.from_iterable(texts))
        reasons = (part.finish_reason for part in parts if part.finish_reason != "eos")
        pieces = [
            gap * (index == 0) + piece
            for gap, part in zip(gaps, parts, strict=False)
            for index, piece in enumerate(part.pieces)
        ]
        if pieces:
            pieces[-1] += self.gaps[-1]
        whole = Result(
            text=text,
            completion=text,
            tokens=[token for part in parts for token in part.tokens],
            token_log_probs=[each for part in parts for each in part.token_log_probs],
            log_prob=math.fsum(part.log_prob for part in parts),
            score=math.fsum(part.score for part in parts),
            finish_reason=next(reasons, "eos"),
            truncated=any(part.truncated for part in parts),
            pieces=pieces,
            top_log_probs=[each for part in parts for each in part.top_log_probs or ()] or None,
            unknown="".join(dict.fromkeys("".join(part.unknown for part in parts))),
        )
        return dataclasses.replace(whole, hypotheses=[whole])
