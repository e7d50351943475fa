"""Scores transcripts against their references. Every text here is a list of normalised words."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

Words = Sequence[str]
_SHORTEST_REPEAT = 4
# An alignment may put an added word this many places from where it was added.
_NEARBY = 2
_SLACK_SECONDS = 0.2


class Step(NamedTuple):
    """One word's fate: "equal", "substitute", "delete" or "insert", and its place on each side.

    The side that lacks the word has the place of its next one.
    """

    kind: str
    reference: int
    output: int


def aligned(reference: Words, output: Words) -> Iterator[Step]:
    import jiwer

    (chunks,) = jiwer.process_words(" ".join(reference), " ".join(output)).alignments
    for chunk in chunks:
        sizes = chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx
        for offset in range(max(sizes)):
            places = chunk.ref_start_idx + offset * bool(sizes[0])
            yield Step(chunk.type, places, chunk.hyp_start_idx + offset * bool(sizes[1]))


def error_rates(rows: Sequence[tuple[Words, Words, Collection[str]]]) -> dict[str, float]:
    """Returns percentages over rows of a reference, an output and a list of words.

    As in Le and others (2021), an inserted word counts against the list if the list has it.
    """
    errors, totals = collections.Counter[bool](), collections.Counter[bool]()
    for reference, output, listed in rows:
        totals.update(word in listed for word in reference)
        for step in aligned(reference, output):
            word = output[step.output] if step.kind == "insert" else reference[step.reference]
            errors[word in listed] += step.kind != "equal"
    rates = {"word_errors": 100 * errors.total() / totals.total()}
    if totals[True] and totals[False]:
        rates["listed_errors"] = 100 * errors[True] / totals[True]
        rates["unlisted_errors"] = 100 * errors[False] / totals[False]
    return rates


def lost_or_repeated(clips: Sequence[Words], output: Words) -> int:
    """Counts the clips that lose over half of their words, and the runs of 4 inserted words."""
    owners = _owners(clips)
    steps = list(aligned(list(itertools.chain(*clips)), output))
    lost = collections.Counter(owners[s.reference] for s in steps if s.kind == "delete")
    runs = (
        len(list(run)) for kind, run in itertools.groupby(s.kind for s in steps) if kind == "insert"
    )
    repeated = sum(length >= _SHORTEST_REPEAT for length in runs)
    return repeated + sum(2 * count > len(clips[clip]) for clip, count in lost.items())


def added_at(gaps: Collection[int], clips: Sequence[Words], output: Words) -> int:
    """Counts the words inserted at the gaps, each of which is before the clip with that index."""
    places = [sum(map(len, clips[:gap])) for gap in gaps]
    inserted = (s for s in aligned(list(itertools.chain(*clips)), output) if s.kind == "insert")
    return sum(any(abs(s.reference - place) <= _NEARBY for place in places) for s in inserted)


def percent_in_their_clips(
    clips: Sequence[Words],
    bounds: Sequence[tuple[float, float]],
    output: Sequence[tuple[str, float, float]],
) -> float:
    """The share of the timed words that lie within their own clip's times, give or take 0.2 s."""
    owners, inside = _owners(clips), 0
    for step in aligned(list(itertools.chain(*clips)), [word for word, _, _ in output]):
        if step.kind != "delete":
            first, last = bounds[owners[min(step.reference, len(owners) - 1)]]
            _, start, end = output[step.output]
            inside += first - _SLACK_SECONDS <= start and end <= last + _SLACK_SECONDS
    return 100 * inside / max(len(output), 1)


def _owners(clips: Sequence[Words]) -> list[int]:
    return [index for index, clip in enumerate(clips) for _ in clip]
