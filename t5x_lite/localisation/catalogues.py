"""Fills the empty entries of a gettext catalogue (.po or .pot), and marks them fuzzy.

polib reads the entries. Its writer would wrap and sort the whole file anew, so the new strings are
spliced into the old text.
"""

import contextlib
import gettext
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from t5x_lite.base.errors import InputError
from t5x_lite.base.extras import require
from t5x_lite.base.options import named
from t5x_lite.localisation.accelerators import Accelerators
from t5x_lite.localisation.messages import Message
from t5x_lite.localisation.passages import Passages, language_tag
from t5x_lite.text.translation.languages import iso_code
from t5x_lite.vocabulary.stand_ins import Edit

DECLARED_CHARSET = re.compile(rb'"Content-Type:[^"]*charset=([\w.:-]+)')

_WIDTH = 79  # As gettext's tools wrap.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_STRINGS = rf"(?:\s*+{_STRING})++"
_VALID_LINE = re.compile(
    rf"\s*(?:#.*|(?:(?:msgctxt|msgid|msgid_plural|msgstr(?:\[\d+\])?)\s+)?{_STRING})?\s*"
)
_ENTRY = re.compile(
    rf"^(?:#\|.*\n)*+[ \t]*(?:msgctxt{_STRINGS}\s*)?msgid(?P<msgid>{_STRINGS})\s*"
    rf"(?:msgid_plural{_STRINGS}\s*)?(?P<msgstr>(?:\s*msgstr(?:\[\d+\])?{_STRINGS})++)",
    re.MULTILINE,
)
_FLAGS = re.compile(r"^#,[ \t]*(?=(?:.*\n)(?:(?!#~).*\n)*+\Z)", re.MULTILINE)
# polib refuses a comment with no space after its "#", and takes these characters for line ends.
# An obsolete entry's flags go with it, or the next entry would get them.
_UNREAD = re.compile(
    r"^[ \t]*#(?!, ).*|^#,.*(?=(?:\n#[^~,].*)*+\n#~)|[\v\f\x1c-\x1e\x85\u2028\u2029]", re.MULTILINE
)
# polib leaves these escapes as they are written.
_RAW_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:a|[0-7]|x))")


class _Entry(NamedTuple):
    """`parsed` is polib's entry, and `comments` is the offset at which its comments start."""

    parsed: Any
    match: re.Match[str]
    comments: int
    line: int


class _Plurals(NamedTuple):
    """`header` is the value of Plural-Forms, and `numbers` has some that take each form."""

    header: str
    numbers: list[list[int]]


def edits(text: str, passages: Passages) -> Iterator[Edit]:
    metadata, header, entries = _parse(text, passages)
    is_begun = any(_is_translated(entry.parsed) for entry in entries)
    language = _language(metadata.get("Language", ""), passages, is_begun=is_begun)
    is_same = _code(language) == _code(metadata.get("Language", ""))
    own_plurals = _plurals(metadata.get("Plural-Forms", "")) if is_same or is_begun else None
    plurals = own_plurals or _usual_plurals(language)
    fields = {"Language": language}
    if "charset=utf-8" not in metadata.get("Content-Type", "").lower():
        fields["Content-Type"] = "text/plain; charset=UTF-8"
    if plurals and ("Plural-Forms" in metadata or any(e.parsed.msgid_plural for e in entries)):
        fields["Plural-Forms"] = plurals.header
    yield from _header_edits(header, {k: v for k, v in fields.items() if metadata.get(k) != v})
    accelerators = Accelerators([entry.parsed.msgid for entry in entries])
    for entry in entries:
        if not _is_translated(entry.parsed):
            yield from _filled(entry, plurals, accelerators, passages)


def _parse(
    text: str, passages: Passages
) -> tuple[dict[str, str], re.Match[str] | None, list[_Entry]]:
    """Returns the header's fields, its place, and the other entries that are not obsolete."""
    for number, line in enumerate(text.split("\n"), 1):
        if not _VALID_LINE.fullmatch(line):
            raise passages.error(
                number, f"{line[:60]!r} is not a comment, or a keyword and a string in quotes."
            )
    header, places, position, number = None, [], 0, 1
    for match in [*_ENTRY.finditer(text), None]:
        gap = text[position : match.start() if match else None]
        if stray := re.search(r"(?m)^[ \t]*[^#\s]", gap):
            raise passages.error(
                number + gap.count("\n", 0, stray.start()),
                "an entry needs a msgid, and then a msgstr.",
            )
        if match is None:
            break
        if header is None and re.match(r'(?:#.*\n)*\s*msgid(?:\s*"")+\s*msgstr', match[0]):
            header = match
        else:
            places.append((match, position, number + text.count("\n", position, match.start(1))))
        position, number = match.end(), number + text.count("\n", position, match.end())
    try:
        # The last line end keeps polib from taking a short text for a file's name.
        catalogue = require("polib").pofile(_UNREAD.sub(" ", text) + "\n", encoding="utf-8")
    except OSError as error:
        number = int(re.findall(r"\d+", str(error))[0])
        raise passages.error(number, "this line is out of place in its entry.") from None
    if len(catalogue) != len(places):
        raise passages.error(1, 'there is more than one header, with msgid "". Merge with msgcat.')
    entries = [_Entry(parsed, *place) for parsed, place in zip(catalogue, places, strict=True)]
    return catalogue.metadata, header, entries


