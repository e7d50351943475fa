"""A translator with no model. It writes in capitals, so what it did not see stands out."""

import dataclasses

import regex

from t5x_lite.localisation.formats import SourceFile
from t5x_lite.localisation.passages import Passages
from t5x_lite.readers import UTF_8
from t5x_lite.text.results import Result
from t5x_lite.text.translation.placeholders import USUAL


def in_capitals(text):
    return regex.sub(rf"(?:{USUAL})(*SKIP)(*FAIL)|\p{{L}}", lambda match: match[0].upper(), text)


def result(text, finish_reason="eos"):
    return Result(text, text, [], [], 0.0, 0.0, finish_reason)


@dataclasses.dataclass
class Outcome:
    data: bytes
    passages: list[str]
    problems: list[tuple[int, str]]

    @property
    def text(self):
        return self.data.decode()


def translate(format, source, answers=(), *, target="de", decoding=UTF_8):
    """`answers` has the translations that are not just in capitals."""
    answers, passages = dict(answers), Passages("file", None, target)
    data = source if isinstance(source, bytes) else source.encode()
    translated = SourceFile(data, format, passages, decoding).translated(
        lambda texts: [result(answers.pop(text, in_capitals(text))) for text in texts]
    )
    assert not answers, f"These were asked for: {list(passages.lines)}"
    return Outcome(translated.data, list(passages.lines), translated.problems)
