"""transformers' `forced_eos_token_id`: the last token that the limit allows is EOS, at no cost."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_lite.search.processors.base import Candidates, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.state import Reason, select


class ForcedEos(LogitsProcessor):
    order = Order.ENDING
    reads_vocabulary = False

    def watched_ids(self) -> tuple[()]:
        return ()

    def review(
        self, step: Step, memory: Memory, candidates: Candidates
    ) -> tuple[Candidates, Memory]:
        live, is_first = step.state.live, jnp.arange(candidates.tokens.shape[-1]) == 0
        ending = candidates._replace(
            tokens=jnp.full_like(candidates.tokens, step.search.eos_id),
            scores=jnp.where(is_first, live.score[..., None], -jnp.inf),
            log_probs=jnp.zeros_like(candidates.log_probs),
            text_ids=None if candidates.text_ids is None else live.text_id[..., None],
        )
        return select(self._applies(step), ending, candidates), memory

    def finish_reason(self, step: Step, memory: Memory) -> Int[Array, "batch 1"]:
        return jnp.where(self._applies(step), int(Reason.LENGTH), 0)[:, None]

    def _applies(self, step: Step) -> Bool[Array, " batch"]:
        return self.enabled & (tokens_left(step) < 0)


def tokens_left(step: Step) -> Int[Array, " batch"]:
    """How many more tokens each row may choose after this step's. A forced EOS is not chosen."""
    forced = step.find(ForcedEos)
    limit = step.state.options.max_length - (forced.enabled if forced else 0)
    return limit - step.state.position - 1
