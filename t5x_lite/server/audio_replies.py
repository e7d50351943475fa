"""Puts a transcript into the response formats of OpenAI's audio routes."""

import bisect
import functools
import itertools
import math
import re
import statistics
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response

from t5x_lite.server.audio_requests import AudioBody
from t5x_lite.text.results import Result
from t5x_lite.text.speech.cues import ends_in
from t5x_lite.text.speech.subtitles import subtitles

Json = dict[str, Any]


def response(
    body: AudioBody, result: Result, token_bytes: Sequence[bytes], *, task: str
) -> Response:
    format = body.response_format
    if format == "text":
        return PlainTextResponse(result.text + "\n")
    if format == "srt" or format == "vtt":
        kind = "text/vtt" if format == "vtt" else "text/plain"
        return Response(subtitles(result, format), media_type=kind)
    reply: Json = {"text": result.text, **log_probs(body, result, token_bytes), **outcome(result)}
    if format == "verbose_json":
        code = result.language or ""
        reply |= {"task": task, "duration": result.duration}
        reply |= {"language": _language_names().get(code, code), "language_code": code}
        if body.has_segments:
            reply["segments"] = list(_segments(result, token_bytes, body.temperature))
        if result.words is not None:
            reply["words"] = [
                {"word": w.text, "start": w.start, "end": w.end, "probability": w.probability}
                for w in result.words
            ]
    seconds = math.ceil(result.duration or 0)
    return JSONResponse(reply | {"usage": {"type": "duration", "seconds": seconds}})


def outcome(result: Result) -> Json:
    """Says why a transcript is empty or incomplete, which OpenAI's formats have no field for."""
    reason = {} if result.finish_reason == "eos" else {"finish_reason": result.finish_reason}
    return reason | {name: True for name in ("truncated", "forced_close") if getattr(result, name)}


def log_probs(body: AudioBody, result: Result, token_bytes: Sequence[bytes]) -> Json:
    if not body.include:
        return {}
    tokens = zip(result.tokens, result.pieces, result.token_log_probs, strict=True)
    return {
        "logprobs": [
            {"token": piece, "bytes": list(token_bytes[token]), "logprob": log_prob}
            for token, piece, log_prob in tokens
            if token_bytes[token]
        ]
    }


@functools.cache
def _language_names() -> dict[str, str]:
    """Gives names in OpenAI's style, such as "greek" for IANA's "Modern Greek (1453-)"."""
    from langcodes.registry_parser import parse_registry

    return {
        entry["Subtag"]: re.sub(r"^Modern | \(.*", "", entry["Description"][0]).lower()
        for entry in parse_registry()
        if entry.get("Type") == "language"
    }


def _segments(result: Result, token_bytes: Sequence[bytes], temperature: float) -> Iterator[Json]:
    """Finds each segment's text tokens by their offsets in the text."""
    prompt_length = len(result.text) - len(result.completion)
    ends = list(itertools.accumulate(map(len, result.pieces), initial=prompt_length))[1:]
    segments, first = result.segments or [], 0
    spans = itertools.pairwise([0, *ends_in(result.text, segments)])
    for number, (segment, (start, position)) in enumerate(zip(segments, spans, strict=True)):
        stop = min(bisect.bisect_left(ends, position) + 1, len(ends))
        own = [index for index in range(first, stop) if token_bytes[result.tokens[index]]]
        data = segment.text.encode()
        yield {
            "id": number,
            "seek": round(100 * segment.start),
            "start": segment.start,
            "end": segment.end,
            "text": result.text[start:position],  # As in OpenAI's, these join to the whole text.
            "tokens": [result.tokens[index] for index in own],
            "temperature": temperature,
            "avg_logprob": statistics.fmean([result.token_log_probs[n] for n in own] or [0.0]),
            "compression_ratio": len(data) / len(zlib.compress(data)),
            # Clients drop segments by this, but windows with no speech are gone already.
            "no_speech_prob": 0.0,
        }
        first = stop
