"""Translates subtitles. A sentence that spans cues is translated whole, and dealt back to them."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import regex

from t5x_lite.localisation import breaking
from t5x_lite.localisation.cues import Cue, cues_of
from t5x_lite.localisation.markers import MARKER, Markers
from t5x_lite.localisation.markup_text import MarkupText
from t5x_lite.localisation.passages import Passages, has_words
from t5x_lite.vocabulary.stand_ins import Edit

_LINE_WIDTH = 42
# Words that move to another cue are shown at the wrong time, so a cue's end moves little.
_SLACK_OF_A_CUE_END = 0.6
# The seconds between two cues of one sentence: if the second starts in lower case, and otherwise.
_LONGEST_PAUSE, _LONGEST_DOUBTFUL_PAUSE = 5.0, 1.0
# Automatic captions have no punctuation, so their "sentence" is ended after this many characters.
_LONGEST_SENTENCE = 250

_TAG = r"</?[A-Za-z][^<>\n]*>|<[\d:.]+>|\{\\[^{}\n]*\}"
_TAGS = re.compile(_TAG)
_SPEAKER = r"[-–—](?!\d)|>>|&gt;&gt;|\p{Lu}[\p{Lu}\d .'#]{1,24}:(?=\s)"
_SOUND_LINE = rf"^(?:{_TAG}|[- ])*(?:\[.*\]|\([^()\n]*\))(?:{_TAG}| )*$"
_NEW_TURN = regex.compile(
    rf"(?m)\n(?=(?:{_TAG}| )*?(?:{_SPEAKER}|<v[ .]|♪)|{_SOUND_LINE})"
    rf"|(?<={_SOUND_LINE}|♪(?:{_TAG})*)\n"
)
_LEAD = regex.compile(rf"(?:{_TAG}|{_SPEAKER}|[\s♪♫]|\.\.\.|…)*+")
_TRAIL = regex.compile(rf"(?r)(?:{_TAG}|[\s♪♫]|\.\.\.|…)*+")
_LINE_END = re.compile(r"(?:</(\w+)>)? *\n\s*(?(1)<\1>)")
_SOUND = re.compile(r"(?s)\[[^\[\]]*\]|\([^()]*\)")


@dataclasses.dataclass
class _Turn:
    """What one speaker says in one cue, less the tags, dashes and dots around all of it.

    Attributes:
        text: Its lines, joined.
        line_end: What stands between its lines. It has tags if each line is in a pair of its own.
        is_alone: Whether its cue has no other turn.
    """

    start: int
    end: int
    cue: Cue
    lead: str
    text: str
    trail: str
    line_count: int
    line_end: str
    is_alone: bool

    @property
    def words(self) -> str:
        return _TAGS.sub("", self.text)


def srt_edits(text: str, passages: Passages) -> Iterator[Edit]:
    return _edits(text, passages, is_webvtt=False)


def vtt_edits(text: str, passages: Passages) -> Iterator[Edit]:
    return _edits(text, passages, is_webvtt=True)


def _edits(text: str, passages: Passages, *, is_webvtt: bool) -> Iterator[Edit]:
    cues = cues_of(text, passages, is_webvtt=is_webvtt)
    turns = [turn for cue in cues for turn in _turns(text, cue) if has_words(turn.words)]
    for chain in _chains(turns):
        markers = Markers("".join(turn.text for turn in chain))
        entities = MarkupText(markers) if is_webvtt else None
        cue_end = markers.space("")
        joined = cue_end.join(turn.text for turn in chain)
        passage = " ".join(_hidden(joined, markers, entities.decoded if entities else str).split())
        if (translation := passages.translate(passage, chain[0].cue.line)) is None:
            continue
        restored = entities.restored if entities else markers.restored
        shares = _dealt(translation, cue_end.strip(), len(chain))
        for turn, share in zip(chain, shares, strict=True):
            yield Edit(turn.start, turn.end, turn.line_end.join(map(restored, _lines(share, turn))))


def _turns(text: str, cue: Cue) -> Iterator[_Turn]:
    parts, position = _NEW_TURN.split(text[cue.start : cue.end]), cue.start
    for part in parts:
        start, end = _inside(part)
        line_ends = list(_LINE_END.finditer(part, start, end))
        is_tagged = line_ends and line_ends[0][1] and f"<{line_ends[0][1]}>" in part[:start]
        yield _Turn(
            start=position + start,
            end=position + end,
            cue=cue,
            lead=part[:start],
            text=breaking.unwrapped(_LINE_END.sub("\n", part[start:end])),
            trail=part[end:],
            line_count=len(line_ends) + 1,
            line_end=line_ends[0][0] if is_tagged else "\n",
            is_alone=len(parts) == 1,
        )
        position += len(part) + 1


def _inside(turn: str) -> tuple[int, int]:
    """Returns the span of a turn's words, with any tag that holds only some of them."""
    start = _LEAD.match(turn).end()  # type: ignore[union-attr]
    end = _TRAIL.match(turn, start).start()  # type: ignore[union-attr]
    if _SOUND.fullmatch(turn, start, end):
        start, end = start + 1, end - 1
    same_length = _LINE_END.sub(lambda line_end: " " * len(line_end[0]), turn)
    for opener, closer in _pairs(same_length):
        if (
            opener.start() < start <= closer.start() < end
            or start <= opener.start() < end <= closer.start()
        ):
            start, end = min(start, opener.start()), max(end, closer.end())
    return start, end


