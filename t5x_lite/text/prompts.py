"""A prompt as tokens."""

import dataclasses

from t5x_lite.constraints.runtime.healing import can_heal
from t5x_lite.vocabulary import Vocabulary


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
        pending, held_back = vocabulary.last_word(self.text, self.ids)
        if not (self.ids and pending and can_heal(vocabulary, pending)):
            return self
        kept = self.ids[: len(self.ids) - held_back]
        return dataclasses.replace(self, ids=kept, pending=pending, held_back=held_back)
