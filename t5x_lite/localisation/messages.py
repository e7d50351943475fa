"""Translates one message of a gettext catalogue, with its format directives and its accelerator."""

import dataclasses
import re
from collections.abc import Sequence

from t5x_lite.localisation import plain_text
from t5x_lite.localisation.accelerators import Accelerators, with_accelerator
from t5x_lite.localisation.markers import Markers
from t5x_lite.localisation.passages import Passages, has_words
from t5x_lite.vocabulary.stand_ins import Edit, edited

_PRINTF = (
    r"%(?:\d+\$|\([^()]*\))?[-+ #0'I]*(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\d+|\*(?:\d+\$)?)?)?"
    r"(?:<\w+>|\{\w+\}|[hlLqjzZt]*[A-Za-z@](?<!%[hlLqjzZt])|[hlLqjzZt]|[%<>'])?"
)
_BRACES = r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*\}|[{}]"
# The directives of each `*-format` flag. The languages that are not listed use printf's.
_DIRECTIVES = {
    **dict.fromkeys(["python-brace", "csharp", "java", "perl-brace", "c++", "rust"], _BRACES),
    **dict.fromkeys(["qt", "qt-plural", "kde", "kde-kuit", "ycp", "smalltalk"], r"%L?(?:\d+|n)"),
    **dict.fromkeys(["lisp", "scheme"], r"~[\d,#:@vV']*.?"),
    "sh": r"\$(?:\{\w+\}|\w+)",
    "boost": rf"%\d+%|{_PRINTF}",
}
_NAMED = re.compile(r"%(?:L?\d+[$%]?$|\d+\$|\(|<[a-z]|\{)|\$|\{\w|%[%<>']$|\{\{|\}\}")


@dataclasses.dataclass(frozen=True)
class Message:
    """A `msgid` or a `msgid_plural`, with its entry's flags."""

    text: str
    flags: Sequence[str]
    line: int

    def translated(self, passages: Passages, accelerators: Accelerators) -> str | None:
        """Returns a translation that a program can use in the message's place, if there is one."""
        at = accelerators.find(self.text)
        text = self.text if at is None else self.text[:at] + self.text[at + 1 :]
        paragraphs = [each for each in plain_text.paragraphs(text) if has_words(each.text)]
        parts = [self._part(each, passages) for each in paragraphs]
        if None in parts:
            return None
        spliced = zip(paragraphs, parts, strict=True)
        translation = edited(text, [Edit(p.start, p.end, part or "") for p, part in spliced])
        if self.directives(translation) != self.directives(text):
            passages.reject(self.line, "the translation has other format directives")
            return None
        if at is None:
            return translation
        return with_accelerator(translation, mark=self.text[at], key=text[at])

    def directives(self, text: str) -> tuple[list[str], list[str]]:
        """Returns the directives that go by position, in order, and then the named ones, sorted."""
        found = re.findall(self._pattern, text)
        return [d for d in found if not _NAMED.match(d)], sorted(filter(_NAMED.match, found))

    @property
    def _pattern(self) -> str:
        formats = [flag for flag in self.flags if re.fullmatch(r"(?!no-).*-format", flag)]
        names = (flag.removeprefix("possible-").removesuffix("-format") for flag in formats)
        return "|".join(_DIRECTIVES.get(name, _PRINTF) for name in names) or "(?!)"

    def _part(self, paragraph: plain_text.Paragraph, passages: Passages) -> str | None:
        markers = Markers(paragraph.text)

        def marker(directive: re.Match[str]) -> str:
            is_named = _NAMED.match(directive[0])
            return (markers.value if is_named else markers.ordered_value)(directive[0])

        def hide(text: str) -> str:
            return re.sub(self._pattern, marker, text)

        paragraph = dataclasses.replace(paragraph, line=self.line)
        return plain_text.translated(paragraph, markers, passages, hide)
