"""Decides whether a translation has a glossary's terms, each where its key's translation stands."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5x_lite.text.translation.alignment import CLEAR_LINK, WEAKEST_LINK, Alignment
from t5x_lite.text.translation.glossary import Occurrence
from t5x_lite.text.translation.offsets import overlaps
from t5x_lite.text.translation.word_forms import is_form, is_in_compound
from t5x_lite.vocabulary.words import WORD

# What else a word must have to count as a compound. With less, it may only have a prefix.
_SHORTEST_PART, _SHORTEST_ALIGNED_PART = 4, 2


class Miss(NamedTuple):
    """A key that did not get its term."""

    key: int
    """Its index among the occurrences."""
    position: int | None
    """Where the model's own word for it starts, or None if the model left it out."""


def places_of(
    forms: Sequence[str], words: Sequence[str], language: str | None, links: Sequence[range] = ()
) -> Iterator[range]:
    """Yields the runs of `words` that are one of the forms, inflected or in a compound."""
    terms = [WORD.findall(form) for form in forms]
    for start in range(len(words)):
        joins_two = bool(links) and len(links[start]) > 1
        shortest = _SHORTEST_ALIGNED_PART if joins_two else _SHORTEST_PART
        for term in terms:
            run = words[start : start + len(term)]
            if len(run) < len(term):
                continue
            is_term = all(is_form(*each, language) for each in zip(run, term, strict=True))
            if is_term or is_in_compound(run[0], "".join(term), language, shortest):
                yield range(start, start + (len(term) if is_term else 1))
                break


def count_terms(keys: Sequence[Occurrence], text: str, language: str | None) -> dict[tuple, int]:
    """Returns how often the text has each key's term."""
    words, terms = WORD.findall(text), {key.forms for key in keys}
    return {forms: len(list(places_of(forms, words, language))) for forms in terms}


def find_misses(
    keys: Sequence[Occurrence], alignment: Alignment, language: str | None
) -> list[Miss]:
    """Returns the keys whose words in the output are not their terms, in the output's order."""
    strengths, words = alignment.strengths, alignment.output.texts()
    inside = overlaps(np.array([key[:2] for key in keys]), alignment.source.words)
    links = inside @ strengths.T
    met = set()
    for forms in {key.forms for key in keys}:
        places = list(places_of(forms, words, language, alignment.links))
        own = [index for index, key in enumerate(keys) if key.forms == forms]
        pairs = [(links[k, p.start : p.stop].max(), k, p) for k in own for p in places]
        for link, key, place in sorted(pairs, key=lambda pair: -pair[0]):
            # The term may be there for another word, while this key has a translation of its own.
            other = strengths[place.start : place.stop, ~inside[key]].max(initial=0)
            is_another = other > CLEAR_LINK and link < min(links[key].max() / 3, WEAKEST_LINK)
            if key not in met and place in places and not is_another:
                met.add(key)
                places.remove(place)
    misses = [Miss(key, _position(alignment, links[key], inside[key])) for key in range(len(keys))]
    misses = [miss for miss in misses if miss.key not in met]
    return sorted(misses, key=lambda miss: np.inf if miss.position is None else miss.position)


def _position(alignment: Alignment, links: np.ndarray, inside: np.ndarray) -> int | None:
    """Returns the start of the run of output words that answers the input words `inside`."""
    if links.max(initial=0) < WEAKEST_LINK:
        return None
    row = int(links.argmax())
    # A lone word's article is often linked to it too, but must stay.
    for _ in range(inside.sum() - 1):
        if row and links[row - 1] > CLEAR_LINK:
            row -= 1
    return int(alignment.output.words[row, 0])
