"""Reads a file in one of the formats, translates its passages, and gives back its new bytes."""

import bisect
import codecs
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import webencodings

from t5x_lite.base.errors import InputError
from t5x_lite.localisation import catalogues, html_pages, plain_text, subtitles
from t5x_lite.localisation.passages import Passages
from t5x_lite.readers import Decoding, decode
from t5x_lite.text.results import Result
from t5x_lite.vocabulary.stand_ins import Edit, edited


class _Format(NamedTuple):
    """`charset` finds the encoding that a file declares."""

    edits: Callable[[str, Passages], Iterator[Edit]]
    charset: re.Pattern[bytes] | None = None


_FORMATS = {
    "text": _Format(plain_text.edits),
    "lines": _Format(plain_text.edits_by_line),
    "po": _Format(catalogues.edits, catalogues.DECLARED_CHARSET),
    "html": _Format(html_pages.edits, html_pages.DECLARED_CHARSET),
    "srt": _Format(subtitles.srt_edits),
    "vtt": _Format(subtitles.vtt_edits),
}


class TranslatedFile(NamedTuple):
    """`problems` has the line of each passage that is left untranslated, and the cause."""

    data: bytes
    results: list[Result]
    problems: list[tuple[int, str]]


class SourceFile:
    """A file to translate. It is parsed at once, so that a fault shows before a model loads."""

    def __init__(self, data: bytes, format: str, passages: Passages, decoding: Decoding) -> None:
        self._format, self.passages = _FORMATS[format], passages
        if decoding.encoding is None and self._format.charset:
            declared = _declared(self._format.charset, data)
            if declared and _is_unmarked_utf_8(data):
                raise InputError(
                    f"{passages.name} declares another charset, but seems to be saved as UTF-8. "
                    f"Correct the charset, or pass --encoding utf-8 or --encoding {declared}."
                )
            decoding = dataclasses.replace(decoding, encoding=declared)
        self._original, self._encoding = decode(data, passages.name, decoding)
        self.text = re.sub(r"\r+\n|\r", "\n", self._original.removeprefix("\ufeff"))
        list(self._format.edits(self.text, passages))

    def translated(self, translate: Callable[[list[str]], Any]) -> TranslatedFile:
        """`translate` returns a `Result` for each of some texts."""
        passages = self.passages
        try:
            results = translate(list(passages.lines)) if passages.lines else []
        except InputError as error:
            if error.index is None:
                raise
            line = list(passages.lines.values())[error.index]
            raise passages.error(line, f"the text {error.problem}") from error
        passages.answer(results)
        edits = sorted(self._format.edits(self.text, passages), key=lambda edit: edit.start)
        text = edited(self._original, self._in_original(edits))
        # Another encoding may lack the new language's letters.
        encoding = self._encoding if text.startswith("\ufeff") else "utf-8"
        return TranslatedFile(text.encode(encoding), results, sorted(set(passages.problems)))

    def _in_original(self, edits: Iterable[Edit]) -> Iterator[Edit]:
        """Moves edits into the text as it was saved, and gives them its line ends."""
        line_ends = list(re.finditer(r"\r+\n|\r|\n", self._original))
        old_starts = [int(self._original.startswith("\ufeff")), *(m.end() for m in line_ends)]
        new_starts = [0, *(match.end() for match in re.finditer("\n", self.text))]

        def place(offset: int) -> tuple[int, int]:
            line = bisect.bisect(new_starts, offset) - 1
            return line, old_starts[line] + offset - new_starts[line]

        for edit in edits:
            (line, start), (_, end) = place(edit.start), place(edit.end)
            line_end = line_ends[min(line, len(line_ends) - 1)][0] if line_ends else "\n"
            yield Edit(start, end, edit.text.replace("\n", line_end))


def _is_unmarked_utf_8(data: bytes) -> bool:
    """An editor saves a file as UTF-8 without changing the charset that its text declares."""
    is_valid = data.decode(errors="ignore").encode() == data
    return is_valid and not (data.isascii() or data.startswith(codecs.BOM_UTF8))


def _declared(pattern: re.Pattern[bytes], data: bytes) -> str | None:
    """A file in which the declaration can be read as ASCII is not UTF-16, whatever it says."""
    declared = pattern.search(data)
    encoding = declared and webencodings.lookup(declared[1].decode())
    return encoding.codec_info.name if encoding and "utf" not in encoding.name else None
