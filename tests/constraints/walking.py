"""Drives a constraint as a search would, with no model."""

import copy
import functools

import numpy as np
from huggingface_hub import hf_hub_download

from t5x_lite.constraints.base import FREE, Automaton, Cursor, Start
from t5x_lite.constraints.runtime.matcher import pack_mask, unpack_mask
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary

EOS = 1
BYTES = ByteVocabulary()


@functools.cache
def t5(vocab_size=32128):
    model = hf_hub_download("google/flan-t5-small", "spiece.model")
    return SentencePieceVocabulary(model, extra_ids=100).with_spare_characters(vocab_size)


def make_start(prompt="", *, vocabulary=None, through=False, pending="", limit=10_000):
    vocabulary = vocabulary or t5()
    vocab_size = 32128 if vocabulary is t5() else vocabulary.vocab_size
    return Start(vocabulary, vocab_size, prompt, through, limit, pending)


def completion(start, tokens):
    text = b"".join(start.vocabulary.token_bytes[token] for token in tokens).decode()
    assert text.startswith(start.pending)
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


def all_completions(constraint, start):
    """One completion for each token sequence that reaches EOS. The language must be small."""
    found, paths = [], [(cursor_of(constraint, start), [])]
    while paths:
        cursor, tokens = paths.pop()
        for token in unpack_mask(cursor.mask()).tolist():
            if token == EOS:
                found.append(completion(start, tokens))
            else:
                fork = cursor.copy()
                fork.advance(token)
                paths.append((fork, [*tokens, token]))
    return found


def follows(cursor, tokens):
    cursor = cursor.copy()
    for token in [*tokens, EOS]:
        if not cursor.allows(token):
            return False
        cursor.advance(token)
    return True


def accepts(constraint, text, vocabulary=BYTES):
    cursor = cursor_of(constraint, make_start(vocabulary=vocabulary))
    return follows(cursor, vocabulary.encode(text))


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
        if token == EOS:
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
