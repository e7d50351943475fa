"""Readable stand-ins for the words that a vocabulary would turn into its unknown id.

A name keeps its shape where it can, so "Dvořák" is read as "Dvorák". Anything else, such as "中文"
or "{", is read as a marker like "X1", which models copy. An output gets the originals back.
"""

import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import anyascii
import regex

from t5x_lite.vocabulary.base import Vocabulary
from t5x_lite.vocabulary.words import LETTER, WORD

_MARKER_LETTERS = "XYZQJKWV"
_LATIN = regex.compile(r"\p{Latin}")
# A respelled word this long is still itself when an ending follows, as in "Dvoráks".
_SHORTEST_STEM = 5
_LONGEST_ENDING = 6


class Edit(NamedTuple):
    """Replaces `start:end` of a text."""

    start: int
    end: int
    text: str


def edited(text: str, edits: Iterable[Edit]) -> str:
    """Applies edits that are in order and do not overlap."""
    parts, position = [], 0
    for start, end, new in edits:
        parts += [text[position:start], new]
        position = end
    return "".join([*parts, text[position:]])


class _Marked(NamedTuple):
    """The text behind a marker, and on which sides the marker needed a space to stand alone."""

    text: str
    joins_left: bool
    joins_right: bool


@dataclasses.dataclass
class StandIns:
    """The stand-ins of one request, which its input, its prompt and its `Span` share."""

    vocabulary: Vocabulary
    unreadable: frozenset[str]
    letter: str
    """What the markers start with."""
    respelled: dict[str, str] = dataclasses.field(default_factory=dict)
    """The original of each respelled word."""
    markers: dict[_Marked, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        texts: Sequence[str],
        others: str,
        *,
        only_letters: bool = False,
    ) -> "StandIns":
        """Chooses them for `texts`. `others` has more words that an output may have as they are.

        With `only_letters` there are no markers, and each original is as long as its stand-in.
        """
        text = "\n".join(texts)
        unreadable = frozenset(vocabulary.unknown_in(text, vocabulary.encode(text)))
        stand_ins = cls(vocabulary, unreadable, _free_letter(f"{text} {others}"))
        if not unreadable:
            return stand_ins
        stems = {stem for word in set(WORD.findall(f"{text} {others}")) for stem in _stems(word)}
        for word in dict.fromkeys(filter(stand_ins._is_unreadable, WORD.findall(text))):
            plain = stand_ins._respell(word)
            fits = len(plain) == len(word) or not only_letters
            if fits and plain not in stems and stand_ins._is_distinct(plain):
                stand_ins.respelled.setdefault(plain, word)
        # A translation may give a word a capital, as German does a noun.
        for plain, word in list(stand_ins.respelled.items()):
            if (capital := _capitalised(plain)) not in stems:
                stand_ins.respelled.setdefault(capital, _capitalised(word))
        for each in () if only_letters else texts:
            for _, _, marked in stand_ins._marked_in(each):
                marker = f"{stand_ins.letter}{len(stand_ins.markers) + 1}"
                stand_ins.markers.setdefault(marked, marker)
        return stand_ins

    def hiding(self, text: str) -> list[Edit]:
        """The edits that put the stand-ins into one of the texts."""
        words = (match for match in WORD.finditer(text) if match[0] in self._plain_of)
        edits = [Edit(match.start(), match.end(), self._plain_of[match[0]]) for match in words]
        for start, end, marked in self._marked_in(text):
            if marker := self.markers.get(marked):
                spaced = " " * marked.joins_left + marker + " " * marked.joins_right
                edits.append(Edit(start, end, spaced))
        return sorted(edits)

    def hide_in_prompt(self, prompt: str) -> str:
        """Its last word may be only the start of one that is respelled."""
        hidden = edited(prompt, self.hiding(prompt))
        word = last_word(hidden)
        if any(original.startswith(word) for original in self._plain_of):
            return hidden.removesuffix(word) + self._respell(word)
        return hidden

    def restoring(self, text: str) -> Iterator[Edit]:
        """The edits that give an output the originals back."""
        for match in self._in_outputs.finditer(text):
            start, end = match.span("word")
            if match["number"] is None:
                stem = next((each for each in _stems(match["word"]) if each in self.respelled), "")
                if stem:
                    yield Edit(start, start + len(stem), self.respelled[stem])
            elif (marked := self._marked_by.get(self.letter + match["number"])) is None:
                yield Edit(match.start(), end, "")  # The model made this marker up.
            else:
                start -= len(match["before"]) * marked.joins_left
                yield Edit(start, end + len(match["after"]) * marked.joins_right, marked.text)

    @functools.cached_property
    def _in_outputs(self) -> regex.Pattern[str]:
        marker = rf"(?i:{self.letter})(?P<number>[0-9]+)|" if self.markers else "(?P<number>(?!))|"
        word = rf"(?P<word>{marker}{LETTER.pattern}+)"
        return regex.compile(rf"(?P<before> ?){word}(?=(?P<after> ?))", regex.V1)

    @functools.cached_property
    def _plain_of(self) -> dict[str, str]:
        return {original: plain for plain, original in self.respelled.items()}

    @functools.cached_property
    def _marked_by(self) -> dict[str, _Marked]:
        return {marker: marked for marked, marker in self.markers.items()}

    def _marked_in(self, text: str) -> Iterator[tuple[int, int, _Marked]]:
        """Each run of unreadable words that are not respelled, with the spaces inside it."""
        runs: list[list[int]] = []
        for word in WORD.finditer(text):
            if word[0] in self._plain_of or not self._is_unreadable(word[0]):
                continue
            if runs and text[runs[-1][1] : word.start()] in ("", " "):
                runs[-1][1] = word.end()
            else:
                runs.append(list(word.span()))
        for start, end in runs:
            left, right = text[max(start - 1, 0) : start], text[end : end + 1]
            joins = bool(LETTER.match(left)), bool(LETTER.match(right))
            yield start, end, _Marked(text[start:end], *joins)

    def _is_unreadable(self, word: str) -> bool:
        return not self.unreadable.isdisjoint(word) and not _can_read(self.vocabulary, word)

    def _respell(self, word: str) -> str:
        composed = unicodedata.normalize("NFC", word)
        return "".join(_nearest_letter(self.vocabulary, each) for each in composed)

    def _is_distinct(self, plain: str) -> bool:
        """A short word that is one token, as "Are" for "Åre", may be in an output by chance."""
        if not (LETTER.match(plain) and _can_read(self.vocabulary, plain)):
            return False
        return len(plain) >= _SHORTEST_STEM or len(self.vocabulary.encode(plain)) > 1


