"""Keeps a JSON object from having a key twice, which no grammar can express."""

from __future__ import annotations

import copy
import functools
import json
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Cursor, Start, Stretch
from t5x_lite.constraints.runtime.matcher import pack_mask, unpack_mask
from t5x_lite.constraints.spelling import Spelling, spelling_of

_ESCAPES = re.compile(rb"(?:\\u[0-9a-fA-F]{4}|\\[^u])+|(\\.*)", re.DOTALL)
_MARKS = re.compile(rb'[",\\]')


class _Position(NamedTuple):
    """The state of a JSON text's keys: those of each open object, and the one being written."""

    skipped: int = 0  # Bytes of the prompt that are still to be spelled again.
    containers: tuple[frozenset[bytes] | None, ...] = ()  # An object's keys; None for an array.
    key: bytes | None = None  # All since the `{` or `,` before a key that is not yet closed.
    in_string: bool = False
    escaped: bool = False

    def after(self, text: bytes) -> _Position | None:
        """Returns the state after `text`, or None if it completes a key that its object has."""
        skipped, containers, key, in_string, escaped = self
        for character in text[skipped:].decode("latin-1"):
            used = containers[-1] if containers else None
            closes = in_string and not escaped and character == '"'
            if closes and key is not None and used is not None:
                if (name := _name(key)) in used:
                    return None
                containers, key = (*containers[:-1], used | {name}), None
            elif key is not None:
                key += character.encode("latin-1")
            if in_string:
                in_string, escaped = not closes, not escaped and character == "\\"
            elif character == '"':
                in_string = True
            elif character in "{[":
                is_object = character == "{"
                containers += (frozenset() if is_object else None,)
                key = b"" if is_object else None
            elif character in "}]":
                containers, key = containers[:-1], None
            elif character == "," and used is not None:
                key = b""
        return _Position(max(skipped - len(text), 0), containers, key, in_string, escaped)

    def rivals(self) -> list[bytes]:
        """Returns the remainder of each used key that the current key could still become."""
        if self.key is None:
            return []
        begun = _name(self.key)
        return [used[len(begun) :] for used in self.containers[-1] or () if used.startswith(begun)]


def _name(key: bytes) -> bytes:
    """Decodes the key so far, without an unfinished escape at its end."""

    def unescaped(found: re.Match[bytes]) -> bytes:
        try:
            return b"" if found[1] else json.loads(b'"%s"' % found[0]).encode(errors="replace")
        except ValueError:  # The grammar refuses it.
            return b""

    return _ESCAPES.sub(unescaped, key.partition(b'"')[2])


@functools.lru_cache(maxsize=8)
def _marked_tokens(spelling: Spelling) -> frozenset[int]:
    return frozenset(token for token, text in enumerate(spelling.texts) if _MARKS.search(text))


@functools.lru_cache(maxsize=8)
def _probes(spelling: Spelling) -> list[int]:
    """Returns tokens that usually lead to a new key. Checking a few is cheaper than a mask."""
    characters = '"' + string.digits + string.ascii_letters
    return [token for c in characters for token, _ in spelling.prefixes_of(c.encode())]


class UniqueKeysCursor(Cursor):
    """Narrows a JSON cursor to the tokens after which a key that is new can still be written."""

    def __init__(self, inner: Cursor, start: Start) -> None:
        typed = start.prompt.encode() if start.constrain_prompt else b""
        position = _Position().after(typed)
        if position is None:
            raise ConstraintError(
                "The prompt has the same key twice in one object. Correct the prompt, or turn off "
                f"{named('constrain_prompt')}."
            )
        self._position = position._replace(skipped=len(start.pending.encode()))
        self.start, self._inner, self._spelling = start, inner, spelling_of(start.vocabulary)

    def allows(self, token: int) -> bool:
        return self._inner.allows(token) and self._leaves_a_way(token)

    def mask(self) -> np.ndarray:
        allowed, position = self._inner.mask(), self._position
        suspects = set(_marked_tokens(self._spelling))
        if rivals := position.rivals():
            suspects.update(t for rest in rivals for t, _ in self._spelling.prefixes_of(rest))
        in_plain_key = position.in_string and b"\\" not in (position.key or b"")[-5:]
        if rivals and (position.skipped or not in_plain_key):
            suspects.update(unpack_mask(allowed).tolist())
        doubtful = unpack_mask(allowed & pack_mask(list(suspects), len(allowed))).tolist()
        barred = [token for token in doubtful if not self._leaves_a_way(token)]
        return allowed & ~pack_mask(barred, len(allowed))

    def advance(self, token: int) -> None:
        self._inner.advance(token)
        self._position = self._position.after(self._spelling.texts[token]) or self._position
        self.forced_close = self._inner.forced_close

    def copy(self) -> UniqueKeysCursor:
        twin = copy.copy(self)
        twin._inner = self._inner.copy()
        return twin

    def stretches(self) -> list[Stretch] | None:
        return self._inner.stretches()

    def _leaves_a_way(self, first: int) -> bool:
        """Searches depth first for tokens that the inner cursor allows, up to a key with no rival.

        The inner cursor knows the schema and the token limit, so it can finish from there.
        """
        path = [(self._inner, self._position, iter([first]))]
        fewest_tokens: dict[_Position, int] = {}
        while path:
            cursor, position, tokens = path[-1]
            if (token := next(tokens, None)) is None:
                path.pop()
                continue
            after = position.after(self._spelling.texts[token])
            if after is None or (after in fewest_tokens and fewest_tokens[after] <= len(path)):
                continue
            if not after.rivals():
                return True
            fewest_tokens[after], fork = len(path), cursor.copy()
            fork.advance(token)
            path.append((fork, after, self._allowed(fork)))
        return False

    def _allowed(self, cursor: Cursor) -> Iterator[int]:
        yield from filter(cursor.allows, _probes(self._spelling))
        yield from unpack_mask(cursor.mask()).tolist()
