"""Beams under a grammar keep the best spelling of each text, against every spelling's score."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_lite import decoding
from t5x_lite.constraints import Gbnf, Regex
from t5x_lite.vocabulary import Vocabulary
from tests.constraints.walking import all_spellings, make_start
from tests.masking import masking_first

DIGITS = [str(n).encode() for n in range(6)]
PIECES = (b"", b"", b"<unk>", b" ", b"a", b"aa", *DIGITS, *(b" " + digit for digit in DIGITS))
WIDTH, BEAMS = 8, 7  # A beam for each digit, and one for the lone space.


class Digits(Vocabulary):
    """A digit is three spellings of one text: `1`, ` 1`, and a space and then `1`."""

    adds_leading_space = True
    vocab_size, token_bytes, special_ids = len(PIECES), PIECES, frozenset({0, 1, 2})

    def _encode(self, text):
        return [PIECES.index(c.encode()) if c.encode() in PIECES else 2 for c in " " + text]

    def _content(self):
        return PIECES


@functools.partial(jax.jit, static_argnums=0)
def search(constraint, table):
    """The logits after a token are its row of `table`."""
    return decoding.beam_search(
        jnp.zeros((1, WIDTH), jnp.int32),
        {},
        lambda state: (table[state.cur_token[:, 0]], {}),
        1,
        num_decodes=BEAMS,
        alpha=0.0,
        constraint=constraint,
        vocabulary=Digits(),
    )


def random_table(seed):
    """What follows a digit does not depend on its spelling, so the best start is the best whole."""
    logits = 3 * np.random.default_rng(seed).normal(size=(len(PIECES), len(PIECES)))
    logits[-len(DIGITS) :] = logits[-2 * len(DIGITS) : -len(DIGITS)]
    return np.asarray(jax.nn.log_softmax(logits.astype("float32")))


def results(constraint, table):
    tokens, scores = search(constraint, table)
    rows = zip(tokens[0].tolist(), scores[0].tolist(), strict=True)
    return sorted((Digits().decode(row), score) for row, score in rows if score > -1e6)


@pytest.mark.parametrize(
    "regex", [Regex("[0-5]"), Regex("[0-5]aaa"), Gbnf('root ::= [0-5] "aaa"')], ids=str
)
def test_enough_beams_find_the_best_spelling_of_each_text_once(regex):
    spellings = all_spellings(regex, make_start(vocabulary=Digits()))
    assert len(spellings) == 3 * len(DIGITS)
    for table in map(random_table, range(40)):
        best = {}
        for tokens in spellings:
            text, score = Digits().decode(tokens), table[[0, *tokens], [*tokens, 1]].sum()
            best[text] = max(best.get(text, -np.inf), score)
        expected = [(text, pytest.approx(best[text], abs=1e-3)) for text in sorted(best)]
        assert results(regex, table) == expected


def test_the_host_and_the_device_drop_spellings_as_if_by_masking_first():
    on_device, on_host = Regex("[0-5]a{0,4}( [0-5])?"), Gbnf('root ::= [0-5] "a"{0,4} (" " [0-5])?')
    for table in map(random_table, range(100)):
        found = results(on_host, table)
        assert len({text for text, _ in found}) == BEAMS
        assert results(on_device, table) == found
        with masking_first():
            assert results(on_host, table) == found
