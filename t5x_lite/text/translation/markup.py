"""Takes tags and fillers out of a sentence, and puts them back into its translation.

The model translates the bare text, so markup cannot change a translation. Each pair of tags then
goes around the output words that answer its own, and each filler between the words that it parted.
What stands at either end of the sentence stays there.
"""

import collections
import dataclasses
import html
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from t5x_lite.base.errors import InputError
from t5x_lite.text.translation.alignment import WEAKEST_LINK, Alignment
from t5x_lite.text.translation.offsets import Spans, TracedText, overlaps
from t5x_lite.text.translation.placeholders import Mark, Role
from t5x_lite.vocabulary.stand_ins import Edit, edited
from t5x_lite.vocabulary.words import LETTER

# A word at the edge of a short pair needs this much of a link to be inside it.
_PRICE_OF_A_WORD = 0.08
_PAIRED = Role.OPENS, Role.CLOSES
_UNSEEN = *_PAIRED, Role.FILLER
MAX_DEPTH = 100


class _Tag(NamedTuple):
    """An opening or closing tag, with any fillers that stand just inside it."""

    text: str
    mark: Mark


@dataclasses.dataclass
class _Pair:
    """Either tag is None if another sentence or the prompt has it."""

    start: int
    end: int
    opener: _Tag | None = None
    closer: _Tag | None = None
    children: list["_Pair"] = dataclasses.field(default_factory=list)


class _Filler(NamedTuple):
    position: int
    text: str
    is_space: bool
    """The model reads a space in its place."""


class _Gap(NamedTuple):
    """A stretch of white space and of marks that the model does not see."""

    start: int
    end: int
    marks: list[Mark]


class Markup:
    """The tags and fillers of one sentence, less those that its prompt has already.

    Attributes:
        values: The marks that are words of the sentence.
        hiding: The edits that take the other marks out.
        typed: The prompt's marks, in the roles that they have in this sentence.
    """

    def __init__(self, text: str, marks: Sequence[Mark], typed: Sequence[Mark] = ()) -> None:
        marks = _with_outer_values_as_fillers(text, list(marks))
        self.values = [mark for mark in marks if mark.role == Role.VALUE]
        if _has_ordered_tags(marks):
            self.values = [mark for mark in marks if mark.role in (Role.VALUE, *_PAIRED)]
            marks = [m._replace(role=Role.VALUE) if m.role in _PAIRED else m for m in marks]
        self.hiding = hiding(text, marks, strip=True)
        self._typed = collections.Counter(mark.text for mark in typed)
        self._root, self._lead, self._trail = _Pair(0, len(text)), "", ""
        self._fillers: list[_Filler] = []
        self._open, self._depth = [self._root], 0
        gaps = collections.deque(_gaps(text, marks))
        if gaps and gaps[0].start == 0:
            self._add(text, gaps.popleft())
        # Of equal marks in a prompt, the first ones are those that lead, and the next are values.
        leading = collections.Counter(mark.text for mark in typed) - self._typed
        self.typed = list(_in_their_roles(typed, leading, self.values))
        self._typed.subtract(mark.text for mark in self.values)
        for gap in gaps:
            self._add(text, gap)

    @property
    def needs_alignment(self) -> bool:
        return bool(self._root.children or self._fillers)

    def _add(self, text: str, gap: _Gap) -> None:
        """In a gap, the closing tags come first and the opening ones last."""
        start, openers = gap.start, [mark for mark in gap.marks if mark.role == Role.OPENS]
        for mark in (mark for mark in gap.marks if mark.role == Role.CLOSES):
            if len(self._open) == 1:  # An earlier sentence opened it.
                self._root.children = [_Pair(0, 0, children=self._root.children)]
                self._open.append(self._root.children[0])
                self._depth += 1
            pair = self._open.pop()
            pair.end = mark.start
            pair.closer = self._untyped(text[start : mark.start].rstrip(" ") + mark.text, mark)
            start = mark.end
        end = openers[0].start if openers else gap.end
        fillers = [mark for mark in gap.marks if start <= mark.start < end]
        typed = [mark for mark in fillers if self._untyped("", mark) is None]
        left = edited(text[start:end], (Edit(m.start - start, m.end - start, "") for m in typed))
        left = "" if typed and len(typed) == len(fillers) else left
        if gap.start == 0:
            self._lead = left
        elif gap.end == len(text):
            self._trail = left
        elif fillers and left:
            self._fillers.append(_Filler(gap.start, left, _is_space(text, gap)))
        for mark, until in zip(openers, [*(m.start for m in openers[1:]), gap.end], strict=False):
            opener = self._untyped(mark.text + text[mark.end : until].lstrip(" "), mark)
            self._open[-1].children.append(pair := _Pair(mark.end, len(text), opener))
            self._open.append(pair)
        if len(self._open) + self._depth > MAX_DEPTH + 1:
            raise InputError(f"has tags nested over {MAX_DEPTH} deep in one sentence. Remove some.")

    def _untyped(self, text: str, mark: Mark) -> _Tag | None:
        self._typed[mark.text] -= 1
        return None if self._typed[mark.text] >= 0 else _Tag(text, mark)

    def restoring(
        self, output: str, typed: int, source: TracedText, alignment: Alignment | None
    ) -> list[Edit]:
        """Returns the edits that put the markup into an output, past its `typed` characters."""
        edits = [Edit(0, 0, self._lead)]
        if typed:  # It is too late for the start, so what leads comes after the prompt's last word.
            at, lead = f"{output} ".index(" ", typed), self._lead.strip(" ")
            edits = [Edit(at, at, lead and f" {lead}")]
        if alignment is not None and self.needs_alignment:
            placer = _Placer(alignment, source, typed)
            placer = _Placer(
                alignment.with_words_split(placer.contested(self._root)), source, typed
            )
            tags = placer.tags(self._root, placer.free_words)
            edits = sorted([*edits, *tags, *placer.fillers(self._fillers)], key=lambda e: e[:2])
        trail = self._trail.removeprefix(":") if output.endswith(":") else self._trail
        return [*edits, Edit(len(output), len(output), trail)]


