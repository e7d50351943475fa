"""The ids that have a role of their own in a model."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    """The defaults are T5's. One id may have several roles: BART starts with its end token."""

    start: int = 0
    """The decoder's first input."""
    end: int = 1
    padding: int = 0
    unknown: int = 2
    forced_first: tuple[int, ...] = ()
    """What every output begins with, before any prompt."""