def _pairs(text: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """Yields the tags that are paired and properly nested, inner ones first."""
    still_open: list[tuple[str, re.Match[str]]] = []
    for tag in _TAGS.finditer(text):
        if name := re.match(r"<(/?)([A-Za-z]+)", tag[0]):
            if not name[1]:
                still_open.append((name[2].lower(), tag))
            elif still_open and still_open[-1][0] == name[2].lower():
                yield still_open.pop()[1], tag


def _chains(turns: Sequence[_Turn]) -> Iterator[list[_Turn]]:
    """Groups turns, so that no sentence runs from one group into the next."""
    chain: list[_Turn] = []
    length = 0
    for turn in turns:
        if chain and (length > _LONGEST_SENTENCE or not _goes_on(chain[-1], turn)):
            yield chain
            chain, length = [], 0
        chain.append(turn)
        length = len(turn.words) + (0 if re.search(r"\w\w[.!?] ", turn.words) else length)
    if chain:
        yield chain


def _goes_on(turn: _Turn, after: _Turn) -> bool:
    voices = [re.findall(r"<v[ .][^>]*>", each.lead) for each in (turn, after)]
    is_sound = turn.lead.endswith(("[", "(")) or after.lead.endswith(("[", "("))
    if turn.cue is after.cue or is_sound or (voices[1] and voices[0] != voices[1]):
        return False
    pause = after.cue.shown - turn.cue.hidden
    if breaking.runs_on(turn.words, after.words):
        return pause <= _LONGEST_PAUSE
    is_new_speaker = regex.search(rf"{_SPEAKER}|[♪♫]", _TAGS.sub("", after.lead))
    is_set_off = is_new_speaker or re.search("[.…♪♫]", _TAGS.sub("", turn.trail))
    has_title = re.search(r"\b(?:Mrs?|Ms|Dr)\.$", turn.words)
    is_over = breaking.ends_sentence(turn.words) and not has_title
    return not (is_set_off or is_over) and pause <= _LONGEST_DOUBTFUL_PAUSE


def _hidden(text: str, markers: Markers, decoded: Callable[[str], str]) -> str:
    """Replaces a text's tags with markers."""
    hidden = {}
    for opener, closer in _pairs(text):
        hidden[opener.start()], hidden[closer.start()] = markers.pair(opener[0], closer[0])
    pieces, position = [], 0
    for tag in _TAGS.finditer(text):
        marker = hidden.get(tag.start()) or markers.invisible(tag[0])
        pieces += [decoded(text[position : tag.start()]), marker]
        position = tag.end()
    return "".join([*pieces, decoded(text[position:])])


def _dealt(translation: str, cue_end: str, count: int) -> list[str]:
    """Cuts a translation into `count` shares, near the places that the model's links gave.

    If there are too few words, a share stays on the screen for several cues.
    """
    text, targets = "", []
    for part in map(str.strip, translation.split(cue_end)):
        text += breaking.unwrapped(f"{text[-1]}\n{part}")[1:] if text and part else part
        targets.append(len(text))
    shares = _with_closed_tags(breaking.cut(text, targets[:-1], slack=_SLACK_OF_A_CUE_END))
    return [shares[index * len(shares) // count] for index in range(count)]


def _with_closed_tags(shares: Sequence[str]) -> list[str]:
    """A pair of tags that spans shares is closed in each, and opened again in the next."""
    closed: list[str] = []
    still_open: list[str] = []
    for share in shares:
        openers = "".join(f"<{number}>" for number in still_open)
        for closes, number in re.findall(r"<(/?)(\d+)>", share):
            still_open = still_open[:-1] if closes else [*still_open, number]
        closed.append(openers + share + "".join(f"</{number}>" for number in reversed(still_open)))
    return closed


def _lines(share: str, turn: _Turn) -> list[str]:
    """Gives a share as many lines as its turn had, unless it now fits one, or no longer does."""
    count, was_long = turn.line_count, len(turn.words) > _LINE_WIDTH
    if (len(MARKER.sub("", share)) > _LINE_WIDTH) != was_long:
        count = 1 if was_long else max(count, 1 + turn.is_alone)
    lines = breaking.cut(share, [len(share) * index / count for index in range(1, count)])
    return _with_closed_tags(lines) if "<" in turn.line_end else lines
