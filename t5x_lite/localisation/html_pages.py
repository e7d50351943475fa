"""Translates an HTML page or fragment: its sentences with their inline tags, and its attributes."""

import html
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from t5x_lite.base.extras import require
from t5x_lite.localisation import breaking
from t5x_lite.localisation.html_tokens import TEMPLATE, Kind, Token, tokens_of
from t5x_lite.localisation.markers import Markers
from t5x_lite.localisation.markup_text import MarkupText
from t5x_lite.localisation.passages import Passages, has_words, language_tag
from t5x_lite.vocabulary.stand_ins import Edit, edited

DECLARED_CHARSET = re.compile(rb"""(?i)<meta\s[^>]{0,200}?charset\s*=\s*["']?([\w.:-]+)""")

_SHOWN_ATTRIBUTES = re.compile(
    "title|alt|placeholder|label|abbr|summary"
    "|aria-(?:label|description|placeholder|roledescription|valuetext)"
)
_SHOWN_METADATA = re.compile("keywords|(?:og:|twitter:)?(?:title|description|image:alt)")
_ATTRIBUTE = re.compile(r"""(?s)([^=]*=\s*)(["']?)(.*)\2""")
_CHARSET = re.compile(r"""(?i)((?:charset|encoding)\s*=\s*["']?)(?!utf-?8)[\w.:-]+""")
_OPTION_TEXT = re.compile(rf"(?:{TEMPLATE.pattern}|[^<])*", re.DOTALL)
_TEMPLATE_OR_QUOTE = re.compile(f'{TEMPLATE.pattern}|"', re.DOTALL)
_SPACES = " \t\n\f"
_LINE_END = re.compile(r"\n\s*", re.ASCII)


def edits(text: str, passages: Passages, first_line: int = 1) -> Iterator[Edit]:
    tokens = tokens_of(text, passages, first_line)
    for token in tokens:
        token.text = _rewritten(token, passages)
    _keep_option_values(text, tokens)
    _declare_utf_8(tokens)
    tokens = _with_whole_values(tokens)
    for run in _runs(tokens):
        if (translation := _translated(run, passages)) is not None:
            run[0].text = translation
            for token in run[1:]:
                token.text = ""
    for token, end in zip(tokens, [*(each.start for each in tokens[1:]), len(text)], strict=False):
        if token.text != text[token.start : end]:
            yield Edit(token.start, end, token.text)


def _rewritten(token: Token, passages: Passages) -> str:
    """Returns a token with its attributes translated."""
    node = token.element.node
    if node is None or not token.element.translates:
        return token.text
    if node.tag == "noscript" and token.kind == Kind.BOUNDARY and not token.is_start_tag:
        # A tokeniser reads its content as raw text.
        return edited(token.text, edits(token.text, passages, token.line))
    if not token.is_start_tag:
        return token.text
    changes, target = [], passages.target_language
    for name, place in node.source_location.attrs.items():
        start, end = place.start_offset - token.start, place.end_offset - token.start
        old = _ATTRIBUTE.fullmatch(token.text, start, end)
        if old is None or TEMPLATE.search(old[0]):
            continue
        quote, value = old[2] or '"', None
        if _is_shown(node, name):
            value = _translated_attribute(old[3], quote, token.line, passages)
        elif name in ("lang", "xml:lang") and target and old[3] and not token.element.is_kept:
            value = html.escape(language_tag(target))
        elif name == "dir" and target and node.tag in ("html", "body") and old[3] != "auto":
            value = _direction(target)
        if value not in (None, old[3]):
            changes.append(Edit(start, end, f"{old[1]}{quote}{value}{quote}"))
    if node.tag == "html" and target:
        added = {"lang": html.escape(language_tag(target))}
        added |= {"dir": "rtl"} if _direction(target) == "rtl" else {}
        missing = (f' {name}="{value}"' for name, value in added.items() if name not in node.attrs)
        changes.append(Edit(len("<html"), len("<html"), "".join(missing)))
    return edited(token.text, sorted(changes))


