"""Lays weights out in the panels that the kernels multiply by. `products.h` describes them."""

import ctypes
import math
from collections.abc import Iterator, Sequence

import numpy as np
from flax import struct

from t5x_lite.backends import meshes, packing
from t5x_lite.backends.base import Unpacked, Weights

STORED = {"float32": "float32", "bfloat16": "uint16", "int8": "int8"}
"""bfloat16 is stored as uint16, or XLA might widen a whole array just to touch one entry."""
_DEPTH_MULTIPLE = 64
_PLANES = 2


@struct.dataclass
class Panels(Weights):
    """The matrix is `[planes, panels, parts, items]`; the scales are `[panels, parts, columns]`."""

    outputs: int = struct.field(pytree_node=False, default=0)
    """The number of outputs of one part, without the padding."""
    inputs: int = struct.field(pytree_node=False, default=0)


def depth(features: int) -> int:
    """Returns the length that the kernels pad a row of features to."""
    return features + -features % _DEPTH_MULTIPLE


def pack(kernels: ctypes.CDLL, matrices: Sequence[Unpacked], precision: str) -> Iterator[Panels]:
    dtype, width = np.dtype(STORED[precision]), kernels.panel_width()

    def shape_of(matrix: Unpacked) -> tuple[int, ...]:
        outputs, inputs = matrix.shape
        items = depth(inputs) // _PLANES * width
        return _PLANES, math.ceil(outputs / width), len(matrix.read_parts), items

    rooms = packing.side_by_side([math.prod(shape_of(each)) for each in matrices], dtype)
    for each, room in zip(matrices, rooms, strict=True):
        (_, panels, parts, _), (outputs, inputs) = shape_of(each), each.shape
        scale = np.empty((panels, parts, width), np.float32)
        input_scale = None
        for part, read in enumerate(each.read_parts):
            source = np.ascontiguousarray(read(), np.float32).reshape(outputs, inputs)
            input_scale = packing.input_scale(each, source, dtype)
            factors = np.ones(inputs, np.float32) if input_scale is None else 1 / input_scale
            outputs_to, sizes = (room.ctypes, scale.ctypes), (parts, outputs, inputs)
            kernels.pack(dtype.itemsize, *outputs_to, *sizes, part, source.ctypes, factors.ctypes)
            del source  # The next one is read without it.
        scales = scale if precision == "int8" else None
        arrays = room.reshape(shape_of(each)), scales, each.bias, input_scale
        matrix, *vectors = (None if x is None else meshes.place(x, None, ()) for x in arrays)
        yield Panels(matrix, *vectors, parts=parts, outputs=outputs, inputs=inputs)  # type: ignore
