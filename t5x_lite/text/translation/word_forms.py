"""Recognises the inflected forms of a word: by its lemma, or else by its stem."""

import functools
import unicodedata

_LONGEST_ENDING = 3
_SHORTEST_STEM = 3


@functools.lru_cache(maxsize=2**14)
def lemma(word: str, language: str | None) -> str | None:
    """Returns the word's lemma in no letter case, or None if no dictionary knows the word."""
    import simplemma

    if language is None or not _has_dictionary(language) or not word.isalpha():
        return None
    if not simplemma.is_known(word, language, low_memory=True):
        return None
    return simplemma.lemmatize(word, language, low_memory=True).casefold()


@functools.cache
def _has_dictionary(language: str) -> bool:
    import simplemma

    try:
        simplemma.is_known("a", language, low_memory=True)
    except ValueError:
        return False
    return True


def base_forms(word: str, language: str) -> list[str]:
    """Returns what a glossary might list the word under, in no letter case, itself first."""
    folded = word.casefold()
    if known := lemma(word, language) or lemma(folded, language):
        return list(dict.fromkeys([folded, known]))
    if language == "en":
        stems = [folded.removesuffix("s"), folded.removesuffix("es")]
    else:
        stems = [folded[:-size] for size in range(1, _LONGEST_ENDING + 1)]
    return list(dict.fromkeys([folded, *(stem for stem in stems if len(stem) >= _SHORTEST_STEM)]))


def is_form(word: str, term: str, language: str | None) -> bool:
    """Whether `word` is `term`, inflected or not. Only their first letters may differ in case."""
    word, term = _comparable(word, term)
    if word == term:
        return True
    if not term.islower() or len(term) < _SHORTEST_STEM:
        return word.removesuffix("s") == term
    lemmas = [_lemmas(each, language) for each in (word, term)]
    if all(lemmas):
        return not lemmas[0].isdisjoint(lemmas[1] | {term})
    word, stem = _without_accents(word), _without_accents(_stem(term))
    return word.startswith(stem) and len(word) - len(term) <= _LONGEST_ENDING


def is_in_compound(word: str, term: str, language: str | None, shortest_part: int) -> bool:
    """Whether `word` is `term` joined to other words of at least `shortest_part` letters."""
    word, term = word.lower(), term.lower()
    if len(term) < _SHORTEST_STEM:
        return False
    stem = term[:-1] if len(term) > 4 and term[-1] in "ae" else term
    for start in (0, *range(shortest_part, len(word) - len(stem) + 1)):
        rest = word[start:]
        if rest.startswith(stem) and len(rest) - len(stem) >= shortest_part:
            if _may_be_word(rest[len(stem) :], language):
                return True
        elif start and rest[0] == term[0] and is_form(rest, term, language):
            return True
    return False


def _may_be_word(ending: str, language: str | None) -> bool:
    """Whether what follows a term is a word, after up to two letters that join them.

    That tells "Kartenspiel" from "Kartoffel". Without a dictionary, anything is.
    """
    if language is None or not _has_dictionary(language):
        return True
    rests = (ending[skipped:] for skipped in range(3) if skipped == 0 or ending[0] in "aens")
    return any(
        _lemmas(rest[:size], language) for rest in rests for size in range(4, len(rest) + 1)
    ) or bool(_lemmas(ending, language))


def _comparable(word: str, term: str) -> tuple[str, str]:
    if word.isupper() and not term.isupper() and len(word) > 1:  # As in a heading.
        return word.lower(), term.lower()
    return word[:1].lower() + word[1:], term[:1].lower() + term[1:]


def _lemmas(word: str, language: str | None) -> set[str]:
    """A capital may make another word of it, as in German."""
    return {each for form in (word, word.capitalize()) if (each := lemma(form, language))}


def _stem(term: str) -> str:
    """Drops an ending that inflection may replace, as in "öffnen" or "casa"."""
    for ending in ("en", "er", "es", "ar", "ir", *"aeiouyаяоеь"):
        if term.endswith(ending) and len(term) - len(ending) > _SHORTEST_STEM:
            return term.removesuffix(ending)
    return term


def _without_accents(word: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", word) if not "\u0300" <= c <= "\u036f")
