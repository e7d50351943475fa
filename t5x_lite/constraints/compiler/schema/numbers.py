"""JSON numbers within bounds, in plain decimal notation with a limited number of digits."""

import functools
import itertools
import math
from fractions import Fraction

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.schema.keywords import DECIMALS, unsupported
from t5x_lite.constraints.compiler.schema.logic import Case

INTEGER_DIGITS = 18
# A float keeps this many, so such a number is still within its bounds once it has been parsed.
EXACT_DIGITS = 15

_MOST_DIGITS = 40
_MOST_HOLES = 100
_MOST_NODES = 4_000
_DIGIT = ex.Characters(ex.ranges_of("0123456789"))
_NONZERO = ex.Characters(ex.ranges_of("123456789"))

Bound = tuple[Fraction, bool]
"""A value, and whether it is itself excluded."""


def number_node(case: Case, *, integer: bool) -> ex.Node:
    excluded = sorted({_exact(v) for v in case.excluded if type(v) in (int, float)})
    low = max(_bounds(case, "minimum", "exclusiveMinimum"), default=None)
    high = min(
        _bounds(case, "maximum", "exclusiveMaximum"), key=lambda b: (b[0], not b[1]), default=None
    )
    holes = [(v, True) for v in excluded if (not low or v >= low[0]) and (not high or v <= high[0])]
    step = _step(case, integer)
    spans = itertools.pairwise([low, *holes, high])
    if len(holes) > _MOST_HOLES:
        raise unsupported("not", f"on more than {_MOST_HOLES} numbers")
    places = min([EXACT_DIGITS, *(n for n in case.all(DECIMALS) if type(n) is int and n >= 0)])
    nodes = [_between(start, end, step, places) for start, end in spans]
    return ex.Choice(*nodes) if holes else nodes[0]


def _exact(number: float) -> Fraction:
    return Fraction(number) if abs(number) >= 10**EXACT_DIGITS else Fraction(repr(number))


def _bounds(case: Case, inclusive: str, exclusive: str) -> list[Bound]:
    # In draft 4 the exclusive keyword is a flag on the inclusive one.
    flagged = [(p[inclusive], p.get(exclusive) is True) for p in case.parts if inclusive in p]
    strict = [(value, True) for value in case.all(exclusive) if not isinstance(value, bool)]
    return [(_exact(value), is_strict) for value, is_strict in flagged + strict]


def _step(case: Case, integer: bool) -> Fraction | None:
    steps = [Fraction(1)] if integer else []
    for value in case.all("multipleOf"):
        if Fraction(value) != _exact(value):
            why = f"for {value}, as validators disagree about the multiples of an inexact float"
            raise unsupported("multipleOf", why)
        steps.append(Fraction(value))
    if not steps:
        return None
    return Fraction(
        math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
    )


@functools.lru_cache(maxsize=128)
def _between(low: Bound | None, high: Bound | None, step: Fraction | None, places: int) -> ex.Node:
    def negated(bound: Bound | None) -> Bound | None:
        return bound and (-bound[0], bound[1])

    zero = Fraction(0)
    if low is None and high is None:  # The commonest case, kept small; it allows "-0" too.
        unsigned = ex.Choice(*_magnitudes((zero, False), None, step, places))
        return ex.Sequence(ex.optional(ex.Text("-")), unsigned)
    positive = _magnitudes(max(low or (zero, False), (zero, False)), high, step, places)
    negative = _magnitudes(
        max(negated(high) or (zero, True), (zero, True)), negated(low), step, places
    )
    return ex.Choice(*positive, *(ex.Sequence(ex.Text("-"), node) for node in negative))


def _magnitudes(
    low: Bound, high: Bound | None, step: Fraction | None, places: int
) -> list[ex.Node]:
    """Splits a range by its number of whole digits, which limits the number of decimals."""
    most = EXACT_DIGITS if step not in (None, 1) else INTEGER_DIGITS
    if step in (None, 1) and low[0] >= 10 ** (most - 1):
        most = min(len(str(int(low[0]))) + 1, _MOST_DIGITS)
    digits, found = _Digits(), []
    whole_lengths = []  # Integers of these lengths are all allowed, and need just one node.
    for length in range(1, most + 1):
        decimals = min(max(EXACT_DIGITS - length, 0), places)
        if step is not None:  # A multiple of 1 / 2**n has n decimals.
            decimals = min(decimals, step.denominator.bit_length() - 1)
        scale = 10**decimals
        first = math.floor(low[0] * scale) + 1 if low[1] else math.ceil(low[0] * scale)
        first = max(first, 10 ** (length - 1) * scale if length > 1 else 0)
        last = 10**length * scale - 1
        if high:
            last = min(
                last, math.ceil(high[0] * scale) - 1 if high[1] else math.floor(high[0] * scale)
            )
        modulus = (step * scale).numerator if step else 1
        if (first, last, decimals, modulus) == (10 ** (length - 1), 10**length - 1, 0, 1):
            whole_lengths.append(length)
        else:
            found.append(digits.node(first, last, length + decimals, decimals, modulus, 0))
    if whole_lengths:
        others = ex.Repeat(_DIGIT, whole_lengths[0] - 1, whole_lengths[-1] - 1)
        found.append(ex.Sequence(_NONZERO, others))
    return [node for node in found if node]


class _Digits:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, ...], ex.Node] = {}

    def node(
        self, low: int, high: int, places: int, decimals: int, modulus: int, remainder: int
    ) -> ex.Node | None:
        """Strings of `places` digits whose value is in range and has the remainder.

        The last `decimals` digits follow a point, and may be left off where they are zeros.
        """
        if low + (remainder - low) % modulus > high:
            return None
        key = (low, high, places, min(decimals, places + 1), modulus, remainder)
        if key not in self._nodes:
            if len(self._nodes) > _MOST_NODES:
                raise unsupported("multipleOf", "over so wide a range (a minimum and maximum help)")
            self._nodes[key] = self._built(*key)
        return self._nodes[key]

    def _built(
        self, low: int, high: int, places: int, decimals: int, modulus: int, remainder: int
    ) -> ex.Node:
        if places == 0:
            return ex.EMPTY
        if (low, high, modulus) == (0, 10**places - 1, 1):
            if places < decimals:
                return ex.Repeat(_DIGIT, 0, places)
            whole = ex.Repeat(_DIGIT, places - decimals, places - decimals)
            if not decimals:
                return whole
            fraction = ex.Sequence(ex.Text("."), ex.Repeat(_DIGIT, 1, decimals))
            return ex.Sequence(whole, ex.optional(fraction))
        unit = 10 ** (places - 1)
        leading: dict[ex.Node, list[str]] = {}
        for digit in range(low // unit, high // unit + 1):
            bounds = max(low - digit * unit, 0), min(high - digit * unit, unit - 1)
            left = (remainder - digit * unit) % modulus
            if rest := self.node(*bounds, places - 1, decimals, modulus, left):
                leading.setdefault(rest, []).append(str(digit))
        ways = (ex.Sequence(ex.Characters(ex.ranges_of(d)), rest) for rest, d in leading.items())
        more: ex.Node = ex.Choice(*ways)
        if places == decimals:
            more = ex.Sequence(ex.Text("."), more)
        return ex.optional(more) if places <= decimals and low == remainder == 0 else more
