"""Compiles a small regex to an automaton over tokens, which runs on the device.

The grammar's own cursor says which tokens each place allows. The regex is followed here too, only
to tell when two texts have reached the same place.
"""

import codecs
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from t5x_lite.constraints.base import Automaton, Cursor, Start
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.runtime.matcher import unpack_mask
from t5x_lite.constraints.spelling import LeadIn, spelling_of

MAX_NODES, MAX_EDGES = 128, 16_384
MAX_BEAMS = 8
"""The device compares all their candidates in pairs, which grows with the fourth power."""
_MAX_WAYS = 256
_HASH_BASE = 0x9E3779B1

Way = tuple[Any, ...]
"""What is left to match, in order: expressions, strings, and repeats as (body, least, most)."""
Place = tuple[frozenset[Way], bytes]
"""The ways to go on, and the bytes of a character that is not yet whole."""


class _OverBudget(Exception):
    pass


def small_automaton(root: ex.Node, cursor: Cursor, lead_in: LeadIn) -> Automaton | None:
    """Builds the automaton from a fresh `cursor`, or returns None if it would be too large."""
    try:
        return _explored(root, cursor, lead_in)
    except (_OverBudget, RecursionError):
        return None


def _explored(root: ex.Node, first: Cursor, lead_in: LeadIn) -> Automaton:
    vocabulary = first.start.vocabulary
    texts, after_character = spelling_of(vocabulary).texts, functools.cache(_after_character)
    places: list[tuple[Cursor, Place]] = [(first, (frozenset([(root,)]), b""))]
    numbers: dict[Place, int] = {}
    first_edge, edges = [0], list[tuple[int, ...]]()
    for cursor, (ways, begun) in places:
        tokens = unpack_mask(cursor.mask()).tolist()
        if len(edges) + len(tokens) > MAX_EDGES or len(places) > MAX_NODES:
            raise _OverBudget
        for token in tokens:
            data = b"" if token == vocabulary.eos_id else texts[token]
            change = _text_change(data, first.start if cursor is first else None)
            if token == vocabulary.eos_id:
                edges.append((token, 0, *change))
                continue
            if cursor is first and lead_in.may_skip_space:
                data = data.removeprefix(b" ")
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            after = functools.reduce(after_character, decoder.decode(begun + data), ways)
            if (place := (after, decoder.getstate()[0])) not in numbers:
                numbers[place] = len(places)
                places.append((moved := cursor.copy(), place))
                moved.advance(token)
            edges.append((token, numbers[place], *change))
        first_edge.append(len(edges))
    table = np.array(edges, np.uint32).reshape(-1, 4)
    edge_token, edge_target = table[:, :2].astype(np.int32).T
    return Automaton(np.array(first_edge, np.int32), edge_token, edge_target, table[:, 2:])


def _text_change(data: bytes, start: Start | None) -> tuple[int, int]:
    """Returns the multiplier and addend by which a token updates the hash of a text.

    The hash is the number whose digits are a 1 and then the text's bytes, in 32 bits.

    `start` is given for a first token, before which the id is 0.
    """
    data = data.removeprefix(b" ") if start and start.drops_space else data
    term = functools.reduce(lambda n, byte: (n * _HASH_BASE + byte) % 2**32, data, int(bool(start)))
    return pow(_HASH_BASE, len(data), 2**32), term


def _after_character(ways: frozenset[Way], character: str) -> frozenset[Way]:
    seen: set[Way] = set()
    return frozenset(after for way in ways for after in _reading(way, character, seen))


def _reading(way: Way, character: str, seen: set[Way]) -> Iterator[Way]:
    if not way or way in seen:
        return
    seen.add(way)
    if len(seen) > _MAX_WAYS:
        raise _OverBudget
    head, rest = way[0], way[1:]
    unfolded: list[Way] = []
    match head:
        case ex.Characters(ranges=ranges):
            yield from [rest] * ex.contains(ranges, ord(character))
        case ex.Text(text=text) | (str() as text):
            if not text:
                unfolded = [rest]
            elif text[0] == character:
                yield (text[1:], *rest) if text[1:] else rest
        case ex.Choice(members=members):
            unfolded = [(member, *rest) for member in members]
        case ex.Repeat(body=body, low=least, high=most) | (body, least, most):
            again = (body, max(least - 1, 0), None if most is None else most - 1)
            unfolded = [rest] * (least == 0) + [(body, again, *rest)] * (most != 0)
        case _:
            unfolded = [(*head.children, *rest)]
    for each in unfolded:
        yield from _reading(each, character, seen)
