"""Lists the plans that requests up to a size can lead to, so that they can be compiled ahead."""

from collections.abc import Iterator

from t5x_lite.base import buckets
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import Decode, Encode, Prefill, Work
from t5x_lite.engine.request import Request


def plans_up_to(
    like: Request, limits: Limits, batch_size: int, input_tokens: int, prompt_tokens: int
) -> Iterator[Work]:
    """Each shape of `batch_size` requests with the options of `like`, then the longest of one.

    Any other batch can run in those, a few rows at a time, while its own programs compile.
    """
    lanes, requests = like.kind.lanes, [like]
    slots = min(buckets.power_of_two(batch_size), limits.max_slots(lanes))
    prompt_tokens = min(prompt_tokens, limits.max_length - 1)
    steps = min(like.max_new_tokens, limits.max_length)
    most_entries = min(prompt_tokens + steps * lanes, limits.max_length * lanes)
    for length in _up_to(limits.input_lengths, min(input_tokens, limits.max_input_tokens)):
        yield Encode(Shape(limits.admission_rows(slots, length, 0), length, 0))
        for capacity in _up_to(limits.prefill_lengths, prompt_tokens) * bool(prompt_tokens):
            rows = limits.admission_rows(slots, length, capacity)
            yield Encode(Shape(rows, length, 0))
            for left in (1, *_up_to(limits.prefill_lengths, capacity)):
                size = limits.chunk(left, resumed=left == 1)
                yield Prefill(Shape(rows, length, capacity), size, requests)
        for capacity in _up_to(tuple(n * lanes for n in limits.decode_lengths), most_entries):
            yield Decode(limits.shape(slots, lanes, length, capacity), requests)
    longest = Shape(1, limits.max_input_tokens, limits.max_length)
    yield Encode(longest._replace(capacity=0))
    yield Prefill(longest, limits.chunk(limits.max_length, resumed=False), requests)
    yield Decode(longest._replace(capacity=limits.max_length * lanes), requests)


def _up_to(sizes: buckets.Buckets, needed: int) -> buckets.Buckets:
    return sizes[: sizes.index(buckets.fit(sizes, needed)) + 1]
