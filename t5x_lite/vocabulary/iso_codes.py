"""Interprets the ISO 639 codes in a tokeniser's settings, such as OPUS-MT's `source_lang`."""

import functools

# langcodes puts two names of one language, such as "no" and "nb", at most this far apart.
_SAME_LANGUAGE_DISTANCE = 4


def languages_in(stated: object) -> tuple[str, ...]:
    """Returns the languages in "de", "deu" or "de+nl", each as its shortest code.

    The result is empty if they cannot be listed, as for "mul", "ROMANCE" or the family "gmw".
    """
    if not isinstance(stated, str):
        return ()
    codes = tuple(map(_shortest_code, stated.split("+")))
    if any(code is None or (len(code) > 2 and code in _family_codes()) for code in codes):
        return ()
    return tuple(dict.fromkeys(filter(None, codes)))


def is_among(language: str, languages: tuple[str, ...]) -> bool:
    """Whether a code such as "de", "deu_Latn" or "de-AT" names one of `languages`."""
    import langcodes

    code = _shortest_code(language)
    return code is not None and any(
        langcodes.tag_distance(*pair) <= _SAME_LANGUAGE_DISTANCE
        for each in languages
        for pair in ((code, each), (each, code))
    )


def _shortest_code(tag: str) -> str | None:
    import langcodes  # Only translation models need it.

    if not langcodes.tag_is_valid(tag):
        return None
    return langcodes.Language.get(tag).prefer_macrolanguage().language


@functools.cache
def _family_codes() -> frozenset[str]:
    from langcodes.registry_parser import parse_registry

    entries = (
        entry for entry in parse_registry() if entry.get("Scope") in ("collection", "special")
    )
    return frozenset(entry["Subtag"] for entry in entries)
