"""Cuts a text into sentences, for models that were trained on one at a time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import regex

from t5x_lite.engine.connections import Found
from t5x_lite.engine.request import Request
from t5x_lite.text import rounds
from t5x_lite.text.results import LinkedWords, Result
from t5x_lite.text.rounds import Job
from t5x_lite.text.tasks import Task
from t5x_lite.text.translation.placeholders import Mark, Role, for_splitting, marks_between
from t5x_lite.text.translation.sentence import Sentence

# Chinese and Japanese put no space between sentences. Thai and Korean do.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]")
# The splitter takes it for "number", whatever follows, and a model then drops a sentence.
_NO = regex.compile(r"(?<=\b[Nn]o\.) +(?=\p{Lu}(?:\p{Ll}|[ ']))")
_ENDS_UNSPACED = regex.compile(r"[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*\Z")


def split(text: str, language: str | None, marks: Sequence[Mark] = ()) -> list[tuple[int, int]]:
    """Returns the start and the end of each sentence. A line ends one too.

    No sentence ends inside a placeholder, and each has the tags that open and close at its edges.
    """
    import langcodes  # Both are slow to import.
    import sentencex

    tag = (language or "en").replace("-", "_").partition("_")[0]
    rules = langcodes.Language.get(tag).language if langcodes.tag_is_valid(tag) else None
    spans, position, plain = [], 0, for_splitting(text, marks)
    for line in plain.text.splitlines():
        found = (
            part for each in sentencex.segment(rules or "en", line) for part in _NO.split(each)
        )
        for sentence in filter(None, map(str.strip, found)):
            start = plain.text.index(sentence, position)
            position = start + len(sentence)
            spans.append([int(plain.origins[start, 0]), int(plain.origins[position - 1, 1])])
    for before, after in itertools.pairwise([[0, 0], *spans, [len(text)] * 2]):
        first, gap = before[1], marks_between(marks, before[1], after[0])
        for mark in itertools.takewhile(lambda mark: not mark.is_block, gap):
            before[1] = first + mark.end if mark.role == Role.CLOSES else before[1]
        for mark in itertools.takewhile(lambda mark: not mark.is_block, reversed(gap)):
            after[0] = first + mark.start if mark.role == Role.OPENS else after[0]
    return [(start, end) for start, end in spans]


@dataclasses.dataclass
class Document:
    """A task for each sentence of a text, and where each sentence is."""

    tasks: Sequence[Task | Sentence]
    text: str = ""
    spans: Sequence[tuple[int, int]] = ((0, 0),)
    has_words: bool = False

    @property
    def requests(self) -> list[Request]:
        return [request for task in self.tasks for request in task.requests]

    @functools.cached_property
    def gaps(self) -> list[str]:
        """What stands before each sentence, and after the last."""
        edges = [0, *itertools.chain.from_iterable(self.spans), len(self.text)]
        return [self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def gap_after(self, index: int, answer: str) -> str:
        """The white space after an answer. Inside a line, it is what the answer's script wants."""
        gap = self.gaps[index + 1]
        if not answer or index + 1 == len(self.tasks) or gap.strip(" \u3000"):
            return gap
        unspaced, letters = len(_UNSPACED.findall(answer)), sum(map(str.isalpha, answer))
        if _ENDS_UNSPACED.search(answer) or 2 * unspaced > letters:
            return gap.replace(" ", "")
        return gap.replace("\u3000", " ") or " "

    def result(self, found: Found) -> Result:
        """Returns the result of a document that has no later rounds."""
        return self.joined([task.result(found) for task in self.tasks if isinstance(task, Task)])

    def joined(self, parts: Sequence[Result]) -> Result:
        if len(self.gaps) == 2 and not any(self.gaps):
            return parts[0]
        gaps = [self.gaps[0], *(self.gap_after(n, part.text) for n, part in enumerate(parts))]
        texts = itertools.zip_longest(gaps, (part.text for part in parts), fillvalue="")
        text = "".join(itertools.chain.from_iterable(texts))
        reasons = (part.finish_reason for part in parts if part.finish_reason != "eos")
        pieces, pending = [], ""
        for gap, part in zip(gaps, parts, strict=False):
            pending += gap
            if part.pieces:
                pieces += [pending + part.pieces[0], *part.pieces[1:]]
            pending = "" if part.pieces else pending + part.text
        if pieces:
            pieces[-1] += pending + gaps[-1]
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
            words=self._words(parts) if self.has_words else None,
        )
        return dataclasses.replace(whole, hypotheses=[whole])

    def _words(self, parts: Sequence[Result]) -> LinkedWords:
        words = LinkedWords(source=self.text)
        for (shift, _), part in zip(self.spans, parts, strict=True):
            for word in part.words or ():
                if word.start is None or word.end is None:
                    words.append(word)
                else:
                    words.append(
                        dataclasses.replace(word, start=word.start + shift, end=word.end + shift)
                    )
        return words


AnyTask = Task | Sentence | Document


def sentences_in(tasks: Iterable[AnyTask]) -> list[Sentence]:
    """Returns those parts of the tasks that take later rounds."""
    parts = (part for each in tasks for part in getattr(each, "tasks", [each]))
    return [part for part in parts if isinstance(part, Sentence)]


def prepare(tasks: Iterable[AnyTask]) -> Job[None]:
    """Chooses the alignment heads once for all the tasks, if any needs them."""
    if aligners := [each.aligner for each in sentences_in(tasks) if each.aligns]:
        yield from aligners[0].choose_heads()


def finish(task: AnyTask, found: Found) -> Job[Result]:
    """Runs a task's later rounds, given the outputs of its first."""
    if isinstance(task, Document):
        return task.joined((yield from finish_all(task.tasks, found)))
    return task.result(found) if isinstance(task, Task) else (yield from task.finish(found))


def finish_all(tasks: Sequence[AnyTask], found: Found) -> Job[list[Result]]:
    yield from prepare(tasks)
    return (yield from rounds.in_groups(finish(task, found) for task in tasks))
