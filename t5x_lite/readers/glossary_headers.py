"""Tells a glossary's header from its first entry, and finds the columns that a header names.

A header names two different things, such as `source,target` or `English,German`. An entry names one
thing twice, such as `German,Deutsch` or `term,word`.
"""

import dataclasses
import re
from collections.abc import Sequence

from t5x_lite.base.errors import InputError

_SOURCE = {"source", "src", "original", "key", "quelle", "ausgangstext"}
_TARGET = {"target", "tgt", "translation", "translations", "value", "ziel", "übersetzung"}
# These mean the source, unless another word of the cell says more.
_TERM = {"term", "terms", "word", "words", "text", "phrase", "begriff"}
# A language's code, then its names: in English, in German and in itself.
_LANGUAGES = """
ar arabic arabisch, bg bulgarian, cs czech tschechisch čeština, da danish dänisch dansk,
de german deutsch, el greek griechisch, en english englisch anglais inglés,
es spanish spanisch español, et estonian, fa persian, fi finnish finnisch suomi,
fr french französisch français, he hebrew, hi hindi, hr croatian, hu hungarian ungarisch magyar,
indonesian, it italian italienisch italiano, ja japanese japanisch 日本語, ko korean 한국어,
lt lithuanian, lv latvian, nb norwegian norsk, nl dutch niederländisch nederlands,
pl polish polnisch polski, pt portuguese portugiesisch português, ro romanian rumänisch română,
ru russian russisch русский, sk slovak, sl slovenian, sr serbian, sv swedish schwedisch svenska,
th thai, tr turkish türkisch türkçe, uk ukrainian українська, vi vietnamese,
zh chinese chinesisch 中文
"""
_CODES = {name: names[0] for names in map(str.split, _LANGUAGES.split(",")) for name in names}
_TAG = re.compile(r"([a-z]{2})[-_]([a-z]{2}|[a-z]{4}|\d{3})|[a-z]{3}_[a-z]{4}")
# Each is a word and its translation as well as two codes. To keep a header does the less harm.
_ALSO_ENTRIES = {("it", "es"), ("es", "it")}


@dataclasses.dataclass(frozen=True)
class _Heading:
    """What a cell names: a role ("source" or "target"), a language, or both."""

    column: int
    role: str | None
    language: str | None


def named_columns(
    cells: Sequence[str], languages: tuple[str | None, str | None], place: str
) -> tuple[int, int] | None:
    """Returns the columns of the terms and of their translations; None if `cells` are an entry.

    `languages` are the run's source and target language, where they are known.
    """
    headings = [found for at, cell in enumerate(cells) if (found := _heading(at, cell))]
    if len({each.language or each.role for each in headings}) < 2:
        return None
    source, target = (_column_of(language, headings) for language in languages)
    if tuple(cell.casefold() for cell in cells if cell) in _ALSO_ENTRIES and None in (
        source,
        target,
    ):
        return None
    if source == target:
        source = target = None
    for each in headings:
        if each.role == "source" and source is None and each.column != target:
            source = each.column
        elif each.role == "target" and target is None and each.column != source:
            target = each.column
    others = [each.column for each in headings if each.column not in (source, target)]
    if source is None:
        source = others.pop(0)
    if target is None and len(others) > 1:
        raise InputError(
            f"{place}: the translations could be in any of "
            f"{', '.join(repr(cells[at]) for at in others)}. Pass --target-language, or head the "
            "two columns to use source and target."
        )
    return source, others[0] if target is None else target


def _heading(column: int, cell: str) -> _Heading | None:
    """Reads a cell such as "Source", "de-AT" or "Term (English)"."""
    words = re.findall(r"[\w-]+", cell.casefold())
    tags = [word.replace("_", "-") for word in words if _is_tag(word)]
    rest = {part for word in words if not _is_tag(word) for part in re.split("[-_]", word)}
    found = tags + sorted({_CODES[word] for word in rest & _CODES.keys()})
    if not words or len(found) > 1 or rest - _SOURCE - _TARGET - _TERM - _CODES.keys():
        return None
    language = found[0] if found else None
    if rest & _TARGET:
        return _Heading(column, "target", language)
    return _Heading(column, "source" if rest & _SOURCE or not language else None, language)


def _is_tag(word: str) -> bool:
    """Whether a word is a code with a region or a script, such as pt-BR or deu_Latn."""
    if not (match := _TAG.fullmatch(word)) or set(re.split("[-_]", word)) & (_TERM | _SOURCE):
        return False
    return match[1] in _CODES if match[1] else "_" in word and not word.startswith("tgt")


def _column_of(language: str | None, headings: Sequence[_Heading]) -> int | None:
    """Finds the heading with this code, or else the first in the same language."""
    if language is None:
        return None

    import langcodes

    def base(tag: str) -> str | None:
        code = tag.partition("-")[0]
        return langcodes.get(code).language if langcodes.tag_is_valid(code) else code

    code = _CODES.get(language.casefold(), language.casefold().replace("_", "-"))
    exact = [each for each in headings if each.language == code]
    alike = [each for each in headings if each.language and base(each.language) == base(code)]
    return next((each.column for each in exact + alike), None)
