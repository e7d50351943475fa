"""Cuts an HTML file into tokens that join to its text, and says what each is to a translator."""

import bisect
import dataclasses
import enum
import re
from collections.abc import Iterator
from typing import Any

from t5x_lite.base.extras import require
from t5x_lite.localisation.passages import Passages
from t5x_lite.text.translation.languages import iso_code

# What a template's engine replaces. The first group shows a value; the others are statements.
TEMPLATE = re.compile(
    r"(\{\{[^{}]*\}\}|<\?=.{0,2000}?\?>|<%=.{0,2000}?%>)"
    r"|\{%[^{}]*%\}|\{#[^{}]*#\}|<\?php.*?(?:\?>|\Z)|<%.{0,2000}?%>",
    re.DOTALL,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INLINE = _names(
    """a abbr acronym b bdi bdo big cite code data del dfn em font i ins kbd label mark math nobr q
    s samp small span strike strong sub sup svg time tt u var"""
)
_VERBATIM = _names(
    """code iframe kbd listing math noembed noframes noscript plaintext pre samp script style svg
    textarea tt var xmp"""
)
_VOID = _names("area base br col embed hr img input link meta param source track wbr")
_UNCLOSED = {
    "eof-in-comment": "comment",
    "eof-in-tag": "tag, or a quote in it,",
}


class Kind(enum.Enum):
    TEXT = enum.auto()
    OPENS = enum.auto()
    CLOSES = enum.auto()
    VALUE = enum.auto()
    """It is a word of its sentence that is not translated, such as a whole `code` element."""
    PICTURE = enum.auto()
    """It is a value inside a sentence, and no part of one that it starts or ends."""
    INVISIBLE = enum.auto()
    LINE_BREAK = enum.auto()
    BOUNDARY = enum.auto()
    """No sentence runs across it."""


@dataclasses.dataclass
class Element:
    """An element, with what it inherits.

    Attributes:
        node: turbohtml's element.
        translates: Whether `translate` and `lang` allow its text and attributes to be translated.
        is_verbatim: Whether its text is code or the like.
    """

    node: Any = None
    parent: "Element | None" = None
    translates: bool = True
    is_verbatim: bool = False
    has_exception: bool = False
    """Whether something in it has `translate="yes"`."""

    @property
    def is_kept(self) -> bool:
        return self.is_verbatim or not self.translates


@dataclasses.dataclass
class Token:
    """`element` is that of a tag, or the one that holds anything else."""

    start: int
    text: str
    line: int
    kind: Kind
    element: Element
    is_start_tag: bool = False


def tokens_of(text: str, passages: Passages, first_line: int = 1) -> list[Token]:
    turbohtml = require("turbohtml")
    blanked = TEMPLATE.sub(lambda match: re.sub(".", " ", match[0]), text)
    line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
    found = list(turbohtml.tokenize(blanked))
    if any(token.tag in ("html", "head", "body") for token in found):
        tree = turbohtml.parse(blanked, source_locations=True)
    else:  # Only in a template can a fragment start with a table's row.
        tree = turbohtml.parse_fragment(blanked, "template", source_locations=True)
    for error in turbohtml.parse(blanked).errors:
        if error.code in _UNCLOSED:
            opener = "<!--" if error.code == "eof-in-comment" else "<"
            at = blanked.find(
                opener, line_starts[found[-1].line - 1] + found[-1].col if found else 0
            )
            line = first_line + text.count("\n", 0, at)
            raise passages.error(line, f"a {_UNCLOSED[error.code]} is never closed.")
    by_offset, current, tokens = _elements(tree, passages), Element(), []
    starts = [line_starts[token.line - 1] + token.col for token in found]
    for token, start, end in zip(found, starts, [*starts[1:], len(text)], strict=False):
        line, element = first_line + token.line - 1, by_offset.get(start)
        if token.type == turbohtml.TokenType.TEXT:
            for span, kind in _text_spans(text, start, end, current):
                line = first_line + bisect.bisect(line_starts, span.start) - 1
                tokens.append(Token(span.start, text[span], line, kind, current))
        elif token.tag is None or element is None:
            is_comment = token.type == turbohtml.TokenType.COMMENT and not current.is_kept
            kind = Kind.INVISIBLE if is_comment else Kind.BOUNDARY
            tokens.append(Token(start, text[start:end], line, kind, current))
        else:
            opens = token.type == turbohtml.TokenType.START_TAG
            is_unclosed = opens and element.node.source_location.end_tag is None
            if is_unclosed and token.tag in ("script", "style", "textarea", "title"):
                raise passages.error(line, f"this <{token.tag}> has no </{token.tag}>.")
            kind = _kind_of_tag(element, opens=opens)
            tokens.append(Token(start, text[start:end], line, kind, element, opens))
            is_empty = token.tag in _VOID or (is_unclosed and token.self_closing)
            current = element if opens and not is_empty else element.parent or element
    return tokens


def _elements(tree: Any, passages: Passages) -> dict[int, Element]:
    """Returns the element of each start tag and end tag, by the tag's offset."""
    by_node: dict[Any, Element] = {}
    by_offset: dict[int, Element] = {}
    language = passages.source_language
    for node in tree.descendants:
        if not hasattr(node, "tag"):  # A template's content hangs from a node that is no element.
            by_node[node] = by_node.get(node.parent) or Element()
            continue
        parent = by_node.get(node.parent) or Element()
        element = Element(node, parent, parent.translates, parent.is_verbatim)
        element.is_verbatim |= node.tag in _VERBATIM
        own_language = node.attr("lang")
        if node.tag in ("html", "body"):
            language = language or own_language
        elif own_language and iso_code(own_language) != iso_code(language or "en"):
            element.translates = False
        wish = node.attr("translate", "inherit").lower()
        if wish == "no" or "notranslate" in node.attr("class", "").split():
            element.translates = False
        elif wish in ("yes", ""):
            element.translates, element.is_verbatim = True, node.tag in ("script", "style")
            above: Element | None = parent
            while above and not above.has_exception:
                above.has_exception, above = True, above.parent
        by_node[node] = element
        if place := node.source_location:
            for tag in filter(None, [place.start_tag, place.end_tag]):
                by_offset.setdefault(tag.start_offset, element)
    return by_offset


def _text_spans(text: str, start: int, end: int, holder: Element) -> Iterator[tuple[slice, Kind]]:
    if holder.is_kept:
        yield slice(start, end), Kind.BOUNDARY
        return
    for match in TEMPLATE.finditer(text, start, end):
        yield slice(start, match.start()), Kind.TEXT
        yield slice(*match.span()), Kind.VALUE if match[1] else Kind.BOUNDARY
        start = match.end()
    yield slice(start, end), Kind.TEXT


def _kind_of_tag(element: Element, *, opens: bool) -> Kind:
    """The start tag of an element that is a value stands for all of it."""
    name, parent = element.node.tag, element.parent
    if parent and parent.is_kept:
        return Kind.BOUNDARY
    if name in ("br", "wbr", "img", "input"):
        return {"br": Kind.LINE_BREAK, "wbr": Kind.INVISIBLE}.get(name, Kind.PICTURE)
    if name not in _INLINE or element.node.source_location.end_tag is None:
        return Kind.BOUNDARY
    if not element.is_kept:
        return Kind.OPENS if opens else Kind.CLOSES
    if not opens or element.has_exception:
        return Kind.BOUNDARY
    return Kind.PICTURE if name == "svg" else Kind.VALUE
