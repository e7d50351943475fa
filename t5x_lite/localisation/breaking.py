"""Says where a line of text runs on, and chooses where to break a translation."""

import bisect
from collections.abc import Sequence

import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー。、，！？]"

_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…:][\p{Pe}\p{Pf}\p{Pi}\"']*\s*\Z")
# French sets a space before some punctuation, and inside its quotes.
_SPACE = r"(?<=[^ «]) +(?![ ?!:;]|» )"
_BREAKS = {
    False: regex.compile(_SPACE),
    True: regex.compile(rf"{_SPACE}|(?<={UNSPACED})(?=[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}])"),
}
_AT_PUNCTUATION = regex.compile(r"(?<=[\p{Terminal_Punctuation}…]\S?(?:</\d+>)*)| [(\[]")
_AFTER_SHORT_WORD = regex.compile(r"(?<=\b\p{Ll}{1,3})")
_UNSPACED_LINE_END = regex.compile(rf"(?<={UNSPACED})\n(?={UNSPACED})")
# How many characters from its target a break may go to follow punctuation, or to keep an article
# with its noun.
_PULL_OF_PUNCTUATION, _PUSH_OF_SHORT_WORD = 10, 4
_NEARBY_BREAKS = 12


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text[-20:]))


def runs_on(before: str, after: str) -> bool:
    """Whether two stretches of text are plainly parts of one sentence."""
    return not ends_sentence(before) and after.lstrip()[:1].islower()


def unwrapped(text: str) -> str:
    """Joins lines with a space, or with nothing in a script that has no spaces."""
    return _UNSPACED_LINE_END.sub("", text).replace("\n", " ")


def cut(
    text: str, targets: Sequence[float], *, in_unspaced: bool = True, slack: float = 1.0
) -> list[str]:
    """Cuts a text between words, near each of the offsets `targets`.

    No piece is empty, so a text of few words gives fewer pieces. `in_unspaced` allows a cut between
    Chinese or Japanese letters. A lower `slack` keeps the cuts nearer to their targets.
    """
    breaks = [m.span() for m in _BREAKS[in_unspaced].finditer(text) if m.end() < len(text)]
    targets, pieces, position, first = targets[: len(breaks)], [], 0, 0
    for index, target in enumerate(targets):
        last = len(breaks) - (len(targets) - index)  # Each later target needs a break too.
        nearest = min(max(bisect.bisect(breaks, (target,)), first), last)
        nearby = range(
            max(first, nearest - _NEARBY_BREAKS), min(last, nearest + _NEARBY_BREAKS) + 1
        )
        costs = (abs(breaks[n][0] - target) - slack * _merit(text, breaks[n][0]) for n in nearby)
        _, best = min(zip(costs, nearby, strict=True))
        pieces.append(text[position : breaks[best][0]])
        position, first = breaks[best][1], best + 1
    return [*pieces, text[position:]]


def _merit(text: str, position: int) -> int:
    if _AT_PUNCTUATION.match(text, position):
        return _PULL_OF_PUNCTUATION
    return -_PUSH_OF_SHORT_WORD if _AFTER_SHORT_WORD.match(text, position) else 0
