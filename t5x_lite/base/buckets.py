"""Lists of compiled sizes. Each size costs a compilation, so the lists are short."""

from collections.abc import Iterable, Sequence
from numbers import Integral

from t5x_lite.base.errors import InputError

Buckets = tuple[int, ...]


def automatic(maximum: int, *, smallest: int = 32, growth: int = 2) -> Buckets:
    """A geometric list that ends at `maximum`, without a size just short of it."""
    sizes = []
    size = smallest
    while size * 5 <= maximum * 4:
        sizes.append(size)
        size *= growth
    return (*sizes, maximum)


def checked(name: str, sizes: Iterable[int] | None) -> Buckets | None:
    """A user's list as a sorted tuple without duplicates; None stays automatic."""
    if sizes is None:
        return None
    listed = list(sizes) if isinstance(sizes, Iterable) else None
    if listed is None or not all(isinstance(size, Integral) and size > 0 for size in listed):
        raise InputError(f"{name} is {sizes!r}; give a list of positive whole numbers.")
    return tuple(sorted({int(size) for size in listed}))


def resolve(sizes: Buckets | None, maximum: int, *, growth: int = 2) -> Buckets:
    """A checked list, clamped to `maximum` and completed with it; or an automatic one."""
    if sizes is None:
        return automatic(maximum, growth=growth)
    return (*(size for size in sizes if size < maximum), maximum)


def fit(sizes: Sequence[int], needed: int) -> int:
    """The smallest of the ascending `sizes` that holds `needed`."""
    return next(size for size in sizes if size >= needed)


def coarse(needed: int, smallest: int) -> int:
    """For tables, whose padding costs nothing at each step."""
    return smallest if needed <= smallest else coarse(needed, 8 * smallest)


def power_of_two(needed: int, *, smallest: int = 1) -> int:
    return max(smallest, 1 << max(needed - 1, 0).bit_length())
