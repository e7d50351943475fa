"""Grammars that refer to tokens, as GBNF's `<extra_id_0>`, `<[7,10-12]>` and `!<[7]>` do.

llguidance has token references, but keeps only one reading of a token that fits two, and so changes
the language: `<[100]> "x" | "a" "y"` refuses "ay" if "a" is token 100. Here the tokens' edges and
ids are made part of the text instead. The matcher reads each token as

    an opening mark, a character for each of its bytes, a mark that is its id

and the grammar is rewritten so that its text skips the marks, and a reference spans them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.base import Start, Stretch
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.scanner import Scanner
from t5x_lite.constraints.runtime.matcher import GrammarCursor, pack_mask
from t5x_lite.constraints.spelling import LeadIn
from t5x_lite.vocabulary import Vocabulary

MAX_RANGES = 2_000

# The code points below these are the bytes. A special token has `_NOT_TEXT` in place of its own.
_NOT_TEXT = 0x100
_OPENING = 0x101
_FIRST_ID = 0x10000

ANY_ID: ex.Ranges = ((_FIRST_ID, ex.LAST_CODE_POINT),)
_MARKS = ex.Repeat(ex.Characters(((_OPENING, _OPENING), *ANY_ID)))
_UP_TO_ID = ex.Sequence(
    ex.optional(ex.Characters(ANY_ID)),  # The previous token's id mark, if it was read as text.
    ex.Text(chr(_OPENING)),
    ex.Repeat(ex.Characters(((0, _NOT_TEXT),))),
)


def with_marks(
    root: ex.Node, live: set[ex.Node], ids_of: Callable[[ex.Reference], ex.Ranges]
) -> ex.Node:
    """Rewrites a grammar to read marked tokens. `ids_of` gives the ids of a reference."""
    sets = {node.ranges for node in live if isinstance(node, ex.Characters)}
    if (count := sum(map(len, sets))) > MAX_RANGES:
        raise ConstraintError(
            f"The grammar has {count:,} ranges of characters; beside token references the limit "
            f"is {MAX_RANGES:,}. Simplify its character classes."
        )

    @functools.cache
    def byte_in(low: int, high: int) -> ex.Node:
        return ex.Sequence(_MARKS, ex.Characters(((low, high),)))

    @functools.cache
    def character_in(ranges: ex.Ranges) -> ex.Node:
        forms = (form for low, high in ranges for form in _utf8_ranges(low, high))
        return ex.Choice(*(ex.Sequence(*itertools.starmap(byte_in, form)) for form in forms))

    def marked(leaf: ex.Node) -> ex.Node:
        if leaf not in live:
            return ex.NOTHING
        if isinstance(leaf, ex.Reference):
            return ex.Sequence(_UP_TO_ID, ex.Characters(ids_of(leaf)))
        if isinstance(leaf, ex.Text):
            return ex.Sequence(*(byte_in(byte, byte) for byte in leaf.text.encode()))
        assert isinstance(leaf, ex.Characters)
        return character_in(leaf.ranges)

    return ex.Sequence(ex.with_leaves(root, marked), _MARKS)


def _utf8_ranges(low: int, high: int) -> Iterator[list[tuple[int, int]]]:
    """Cuts a range of code points into parts in which each byte has a range of its own."""
    cuts = [0x80, 0x800, 0x10000]
    for bits in (6, 12, 18) if low >= 0x80 else ():
        if low >> bits != high >> bits:
            cuts += [-(-low >> bits) << bits, (high + 1) >> bits << bits]
    cut = next((cut for cut in cuts if low < cut <= high), None)
    if cut is None:
        yield list(zip(chr(low).encode(), chr(high).encode(), strict=True))
    else:
        yield from _utf8_ranges(low, cut - 1)
        yield from _utf8_ranges(cut, high)


def resolver(
    scanner: Scanner, vocabulary: Vocabulary, vocab_size: int
) -> Callable[[ex.Reference], ex.Ranges]:
    """Makes `ids_of` for a vocabulary. `scanner` has the grammar's text, to locate errors."""
    texts = vocabulary.token_bytes[:vocab_size]
    named = {text: token for token, text in enumerate(texts)}

    def spans_of(reference: ex.Reference) -> tuple[tuple[int, int], ...]:
        if not isinstance(reference.token, str):
            return reference.token
        name = reference.token.encode()
        found = named.get(name, named.get(b" " + name))
        if found is None and len(tokens := vocabulary.encode(reference.token)) == 1:
            found = tokens[0]  # EOS and padding have names, but no text.
        return () if found is None else ((found, found),)

    def ids_of(reference: ex.Reference) -> ex.Ranges:
        spans = spans_of(reference)
        marks = ex.merged((_FIRST_ID + low, _FIRST_ID + high) for low, high in spans)
        if not spans:
            problem = f"{reference.token} is not one token of this model; put text in quotes"
        elif (last := max(high for _, high in spans)) >= len(texts):
            problem = f"there is no token {last}; this vocabulary's run up to {len(texts) - 1}"
        elif reference.negated:
            return ex.intersection(ANY_ID, ex.complement(marks))
        elif any(any(texts[low : high + 1]) for low, high in spans):
            return marks
        else:
            problem = (
                f"token {last} is EOS or padding, which a grammar cannot write; leave it out, as "
                "EOS follows every complete match"
            )
        raise scanner.error(problem, reference.position)

    return ids_of


