"""A cursor over an llguidance matcher. The only module that imports llguidance."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Cursor, Start, Stretch
from t5x_lite.constraints.runtime.lookahead import END, Lookahead
from t5x_lite.constraints.spelling import LeadIn, spelling_of
from t5x_lite.vocabulary import ByteVocabulary, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger(__name__)

# Forced bytes assume a canonical tokenisation, which SentencePiece does not give. The option
# goes last, so that errors give the lines of the user's text.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


def pack_mask(tokens: Any, num_words: int) -> np.ndarray:
    """Packs token ids into a bit mask of `num_words` uint32 words."""
    bits = np.zeros(num_words * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def unpack_mask(mask: np.ndarray) -> np.ndarray:
    """Returns the token ids of a bit mask, in order."""
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool))


class _TokenTable:
    """A table of token texts for llguidance, in which an empty text is a token never allowed.

    After the model's ids comes an id for each byte, by which any text can be fed to a matcher.
    """

    bos_token_id = None

    def __init__(self, texts: list[bytes], eos_id: int, vocab_size: int) -> None:
        import llguidance

        self.num_words = -(-vocab_size // 32)
        self._first_byte = self.num_words * 32
        self.texts = texts[:vocab_size]
        self.texts += [b""] * (self._first_byte - len(self.texts))
        self.readable = pack_mask([n for n, t in enumerate(self.texts) if t], self.num_words)
        self.eos_token_id = eos_id
        self.special_token_ids = [n for n, text in enumerate(self.texts) if not text]
        self.tokens = [text or b"<special %d>" % n for n, text in enumerate(self.texts)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))
        self._limits = llguidance.LLParserLimits(
            max_items_in_row=50_000,
            # Lexemes of one character make a parser row for each node of the token trie.
            step_max_items=20_000_000,
            step_lexer_fuel=5_000_000,
            precompute_large_lexemes=False,
            verbose_errors=False,
        )

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]

    def matcher(self, lark: str) -> LLMatcher:
        """Compiles a new matcher. A copy would share its lexer's states, and so its limits."""
        import llguidance

        grammar = llguidance.LLMatcher.grammar_from_lark(lark + _NO_FORCING)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)

    def mask(self, matcher: LLMatcher) -> np.ndarray:
        """The readable tokens that may come next. A negated set alone would let others in."""
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32, self.num_words)
        if matcher.is_error():
            if "NoExtension" not in matcher.get_error():
                logger.warning(
                    "llguidance gave up on a constraint, so it ends in a dead end: %s",
                    matcher.get_error(),
                )
            return np.zeros_like(words)
        return words & self.readable


_Reading = Callable[[Vocabulary, int, bytes], bytes]


@functools.lru_cache(maxsize=8)
def _tokens(reading: _Reading, vocabulary: Vocabulary, vocab_size: int) -> _TokenTable:
    pieces = enumerate(vocabulary.token_bytes)
    texts = [reading(vocabulary, token, text) if text else b"" for token, text in pieces]
    return _TokenTable(texts, vocabulary.eos_id, vocab_size)


@functools.lru_cache(maxsize=8)
def _tokens_after_space(reading: _Reading, vocabulary: Vocabulary, vocab_size: int) -> _TokenTable:
    """Returns a table of only the tokens that start with a space, with that space removed."""
    pieces = enumerate(vocabulary.token_bytes)
    texts = [reading(vocabulary, n, text[1:]) if text[:1] == b" " else b"" for n, text in pieces]
    return _TokenTable(texts, vocabulary.eos_id, vocab_size)


@functools.lru_cache(maxsize=2)
def _byte_tokens(readings: tuple[bytes, ...]) -> _TokenTable:
    return _TokenTable(list(readings), END, len(readings))


@functools.lru_cache(maxsize=16)
def _shared_matcher(tokens: _TokenTable, lark: str) -> LLMatcher:
    return tokens.matcher(lark)


def _byte_matcher(tokens: _TokenTable, lark: str) -> LLMatcher:
    """Copies a shared byte-level matcher, or makes a new one if that has reached a limit."""
    matcher = _shared_matcher(tokens, lark).deep_copy()
    matcher.compute_bitmask()
    return tokens.matcher(lark) if matcher.is_error() else matcher


@functools.lru_cache(maxsize=256)
def _mask_after_space(tokens: _TokenTable, lark: str, typed: bytes) -> np.ndarray:
    matcher = tokens.matcher(lark)
    matcher.consume_tokens(tokens(typed))
    return tokens.mask(matcher)


def check_lark(lark: str, subject: str) -> None:
    """Raises ConstraintError if llguidance cannot compile the grammar."""
    vocabulary = ByteVocabulary()
    _compile(_tokens(GrammarCursor._reading, vocabulary, vocabulary.vocab_size), lark, subject)


def _compile(tokens: _TokenTable, lark: str, subject: str) -> LLMatcher:
    matcher = tokens.matcher(lark)
    if matcher.is_error():
        raise ConstraintError(f"{subject} cannot be compiled: {matcher.get_error()[:600].rstrip()}")
    return matcher