def _is_translated(parsed: Any) -> bool:
    return bool(parsed.msgstr or any(parsed.msgstr_plural.values()))


def _language(own: str, passages: Passages, *, is_begun: bool) -> str:
    """Returns the header's new Language. Its old one is the target, if no other is given."""
    if passages.target_language is None:
        if not _code(own) or _code(own) == iso_code(passages.source_language or "en"):
            raise InputError(
                f"{passages.name} does not say which language it is for. Set "
                f"{named('target_language')}."
            )
        passages.target_language = own.partition("@")[0]
    if own and _code(own) == iso_code(passages.target_language):
        return own
    if is_begun and _code(own):
        raise InputError(
            f"{passages.name} has translations for the language {own!r}. For "
            f"{passages.target_language!r}, start from its template (.pot)."
        )
    return language_tag(passages.target_language).replace("-", "_")


def _code(locale: str) -> str | None:
    """Returns the language of a locale such as "pt_BR" or "sr@latin"."""
    return iso_code(locale.partition("@")[0] or None)


def _plurals(header: str) -> _Plurals | None:
    """Returns None for a template's Plural-Forms, which is not filled in."""
    if parts := re.match(r"nplurals\s*=\s*(\d)\s*;\s*plural\s*=([^;]+)", header):
        with contextlib.suppress(ValueError, ArithmeticError):
            form = gettext.c2py(parts[2])
            forms = range(int(parts[1]))
            return _Plurals(header, [[n for n in range(200) if form(n) == each] for each in forms])
    return None


def _usual_plurals(language: str) -> _Plurals | None:
    table = require("babel.messages.plurals").PLURALS
    rule = table.get(language) or table.get(_code(language))
    return _plurals("nplurals={}; plural={};".format(*rule)) if rule else None


def _header_edits(header: re.Match[str] | None, fields: dict[str, str]) -> Iterator[Edit]:
    lines = {name: f'"{name}: {value}\\n"' for name, value in fields.items()}
    if header is None:
        yield Edit(0, 0, "\n".join(['msgid ""', 'msgstr ""', *lines.values(), "\n"]))
        return
    start, end = header.span("msgstr")
    for name, line in list(lines.items()):
        field = re.compile(rf'(?:(?<=")|(?<=\\n)){name}:(?:[^"\\]|\\[^n]|"\s*")*(?:\\n)?')
        if old := field.search(header.string, start, end):
            yield Edit(*old.span(), line[1:-1])
            del lines[name]
    if lines:
        is_ended = header[0].endswith(('\\n"', '""'))
        yield Edit(end, end, "\n".join(["", *[r'"\n"'] * (not is_ended), *lines.values()]))


def _filled(
    entry: _Entry, plurals: _Plurals | None, accelerators: Accelerators, passages: Passages
) -> Iterator[Edit]:
    parsed, match = entry.parsed, entry.match
    singular = Message(parsed.msgid, parsed.flags, entry.line)
    forms = {"msgstr": singular}
    if parsed.msgid_plural:
        if plurals is None:
            raise passages.error(
                entry.line, "this language's plural forms are not known. Set Plural-Forms above."
            )
        plural = Message(parsed.msgid_plural, parsed.flags, entry.line)
        # Russian's first form is for 21 too, so "one file" will not do for it, as "%d file" will.
        shows_number = singular.directives(singular.text) == plural.directives(plural.text)
        is_singular = [
            each == [1] or (1 in each and 2 not in each and shows_number)
            for each in plurals.numbers
        ]
        forms = {f"msgstr[{n}]": singular if one else plural for n, one in enumerate(is_singular)}
    strings = [message.translated(passages, accelerators) for message in forms.values()]
    if not all(strings):
        return
    if "fuzzy" not in parsed.flags:
        flags = _FLAGS.search(match.string, entry.comments, match.start())
        at = flags.end() if flags else match.start()
        yield Edit(at, at, "fuzzy, " if flags else "#, fuzzy\n")
    written = (_field(name, text or "", entry) for name, text in zip(forms, strings, strict=True))
    yield Edit(*match.span("msgstr"), "\n".join(written))


def _field(name: str, text: str, entry: _Entry) -> str:
    escape = require("polib").escape
    lines = [escape(line) for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    for raw in set(_RAW_ESCAPE.findall(entry.match[0])):
        lines = [line.replace(f"\\{raw}", raw) for line in lines]
    wraps = "no-wrap" not in entry.parsed.flags
    if len(lines) == 1 and not (wraps and len(f'{name} "{lines[0]}"') > _WIDTH):
        return f'{name} "{lines[0]}"'
    if wraps:
        lines = [piece for line in lines for piece in _wrapped(line)]
    return "\n".join([f'{name} ""', *(f'"{line}"' for line in lines)])


def _wrapped(line: str) -> list[str]:
    """Each piece ends with its space, as gettext's do."""
    pieces = [""]
    for word in re.findall(r"[^ ]+ *| +", line):
        if pieces[-1].strip() and len(pieces[-1]) + len(word) > _WIDTH - 2:
            pieces.append("")
        pieces[-1] += word
    return pieces
