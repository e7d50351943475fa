"""The constraint that makes an output valid JSON under a schema."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.base import Cursor, Start
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.grammars import Grammar
from t5x_lite.constraints.runtime.closing import ClosingCursor, shortest_length
from t5x_lite.constraints.runtime.matcher import GrammarCursor
from t5x_lite.constraints.runtime.unique_keys import UniqueKeysCursor
from t5x_lite.constraints.spelling import require_text
from t5x_lite.vocabulary import Vocabulary

MAX_SCHEMA_LENGTH = 100_000


class JsonSchema(Grammar):
    """The output is JSON that is valid under `schema`, and ends within `max_new_tokens`.

    Args:
        schema: A dict, its JSON text, or a Pydantic model or `TypeAdapter`.

    Keys come in the schema's order, and an object with `properties` takes no others unless
    `additionalProperties` says so. A keyword that cannot be enforced is refused by name, unless
    its part of the schema is optional: that part is then left out, with a warning.
    """

    _subject = "The JSON Schema"
    _has_labels = False  # JSON can write any character as an escape.

    def __init__(self, schema: Mapping[str, Any] | str | Any) -> None:
        super().__init__(schema if isinstance(schema, str) else _as_text(schema))

    @property
    def text(self) -> str:
        """The schema as JSON."""
        return self._source

    @classmethod
    def _parse(cls, text: str) -> ex.Node:
        # jsonschema is slow to import.
        from t5x_lite.constraints.compiler.schema.values import translate

        require_text(text, cls._subject, MAX_SCHEMA_LENGTH)
        return translate(text)

    def shortest_length(self, vocabulary: Vocabulary, vocab_size: int) -> int:
        """Returns the number of tokens in the shortest valid JSON, or 0 if none can be planned."""
        return shortest_length(self._root, vocabulary, vocab_size)

    def _cursor(self, start: Start) -> Cursor:
        grammar = GrammarCursor(self._lark(start), start, self._subject)
        cursor = ClosingCursor(grammar, self._root, start)
        return UniqueKeysCursor(cursor, start) if _makes_up_keys(self._root) else cursor


@functools.lru_cache(maxsize=128)
def _makes_up_keys(root: ex.Node) -> bool:
    return any(isinstance(node, ex.MadeUpKey) for node in ex.bottom_up(root))


def _as_text(schema: Any) -> str:
    if hasattr(schema, "__pydantic_core_schema__") or hasattr(schema, "core_schema"):
        from t5x_lite.constraints.compiler.schema.pydantic_types import tightened_schema

        schema = tightened_schema(schema)
    elif hasattr(schema, "json_schema"):
        schema = schema.json_schema()
    if not isinstance(schema, Mapping | bool):
        raise ConstraintError(
            f"JsonSchema takes a dict, JSON text or a Pydantic model, not {type(schema).__name__}."
        )
    try:
        return json.dumps(schema, default=_plain_dict, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConstraintError(f"The JSON Schema cannot be written as JSON: {error}.") from None


def _plain_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
