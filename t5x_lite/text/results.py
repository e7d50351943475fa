"""What `Predictor` returns, and how a notebook shows it."""

import dataclasses
import html
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_PROMPT_STYLE = "opacity:0.65;border-bottom:2px solid #888"
_LINK_STYLE = "display:inline-block;margin:0.2em 0.35em;text-align:center;line-height:1.3"
# These classes keep MathJax from typesetting text that has dollar signs.
_NOT_MATHS = "tex2jax_ignore mathjax_ignore"
_CELL_STYLE = "padding:0.15em 0.6em;text-align:left"


class Ranked(NamedTuple):
    """A choice of `rank`, or a word of `alternatives`."""

    text: str
    log_prob: float
    probability: float


@dataclasses.dataclass(frozen=True)
class Word:
    """A word or a punctuation mark of an output, and the part of the input that it answers.

    `start` and `end` are offsets into a text, or seconds of audio. Both are None for a word that
    answers nothing.
    """

    text: str
    probability: float
    start: int | float | None
    end: int | float | None


@dataclasses.dataclass(frozen=True)
class Segment:
    """A phrase or a sentence of a transcript, and the seconds at which it starts and ends."""

    text: str
    start: float
    end: float


@dataclasses.dataclass(frozen=True)
class Result:
    """One output.

    Attributes:
        text: The prompt, exactly as it was given, and the completion.
        completion: The new text.
        tokens: The new ids, with EOS if one came.
        token_log_probs: One for each of `tokens`, under the model, before any mask or temperature.
        log_prob: Their sum.
        score: What ranked it: `log_prob`, or under beam search that over the brevity penalty.
        finish_reason: "eos", "length", "stop" or "dead_end"; or for a recording, "no_speech" or
            "loop", which says that repeats were cut out.
        truncated: The input was cut to the limit.
        forced_close: JSON was closed early, to end within the limit.
        hypotheses: Best first, this one included. Their own `hypotheses` are empty.
        pieces: The text of each of `tokens`. They join to `completion`.
        top_log_probs: If asked for, the likeliest `(piece, log_prob)` in each token's place.
        unknown: The characters of the input and the prompt that the model could not read.
        words: With `align=True`, a `Word` for each word of `text`.
        span: Under a `Span`, the start and the end of the answer in its passage.
        language: The code of a recording's language, as given or as detected.
        segments: A recording's `text`, in timed parts.
        duration: A recording's length in seconds.
    """

    text: str
    completion: str
    tokens: list[int]
    token_log_probs: list[float]
    log_prob: float
    score: float
    finish_reason: str
    truncated: bool = False
    forced_close: bool = False
    hypotheses: list["Result"] = dataclasses.field(default_factory=list, repr=False)
    pieces: list[str] = dataclasses.field(default_factory=list, repr=False)
    top_log_probs: list[list[tuple[str, float]]] | None = dataclasses.field(
        default=None, repr=False
    )
    unknown: str = ""
    words: list[Word] | None = dataclasses.field(default=None, repr=False)
    span: tuple[int, int] | None = None
    language: str | None = None
    segments: list[Segment] | None = dataclasses.field(default=None, repr=False)
    duration: float | None = None

    def _repr_html_(self) -> str:
        notes = [f"{self.finish_reason}, {len(self.tokens)} tokens"]
        notes += [f"log-probability {self.log_prob:.2f}"]
        notes += ["input truncated"] * self.truncated + ["closed early"] * self.forced_close
        summary = (
            f"<p style='font-size:1.15em'>{self._shaded_text()}</p>"
            f"<p style='opacity:0.65;font-size:0.85em'>{html.escape(' · '.join(notes))}"
            " · the more orange a token, the less probable</p>"
        )
        summary += _links(self.words) if self.words else ""
        if len(self.hypotheses) < 2:
            return f"<div>{summary}</div>"
        rows = [_row("th", ["", "text", "score", "end"])]
        for rank, each in enumerate(self.hypotheses, 1):
            ending = html.escape(each.finish_reason)
            rows.append(_row("td", [str(rank), each._shaded_text(), f"{each.score:.3f}", ending]))
        return f"<div>{summary}<table>{''.join(rows)}</table></div>"

    def _shaded_text(self) -> str:
        prompt = self.text[: len(self.text) - len(self.completion)]
        spans = [f"<span style='{_PROMPT_STYLE}' title='prompt'>{html.escape(prompt)}</span>"]
        shaded = [(self.completion, self.log_prob)]
        if self.pieces:
            shaded = list(zip(self.pieces, self.token_log_probs, strict=True))
        for piece, log_prob in shaded:
            probability = math.exp(log_prob)
            spans.append(
                f"<span style='background:rgba(255,140,0,{0.6 * (1 - probability):.2f})' "
                f"title='p = {probability:.3f}'>{html.escape(piece)}</span>"
            )
        return f"<span class='{_NOT_MATHS}' style='white-space:pre-wrap'>{''.join(spans)}</span>"


class LinkedWords(list[Word]):
    """A list of words that remembers its input, so that a notebook can show the links."""

    def __init__(self, words: Iterable[Word] = (), source: str = "") -> None:
        super().__init__(words)
        self.source = source

    def _repr_html_(self) -> str:
        return _links(self)


def _links(words: Sequence[Word]) -> str:
    """Sets each word above the part of the input that it answers, or above its time."""
    source, cells = getattr(words, "source", ""), []
    for word in words:
        link = "–"
        if word.start is not None and word.end is not None:
            link = source[int(word.start) : int(word.end)] or f"{word.start:g}–{word.end:g}"
        cells.append(
            f"<span style='{_LINK_STYLE}' title='p = {word.probability:.3f}'>"
            f"{html.escape(word.text)}<br><small style='opacity:0.65'>{html.escape(link)}</small>"
            "</span>"
        )
    return f"<p class='{_NOT_MATHS}'>{''.join(cells)}</p>"


def _row(tag: str, cells: Sequence[str]) -> str:
    joined = "".join(f"<{tag} style='{_CELL_STYLE}'>{cell}</{tag}>" for cell in cells)
    return f"<tr>{joined}</tr>"
