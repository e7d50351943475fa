"""Collects the passages that a format wants translated, and hands their translations back."""

import dataclasses
from collections.abc import Sequence

import regex

from t5x_lite.base.errors import InputError
from t5x_lite.localisation.markers import MARKER
from t5x_lite.text.results import Result
from t5x_lite.text.translation.languages import iso_code
from t5x_lite.text.translation.placeholders import USUAL

_PLACEHOLDER = regex.compile(USUAL)
_LETTERS = regex.compile(rf"(?:{USUAL})(*SKIP)(*FAIL)|\p{{L}}+")
_SENTENCE_START = regex.compile(r"(?<=(?:\A|[.!?] )\P{L}{0,20})")
_LOOP = regex.compile(r"(\p{L}.{0,30}?)\1{7}")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]|\p{Lo}")


@dataclasses.dataclass
class Passages:
    """The passages of one file. Equal ones are translated once.

    Attributes:
        name: What messages call the file.
        lines: The first line of each passage.
        problems: The line of each passage that is left untranslated, and the cause.
    """

    name: str
    source_language: str | None = None
    target_language: str | None = None
    lines: dict[str, int] = dataclasses.field(default_factory=dict)
    problems: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    _results: dict[str, Result] | None = None

    def translate(self, text: str, line: int) -> str | None:
        """Returns a translation that has each marker of `text`, or None if there is none (yet)."""
        if not has_words(text):
            return text
        if _is_in_capitals(text):  # Models copy such words, as they do acronyms.
            translation = self._translate(_in_sentence_case(text), line)
            return translation and _LETTERS.sub(lambda word: word[0].upper(), translation)
        return self._translate(text, line)

    def _translate(self, text: str, line: int) -> str | None:
        if self._results is None:
            self.lines.setdefault(text, line)
            return None
        result = self._results[text]
        if result.finish_reason == "length":
            self.reject(line, "the translation reached the token limit")
        elif result.truncated or not any(map(str.isalnum, MARKER.sub("", result.text))):
            self.reject(line, "the model did not translate it")
        elif _LOOP.search(result.text) and not _LOOP.search(text):
            self.reject(line, "the translation repeats itself")
        elif sorted(MARKER.findall(result.text)) != sorted(MARKER.findall(text)):
            self.reject(line, "the translation lost a placeholder")
        else:
            return text if result.text.split() == text.split() else result.text
        return None

    def answer(self, results: Sequence[Result]) -> None:
        """Takes a result for each of `lines`."""
        self._results, self.problems = dict(zip(self.lines, results, strict=True)), []

    def reject(self, line: int, cause: str) -> None:
        self.problems.append((line, cause))

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {problem}")


def has_words(text: str) -> bool:
    return bool(_WORD.search(_PLACEHOLDER.sub(" ", text)))


def _is_in_capitals(text: str) -> bool:
    """A few words may be acronyms, and those in brackets are a command's arguments."""
    words = _LETTERS.findall(text)
    return len(words) > 2 and all(map(str.isupper, words)) and "[" not in text


def _in_sentence_case(text: str) -> str:
    def recased(word: regex.Match[str]) -> str:
        has_capital = word[0] == "I" or _SENTENCE_START.match(text, word.start())
        return word[0].capitalize() if has_capital else word[0].lower()

    return _LETTERS.sub(recased, text)


def language_tag(language: str) -> str:
    """Returns the BCP 47 tag for any name that `translate` takes: "de" for "deu_Latn"."""
    import langcodes

    if langcodes.tag_is_valid(language):
        return langcodes.standardize_tag(language, macro=True).removesuffix("-XX")  # mBART's.
    return iso_code(language) or language