def hiding(text: str, marks: Sequence[Mark], *, strip: bool) -> list[Edit]:
    """Returns the edits that leave only words and values. `strip` drops a space at the end too."""
    edits = [Edit(m.start, m.end, html.unescape(m.text)) for m in marks if m.role == Role.LETTER]
    for gap in _gaps(text, marks):
        is_outer = gap.start == 0 or (strip and gap.end == len(text))
        edits.append(Edit(gap.start, gap.end, " " * (not is_outer and _is_space(text, gap))))
    return sorted(edits)


def _has_ordered_tags(marks: Sequence[Mark]) -> bool:
    """Whether a tag such as `<a href="%s">` must keep its place among other positional values.

    All the pairs are then carried as values, in their order.
    """
    positional = [mark for mark in marks if mark.is_positional]
    return len(positional) > 1 and any(mark.role == Role.OPENS for mark in positional)


def _in_their_roles(
    typed: Sequence[Mark], leading: collections.Counter[str], values: Sequence[Mark]
) -> Iterator[Mark]:
    texts = {mark.text for mark in values}
    for mark in typed:
        leading[mark.text] -= 1
        if leading[mark.text] >= 0:
            yield mark._replace(role=Role.FILLER) if mark.role == Role.VALUE else mark
        else:
            yield mark._replace(role=Role.VALUE) if mark.text in texts else mark


def _with_outer_values_as_fillers(text: str, marks: list[Mark]) -> list[Mark]:
    """A value that is set off at an end, as in "%s: failed: %s", is no word of the sentence."""
    has_pairs = any(mark.role in _PAIRED for mark in marks)
    for reverse in (False, True):
        edge = len(text) if reverse else 0
        for index in range(len(marks))[:: -1 if reverse else 1]:
            mark = marks[index]
            if text[slice(*sorted((edge, mark.end if reverse else mark.start)))].strip():
                break
            if mark.role != Role.FILLER:
                limit = marks[index - 1].end if index else 0
                if reverse:
                    before = text[limit : mark.start]
                    found = re.search(r": *\Z|(?<=[a-z]{4}[.!?]) +\Z", before)
                    span = mark.start - len(found[0] if found else ""), mark.end
                else:
                    found = re.match(r":(?= )|(?=[A-Z][a-z])", text[mark.end : mark.end + 2])
                    span = mark.start, mark.end + len(found[0] if found else "")
                if mark.role != Role.VALUE or not (found or (mark.is_tag and not has_pairs)):
                    break
                mark = marks[index] = Mark(*span, mark.text, Role.FILLER)
            edge = mark.start if reverse else mark.end
    return marks


