"""Tables of terms and their translations."""

import logging
import re
from collections.abc import Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.readers.formats import table_lines
from t5x_lite.readers.headers import MAX_HEADER_LINE, Dialect, trimmed
from t5x_lite.readers.lines import UTF_8, Decoding, FilePath, name_of
from t5x_lite.readers.rows import key_of
from t5x_lite.readers.tables import records

_SOURCE = re.compile(r"(source|src)([ _](term|text|word))?|terms?|key|word|original")
_TARGET = re.compile(r"(target|tgt)([ _](term|text|word))?|translations?|value")
_LANGUAGE = re.compile(
    r"(en|de|fr|es|it|pt|nl|pl|ro|ru|cs|sv|tr|ar|zh|ja|ko|hi)([-_]\w+)?|[a-z]{3}_[a-z]{4}|english"
    r"|german|deutsch|french|français|spanish|español|italian|portuguese|dutch|polish|romanian"
    r"|russian|czech|swedish|turkish|arabic|chinese|japanese|korean|hindi"
)

logger = logging.getLogger(__name__)


def read_glossary(path: FilePath, decoding: Decoding = UTF_8) -> dict[str, tuple[str, ...]]:
    """Terms are in the first two columns, unless a header names others.

    A term that comes in several rows has several translations.
    """
    name, (lines, dialects) = name_of(path), table_lines(path, decoding)
    kept = list(lines)

    def wide_lines(dialect: Dialect) -> int:
        top = (dialect.reader(iter([text]), strict=False) for _, text in kept[:MAX_HEADER_LINE])
        return sum(len(trimmed(next(each, []))) > 1 for each in top)

    found = records(
        iter(kept),
        name,
        max(dialects, key=lambda each: (wide_lines(each), each.delimiter in "\t;")),
        2,
    )
    rows = [(number, cells) for number, each in found if (cells := trimmed(each))]
    header, columns = None, (0, 1)
    for index, (number, cells) in enumerate(rows[:MAX_HEADER_LINE]):
        if named := _named_columns(cells):
            logger.warning("%s, line %d: %s is taken for the header.", name, number, cells[:4])
            header, columns, rows = cells, named, rows[index + 1 :]
        if named or sum(map(bool, cells)) > 1:
            break
    if header is None and rows and len(rows[0][1]) > 2:
        logger.warning(
            "%s: terms are read from the first two columns. To choose others, head them source and "
            "target.",
            name,
        )
    entries: dict[str, dict[str, None]] = {}
    for number, cells in rows:
        term, translation = ("".join(cells[at : at + 1]) for at in columns)
        if not (term and translation):
            raise InputError(
                f"{name}, line {number}: a term or its translation is missing. Give both, with a "
                "comma or a tab between them, or delete the row."
            )
        if cells != header:  # Files that were joined have one each.
            entries.setdefault(term, {})[translation] = None
    if not entries:
        raise InputError(f"{name} has no entries. Give a term and its translation on each line.")
    return {term: tuple(forms) for term, forms in entries.items()}


def _named_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    sources, targets, languages = (
        [at for at, cell in enumerate(cells) if pattern.fullmatch(key_of(cell))]
        for pattern in (_SOURCE, _TARGET, _LANGUAGE)
    )
    if sources and targets:
        return sources[0], targets[0]
    either = sorted(sources + targets + languages)
    return (either[0], either[1]) if len(either) > 1 else None