def _is_shown(node: Any, attribute: str) -> bool:
    if node.tag == "meta":
        name = node.attr("name") or node.attr("property") or ""
        return attribute == "content" and bool(_SHOWN_METADATA.fullmatch(name.lower()))
    if node.tag == "input" and attribute == "value":
        # A button that has a name sends its value to the server.
        kind = node.attr("type", "").lower()
        return kind in ("button", "reset") or (kind == "submit" and "name" not in node.attrs)
    return bool(_SHOWN_ATTRIBUTES.fullmatch(attribute))


def _translated_attribute(value: str, quote: str, line: int, passages: Passages) -> str | None:
    text = MarkupText(Markers(value), also_escaped=quote)
    passage = text.decoded(" ".join(value.split()))
    translation = passages.translate(passage, line)
    return None if translation in (None, passage) else text.restored(translation or "")


def _direction(language: str) -> str:
    babel = require("babel")
    try:
        return str(babel.Locale.parse(language_tag(language), sep="-").text_direction)
    except (ValueError, babel.UnknownLocaleError):
        return "ltr"


def _keep_option_values(text: str, tokens: Sequence[Token]) -> None:
    """A form sends the text of an `option` that has no `value`, so its old text becomes one."""
    for token, after in itertools.pairwise(tokens):
        node = token.element.node
        if not token.is_start_tag or node.tag != "option" or token.element.is_kept:
            continue
        shown = _OPTION_TEXT.match(text, after.start)
        if shown and "value" not in node.attrs and has_words(shown[0]):
            value = re.sub(r"\s+", " ", shown[0], flags=re.ASCII).strip(" ")
            value = _TEMPLATE_OR_QUOTE.sub(lambda m: "&quot;" if m[0] == '"' else m[0], value)
            at = len("<option")
            token.text = f'{token.text[:at]} value="{value}"{token.text[at:]}'


def _declare_utf_8(tokens: Sequence[Token]) -> None:
    """The output is UTF-8, and a browser has to be told so."""
    tags = [token for token in tokens if token.is_start_tag]
    metas = [t for t in tags if t.element.node.tag == "meta" and _declares_charset(t.element.node)]
    for token in [*metas, *(each for each in tokens[:1] if each.text.startswith("<?xml"))]:
        token.text = _CHARSET.sub(r"\1utf-8", token.text)
    roots = [token for token in tags if token.element.node.tag in ("html", "head")]
    if roots and not metas:
        roots[-1].text += '<meta charset="utf-8"/>'


def _declares_charset(meta: Any) -> bool:
    return "charset" in meta.attrs or meta.attr("http-equiv", "").lower() == "content-type"


def _with_whole_values(tokens: Sequence[Token]) -> list[Token]:
    """Makes one token of an element that is a value."""
    joined: list[Token] = []
    end = 0
    for token in tokens:
        if token.start < end:
            joined[-1].text += token.text
            continue
        joined.append(token)
        if token.is_start_tag and token.kind in (Kind.VALUE, Kind.PICTURE):
            closer = token.element.node.source_location.end_tag
            end = closer.end_offset if closer else 0
    return joined


