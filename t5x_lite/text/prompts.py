"""A prompt as tokens, and the text that follows it."""

import codecs
import dataclasses
from collections.abc import Sequence

from t5x_lite.constraints.base import Start
from t5x_lite.constraints.runtime.healing import can_heal
from t5x_lite.vocabulary import Vocabulary

# Bounds the re-spelling in scripts that have no spaces.
_MAX_HEALED_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]
    """What the decoder is given."""
    pending: str = ""
    """The end of the text that was held back, for the new tokens to spell in their own way."""
    held_back: int = 0
    """How many tokens that was."""

    def healed(self, vocabulary: Vocabulary) -> "Prompt":
        """Holds back the last word, whose tokens are not those that the whole word would have."""
        if not vocabulary.adds_leading_space or not self.ids:
            return self
        if self.text.endswith(" "):
            return dataclasses.replace(self, pending=" ")
        pieces, word, kept = vocabulary.token_bytes, b"", len(self.ids)
        while kept > max(len(self.ids) - _MAX_HEALED_TOKENS, 0) and not word.startswith(b" "):
            token = self.ids[kept - 1]
            if token >= len(pieces) or token in vocabulary.special_ids:
                break
            word, kept = pieces[token] + word, kept - 1
        pending = word.decode(errors="replace")
        if not (f" {self.text}".endswith(pending) and can_heal(vocabulary, pending)):
            # The tokeniser rewrote the word, so no tokens spell what the user typed.
            return self
        return Prompt(self.text, self.ids[:kept], pending, len(self.ids) - kept)


def spell(start: Start, tokens: Sequence[int], *, final: bool = True) -> list[str]:
    """What each new token adds to the completion.

    Unless `final`, a character whose bytes have not all come is held back, so that the pieces of
    a longer run always start with those of a shorter one.
    """
    table = start.vocabulary.token_bytes
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    to_skip, drops_space = len(start.pending.encode()), start.drops_space
    pieces = []
    for count, token in enumerate(tokens, 1):
        data = table[token] if token < len(table) else b""
        data, to_skip = data[to_skip:], max(to_skip - len(data), 0)
        if data and drops_space:
            data, drops_space = data.removeprefix(b" "), False
        pieces.append(decoder.decode(data, final=final and count == len(tokens)))
    return pieces