class ReferenceCursor(GrammarCursor):
    """Follows a grammar that was made by `with_marks`.

    Under `constrain_prompt` the grammar sees the tokens that the decoder does: those of the prompt
    up to its pending tail, and then each new one whole.
    """

    sees_tokens = True
    # Text needs no marks, and only a reference takes the start of a special token.
    _symbols = (
        *(chr(byte).encode() for byte in range(256)),
        b"",
        f"{_OPENING:c}{_NOT_TEXT:c}".encode(),
    )

    def __init__(self, lark: str, start: Start, subject: str) -> None:
        ends_in_space = start.constrain_prompt and start.prompt.endswith(" ")
        if ends_in_space and start.vocabulary.drops_space_after(start.prompt):
            # The prompt's tokens lack that space. It is the next one's, which may be a sentinel.
            start = dataclasses.replace(start, pending=" ")
        super().__init__(lark, start, subject)
        if self._respells_space and not self.mask().any():
            raise self._refusal(f"' ' at position {len(start.prompt) - 1}")

    def stretches(self) -> list[Stretch] | None:
        return None if self.lead_in.pending else super().stretches()

    def _may_end(self) -> bool:
        return not self._respells_space and super()._may_end()

    @staticmethod
    def _reading(vocabulary: Vocabulary, token: int, text: bytes) -> bytes:
        inside = chr(_NOT_TEXT) if token in vocabulary.special_ids else text.decode("latin-1")
        return f"{_OPENING:c}{inside}{_FIRST_ID + token:c}".encode()

    @property
    def _respells_space(self) -> bool:
        return self.start.constrain_prompt and self.lead_in.pending == b" "

    def _match_prompt(self) -> bytes:
        prompt, pending = self.start.prompt, self.start.pending
        tokens, readings = self._tokenised(prompt)
        matched = self._matcher.validate_tokens(self._tokens(b"".join(readings))) if tokens else 0
        for index, end in enumerate(itertools.accumulate(map(len, readings))):
            if end > matched:
                text = self.start.vocabulary.token_bytes[tokens[index]].decode(errors="replace")
                raise self._refusal(f"{text!r} as token {index}")
        typed = b"".join(self._tokenised(prompt[: max(len(prompt) - len(pending), 0)])[1])
        self._matcher.consume_tokens(self._tokens(typed))
        return typed

    def _tokenised(self, prompt: str) -> tuple[list[int], list[bytes]]:
        vocabulary = self.start.vocabulary
        tokens = [token for token in vocabulary.encode(prompt) if self.texts[token]]
        readings = [self.texts[token] for token in tokens]
        if tokens:
            readings[0] = self._reading(vocabulary, tokens[0], vocabulary.first_bytes(tokens[0]))
        return tokens, readings

    def _read(self, token: int) -> tuple[LeadIn, bytes] | None:
        start, pending = self.start, self.lead_in.pending
        text = start.vocabulary.token_bytes[token]
        read = self.lead_in.read(text)
        if read is None or (len(text) <= len(pending) and not start.constrain_prompt):
            return read
        lead_in, rest = read
        if pending and start.constrain_prompt:
            # If the whole prompt is pending, so is a space before it that is not part of it.
            rest = text[max(len(pending) - len(start.prompt.encode()), 0) :]
        return lead_in, self._reading(start.vocabulary, token, rest)

    def _lead_in_mask(self) -> np.ndarray:
        if self._respells_space:
            return self._tokens.mask(self._matcher.deep_copy()) & self._spaced_tokens().readable
        special = [token for token in self.start.vocabulary.special_ids if self.allows(token)]
        return super()._lead_in_mask() | pack_mask(special, self._tokens.num_words)
