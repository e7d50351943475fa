"""Drives a constraint as a search would, with no model."""

import copy
import functools

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.constraints.base import FREE, Automaton, Cursor, Start
from t5x_lite.constraints.runtime.matcher import pack_mask, unpack_mask
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary

EOS = 1
BYTES = ByteVocabulary()


@functools.cache
def t5(vocab_size=32128):
    model = hf_hub_download("google/flan-t5-small", "spiece.model")
    return SentencePieceVocabulary(model, extra_ids=100).with_spare_characters(vocab_size)


class Bpe(Vocabulary):
    """A small byte-level BPE, whose EOS is id 0 and whose tokens may end inside a character."""

    special_tokens, special_ids = SpecialTokens(start=1, end=0, padding=1), frozenset({0, 1, 2})

    def __init__(self, text):
        self._text, self._model = text, tokenizers.ByteLevelBPETokenizer()
        self._model.train_from_iterator(
            [text], 360, 1, show_progress=False, special_tokens=["</s>", "<pad>", "<unk>"]
        )
        shown = [b for b in range(33, 256) if not 127 <= b <= 160 and b != 173]
        hidden = [b for b in range(256) if b not in shown]
        byte_of = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
        self.vocab_size = self._model.get_vocab_size()
        pieces = map(self._model.id_to_token, range(2, self.vocab_size))
        self._bytes = (b"", b"", *(bytes(map(byte_of.get, piece)) for piece in pieces))

    @property
    def token_bytes(self):
        return self._bytes

    def _encode(self, text):
        return self._model.encode(text).ids

    def _content(self):
        return self._text


@functools.cache
def bpe():
    return Bpe(
        'Employee: the head of headquarters in the other quarter is heading there, {"name": "red", '
        '"age": 12}. SELECT name FROM people\n\n\n  green  bread '
        "東京 京東京 杭州 林 京都 größer größte"
    )


def make_start(prompt="", *, vocabulary=None, through=False, pending="", limit=10_000):
    vocabulary = vocabulary or t5()
    vocab_size = 32128 if vocabulary is t5() else vocabulary.vocab_size
    return Start(vocabulary, vocab_size, prompt, through, limit, pending)


def completion(start, tokens):
    text = b"".join(start.vocabulary.token_bytes[token] for token in tokens).decode()
    assert text.startswith(start.pending) or (start.pending, text) == (" ", "")
    return text.removeprefix(" ") if start.drops_space else text.removeprefix(start.pending)


class AutomatonCursor(Cursor):
    def __init__(self, automaton):
        self.automaton, self.node = automaton, 0

    def edges(self):
        span = slice(*self.automaton.first_edge[self.node : self.node + 2])
        return dict(
            zip(self.automaton.edge_token[span], self.automaton.edge_target[span], strict=True)
        )

    def allows(self, token):
        return self.node == FREE or token in self.edges()

    def mask(self):
        return pack_mask(list(self.edges()), 1004)

    def advance(self, token):
        self.node = FREE if self.node == FREE else self.edges()[token]

    def copy(self):
        return copy.copy(self)


def cursor_of(constraint, start):
    guide = constraint.start(start)
    return AutomatonCursor(guide) if isinstance(guide, Automaton) else guide


def all_spellings(constraint, start):
    """Each token sequence that reaches EOS. The language must be small, and have no dead end."""
    found, paths = [], [(cursor_of(constraint, start), [])]
    while paths:
        cursor, tokens = paths.pop()
        allowed = unpack_mask(cursor.mask()).tolist()
        assert allowed, f"A dead end after {tokens}"
        for token in allowed:
            if token == start.vocabulary.eos_id:
                found.append(tokens)
            else:
                fork = cursor.copy()
                fork.advance(token)
                paths.append((fork, [*tokens, token]))
    return found


def all_completions(constraint, start):
    return [completion(start, tokens) for tokens in all_spellings(constraint, start)]


def follows(cursor, tokens, eos_id=EOS):
    cursor = cursor.copy()
    for token in [*tokens, eos_id]:
        if not cursor.allows(token):
            return False
        cursor.advance(token)
    return True


def accepts(constraint, text, vocabulary=BYTES):
    cursor = cursor_of(constraint, make_start(vocabulary=vocabulary))
    return follows(cursor, vocabulary.encode(text), vocabulary.eos_id)


def walk(constraint, start, pick):
    """The text and cursor after `pick` has chosen each token; None if EOS never came."""
    cursor, tokens = cursor_of(constraint, start), []
    for _ in range(start.max_new_tokens):
        allowed = unpack_mask(cursor.mask())
        if not len(allowed):
            break
        token = int(pick(allowed))
        assert cursor.allows(token)
        cursor.advance(token)
        if token == start.vocabulary.eos_id:
            return completion(start, tokens), cursor
        tokens.append(token)
    return None, cursor


def assert_mask_agrees(cursor, vocab_size):
    asked = [token for token in range(vocab_size) if cursor.allows(token)]
    mask = cursor.mask()
    assert mask.dtype == np.uint32
    assert mask.shape == (-(-vocab_size // 32),)
    assert unpack_mask(mask).tolist() == asked


def random_json(constraint, rng, count, limit=120):
    """Random bytes that lean towards JSON's punctuation, so that values end."""
    punctuation = BYTES.encode('"{}[],:')

    def pick(allowed):
        marks = np.intersect1d(allowed, punctuation)
        return rng.choice(marks if len(marks) and rng.random() < 0.4 else allowed)

    start = make_start(vocabulary=BYTES, limit=limit)
    return [walk(constraint, start, pick)[0] for _ in range(count)]
