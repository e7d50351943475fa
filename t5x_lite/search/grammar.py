"""Grammars run on the host: the device proposes tokens, and a mask is computed only on refusal."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator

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
from t5x_lite.search.texts import Candidate, Texts

_ALL = np.uint32(0xFFFFFFFF)


@dataclasses.dataclass
class _Run:
    """One request's cursors, a step behind the device until `follow` is called."""

    start: Cursor
    counts: Stats
    mask_first: bool
    texts: Texts
    seconds_left: float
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
        """Checks candidates best first, until they have as many texts as one lane proposes."""
        wanted = tokens.shape[1]

        def accepted() -> Iterator[Candidate]:
            for (lane, token, score), rank in _best_first(tokens, scores):
                if self.allows(lane, token):
                    masks[lane, token // 32] |= np.uint32(1 << token % 32)
                    yield lane, token, score
                if rank == wanted - 1:
                    # The lane's next best token, never proposed, may beat the other lanes'.
                    self.counts.grammar_rejections += 1
                    masks[lane] = self.mask(lane)

        self.texts.choose(accepted(), wanted, final=False)

    def name_texts(self, tokens: np.ndarray, scores: np.ndarray, ids: np.ndarray) -> None:
        """Gives an id to each of the best candidates that has the best spelling of its text."""
        ranks = dict(_best_first(tokens, scores))
        for candidate in self.texts.choose(ranks, tokens.shape[1], final=True):
            lane, token, _ = candidate
            ids[lane, ranks[candidate]] = self.texts.after(lane, token)[1] or 1


def _best_first(tokens: np.ndarray, scores: np.ndarray) -> Iterator[tuple[Candidate, int]]:
    """The possible candidates, each with its rank in its lane."""
    order = np.argsort(-scores, axis=None, kind="stable")[: np.count_nonzero(scores > -np.inf)]
    lanes, ranks = np.divmod(order, tokens.shape[1])
    columns = (lanes, tokens.take(order), scores.take(order))
    return zip(
        zip(*(column.tolist() for column in columns), strict=True), ranks.tolist(), strict=True
    )


# The device holds only a handle to each run, so one compiled step serves every grammar.
_runs: dict[int, _Run] = {}
_handles = itertools.count()
_always_mask_first = False


def open_run(cursor: Cursor, counts: Stats, *, mask_first: bool, seconds: float = math.inf) -> int:
    """`mask_first` is for top-k and top-p, whose cut is only exact after the mask.

    Once the run has taken `seconds`, nothing more is allowed.
    """
    handle = next(_handles) % (2**31 - 1) + 1
    _runs[handle] = _Run(cursor, counts, mask_first or _always_mask_first, Texts(cursor), seconds)
    return handle


def is_over_time(handle: int) -> bool:
    return _runs[handle].seconds_left < 0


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
    columns = (
        options.grammar[:, None],
        (state.position - options.prompt_length)[:, None],
        jnp.where(alive, lanes.parent, -1),
        lanes.last_token,
        (state.position >= options.min_length)[:, None],
        lax.bitcast_convert_type(state.live.score, jnp.int32),
    )
    words = mask_words(vocab_size)
    answer = functools.partial(_review_on_host, words=words, competing=competing)
    reply = _ask_host(answer, columns, tokens, scores, words + 1, backend=backend)
    return reply[..., :-1], reply[..., -1] != 0


def best_spellings(
    state: SearchState,
    tokens: Int[Array, "batch lanes proposals"],
    scores: Float[Array, "batch lanes proposals"],
    *,
    backend: Backend,
) -> tuple[Float[Array, "batch lanes proposals"], UInt32[Array, "batch lanes proposals"]]:
    """The beams' scores, less those of a text's worse spellings, and an id for each text.

    It follows `review`, which cannot do this, as it never sees the tokens that a mask brings in.
    A row with no grammar keeps its scores, and its ids are 0.
    """
    handles = jnp.where(state.running, state.options.grammar, 0)[:, None]
    live_scores = jnp.where(state.active[..., None], scores, -jnp.inf)
    ids = _ask_host(
        _name_on_host, (handles,), tokens, live_scores, tokens.shape[-1], backend=backend
    )
    return jnp.where((ids == 0) & (handles[..., None] != 0), -jnp.inf, scores), ids


def _ask_host(
    answer: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    columns: tuple[Int[Array, "batch #lanes"], ...],
    tokens: Int[Array, "batch lanes proposals"],
    scores: Float[Array, "batch lanes proposals"],
    width: int,
    *,
    backend: Backend,
) -> UInt32[Array, "batch lanes width"]:
    """Calls `answer` on the arguments. They go as one array, since a callback pays for each."""
    *rows, proposals = tokens.shape
    head = jnp.stack([jnp.broadcast_to(column, rows) for column in columns], -1, dtype=jnp.int32)
    score_bits = lax.bitcast_convert_type(scores, jnp.int32)
    message = jnp.concatenate([head, tokens, score_bits], -1, dtype=jnp.int32)
    shape = jax.ShapeDtypeStruct((*rows, width), jnp.uint32)

    def unpacked(message: Array) -> np.ndarray:
        data, first = np.asarray(message), len(columns)
        last = data[..., -proposals:].view(np.float32)
        return answer(data[..., :first], data[..., first:-proposals], last)

    return backend.call_host(unpacked, shape, message)


def _review_on_host(
    columns: np.ndarray, tokens: np.ndarray, scores: np.ndarray, *, words: int, competing: bool
) -> np.ndarray:
    reply = np.zeros((*columns.shape[:2], words + 1), np.uint32)
    for row, answer in enumerate(reply):
        handles, steps, parents, last_tokens, may_end, _ = columns[row].T.tolist()
        masks = answer[:, :-1]
        run = _runs.get(handles[0])
        if run is None:
            masks[:] = _ALL
            continue
        living = {lane: parent for lane, parent in enumerate(parents) if parent >= 0}
        # An idle slot may be a copy of a running one, handle and all.
        if not living or run.seconds_left < 0:
            continue
        began = time.thread_time()
        run.follow(steps[0], living, last_tokens)
        if competing:
            run.texts.follow(steps[0], living, last_tokens)
            if may_end[0]:  # Before the least length, only a longer spelling may be able to end.
                run.texts.record(columns[row, :, -1].view(np.float32).tolist())
        if run.mask_first:
            for lane in living:
                masks[lane] = run.mask(lane)
        elif competing:
            run.review_beams(tokens[row], scores[row], masks)
        else:
            run.review_samples(tokens[row], masks)
        for lane, cursor in run.cursors.items():
            answer[lane, -1] = cursor.forced_close
        run.seconds_left -= time.thread_time() - began
    return reply


def _name_on_host(columns: np.ndarray, tokens: np.ndarray, scores: np.ndarray) -> np.ndarray:
    ids = np.zeros(tokens.shape, np.uint32)
    for row, handle in enumerate(columns[:, 0, 0].tolist()):
        if (run := _runs.get(handle)) is not None:
            run.name_texts(tokens[row], scores[row], ids[row])
    return ids
