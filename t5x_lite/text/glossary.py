"""Finds a glossary's keys in an input, in a time that does not depend on how many there are."""

import collections
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.constraints.terms import any_of
from t5x_lite.vocabulary.words import WORD

Words = tuple[str, ...]


class Glossary:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        # Lists are copied, so that a change to one is noticed.
        self._source = {k: list(v) if isinstance(v, list) else v for k, v in entries.items()}
        self._entries: dict[Words, dict[Words, Words]] = {}
        """By the key's words in no letter case, then by its words as they are."""
        self._lengths: dict[str, set[int]] = {}
        for key, value in entries.items():
            if not isinstance(key, str) or not (words := _words(key)):
                raise InputError(f"The glossary has the key {key!r:.40}; give a word or a phrase.")
            folded = tuple(map(str.casefold, words))
            forms = any_of(value, f"The glossary's entry for {key!r}")
            self._entries.setdefault(folded, {})[words] = forms
            self._lengths.setdefault(folded[0], set()).add(len(words))

    @classmethod
    def of(cls, entries: Mapping[str, Any]) -> "Glossary":
        """An editor passes the same one at each keystroke. To compare is quicker than to index."""
        for glossary in list(_recent):
            if glossary._source == entries:
                return glossary
        _recent.append(glossary := cls(entries))
        return glossary

    def terms_in(self, text: str) -> list[Words]:
        """The forms of each entry that it has. Of keys that overlap, the longest counts."""
        taken: set[int] = set()
        found = {}
        for places, forms in sorted(self._matches(_words(text)), key=lambda m: -len(m[0])):
            if taken.isdisjoint(places):
                taken.update(places)
                found[places.start] = forms
        return list(dict.fromkeys(found[start] for start in sorted(found)))

    def _matches(self, words: Words) -> Iterator[tuple[range, Words]]:
        folded = tuple(map(str.casefold, words))
        for start, word in enumerate(folded):
            for end in (start + length for length in self._lengths.get(word, ())):
                if end <= len(words) and (entries := self._entries.get(folded[start:end])):
                    yield (
                        range(start, end),
                        entries.get(words[start:end]) or next(iter(entries.values())),
                    )


_recent: collections.deque[Glossary] = collections.deque(maxlen=2)


def _words(text: str) -> Words:
    return tuple(WORD.findall(unicodedata.normalize("NFC", text).replace("’", "'")))
