"""The host's side of `Grammar`. It checks the proposed tokens, and masks only on a refusal."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

from t5x_lite.base.stats import Stats
from t5x_lite.constraints.base import Cursor
from t5x_lite.search.processors.texts import Candidate, Texts

_ALL = np.uint32(0xFFFFFFFF)


@dataclasses.dataclass
class _Run:
    """One request's cursors, a step behind the device until `follow` is called."""

    start: Cursor
    counts: Stats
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


_runs: dict[int, _Run] = {}
_handles = itertools.count()


def open_run(cursor: Cursor, counts: Stats, seconds: float) -> int:
    """Returns the run's handle. Once the run has taken `seconds`, it allows nothing more."""
    handle = next(_handles) % (2**31 - 1) + 1
    _runs[handle] = _Run(cursor, counts, Texts(cursor), seconds)
    return handle


def is_over_time(handle: int) -> bool:
    return _runs[handle].seconds_left < 0


def close_run(handle: int) -> None:
    _runs.pop(handle, None)


def review(
    columns: np.ndarray, tokens: np.ndarray, scores: np.ndarray, *, words: int, beams: bool
) -> np.ndarray:
    """Returns each lane's mask, and then whether its text is being closed early."""
    reply = np.zeros((*columns.shape[:2], words + 1), np.uint32)
    for row, answer in enumerate(reply):
        handles, steps, parents, last_tokens, may_end, mask_first, _ = columns[row].T.tolist()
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
        if beams:
            run.texts.follow(steps[0], living, last_tokens)
            if may_end[0]:  # Before the minimum length, only a longer spelling may be able to end.
                run.texts.record(columns[row, :, -1].view(np.float32).tolist())
        if mask_first[0]:
            for lane in living:
                masks[lane] = run.mask(lane)
        elif beams:
            run.review_beams(tokens[row], scores[row], masks)
        else:
            run.review_samples(tokens[row], masks)
        for lane, cursor in run.cursors.items():
            answer[lane, -1] = cursor.forced_close
        run.seconds_left -= time.thread_time() - began
    return reply


def name_texts(columns: np.ndarray, tokens: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns an id for the text of each candidate that is kept, and 0 for the others."""
    ids = np.zeros(tokens.shape, np.uint32)
    for row, handle in enumerate(columns[:, 0, 0].tolist()):
        if (run := _runs.get(handle)) is not None:
            run.name_texts(tokens[row], scores[row], ids[row])
    return ids
