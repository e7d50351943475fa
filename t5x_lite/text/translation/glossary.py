"""Finds a glossary's keys in an input, in a time that does not depend on how many there are."""

import collections
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from t5x_lite.base.errors import InputError
from t5x_lite.constraints.terms import any_of
from t5x_lite.text.translation.word_forms import base_forms
from t5x_lite.vocabulary.words import WORD

Words = tuple[str, ...]

_ENGLISH_PLURALS = ("s", "men", "children", "people", "feet", "teeth", "mice", "ria", "ena")


class Occurrence(NamedTuple):
    """One place where an input has a key."""

    start: int
    end: int
    forms: Words
    """The terms that the glossary accepts for it."""
    stand_in: str
    """The first of those, with the capital and the plural ending that the input's word has."""


class Glossary:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        # Lists are copied, so that a change to one is noticed.
        self._source = {k: list(v) if isinstance(v, list) else v for k, v in entries.items()}
        self._entries: dict[Words, dict[Words, Words]] = {}
        """The terms, by the key's words in no letter case, and then by its words as they are."""
        self._beginnings: set[Words] = set()
        for key, value in entries.items():
            if not isinstance(key, str) or not (words := tuple(map(_plain, WORD.findall(key)))):
                raise InputError(f"The glossary has the key {key!r:.40}; give a word or a phrase.")
            folded = tuple(map(str.casefold, words))
            forms = any_of(value, f"The glossary's entry for {key!r}")
            self._entries.setdefault(folded, {})[words] = forms
            self._beginnings.update(folded[:end] for end in range(1, len(folded) + 1))

    @classmethod
    def of(cls, entries: Mapping[str, Any]) -> "Glossary":
        """Reuses a recent index, since an editor passes the same dict at each keystroke."""
        for glossary in list(_recent):
            if glossary._source == entries:
                return glossary
        _recent.append(glossary := cls(entries))
        return glossary

    def find(self, text: str, language: str = "en") -> list[Occurrence]:
        """Returns each key's places, in order. Of keys that overlap, the longest counts."""
        spans = [match.span() for match in WORD.finditer(text)]
        words = [_plain(text[start:end]) for start, end in spans]
        taken: set[int] = set()
        found = []
        for places, key, forms in sorted(self._matches(words, language), key=lambda m: -len(m[0])):
            if taken.isdisjoint(places):
                taken.update(places)
                stand_in = _stand_in(words[places.start : places.stop], key, forms[0])
                found.append(Occurrence(spans[places[0]][0], spans[places[-1]][1], forms, stand_in))
        return sorted(found)

    def _matches(self, words: list[str], language: str) -> Iterator[tuple[range, Words, Words]]:
        """Yields each match's places, key and terms. A key as it stands comes before a lemma."""
        bases = [base_forms(word, language) for word in words]
        for start in range(len(words)):
            begun: list[Words] = [()]
            for end in range(start + 1, len(words) + 1):
                longer = ((*each, base) for each in begun for base in bases[end - 1])
                if not (begun := [each for each in longer if each in self._beginnings]):
                    break
                given = tuple(words[start:end])
                for entries in filter(None, map(self._entries.get, begun)):
                    for key in sorted(entries, key=lambda key: -_same_case(given, key)):
                        if _may_match(given, key, entries[key][0], language):
                            yield range(start, end), key, entries[key]


_recent: collections.deque[Glossary] = collections.deque(maxlen=2)


def _plain(word: str) -> str:
    return unicodedata.normalize("NFC", word).replace("’", "'")


def _same_case(words: Words, key: Words) -> int:
    pairs = zip(words, key, strict=True)
    return sum((word == own) + (word[0] == own[0]) for word, own in pairs)


def _may_match(words: Words, key: Words, term: str, language: str) -> bool:
    for word, own in zip(words, key, strict=True):
        if own.isupper() and len(own) > 1 and not word.startswith(own):
            return False
        # A term with a capital is a noun or a name, so "file: Datei" leaves "filed" alone.
        is_inflected = word.casefold() != own.casefold()
        is_noun = language == "en" and term[0].isupper()
        if is_inflected and is_noun and not word.lower().endswith(_ENGLISH_PLURALS):
            return False
    return True


def _stand_in(words: Sequence[str], key: Words, term: str) -> str:
    if words[0][0].isupper() and not key[0][0].isupper():
        term = term[0].upper() + term[1:]
    inflected = (w.lower() for w, own in zip(words, key, strict=True) if w.lower() != own.lower())
    is_plural = any(word.endswith(_ENGLISH_PLURALS) for word in inflected)
    is_verb = term.islower() and term.endswith(("en", "ern", "eln", "er", "ir", "ar"))
    takes_ending = term[-1].isascii() and term[-1].isalpha() and term[-1] != "s" and not is_verb
    return term + "s" * (is_plural and takes_ending)
