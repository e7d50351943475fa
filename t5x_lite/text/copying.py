"""Carries text that the model cannot read from an input to the output that copies it."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import regex

from t5x_lite.constraints import Constraint, JsonSchema, Span
from t5x_lite.constraints.spelling import spelling_of
from t5x_lite.text.options import GenerateOptions
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.detokeniser import Detokeniser, PieceMaker
from t5x_lite.vocabulary.stand_ins import Edit, StandIns, edited, last_word
from t5x_lite.vocabulary.words import WORD

_RESTRICTS_LETTERS = regex.compile(r'"(pattern|patternProperties|format)": ')
_WORD_OR_SPACE = regex.compile(rf"[\s\p{{Cf}}]+|{WORD.pattern}", regex.V1)


@dataclasses.dataclass(frozen=True)
class Rewriting:
    """An input, its prompt and its options as the model gets them, and the way back."""

    source: Any
    prompt: Any
    options: GenerateOptions
    restoring: Callable[[str], Iterable[Edit]] | None = None
    """Finds the edits that give an output the original characters."""
    context: str = ""
    """The end of the rewritten prompt, which the completion may continue."""
    context_length: int = 0
    """The length of that end as the caller typed it."""

    def restorer(self, plain: Detokeniser) -> PieceMaker:
        return plain if self.restoring is None else _Restorer(self, plain)


def rewritten(
    vocabulary: Vocabulary, source: Any, prompt: Any, options: GenerateOptions, *, has_unknown: bool
) -> Rewriting:
    """Puts stand-ins in the place of unreadable words. `has_unknown` says that the input has some.

    Nothing is rewritten under a constraint that the originals might not match.
    """
    constraint = options.constraint
    span = constraint if isinstance(constraint, Span) else None
    if options.allow_unknown or not (span or has_unknown):
        return Rewriting(source, prompt, options)
    schema = _schema_of_free_strings(constraint)
    if not (constraint is None or span or schema):
        return Rewriting(source, prompt, options)
    texts = [each for each in (source, span and span.text) if isinstance(each, str)]
    others = f"{_required_words(options)} {schema}"
    stand_ins = StandIns.of(vocabulary.source, texts, others, only_letters=bool(schema))
    if isinstance(source, str):
        source = edited(source, stand_ins.hiding(source))
    typed = prompt if isinstance(prompt, str) else ""
    hidden = stand_ins.hide_in_prompt(typed)
    if span is None:
        word = last_word(hidden)
        context = word if len(word) == len(last_word(typed)) else ""
        prompt = hidden or prompt
        return Rewriting(source, prompt, options, stand_ins.restoring, context, len(context))
    passage = _Passage(span.text, stand_ins, vocabulary)
    if not passage.edits:
        return Rewriting(source, hidden or prompt, options)
    options = dataclasses.replace(options, constraint=Span(passage.text))
    if not options.constrain_prompt:
        return Rewriting(source, hidden or prompt, options, passage.restoring)
    if not typed and prompt is not None:
        typed = hidden = vocabulary.decode(prompt)
    hidden = edited(hidden, _normalising(hidden, vocabulary))
    prompt = hidden if isinstance(prompt, str) else prompt
    return Rewriting(source, prompt, options, passage.restoring, hidden, len(typed))


def _schema_of_free_strings(constraint: Constraint | None) -> str:
    """A JSON Schema's text, if its strings stay valid when one letter replaces another."""
    if not isinstance(constraint, JsonSchema):
        return ""
    text = json.dumps(json.loads(constraint.text), ensure_ascii=False)
    return "" if _RESTRICTS_LETTERS.search(text) else f"{text} true false null"


def _required_words(options: GenerateOptions) -> str:
    """The words of the terms, which must come out as they are."""
    forms = options.terms.required if options.terms else ()
    return " ".join(itertools.chain.from_iterable(forms))


