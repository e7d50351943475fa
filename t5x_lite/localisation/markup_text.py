"""Converts between text with entities, as HTML and WebVTT have it, and what the model reads."""

import html
import re

from t5x_lite.localisation.markers import Markers

_ENTITY = re.compile(r"&(?:\w{1,32}|#\d+|#[xX][0-9A-Fa-f]+);")
# Once its entities are decoded, this would be taken for markup.
_LESS_THAN = "(?:&lt;|&#60;|&#x3[Cc];)"
_LOOKS_LIKE_MARKUP = (
    rf"{_LESS_THAN}[\w/!?](?:(?!{_LESS_THAN}).){{0,200}}?(?:&gt;|&#62;|&#x3[Ee];|>)"
    r"|(?:&amp;|&#38;|&#x26;)#?\w{1,32};|&#123;\d+&#125;"
)
_HARD_SPACE = r"&(?:nbsp|e[mn]sp|thinsp|#1[03]|#32|#160|#x[Aa]0);|[\xa0\u2000-\u200a\u202f]"
_HIDDEN = re.compile(rf"({_LOOKS_LIKE_MARKUP})|(?<! ) *(?:(?:{_HARD_SPACE}) *)+")
_SOFT_HYPHEN = "\xad"


class MarkupText:
    """The text of one passage. A character that it has as an entity is written as one again."""

    def __init__(self, markers: Markers, also_escaped: str = "") -> None:
        self._markers = markers
        self._entities = {ord(each): html.escape(each) for each in "&<>" + also_escaped}

    def decoded(self, text: str) -> str:
        for entity in _ENTITY.findall(text):
            if len(character := html.unescape(entity)) == 1 and not character.isspace():
                self._entities[ord(character)] = entity
        return html.unescape(_HIDDEN.sub(self._marker, text)).replace(_SOFT_HYPHEN, "")

    def restored(self, translation: str) -> str:
        return self._markers.restored(translation, lambda text: text.translate(self._entities))

    def _marker(self, match: re.Match[str]) -> str:
        return self._markers.value(match[0]) if match[1] else self._markers.space(match[0])
