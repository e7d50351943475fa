"""Writes a small letter where the model wants the unknown id for a capital that it lacks.

With only the ban, the search would have to start another word: t5-small then puts an Austrian in
"Deutschland", or goes on in French. The decoder still reads the unknown id, as it did in
training, so it goes on with the word that it meant. `vocabulary/capitals.py` chooses the capital.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from t5x_lite.search.processors.base import Candidates, LogitsProcessor, Memory, Step
from t5x_lite.search.settings import any_length, leaf
from t5x_lite.search.state import SearchState
from t5x_lite.vocabulary.capitals import STAND_IN_LOG_PROB

# The letter is a guess, so a beam that has found other words for the same thing should win.
_PENALTY = 3.0


class SmallLetters(LogitsProcessor):
    letters: Int[Array, "batch letters"] = leaf("int32", any_length(8), default=-1)
    space: Int[Array, " batch"] = leaf("int32")
    unknown: Int[Array, " batch"] = leaf("int32")

    reads_vocabulary = False

    def watched_ids(self) -> tuple[Array, Array]:
        return self.letters, self.unknown[:, None]

    def decoder_input(self, state: SearchState, tokens: Array) -> Array:
        rows, lanes = jnp.indices(tokens.shape, sparse=True)
        last = jnp.maximum(state.position - 1, 0)[:, None]
        is_stand_in = (tokens[..., None] == self.letters[:, None]).any(axis=-1)
        is_stand_in &= state.history[rows, lanes, last] == self.space[:, None]
        is_stand_in &= state.live.log_probs[rows, lanes, last] < STAND_IN_LOG_PROB
        return jnp.where(is_stand_in, self.unknown[:, None], tokens)

    def review(
        self, step: Step, memory: Memory, candidates: Candidates
    ) -> tuple[Candidates, Memory]:
        """The likeliest letter gets the unknown id's logit, and may displace the last candidate."""
        at, letters = step.search.backend.take, self.letters[:, None]
        logits = jnp.where(
            letters < 0, -jnp.inf, step.bans.apply(at(step.logits, letters), letters)
        )
        own = logits.max(-1, keepdims=True)
        letter = jnp.take_along_axis(letters, logits.argmax(-1, keepdims=True), axis=-1)
        # What the other processors have done to the letter still counts.
        bonus = at(step.logits, self.unknown[:, None, None]) - _PENALTY - own
        value = at(step.allowed, letter) + bonus
        applies = (step.state.lanes.last_token == self.space[:, None])[..., None]
        applies &= (own > -jnp.inf) & (own - step.normaliser < STAND_IN_LOG_PROB) & (bonus > 0)
        applies &= value > at(step.allowed, candidates.tokens[..., -1:])
        is_last = jnp.arange(candidates.tokens.shape[-1]) == candidates.tokens.shape[-1] - 1
        score = step.scores_after(value if step.search.kind.beams else own)
        scores = jnp.where(applies & (candidates.tokens == letter), -jnp.inf, candidates.scores)
        tokens = jnp.where(applies & is_last, letter, candidates.tokens)
        return step.candidates(tokens, jnp.where(applies & is_last, score, scores)), memory
