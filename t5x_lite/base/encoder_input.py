"""`EncoderInput`: what the encoder reads for one request, and what the engine must know of it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable

import numpy as np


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

    @classmethod
    def of_ids(cls, ids: Iterable[int]) -> "EncoderInput":
        ids = tuple(ids)
        read = functools.partial(np.array, ids, np.int32)
        return cls(key=ids, read=read, length=len(ids), likely_output_length=len(ids))
