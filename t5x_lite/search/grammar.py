"""Grammars run on the host: the device proposes tokens, and a mask is computed only on refusal."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_lite.backends.base import Backend
from t5x_lite.base.stats import Stats
from t5x_lite.constraints.base import Cursor
from t5x_lite.search.selection import mask_words
from t5x_lite.search.state import SearchState

_ALL = np.uint32(0xFFFFFFFF)


@dataclasses.dataclass
class _Run:
    """One request's cursors, a step behind the device until `follow` is called."""

    start: Cursor
    counts: Stats
    mask_first: bool
    cursors: dict[int, Cursor] = dataclasses.field(default_factory=dict)

    def follow(self, step: int, parents: dict[int, int], tokens: list[int]) -> None:
        """Gives each live lane its parent's cursor; only a parent's further children copy it."""
        if step == 0:
            self.cursors = {lane: self.start.copy() for lane in parents}
            return
        heirs = {parent: lane for lane, parent in parents.items()}
        self.cursors = {
            lane: self.cursors[parent] if heirs[parent] == lane else self.cursors[parent].copy()
            for lane, parent in parents.items()
        }
        for lane, cursor in self.cursors.items():
            cursor.advance(tokens[lane])

    def allows(self, lane: int, token: int) -> bool:
        self.counts.grammar_checks += 1
        return self.cursors[lane].allows(token)

    def mask(self, lane: int) -> np.ndarray:
        self.counts.grammar_masks += 1
        return self.cursors[lane].mask()

    def review_samples(self, tokens: np.ndarray, masks: np.ndarray) -> None:
        for lane in self.cursors:
            if self.allows(lane, int(tokens[lane, 0])):
                masks[lane] = _ALL
            else:
                self.counts.grammar_rejections += 1
                masks[lane] = self.mask(lane)

    def review_beams(self, tokens: np.ndarray, scores: np.ndarray, masks: np.ndarray) -> None:
        """Checks candidates best first, until as many are accepted as one lane proposes."""
        wanted = tokens.shape[1]
        accepted = 0
        for index in np.argsort(-scores, axis=None, kind="stable").tolist():
            lane, rank = divmod(index, wanted)
            if accepted == wanted or not scores[lane, rank] > -np.inf:
                return
            token = int(tokens[lane, rank])
            if self.allows(lane, token):
                accepted += 1
                masks[lane, token // 32] |= np.uint32(1 << token % 32)
            if rank == wanted - 1 and accepted < wanted:
                # This lane's next best token, never proposed, may beat what is left of the others.
                self.counts.grammar_rejections += 1
                masks[lane] = self.mask(lane)


# The device holds only a handle to each run, so one compiled step serves every grammar.
_runs: dict[int, _Run] = {}
_handles = itertools.count()
_always_mask_first = False


def open_run(cursor: Cursor, counts: Stats, *, mask_first: bool) -> int:
    """`mask_first` is for top-k and top-p, whose cut is only exact after the mask."""
    handle = next(_handles) % (2**31 - 1) + 1
    _runs[handle] = _Run(cursor, counts, mask_first or _always_mask_first)
    return handle


def close_run(handle: int) -> None:
    _runs.pop(handle, None)


@contextlib.contextmanager
def masking_first() -> Iterator[None]:
    """Masks at every step of the runs opened inside: what tests compare checking with."""
    global _always_mask_first
    _always_mask_first = True
    try:
        yield
    finally:
        _always_mask_first = False


def review(
    state: SearchState,
    tokens: Int[Array, "batch lanes proposals"],
    scores: Float[Array, "batch lanes proposals"],
    vocab_size: int,
    *,
    competing: bool,
    backend: Backend,
) -> tuple[UInt32[Array, "batch lanes words"], Bool[Array, "batch lanes"]]:
    """A mask under which picking again equals masking first, and which lanes are being closed.

    Beams compete with each other; samples do not.
    """
    options, lanes, alive = state.options, state.lanes, state.active
    columns = jnp.broadcast_arrays(
        options.grammar[:, None],
        (state.position - options.prompt_length)[:, None],
        jnp.where(alive, lanes.parent, -1),
        lanes.last_token,
    )
    # One array each way, since a callback pays for each.
    score_bits = lax.bitcast_convert_type(scores, jnp.int32)
    message = jnp.concatenate([jnp.stack(columns, -1), tokens, score_bits], -1, dtype=jnp.int32)
    words = mask_words(vocab_size)
    answer = functools.partial(_review_on_host, words=words, competing=competing)
    shape = jax.ShapeDtypeStruct((*alive.shape, words + 1), jnp.uint32)
    reply = backend.call_host(answer, shape, message)
    return reply[..., :-1], reply[..., -1] != 0


def _review_on_host(message: Array, *, words: int, competing: bool) -> np.ndarray:
    rows = np.asarray(message)
    reply = np.zeros((*rows.shape[:2], words + 1), np.uint32)
    proposals = (rows.shape[-1] - 4) // 2
    for row, answer in zip(rows, reply, strict=True):
        handles, steps, parents, last_tokens = row[:, :4].T.tolist()
        masks = answer[:, :-1]
        run = _runs.get(handles[0])
        if run is None:
            masks[:] = _ALL
            continue
        living = {lane: parent for lane, parent in enumerate(parents) if parent >= 0}
        if not living:  # An idle slot may be a copy of a running one, handle and all.
            continue
        run.follow(steps[0], living, last_tokens)
        tokens, scores = row[:, 4:-proposals], row[:, -proposals:].view(np.float32)
        if run.mask_first:
            for lane in living:
                masks[lane] = run.mask(lane)
        elif competing:
            run.review_beams(tokens, scores, masks)
        else:
            run.review_samples(tokens, masks)
        for lane, cursor in run.cursors.items():
            answer[lane, -1] = cursor.forced_close
    return reply
