"""Ids that are never generated, or not as the first new token."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from t5x_lite.backends.base import Bans
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.settings import any_length, leaf
from t5x_lite.search.state import SearchState

_IDS = any_length(2, growth=4)


class SuppressTokens(LogitsProcessor):
    ids: Int[Array, "batch ids"] = leaf("int32", _IDS, default=-1)
    only_first: Bool[Array, "batch ids"] = leaf("bool", _IDS)
    end: Int[Array, " batch"] = leaf("int32")
    """Every id from here up is suppressed too."""

    reads_vocabulary = False

    @classmethod
    def of(
        cls, ids: Iterable[int], first_ids: Iterable[int] = (), end: int = 2**31 - 1
    ) -> "SuppressTokens":
        only_first = dict.fromkeys(first_ids, True) | dict.fromkeys(ids, False)
        return cls(np.array([*only_first]), np.array([*only_first.values()]), end)  # type: ignore[arg-type]

    def watched_ids(self) -> tuple[()]:
        return ()

    def bans(self, state: SearchState) -> Bans:
        is_later = (state.position > state.options.prompt_length)[:, None]
        return Bans(jnp.where(self.only_first & is_later, -1, self.ids), self.end[:, None])
