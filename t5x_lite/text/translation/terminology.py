"""Gets a glossary's terms into a translation, each in the place of the model's own word.

A translation that has them is left alone. Otherwise the terms replace their keys in the input, and
the search starts again a few words before the first wrong one. A model copies a word of the target
language, and since it reads the term before it writes the article, it inflects both. The
search ends once it agrees with the free translation again. Where the model still writes
something else, the term becomes the end of the prompt.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from t5x_lite.text.rounds import Job
from t5x_lite.text.translation.aligner import Aligner
from t5x_lite.text.translation.alignment import Alignment
from t5x_lite.text.translation.glossary import Occurrence
from t5x_lite.text.translation.offsets import TracedText
from t5x_lite.text.translation.searches import Searcher, Version
from t5x_lite.text.translation.term_check import Miss, count_terms, find_misses
from t5x_lite.vocabulary.stand_ins import Edit
from t5x_lite.vocabulary.words import LETTER, WORD

# Enough for a preposition, an article and an adjective, which all may have to change.
_WORDS_BEFORE = 3
_BEFORE_A_NOUN_PHRASE = re.compile(
    r"(?i)(?:^|[,;:] |\b(?:and|as|after|but|by|for|from|if|of|that|to|when|with) )\Z"
)


@dataclasses.dataclass(frozen=True)
class Terminology:
    """The keys of one sentence, and what it takes to check and correct its translations."""

    keys: Sequence[Occurrence]
    language: str | None
    searcher: Searcher
    aligner: Aligner

    def apply(self, version: Version, alignment: Alignment) -> Job[Version]:
        """Returns `version` itself if it has the terms, and otherwise one that has."""
        misses = find_misses(self.keys, alignment, self.language)
        # Another word in the prompt is the caller's own choice.
        chosen = {m.key for m in misses if m.position is not None and m.position < version.typed}
        if not (misses := self._worth_mending(self.keys, misses, version, version.typed)):
            return version
        wanted = count_terms(self.keys, version.result.text, self.language)
        for miss in misses:
            wanted[self.keys[miss.key].forms] += 1
        source, keys = self._substituted(
            version.source, _lacking_articles(self.keys, misses, alignment)
        )
        places = [miss.position for miss in misses]
        first = _words_before(version, min(place or 0 for place in places))
        last = max(len(version.result.text) if place is None else place for place in places)
        terms = [keys[miss.key].forms[0] for miss in misses]
        version = yield from self.searcher.mended(version, source, first, last, terms)
        settled = version.typed
        for _ in keys:
            found = count_terms(keys, version.result.text, self.language)
            if all(found[forms] >= count for forms, count in wanted.items()):
                break
            alignment, _ = yield from self.aligner.align(version.pair)
            misses = [m for m in find_misses(keys, alignment, self.language) if m.key not in chosen]
            if not (misses := self._worth_mending(keys, misses, version, settled)):
                break
            chosen.add(misses[0].key)
            position, term = _place(keys[misses[0].key], misses[0], alignment, settled)
            version = yield from self.searcher.again(version, source, position, term)
            settled = position + len(term)
        return version

    def _worth_mending(
        self, keys: Sequence[Occurrence], misses: list[Miss], version: Version, settled: int
    ) -> list[Miss]:
        """Leaves out a repeated key that the model rightly said once, and what cannot change."""
        counts = count_terms([keys[m.key] for m in misses], version.result.text, self.language)

        def is_worth_it(miss: Miss) -> bool:
            if miss.position is not None and miss.position >= settled:
                return True
            is_typed = miss.position is not None and miss.position < version.typed
            return not (is_typed or counts[keys[miss.key].forms])

        return list(filter(is_worth_it, misses))

    def _substituted(
        self, source: TracedText, articles: set[int]
    ) -> tuple[TracedText, list[Occurrence]]:
        """Returns the input with the terms in it, and the keys' places there."""
        keys, shift = [], 0
        edits = [
            Edit(key.start, key.end, "the " * (index in articles) + _spaced(key, source.text))
            for index, key in enumerate(self.keys)
        ]
        for key, (start, end, text) in zip(self.keys, edits, strict=True):
            keys.append(key._replace(start=start + shift, end=start + shift + len(text)))
            shift += len(text) - (end - start)
        return source.edited(edits), keys


def _lacking_articles(
    keys: Sequence[Occurrence], misses: Sequence[Miss], alignment: Alignment
) -> set[int]:
    """Returns the English nouns that got an article only in translation, as in "police said".

    The model would copy their terms bare, as it does names.
    """
    found, words = set(), alignment.output.words
    for index, position in misses:
        key, row = keys[index], int(np.searchsorted(words[:, 0], position or 0)) - 1
        if row < 0 or words[row, 1] - words[row, 0] > 4 or not key.forms[0][0].isupper():
            continue
        is_linked = any(alignment.source.words[at, 0] == key.start for at in alignment.links[row])
        if is_linked and _BEFORE_A_NOUN_PHRASE.search(alignment.source.text, 0, key.start):
            found.add(index)
    return found


def _spaced(key: Occurrence, text: str) -> str:
    """A key in a script with no spaces may touch a word that its term must not run into."""
    left, right = text[key.start - 1 : key.start], text[key.end : key.end + 1]
    return " " * left.isalnum() + key.stand_in + " " * right.isalnum()


def _words_before(version: Version, position: int) -> int:
    """Returns the start of the words before `position` that may have to agree with a term.

    Those are any adjectives, their article, and a preposition that may fuse with it, as "de" does.
    """
    text, start, longest = version.result.text, position, math.inf
    for word in WORD.findall(text[:position])[: -_WORDS_BEFORE - 1 : -1]:
        if word in ",;:.!?" or len(word) > longest:
            break
        start = text.rindex(word, 0, start)
        longest = 2 if len(word) <= 3 and word.isalpha() else longest
    while start and (LETTER.match(text[start - 1]) or text[start - 1] in "-'’"):
        start -= 1
    return start


def _place(key: Occurrence, miss: Miss, alignment: Alignment, settled: int) -> tuple[int, str]:
    """Returns where the term goes in the output, and its text there."""
    text, term, position = alignment.output.text, key.forms[0], miss.position
    if position is None or position < settled:
        # The model left it out, so it goes where the fewest links cross.
        starts = np.append(alignment.output.words[:, 0], len(text))
        sides = np.where(alignment.source.words[:, 0] < key.start, 1.0, -1.0)
        merits = np.append(0, np.cumsum(alignment.strengths @ sides))
        position = int(starts[np.where(starts >= settled, merits, -np.inf).argmax()])
    before = text[:position]
    if not any(map(str.isalnum, before)) and term.islower() and text[position:][:1].isupper():
        term = term[0].upper() + term[1:]
    needs_space = LETTER.match(term) and (before[-1:].isalnum() or before.endswith((*",;:.!?",)))
    return position, " " * bool(needs_space) + term