def _runs(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yields the stretches that are translated as one passage. Their tags are paired."""
    _mark_line_breaks(tokens)
    _mark_unpaired_tags(tokens)
    for is_boundary, run in itertools.groupby(tokens, lambda token: token.kind == Kind.BOUNDARY):
        waiting: list[Sequence[Token]] = [] if is_boundary else [list(run)]
        while waiting:
            if len(parts := _separate_parts(waiting.pop())) == 1:
                yield parts[0]
            else:
                waiting += reversed(parts)


def _mark_line_breaks(tokens: Sequence[Token]) -> None:
    """Makes a boundary of each `<br>`, unless a sentence runs across it."""
    shown = [
        each for each in tokens if each.kind in (Kind.LINE_BREAK, Kind.BOUNDARY) or _words(each)
    ]
    words = ["", *map(_words, shown), ""]
    for token, before, after in zip(shown, words, words[2:], strict=False):
        if token.kind == Kind.LINE_BREAK and not (before and breaking.runs_on(before, after)):
            token.kind = Kind.BOUNDARY


def _mark_unpaired_tags(tokens: Sequence[Token]) -> None:
    """Makes a boundary of each tag whose partner is in another passage, or is badly nested."""
    still_open: list[Token] = []
    unpaired: list[Token] = []
    for token in tokens:
        innermost = still_open[-1].element if still_open else None
        if token.kind == Kind.OPENS:
            still_open.append(token)
        elif token.kind == Kind.CLOSES and token.element is innermost:
            still_open.pop()
        elif token.kind in (Kind.CLOSES, Kind.BOUNDARY):
            unpaired += [*still_open, token]
            still_open = []
    for token in unpaired + still_open:
        token.kind = Kind.BOUNDARY


def _words(token: Token) -> str:
    return html.unescape(token.text).strip() if token.kind == Kind.TEXT else ""


def _separate_parts(run: Sequence[Token]) -> list[Sequence[Token]]:
    """Returns the inside of each element, if the run is only a row of them, such as a menu's links.

    Otherwise it returns the run, less what is at its ends and no part of a sentence.
    """
    own = [
        i for i, t in enumerate(run) if t.kind in (Kind.OPENS, Kind.CLOSES, Kind.VALUE) or _words(t)
    ]
    if not any(map(_words, run)):
        return []
    run, insides, depth, start = run[own[0] : own[-1] + 1], [], 0, 0
    for index, token in enumerate(run):
        if depth == 0 and any(map(str.isalpha, _words(token))):
            return [run]
        depth += (token.kind == Kind.OPENS) - (token.kind == Kind.CLOSES)
        if token.kind == Kind.OPENS and depth == 1:
            start = index + 1
        elif token.kind == Kind.CLOSES and depth == 0:
            insides.append(run[start:index])
    texts = filter(None, (" ".join(filter(None, map(_words, each))) for each in insides))
    if any(breaking.runs_on(*pair) for pair in itertools.pairwise(texts)):
        return [run]
    return [*insides, []] if insides else []


def _translated(run: Sequence[Token], passages: Passages) -> str | None:
    """The translation has as many lines as the run had, with the same indents."""
    markers = Markers("".join(token.text for token in run))
    text, pieces, closers = MarkupText(markers), [], []
    partners = {id(token.element): token.text for token in run if token.kind == Kind.CLOSES}
    for token in run:
        if token.kind == Kind.TEXT:
            pieces.append(text.decoded(token.text))
        elif token.kind == Kind.OPENS:
            opener, closer = markers.pair(token.text, partners[id(token.element)])
            pieces.append(opener)
            closers.append(closer)
        elif token.kind == Kind.CLOSES:
            pieces.append(closers.pop())
        elif token.kind == Kind.LINE_BREAK:
            pieces.append(markers.space(token.text))
        else:
            hide = markers.invisible if token.kind == Kind.INVISIBLE else markers.value
            pieces.append(hide(token.text))
    whole = "".join(pieces)
    lines = [" ".join(line.split()) for line in _LINE_END.split(whole.strip())]
    passage = breaking.unwrapped("\n".join(lines))
    translation = passages.translate(passage, run[0].line + _lead(run).count("\n"))
    if translation is None or translation == passage:
        return None
    scale = len(translation) / len(passage)
    targets = [scale * end for end in itertools.accumulate(len(line) + 1 for line in lines[:-1])]
    new_lines = breaking.cut(translation, targets, in_unspaced=False)
    line_ends = [*_LINE_END.findall(whole.strip())[: len(new_lines) - 1], ""]
    body = "".join(itertools.chain.from_iterable(zip(new_lines, line_ends, strict=True)))
    return _lead(run) + text.restored(body) + run[-1].text[len(run[-1].text.rstrip(_SPACES)) :]


def _lead(run: Sequence[Token]) -> str:
    return run[0].text[: len(run[0].text) - len(run[0].text.lstrip(_SPACES))]
