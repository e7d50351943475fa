"""A grammar, which runs on the host: the device proposes tokens, and the host checks them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.stats import Stats
from t5x_lite.constraints.base import Cursor
from t5x_lite.search.processors import grammar_runs
from t5x_lite.search.processors.base import Candidates, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.processors.masks import apply_mask, mask_words
from t5x_lite.search.settings import leaf, on_host


class Grammar(LogitsProcessor):
    """The device holds only a handle to each row's run, so one program serves every grammar."""

    cursor: Cursor = on_host()
    max_seconds: float | None = on_host()
    """Its request fails once it has taken this much of the engine's time."""
    handle: Int[Array, " batch"] = leaf("int32")

    order = Order.CONSTRAINT
    allows_pruning = False

    def open(self, stats: Stats) -> Self:
        handle = grammar_runs.open_run(self.cursor, stats, self.max_seconds or math.inf)
        return dataclasses.replace(self, handle=handle)  # type: ignore[arg-type]

    def check(self) -> None:
        if grammar_runs.is_over_time(int(self.handle)):
            raise ConstraintError(f"The constraint took over {self.max_seconds:g} s. Simplify it.")

    def close(self) -> None:
        grammar_runs.close_run(int(self.handle))

    def review(
        self, step: Step, memory: Memory, candidates: Candidates
    ) -> tuple[Candidates, Memory]:
        """Proposes again under the host's mask, with the same noise: that equals masking first."""
        state, beams = step.state, step.search.kind.beams
        truncating = [each.enabled for each in step.processors if each.truncates]
        columns = (
            self.handle[:, None],
            (state.position - state.options.prompt_length)[:, None],
            jnp.where(state.active, state.lanes.parent, -1),
            state.lanes.last_token,
            (state.position >= state.options.min_length)[:, None],
            # Truncation is exact only after the whole mask.
            functools.reduce(jnp.logical_or, truncating, jnp.zeros_like(self.enabled))[:, None],
            lax.bitcast_convert_type(state.live.score, jnp.int32),
        )
        words = mask_words(step.logits.shape[-1])
        answer = functools.partial(grammar_runs.review, words=words, beams=beams)
        reply = _ask_host(
            step, answer, columns, step.find_candidates(step.allowed, truncate=False), words + 1
        )
        candidates = step.find_candidates(apply_mask(step.allowed, reply[..., :-1]))
        candidates = candidates._replace(forced_close=reply[..., -1] != 0)
        return self._best_spellings(step, candidates) if beams else candidates, memory

    def _best_spellings(self, step: Step, candidates: Candidates) -> Candidates:
        """Asks the host a second time, since the mask may have brought in new tokens."""
        handles = jnp.where(step.state.running, self.handle, 0)[:, None]
        live = candidates._replace(
            scores=jnp.where(step.state.active[..., None], candidates.scores, -jnp.inf)
        )
        ids = _ask_host(
            step, grammar_runs.name_texts, (handles,), live, candidates.tokens.shape[-1]
        )
        scores = jnp.where((ids == 0) & (handles[..., None] != 0), -jnp.inf, candidates.scores)
        return candidates._replace(scores=scores, text_ids=ids)


def _ask_host(
    step: Step,
    answer: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    columns: tuple[Int[Array, "batch #lanes"], ...],
    candidates: Candidates,
    width: int,
) -> UInt32[Array, "batch lanes width"]:
    """Calls `answer(columns, tokens, scores)`. They go as one array, as each costs a transfer."""
    *rows, count = candidates.tokens.shape
    head = jnp.stack([jnp.broadcast_to(column, rows) for column in columns], -1, dtype=jnp.int32)
    score_bits = lax.bitcast_convert_type(candidates.scores, jnp.int32)
    message = jnp.concatenate([head, candidates.tokens, score_bits], -1, dtype=jnp.int32)
    shape = jax.ShapeDtypeStruct((*rows, width), jnp.uint32)

    def unpacked(message: Array) -> np.ndarray:
        data, first = np.asarray(message), len(columns)
        return answer(
            data[..., :first], data[..., first:-count], data[..., -count:].view("float32")
        )

    return step.search.backend.call_host(unpacked, shape, message)