def _normalising(text: str, vocabulary: Vocabulary) -> Iterator[Edit]:
    """The edits that the tokeniser makes itself, as from a line break to a space."""
    spelling = spelling_of(vocabulary)
    for match in _WORD_OR_SPACE.finditer(text):
        if match[0] == " " or not (match[0].isspace() or spelling.missing(match[0])):
            continue
        ids = vocabulary.encode(f"a{match[0]}a")
        if vocabulary.unk_id not in ids and (read := vocabulary.decode(ids)[1:-1]) != match[0]:
            yield Edit(match.start(), match.end(), read)


class _Passage:
    """A `Span`'s text as the model reads it. Its `edits` lead back to the original."""

    def __init__(self, original: str, stand_ins: StandIns, vocabulary: Vocabulary) -> None:
        changes, position = [], 0
        for change in sorted([*stand_ins.hiding(original), *_normalising(original, vocabulary)]):
            if change.start >= position:
                changes.append(change)
                position = change.end
        self.text, self.edits, shift = edited(original, changes), [], 0
        for start, end, new in changes:
            self.edits.append(Edit(start + shift, start + shift + len(new), original[start:end]))
            shift += len(new) - (end - start)

    def restoring(self, output: str) -> Iterator[Edit]:
        """The edits inside the first stretch of whole words that the output spells."""
        span = output.lstrip(" ")
        words = [match.span() for match in WORD.finditer(self.text)]
        starts = [start for start, _ in words if self.text.startswith(span, start)]
        ends = {end for _, end in words}
        if not (span and starts):
            return
        first = next((start for start in starts if start + len(span) in ends), starts[0])
        last, shift = first + len(span), len(output) - len(span) - first
        for start, end, text in self.edits:
            if start < last and end > first:
                yield Edit(max(start, first) + shift, min(end, last) + shift, text)


class _Restorer:
    """A detokeniser that makes a `Rewriting`'s edits, and holds back the text that they may change.

    That is the last word, or all of a span, whose place in its passage is known only at the end.
    """

    def __init__(self, rewriting: Rewriting, plain: Detokeniser) -> None:
        assert rewriting.restoring is not None
        self._plain, self._restoring = plain, rewriting.restoring
        self._held, self._skip = rewriting.context, rewriting.context_length
        self._holds_all = isinstance(rewriting.options.constraint, Span)

    def add(self, tokens: Sequence[int], *, final: bool) -> list[str]:
        pieces = self._plain.add(tokens, final=final) or [""] * (final and bool(self._held))
        text = self._held + "".join(pieces)
        if not pieces or (self._holds_all and not final):
            self._held = text
            return [""] * len(pieces)
        edits = list(self._restoring(text))
        settled = len(text) if final else _settled(text, edits)
        edits = [edit for edit in edits if edit.start < settled]
        ends = itertools.accumulate(map(len, pieces), initial=len(self._held))
        cuts = _moved([min(end, settled) for end in ends][1:], edits)
        restored, skip = edited(text[:settled], edits), self._skip
        self._held, self._skip = text[settled:], max(skip - len(restored), 0)
        return [restored[max(start, skip) : end] for start, end in itertools.pairwise([0, *cuts])]


def _settled(text: str, edits: Sequence[Edit]) -> int:
    """How much of an unfinished text no later token can change."""
    length = len(text.removesuffix(last_word(text)).rstrip(" "))
    for edit in reversed(edits):
        if edit.end > length:
            length = min(length, edit.start)
    return length


def _moved(positions: Sequence[int], edits: Sequence[Edit]) -> Iterator[int]:
    """Where each position is after the edits. One inside an edit moves to that edit's start."""
    ends = [edit.end for edit in edits]
    growth = (len(text) - (end - start) for start, end, text in edits)
    shifts = list(itertools.accumulate(growth, initial=0))
    for position in positions:
        done = bisect.bisect_right(ends, position)
        yield (min(position, edits[done].start) if done < len(edits) else position) + shifts[done]
