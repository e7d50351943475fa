"""A prompt as tokens."""

import dataclasses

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
