"""What the device knows of words, and the rule that ends a hypothesis after one."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8

from t5x_lite.constraints.base import FREE
from t5x_lite.constraints.runtime.term_trie import token_bytes_of
from t5x_lite.search.state import SearchState
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS

_JOINERS = tuple(each.encode() for each in "-'’")
_OPENERS = _JOINERS + tuple(each.encode() for each in '([{/"„“‘«»¿¡')


@struct.dataclass
class Words:
    """For each token. EOS breaks a word, and is not silent."""

    data: UInt8[Array, "vocab longest"]
    length: Int[Array, " vocab"]
    breaks: Bool[Array, " vocab"]
    """It starts with something other than a letter."""
    joins: Bool[Array, " vocab"]
    """It starts with a hyphen or an apostrophe."""
    is_silent: Bool[Array, " vocab"]
    is_blank: Bool[Array, " vocab"]
    opens: Bool[Array, " vocab"]
    """It ends with an opening quote or bracket, a hyphen or an apostrophe: a word may follow."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, vocab_size: int) -> "Words":
        texts, data, length = token_bytes_of(vocabulary, vocab_size)
        is_eos = np.arange(vocab_size) == vocabulary.eos_id
        breaks, is_silent = (
            np.where(length > 0, BREAKS[data[:, 0]], is_eos),
            (length == 0) & ~is_eos,
        )
        flags = [(t.startswith(_JOINERS), not t.strip(), t.endswith(_OPENERS)) for t in texts]
        joins, is_blank, opens = np.array(flags).T
        return jax.device_put(cls(data, length, breaks, joins, is_silent, is_blank, opens))  # type: ignore[arg-type]

    def after_one_word(
        self, state: SearchState, logits: Float[Array, "batch lanes vocab"], eos_id: int
    ) -> Float[Array, "batch lanes vocab"]:
        """Gives EOS the probability of all the tokens that would end the first new word."""
        lanes, options = state.lanes, state.options
        ends, is_eos = self.breaks & ~self.joins, jnp.arange(logits.shape[-1]) == eos_id
        in_word = (~self.is_blank[lanes.last_token] & (lanes.node == FREE))[..., None]
        is_first = (state.position == options.prompt_length)[:, None, None]
        ending = jax.nn.logsumexp(logits, axis=-1, keepdims=True, where=ends)
        going_on = jnp.where(is_eos, ending, jnp.where(ends, -jnp.inf, logits))
        # The prompt's own last word is not to be made longer.
        starting = jnp.where(
            is_eos | (in_word & ~ends & ~self.opens[lanes.last_token, None]), -jnp.inf, logits
        )
        ruled = jnp.where(in_word & ~is_first, going_on, starting)
        return jnp.where(options.one_word[:, None, None] & ~self.is_silent, ruled, logits)