def last_word(text: str) -> str:
    """The letters that a text ends with."""
    return "".join(itertools.takewhile(LETTER.match, reversed(text)))[::-1]


def _stems(word: str) -> Iterator[str]:
    """The word, and then the word without each ending that it may have."""
    yield word
    shortest = max(_SHORTEST_STEM, len(word) - _LONGEST_ENDING)
    yield from (word[:length] for length in reversed(range(shortest, len(word))))
    if word.endswith("s"):
        yield word[:-1]


def _capitalised(word: str) -> str:
    return word[0].upper()[0] + word[1:]


def _free_letter(text: str) -> str:
    """A start for markers that no digit follows in the text."""
    starts = (letter * count for count in itertools.count(1) for letter in _MARKER_LETTERS)
    return next(each for each in starts if not regex.search(f"(?i){each}[0-9]", text))


def _can_read(vocabulary: Vocabulary, text: str) -> bool:
    return vocabulary.unk_id not in vocabulary.encode(text)


@functools.lru_cache(maxsize=4096)
def _nearest_letter(vocabulary: Vocabulary, character: str) -> str:
    """One letter for one, so that a word keeps its length."""
    if _can_read(vocabulary, character):
        return character
    if _LATIN.match(character) and (letter := anyascii.anyascii(character)[:1]).isalpha():
        return letter
    base = unicodedata.normalize("NFD", character)[0]
    return base if LETTER.match(character) and _can_read(vocabulary, base) else character
