"""Ends each hypothesis after its first new word, for `alternatives`."""

import jax
import jax.numpy as jnp

from t5x_lite.search.processors.automaton import TokenAutomaton
from t5x_lite.search.processors.base import Logits, Memory, Order, Step
from t5x_lite.search.processors.words import WordProcessor


class OneWord(WordProcessor):
    order = Order.RULE + 1

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        """Gives EOS the probability of all the tokens that would end the word."""
        words, state, last = self.words, step.state, step.state.lanes.last_token
        ends, is_eos = (
            words.breaks & ~words.joins,
            jnp.arange(logits.shape[-1]) == step.search.eos_id,
        )
        in_word = ~words.is_blank[last, None]
        if healing := step.find(TokenAutomaton):
            in_word &= healing.is_free(step.memory_of(healing))[..., None]
        is_first = (state.position == state.options.prompt_length)[:, None, None]
        ending = jax.nn.logsumexp(logits, axis=-1, keepdims=True, where=ends)
        going_on = jnp.where(is_eos, ending, jnp.where(ends, -jnp.inf, logits))
        # The prompt's own last word is not to be made longer.
        starting = jnp.where(
            is_eos | (in_word & ~ends & ~words.opens[last, None]), -jnp.inf, logits
        )
        return jnp.where(
            words.is_silent, logits, jnp.where(in_word & ~is_first, going_on, starting)
        )
