"""Lists the programs that requests up to a size can need, so that they can be compiled ahead."""

from collections.abc import Hashable, Iterator

from t5x_lite.base import buckets
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import Align, Decode, Encode, Prefill, Program
from t5x_lite.engine.request import SearchRequest


def programs_up_to(
    example: SearchRequest, limits: Limits, batch_size: int, input_tokens: int, prompt_tokens: int
) -> Iterator[Program]:
    """Yields each shape of `batch_size` requests with the options of `example`, then the largest.

    That one has a single row. Any other batch can run in it while its own programs compile.
    """
    lanes = example.lanes
    slots = min(buckets.power_of_two(batch_size), limits.max_slots(lanes))
    prompt_tokens = min(prompt_tokens, limits.max_length - 1)
    steps = min(example.max_new_tokens, limits.max_length)
    most_entries = min(prompt_tokens + steps * lanes, limits.max_length * lanes)
    longest = Shape(1, limits.max_input_tokens, limits.max_length)
    decode = Decode(longest, [example], frozenset(example.settings)).program
    for length in _up_to(limits.input_lengths, min(input_tokens, limits.max_input_tokens)):
        yield Program(Encode, Shape(limits.admission_rows(slots, length, 0), length, 0))
        for capacity in _up_to(limits.prefill_lengths, prompt_tokens) * bool(prompt_tokens):
            rows = limits.admission_rows(slots, length, limits.chunk(capacity, resumed=False))
            yield Program(Encode, Shape(rows, length, 0))
            for left in (1, *_up_to(limits.prefill_lengths, capacity)):
                size = limits.chunk(left, resumed=left == 1)
                yield Program(Prefill, Shape(rows, length, capacity), size)
        for capacity in _up_to(tuple(n * lanes for n in limits.decode_lengths), most_entries):
            yield decode._replace(shape=limits.shape(slots, lanes, length, capacity))
    yield Program(Encode, longest._replace(capacity=0))
    yield Program(Prefill, longest, limits.chunk(limits.max_length, resumed=False))
    largest = tuple(
        (key, key.largest_sizes() if key.varies_by_input else sizes)
        for key, sizes in decode.settings
    )
    shape = longest._replace(capacity=limits.max_length * lanes)
    yield decode._replace(shape=shape, settings=largest)


def aligning_programs_up_to(
    kind: Hashable, limits: Limits, batch_size: int, input_tokens: int, output_tokens: int
) -> Iterator[Program]:
    """Yields each shape in which that many outputs are aligned, and then the largest."""
    for length in _up_to(limits.input_lengths, min(input_tokens, limits.max_input_tokens)):
        for size in _up_to(
            buckets.automatic(limits.max_length), min(output_tokens, limits.max_length)
        ):
            rows = limits.admission_rows(buckets.power_of_two(batch_size), length, size)
            yield Program(Encode, Shape(rows, length, 0))
            yield Program(Align, Shape(rows, length, 0), size, kind)
    yield Program(Align, Shape(1, limits.max_input_tokens, 0), limits.max_length + 1, kind)


def _up_to(sizes: buckets.Buckets, needed: int) -> buckets.Buckets:
    return sizes[: sizes.index(buckets.fit(sizes, needed)) + 1]