def _gaps(text: str, marks: Sequence[Mark]) -> list[_Gap]:
    """Returns the gaps that have a mark, or are at an end."""
    unseen = {mark.start: mark for mark in marks if mark.role in _UNSEEN}
    seen = {mark.start: mark.end for mark in marks if mark.role not in _UNSEEN}
    gaps, position = [], 0
    while position < len(text):
        start, inside = position, []
        while position in unseen or (
            position not in seen and text[position : position + 1].isspace()
        ):
            inside += [unseen[position]] if position in unseen else []
            position = unseen[position].end if position in unseen else position + 1
        if inside or (start < position and (start == 0 or position == len(text))):
            gaps.append(_Gap(start, position, inside))
        position = seen.get(position, position + 1)
    return gaps


def _is_space(text: str, gap: _Gap) -> bool:
    """Whether the words on its two sides are apart once its marks are gone."""
    if any(mark.breaks_words for mark in gap.marks):
        return True
    last_filler = max(
        (m.end for m in gap.marks if m.role == Role.FILLER and not m.is_tag), default=0
    )
    if last_filler and LETTER.match(text[gap.end : gap.end + 1]):
        return True
    starts, ends = [m.start for m in gap.marks], [m.end for m in gap.marks]
    between = zip([gap.start, *ends], [*starts, gap.end], strict=True)
    return any(last_filler <= start < end for start, end in between)


