"""Finds the cues of a SubRip (.srt) or WebVTT (.vtt) file, and where the text of each is."""

import dataclasses
import re

from t5x_lite.localisation.passages import Passages

_TIME = r"(?:(\d+):)?(\d{1,2}):(\d{1,2})(?:[,.](\d{1,3}))?"
TIMING = re.compile(rf"[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}(?:[ \t].*)?")
_LOOKS_LIKE_TIMING = re.compile(r"\s*\d+:\d+\S*\s*[-–—]*>|.*-->\s*\d+:\d")
_OTHER_BLOCK = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")


@dataclasses.dataclass
class Cue:
    """`start` and `end` are the offsets of its text. `shown` and `hidden` are seconds."""

    start: int
    end: int
    line: int
    shown: float
    hidden: float


def cues_of(text: str, passages: Passages, *, is_webvtt: bool) -> list[Cue]:
    if is_webvtt and not text.lstrip().startswith("WEBVTT"):
        raise passages.error(1, "a WebVTT file starts with the line WEBVTT.")
    lines, cues, position = text.split("\n"), [], 0
    in_cue = in_other_block = False
    for number, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        start, position = position, position + len(line) + 1
        # In WebVTT, a line of spaces does not end a cue.
        if not line.strip():
            in_cue, in_other_block = in_cue and is_webvtt and bool(line), False
        elif timing := TIMING.fullmatch(line):
            times = _seconds(*timing.groups()[:4]), _seconds(*timing.groups()[4:])
            cues.append(Cue(position, position, number + 1, *times))
            in_cue, in_other_block = True, False
        elif in_other_block or (is_webvtt and not in_cue and _OTHER_BLOCK.match(line)):
            in_other_block = True
        elif _LOOKS_LIKE_TIMING.match(line):
            example = "00:01:02.500 --> 00:01:04.000".replace(".", "." if is_webvtt else ",")
            raise passages.error(number, f"{line[:60]!r} is not a timing, such as {example}.")
        elif _LOOKS_LIKE_TIMING.match(below) and (not in_cue or line.strip().isdecimal()):
            in_cue = False  # This is the next cue's number or name.
        elif in_cue:
            cues[-1].end = start + len(line)
        else:
            raise passages.error(
                number, f"{line[:60]!r} is in no cue. A cue has a timing, and ends at a blank line."
            )
    return cues


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}")
