"""Mends the ends of a translated fragment, since models learn only from whole sentences."""

import re
from collections.abc import Iterator

from t5x_lite.vocabulary.stand_ins import Edit

_OPEN_END = re.compile(r"(?:[,;:…]|\.\.\.)\Z")
_END = re.compile(r"[,;:…，；：、،]\Z|\.\.\.\Z|(?P<full_stop>\.)\Z")


def is_fragment(source: str) -> bool:
    return source[:1].islower() or bool(_OPEN_END.search(source))


def mending(source: str, output: str) -> Iterator[Edit]:
    """Drops a hyphen that the model put first, and puts back a last comma, colon or ellipsis."""
    if source[:1].islower() and re.match(r"-\w", output):
        yield Edit(0, 1, "")
    if wanted := _OPEN_END.search(source):
        found = _END.search(output)
        if output and (found is None or found["full_stop"]):
            yield Edit(found.start() if found else len(output), len(output), wanted[0])
