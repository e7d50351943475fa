"""`EncoderInput`: what the encoder reads for one request, and what the engine must know of it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np


@dataclasses.dataclass(eq=False)
class Encoding:
    """Holds an input's encoded form, so that a job's later requests do not run the encoder again.

    The engine fills it in, and the memory is freed with it. Unlike the prefix cache, it serves
    every kind of request, and is never too small.

    Attributes:
        is_remembered: The prefix cache keeps the input too, for later calls.
    """

    is_remembered: bool = True
    row: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderInput:
    """Token ids, or features such as a spectrogram. Inputs with equal keys are equal.

    Attributes:
        key: Identifies the content, for the prefix cache.
        read: Returns the array, which `ModelConfig.input_shape` describes. It is called only when
            the encoder runs, so features take no memory while their request waits.
        length: How many positions the encoder puts out. It is also the cost of encoding.
        likely_output_length: A guess, so that the decoder's cache seldom has to grow.
    """

    key: Hashable
    read: Callable[[], np.ndarray] = dataclasses.field(compare=False)
    length: int = dataclasses.field(compare=False)
    likely_output_length: int = dataclasses.field(compare=False)
    encoding: Encoding | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of_ids(cls, ids: Iterable[int]) -> "EncoderInput":
        ids = tuple(ids)
        read = functools.partial(np.array, ids, np.int32)
        return cls(key=ids, read=read, length=len(ids), likely_output_length=len(ids))
