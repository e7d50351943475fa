"""A vocabulary that is small enough for brute force, and spells each word in many ways."""

import re

from t5x_lite.vocabulary import Vocabulary
from tests import tiny

PIECES = ["", "", "<unk>", " a", " b", "a", "b", ".", " ab", "ba", "b.a", "ä", "،"]
CONFIG = tiny.make_config(len(PIECES), num_decoder_layers=1)


class Letters(Vocabulary):
    adds_leading_space = True
    vocab_size = len(PIECES)
    token_bytes = tuple(piece.encode() for piece in PIECES)
    special_ids = frozenset([0, 1, 2])

    def _encode(self, text):
        longest_first = "|".join(map(re.escape, sorted(PIECES[3:], key=len, reverse=True)))
        found = re.findall(f"{longest_first}|.", f" {text}" if text else "")
        return [PIECES.index(piece) if piece in PIECES else 2 for piece in found]

    def _content(self):
        return "letters"


def occurrences(term, text):
    return len(re.findall(rf"(?<!\w)(?={re.escape(term)}(?!\w))", text))
