"""Writes a transcript as a SubRip or a WebVTT file."""

import html
import re
from typing import Literal

from t5x_lite.base.errors import InputError
from t5x_lite.base.extras import require
from t5x_lite.text.results import Result
from t5x_lite.text.speech.cues import cues_of

# SubRip has no escapes. An invisible joiner keeps a player from reading these as markup.
_MARKUP, _JOINER = re.compile(r"[<{\\]|--(?=>)"), "\N{WORD JOINER}"


def subtitles(result: Result, format: Literal["srt", "vtt"] = "srt") -> str:
    """Returns the text of a subtitle file for a result of `Predictor.transcribe`.

    A cue has at most two lines of 42 columns, and ends at punctuation or a pause where it can.
    Its times are best if the result has `words`, from `align=True`.
    """
    if format not in ("srt", "vtt"):
        raise InputError(f"format is {format!r:.40}; give 'srt' or 'vtt'.")
    if getattr(result, "segments", None) is None:
        raise InputError("subtitles takes one result of Predictor.transcribe.")
    pysubs2 = require("pysubs2")
    file = pysubs2.SSAFile()
    for cue in cues_of(result):
        text = html.escape(cue.text, quote=False) if format == "vtt" else cue.text
        text = _MARKUP.sub(rf"\g<0>{_JOINER}", text)
        start, end = (round(1000 * seconds) for seconds in (cue.start, cue.end))
        file.append(pysubs2.SSAEvent(start=start, end=end, text=text))
    return file.to_string(format, keep_ssa_tags=True)
