"""Writes a result's log-probabilities in the two forms that OpenAI's API has."""

import codecs
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from t5x_lite.text.results import Result

_LEAST_LOG_PROB = -9999.0  # OpenAI writes this for minus infinity.
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Token(NamedTuple):
    text: str
    """What it adds to the output. A character belongs to the token that completes it."""
    data: bytes
    log_prob: float


Step = tuple[Token, list[Token]]
"""A token of the output, and the likeliest tokens in its place."""


class TokenTable:
    """Recovers each token's bytes, which its text loses if it is part of a character."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes

    @functools.cached_property
    def _unescaped(self) -> dict[str, bytes]:
        partial = (data for data in self._token_bytes if _escaped(data).encode() != data)
        return {
            _escaped(each): each for data in partial for each in (data, data.removeprefix(b" "))
        }

    def steps(self, result: Result, length: int) -> list[Step]:
        """Returns the steps that wrote the first `length` characters of the completion."""
        steps, offset = [], 0
        tops = result.top_log_probs or [[] for _ in result.tokens]
        for (token, raw), top in zip(self._tokens(result), tops, strict=False):
            if offset >= length and length < len(result.completion):
                break
            offset += len(token.text)
            if raw or token.text:  # End and language tokens are no part of the output.
                others = [self._alternative(text, value, token, raw) for text, value in top]
                steps.append((token, others))
        return steps

    def _tokens(self, result: Result) -> Iterator[tuple[Token, bytes]]:
        """Yields each token as it stands in the output, and its bytes in the vocabulary."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        rows = zip(result.tokens, result.pieces, result.token_log_probs, strict=False)
        for token, piece, log_prob in rows:
            raw = self._token_bytes[token] if token < len(self._token_bytes) else b""
            held_before = decoder.getstate()[0]
            decoder.decode(raw)
            # The piece may differ from the token: by a first space, or by a placeholder.
            data = (piece.encode() + decoder.getstate()[0]).removeprefix(held_before)
            data = raw if _REPLACEMENT in piece else data
            yield Token(piece, data, max(log_prob, _LEAST_LOG_PROB)), raw

    def _alternative(self, text: str, log_prob: float, chosen: Token, raw: bytes) -> Token:
        data = self._unescaped.get(text) or text.encode()
        is_same = data in (raw, raw.removeprefix(b" "), chosen.data)
        if is_same and math.isclose(log_prob, chosen.log_prob, abs_tol=1e-3):
            return chosen
        return Token(text, data, max(log_prob, _LEAST_LOG_PROB))


def _escaped(data: bytes) -> str:
    """Spells a token as `Result.top_log_probs` does."""
    return data.decode(errors="backslashreplace")


def for_chat(steps: Sequence[Step]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.log_prob, "bytes": list(token.data)}

    content = [entry(token) | {"top_logprobs": list(map(entry, top))} for token, top in steps]
    return {"content": content, "refusal": None}


def for_completions(steps: Sequence[Step]) -> dict[str, Any]:
    texts = [token.text for token, _ in steps]
    return {
        "tokens": texts,
        "token_logprobs": [token.log_prob for token, _ in steps],
        "top_logprobs": [_by_text(token, top) for token, top in steps],
        "text_offset": list(itertools.accumulate(map(len, texts), initial=0))[:-1],
    }


def _by_text(chosen: Token, top: Sequence[Token]) -> dict[str, float]:
    """The chosen token is always there. Of other tokens with one text, the likeliest is."""
    found: dict[str, float] = {}
    for each in top:
        found.setdefault(each.text, each.log_prob)
    return found | {chosen.text: chosen.log_prob}
