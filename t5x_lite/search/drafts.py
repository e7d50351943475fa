"""Proposes the next tokens by copying from a draft. `speculation.py` checks the proposal."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from t5x_lite.search.settings import Settings, leaf
from t5x_lite.search.state import SearchState

DRAFT_LENGTHS = (256, 4096, 65536)
# How many tokens to guess once the output has followed the draft for 0, 1, 2, ... tokens. In an
# output that is mostly its own, such as a translation, a short match is a name or an accident.
_GUESSES_WHILE_COPYING = (0, 5, 11, 15, 15, 15, 15)
_GUESSES_OTHERWISE = (0, 0, 1, 2, 3, 5, 7)
_RECENT, _COPIED_SHARE = 12, 0.75


class DraftProposer(Settings):
    """It serves searches of one lane."""

    draft: Int[Array, "batch width"] = leaf("int32", DRAFT_LENGTHS, default=-1)

    varies_by_input = True

    def propose(
        self, state: SearchState, capacity: int
    ) -> tuple[Int[Array, "batch most"], Int[Array, " batch"]]:
        """What follows the draft's longest match with the output's end, and how much to try."""
        draft, position = self.draft, state.position[:, None]
        back, place = jnp.arange(_RECENT), jnp.arange(draft.shape[1])
        recent = jnp.take_along_axis(state.live.tokens[:, 0], position - 1 - back, 1, mode="clip")
        in_draft = (draft[:, :, None] == recent[:, None]).any(axis=1) & (back < position)
        is_copying = in_draft.sum(axis=1) >= _COPIED_SHARE * jnp.minimum(state.position, _RECENT)
        back = back[: len(_GUESSES_OTHERWISE) - 1]
        before = place[:, None] - back
        same = (draft[:, before] == recent[:, None, back]) & (before >= 0)
        matched = jnp.where(same & (back < position)[:, None], len(back), back).min(axis=-1)
        # Among equal matches, the one as far into the draft as the output is long is likeliest.
        best = jnp.argmax(matched * 2 * (len(place) + capacity) - abs(place + 1 - position), axis=1)
        ahead = best[:, None] + 1 + jnp.arange(_GUESSES_WHILE_COPYING[-1])
        tokens = jnp.take_along_axis(draft, ahead, 1, mode="fill", fill_value=-1)
        table = jnp.array([_GUESSES_OTHERWISE, _GUESSES_WHILE_COPYING])
        length = jnp.minimum(table[is_copying * 1, matched.max(axis=1)], (tokens >= 0).sum(axis=1))
        room = jnp.minimum(state.options.max_length, capacity) - state.position - 1
        return jnp.maximum(tokens, 0), (jnp.minimum(length, room) * state.running).astype(jnp.int32)