class GrammarCursor(Cursor):
    """Follows a grammar in Lark's notation.

    Attributes:
        texts: What the matcher reads for each id; empty for one that is never allowed.
        lead_in: What is still to be spelled before the grammar sees anything.
        typed: What the matcher has read of the prompt.
    """

    # What the matcher reads for each of a `Lookahead`'s symbols.
    _symbols = (*(bytes([byte]) for byte in range(256)), b"", b"")

    def __init__(self, lark: str, start: Start, subject: str) -> None:
        self._lark, self.start, self._subject = lark, start, subject
        self._tokens = _tokens(self._reading, start.vocabulary, start.vocab_size)
        self._matcher = _compile(self._tokens, lark, subject)
        self.texts, self.eos_id = self._tokens.texts, start.vocabulary.eos_id
        self.typed = self._match_prompt() if start.constrain_prompt and start.prompt else b""
        spelling_of(start.vocabulary).require(start.pending, "Healing the prompt")
        follows_word = bool(start.prompt[-1:].strip()) and not start.constrain_prompt
        skips_space = start.drops_space or (follows_word and not self._accepts(b" "))
        self.lead_in = LeadIn(start.pending.encode(), skips_space)
        self._lookahead = None
        if (spelling := spelling_of(start.vocabulary)).longest > 1:  # Else a text has one spelling.
            symbols = _byte_tokens(self._symbols)
            self._lookahead = Lookahead(_byte_matcher(symbols, lark), symbols, spelling)
            self._lookahead.advance(self.typed)

    def allows(self, token: int) -> bool:
        if token == self.eos_id:
            return self._may_end()
        if not (0 <= token < len(self.texts) and self.texts[token]):
            return False
        if not self.lead_in:
            return self._matcher.validate_tokens([token]) == 1
        read = self._read(token)
        return read is not None and self._accepts(read[1])

    def mask(self) -> np.ndarray:
        # Asked first: a mask with nothing in it puts the matcher in its error state.
        may_end = self._may_end()
        mask = self._lead_in_mask() if self.lead_in else self._tokens.mask(self._matcher)
        if may_end:
            mask[self.eos_id // 32] |= 1 << self.eos_id % 32
        return mask

    def advance(self, token: int) -> None:
        if token == self.eos_id:
            return
        if not self.lead_in:
            read = self.texts[token]
            self._matcher.consume_token(token)
        else:
            # After a token that was not allowed, 0xff leaves the matcher at a dead end.
            self.lead_in, read = self._read(token) or (LeadIn(), b"\xff")
            if read:
                self._matcher.consume_tokens(self._tokens(read))
        if self._lookahead:
            self._lookahead.advance(read)

    def copy(self) -> GrammarCursor:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        twin._lookahead = self._lookahead and self._lookahead.copy()
        return twin

    def stretches(self) -> list[Stretch] | None:
        return self._lookahead.stretches(self.lead_in) if self._lookahead else None

    @staticmethod
    def _reading(vocabulary: Vocabulary, token: int, text: bytes) -> bytes:
        """What the matcher reads for `text`, which is the whole or the end of `token`."""
        return b"" if token in vocabulary.special_ids else text

    def _read(self, token: int) -> tuple[LeadIn, bytes] | None:
        """What `token` leaves of the lead-in and gives the matcher, or None if it does not fit."""
        return self.lead_in.read(self.texts[token])

    def _match_prompt(self) -> bytes:
        prompt = self.start.prompt
        typed = prompt.encode()
        matched = self._matcher.try_consume_tokens(self._tokens(typed))
        if matched < len(typed):
            position = len(typed[:matched].decode(errors="ignore"))
            raise self._refusal(f"{prompt[position]!r} at position {position}")
        return typed

    def _refusal(self, what: str) -> ConstraintError:
        return ConstraintError(
            f"{self._subject} does not allow {what} of the prompt. Correct the prompt, or turn "
            f"off {named('constrain_prompt')}."
        )

    def _spaced_tokens(self) -> _TokenTable:
        return _tokens_after_space(self._reading, self.start.vocabulary, self.start.vocab_size)

    def _may_end(self) -> bool:
        return self.lead_in.may_end and self._matcher.is_accepting()

    def _accepts(self, text: bytes) -> bool:
        return not text or self._matcher.validate_tokens(self._tokens(text)) == len(text)

    def _lead_in_mask(self) -> np.ndarray:
        """Computes the mask during the lead-in.

        Most tokens start with a space, and get one mask. The few others are checked one by one.
        """
        spelling, pending = spelling_of(self.start.vocabulary), self.lead_in.pending
        bulk = pending in (b"", b" ")
        singles = [token for token, _ in spelling.prefixes_of(pending or b" ")]
        singles += spelling.starting_with(b"  " if bulk else pending)
        mask = pack_mask([t for t in singles if self.allows(t)], self._tokens.num_words)
        if bulk:
            spaced = self._spaced_tokens()
            asked = pack_mask([t for t in singles if t < len(self.texts)], self._tokens.num_words)
            mask |= _mask_after_space(spaced, self._lark, self.typed) & ~asked
            if not pending:
                mask |= self._tokens.mask(self._matcher.deep_copy()) & ~spaced.readable & ~asked
        return mask
