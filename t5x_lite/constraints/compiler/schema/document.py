"""Validates a JSON Schema and resolves its references. Nothing is ever fetched."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jsonschema
import referencing.exceptions
import referencing.jsonschema

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.schema.keywords import CHECKS

MAX_NESTING = 64
MAX_OBJECTS = 2_000
MAX_STEPS = 50_000

Schema = Any
"""A dict or a bool. Dicts are told apart by identity."""

_LATER_KEYWORDS = (
    *("if", "then", "else", "format", "propertyNames", "contentSchema"),
    *("dependentRequired", "dependentSchemas"),
)
_NEWEST_FIRST = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)


class SchemaDocument:
    """A whole schema.

    Attributes:
        keywords: Those that the schema's draft defines.
    """

    def __init__(self, text: str) -> None:
        self.root = _loaded(text)
        draft = _draft_of(self.root)
        self.keywords = frozenset(draft.VALIDATORS)
        self._refs_stand_alone = "dependentRequired" not in self.keywords
        self._checked = _LATER_KEYWORDS if draft is _NEWEST_FIRST[0] else ()
        self._targets: dict[int, Schema] = {}
        self._steps = 0
        try:
            self._resolve(draft)
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(error, ConstraintError):
                raise
            raise ConstraintError(f"The JSON Schema has a malformed id or part: {error}.") from None
        checks = {word: CHECKS[word] for word in self.keywords & CHECKS.keys()}
        checks["$ref"] = self._check_ref
        self._validator = jsonschema.validators.extend(draft, checks)(
            {}, registry=referencing.Registry()
        )

    def target(self, schema: Schema) -> Schema:
        """Returns the schema that the `$ref` of `schema` points to."""
        if id(schema) not in self._targets:
            raise ex.Unenforceable(_not_found(schema["$ref"]))
        return self._targets[id(schema)]

    def is_only_ref(self, schema: Schema) -> bool:
        """Whether a `$ref` hides the keywords beside it, as it does up to draft 7."""
        return "$ref" in schema and (self._refs_stand_alone or len(schema) == 1)

    def is_valid(self, value: Any, schemas: Iterable[Schema]) -> bool:
        return not any(next(self._validator.descend(value, schema), None) for schema in schemas)

    def count_step(self, size: int = 1) -> None:
        """Bounds the work that a small schema can cause by combining its parts."""
        self._steps += size
        if self._steps > MAX_STEPS:
            raise ConstraintError(
                f"The JSON Schema expands to more than {MAX_STEPS:,} parts, which is the limit. "
                "Use fewer number ranges, and fewer combinations of $ref, allOf, anyOf and oneOf."
            )

    def _check_keywords(self, schema: Schema) -> None:
        # These are honoured in every draft, so the older ones' check of the schema is not enough.
        later = {k: schema[k] for k in _LATER_KEYWORDS if k in schema and k not in self._checked}
        if later and (problem := _problem(later, _NEWEST_FIRST[0])):
            raise ConstraintError(f"A part of the JSON Schema is malformed{problem}.")

    def _check_ref(self, validator: Any, _: str, value: Any, schema: Schema) -> Iterator[Any]:
        self.count_step()
        yield from validator.descend(value, self.target(schema))

    def _resolve(self, draft: Any) -> None:
        specification = referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA))
        root = specification.create_resource(self.root)
        registry = referencing.Registry().with_resource(root.id() or "", root).crawl()
        pending = [(root, registry.resolver(root.id() or ""))]
        targets: list[tuple[Any, Any]] = []
        seen = set()
        # References come last: a target not seen by then is under an unknown keyword, unchecked.
        while pending or targets:
            is_target = not pending
            resource, resolver = (pending or targets).pop()
            schema = resource.contents
            if id(schema) in seen or isinstance(schema, bool):
                continue
            seen.add(id(schema))
            if is_target and (problem := _problem(schema, draft)):
                raise ConstraintError(f"A $ref points to something that is not a schema{problem}.")
            if not isinstance(schema, dict):
                continue
            schema.pop("$schema", None)
            self._check_keywords(schema)
            if "$ref" in schema and (found := _lookup(resolver, schema["$ref"])):
                self._targets[id(schema)] = found.contents
                targets.append((specification.create_resource(found.contents), found.resolver))
            for child in _subschemas(schema):
                resource = specification.create_resource(child)
                pending.append((resource, resolver.in_subresource(resource)))


def _subschemas(schema: Schema) -> Iterator[Schema]:
    """Lists the subschemas that validation can reach without a `$ref`, in any draft."""
    held: list[Any] = []
    for keyword in ("properties", "patternProperties", "dependencies", "dependentSchemas"):
        held += schema[keyword].values() if isinstance(schema.get(keyword), dict) else ()
    for keyword in (
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
        *("items", "prefixItems", "additionalItems", "additionalProperties", "contentSchema"),
    ):
        held += schema[keyword] if isinstance(schema.get(keyword), list) else [schema.get(keyword)]
    return (child for child in held if isinstance(child, dict))


def _lookup(resolver: Any, ref: Any) -> Any:
    """Resolves a reference. Returns None if it points into another document."""
    try:
        return resolver.lookup(ref)
    except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError):
        if isinstance(ref, str) and not ref.startswith("#"):
            return None
        raise ConstraintError(_not_found(ref)) from None


def _not_found(ref: Any) -> str:
    return (
        f"The JSON Schema's $ref {ref!r} is not in the schema, and other documents are never "
        "fetched. Copy what it refers to under $defs."
    )


def _loaded(text: str) -> Schema:
    try:
        root = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise ConstraintError(f"The JSON Schema is not valid JSON: {error}.") from None
    level, num_objects = [root], 0
    for _ in range(MAX_NESTING + 1):
        objects = [value.values() for value in level if isinstance(value, dict)]
        arrays = [value for value in level if isinstance(value, list)]
        level = [child for container in (*objects, *arrays) for child in container]
        num_objects += len(objects)
    if level:
        raise too_deep()
    if num_objects > MAX_OBJECTS:
        raise ConstraintError(
            f"The JSON Schema has {num_objects:,} objects; the limit is {MAX_OBJECTS:,}. "
            "Leave out the parts that the model need not write."
        )
    return root


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return float(text)


def too_deep() -> ConstraintError:
    return ConstraintError(
        f"The JSON Schema nests more than {MAX_NESTING} deep, which is the limit, or has a $ref "
        "that leads only back to itself. Flatten it."
    )


def _draft_of(root: Schema) -> Any:
    """The draft that the schema names; else the newest under which it is well formed."""
    named = None
    if isinstance(root, dict) and isinstance(root.get("$schema"), str):
        named = jsonschema.validators.validator_for(root, default=None)  # type: ignore[arg-type]
    if named is jsonschema.Draft3Validator:
        raise ConstraintError("The JSON Schema's $schema is draft 3. Use draft 4 or later.")
    problems = []
    for draft in [named] if named else _NEWEST_FIRST:
        problems.append(_problem(root, draft))
        if not problems[-1]:
            return draft
    raise ConstraintError(f"The JSON Schema is malformed{problems[0]}.")


def _problem(schema: Schema, draft: Any) -> str:
    error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
    if error is None:
        return ""
    error = jsonschema.exceptions.best_match([error])
    return f" at {error.json_path}: {error.message[:200]}"