class _Placer:
    """Chooses the places of tags and fillers in one output."""

    def __init__(self, alignment: Alignment, source: TracedText, typed: int) -> None:
        self._alignment, self._source, self._typed = alignment, source, typed
        self._origins: Spans = source.origins_of(alignment.source.words)
        self._words: list[list[int]] = alignment.output.words.tolist()
        first = int((alignment.output.words[:, 1] <= typed).sum())
        self.free_words = range(first, len(self._words))

    def contested(self, pair: _Pair) -> set[int]:
        """Returns the output words that several pairs want most, such as a compound."""
        if not self._words:
            return set()
        wanted = collections.Counter(int(self._links(each).argmax()) for each in pair.children)
        own = {row for row, count in wanted.items() if count > 1}
        return own.union(*map(self.contested, pair.children))

    def tags(self, parent: _Pair, room: range) -> Iterator[Edit]:
        """Places the pairs inside `parent` within `room`, and yields their tags in order."""
        is_free = np.ones(len(self._words), bool)
        places: list[tuple[range, _Pair]] = []
        # A pair that reaches an end cannot move, and a clear link should not yield to a weak one.
        for pair in sorted(parent.children, key=self._priority, reverse=True):
            place = self._place(pair, parent, room, is_free)
            hosts = [index for index, (taken, _) in enumerate(places) if taken]
            if not place and pair.opener and pair.closer and hosts:
                # The others have all the words, so it goes inside the one that has its own.
                links = self._links(pair)
                index = max(hosts, key=lambda index: links[places[index][0]].max())
                taken, host = places[index]
                places[index] = taken, dataclasses.replace(host, children=[*host.children, pair])
                continue
            is_free[place.start : place.stop] = False
            places.append((place, pair))
        for place, pair in sorted(places, key=lambda each: (each[0].start, each[0].stop)):
            start, end = self._characters(pair, place, room)
            yield from [Edit(start, start, pair.opener.text)] if pair.opener else []
            for edit in self.tags(pair, place):
                at = min(max(edit.start, start), end)
                yield Edit(at, at, edit.text)
            yield from [Edit(end, end, pair.closer.text)] if pair.closer else []

    def _priority(self, pair: _Pair) -> float:
        if pair.opener is None or pair.closer is None:
            return 2.0
        return float(self._links(pair).max(initial=0)) / max(self._inside(pair).sum(), 1)

    def _inside(self, pair: _Pair) -> Bool[np.ndarray, " input_words"]:
        return overlaps(self._origins, np.array([[pair.start, pair.end]]))[:, 0]

    def _links(self, pair: _Pair) -> Float[np.ndarray, " output_words"]:
        return self._alignment.strengths[:, self._inside(pair)].sum(axis=1)

    def _place(self, pair: _Pair, parent: _Pair, room: range, is_free: np.ndarray) -> range:
        """Returns the run of free words whose links lead most into the pair, and least out."""
        inside, links = self._inside(pair), self._links(pair)
        if pair.opener is None and pair.closer is None:
            has_children = any(each.opener or each.closer for each in pair.children)
            if not has_children:
                return range(room.start, room.start)
        if (inside == self._inside(parent)).all() and is_free[room.start : room.stop].all():
            return room
        gains = 2 * links - self._alignment.strengths.sum(axis=1)
        gains -= _PRICE_OF_A_WORD if 2 * inside.sum() <= len(inside) else -1e-3
        rows = [row for row in room if is_free[row]]
        if not rows:
            return range(room.stop, room.stop)
        seed = max(rows, key=links.__getitem__)
        if pair.opener is None or pair.closer is None:
            seed = rows[0] if pair.opener is None else rows[-1]
        first, last = (_reach(gains, is_free, seed, room, step) for step in (-1, 1))
        if pair.opener is None and gains[first : last + 1].sum() < 0:
            return range(room.start, room.start)
        # Punctuation is at the pair's edge only if it was in the input.
        is_mark = self._alignment.output.is_punctuation()
        own = self._alignment.source.is_punctuation()[inside].tolist() or [True]
        while first < seed and is_mark[first] and not own[0]:
            first += 1
        while last > seed and is_mark[last] and not own[-1]:
            last -= 1
        return range(first, last + 1)

    def _characters(self, pair: _Pair, place: range, room: range) -> tuple[int, int]:
        if not place:
            at = self._words[place.start - 1][1] if place.start else 0
            if room and place.start == room.start and pair.opener:
                at = self._words[place.start][0]
            return max(at, self._typed), max(at, self._typed)
        start, end = self._words[place[0]][0], self._words[place[-1]][1]
        # Inside a word that was copied, as in H<sub>2</sub>O, a pair keeps its own letters.
        own = self._alignment.source.words[self._inside(pair)]
        if (
            len(own) == 1
            and self._source.text[slice(*own[0])] == self._alignment.output.text[start:end]
        ):
            origins = self._source.origins[slice(*own[0])]
            kept = np.flatnonzero(overlaps(origins, np.array([[pair.start, pair.end]])))
            start, end = (
                (start + int(kept[0]), start + int(kept[-1]) + 1) if len(kept) else (start, end)
            )
        return max(start, self._typed), max(end, self._typed)

    def fillers(self, fillers: Sequence[_Filler]) -> Iterator[Edit]:
        """Puts each where the fewest links cross it. They keep their order."""
        text, strengths = self._alignment.output.text, self._alignment.strengths
        ends = [0, *(end for _, end in self._words)]
        starts = [*(start for start, _ in self._words), len(text)]
        is_spaced = np.array(ends) < starts
        first, position = self.free_words.start, self._typed
        for filler in fillers:
            sides = np.where(self._origins[:, 0] < filler.position, 1.0, -1.0)
            merits = np.concatenate([[0], np.cumsum(strengths @ sides)])
            merits[[0, -1]] -= 100  # At an end, a line break would change what the text is.
            merits += is_spaced * (10 if filler.is_space else WEAKEST_LINK)
            first += int(merits[first:].argmax())
            start = max(ends[first], position)
            position = max(starts[first], start) if filler.is_space else start
            yield Edit(start, position, filler.text)


def _reach(gains: np.ndarray, is_free: np.ndarray, seed: int, room: range, step: int) -> int:
    """Returns how far from `seed` a run of free words should go in one direction."""
    best, total, most = seed, 0.0, 0.0
    row = seed + step
    while row in room and is_free[row]:
        total += gains[row]
        if total > most:
            best, most = row, total
        row += step
    return best
