"""Rewrites `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies as a list of cases.

A negation that cannot be expressed is left out, so a case may accept fewer values than its
schema, and never more.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler.expressions import Unenforceable
from t5x_lite.constraints.compiler.schema.document import Schema, SchemaDocument, too_deep
from t5x_lite.constraints.compiler.schema.keywords import REFUSED, UNSUPPORTED, unsupported

MAX_CASES = 256

TYPE_KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "integer": (),
    "boolean": (),
    "null": (),
}
ALL_TYPES = frozenset(TYPE_KEYWORDS)
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}


class Derived(dict[str, Any]):
    """A schema that the compiler made. It limits values, but adds no property or type."""


@dataclasses.dataclass(frozen=True)
class Case:
    """The values that meet the plain keywords of every one of `parts`, less `excluded`."""

    parts: tuple[Schema, ...] = ()
    excluded: tuple[Any, ...] = ()
    refusal: Unenforceable | None = None
    """Why these values cannot be written, if so."""

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def declared(self, keyword: str) -> list[Any]:
        """Like `all`, but skips `Derived` schemas."""
        return [p[keyword] for p in self.parts if keyword in p and not isinstance(p, Derived)]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """Returns the bounds from a pair of keywords, such as `minItems` and `maxItems`."""
        highs = self.all(f"max{noun}")
        return int(max(self.all(f"min{noun}"), default=0)), int(min(highs)) if highs else None

    @property
    def types(self) -> frozenset[str]:
        return ALL_TYPES.intersection(*map(_type_set, self.all("type")))

    @property
    def names(self) -> dict[str, None]:
        """The keys that the user's schemas mention, in order."""
        groups = self.declared("properties") + self.declared("required")
        return dict.fromkeys(name for group in groups for name in group)

    @property
    def listed(self) -> list[Any] | None:
        """Returns the values of `const` or `enum`, which other keywords may still rule out."""
        return next(iter([[value] for value in self.all("const")] + self.all("enum")), None)


def _type_set(names: str | list[str]) -> set[str]:
    listed = {names} if isinstance(names, str) else set(names)
    return listed | {"integer"} if "number" in listed else listed


class Logic:
    """Expands the schemas of one document.

    Attributes:
        negating: The keywords met so far whose negation may have been narrowed.
    """

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._negations: dict[int, Schema] = {}
        self._violations: dict[int, list[Schema]] = {}
        self._branchings: dict[int, list[list[Schema]]] = {}
        self.negating: dict[str, None] = {}

    def cases(self, schemas: Sequence[Schema]) -> list[Case]:
        """Returns cases whose values satisfy all of `schemas`."""
        found, unfinished = [], [(Case(), tuple(schemas), tuple[Schema, ...]())]
        while unfinished:
            self._document.count_step()
            case, wanted, unwanted = unfinished.pop()
            try:
                if wanted:
                    unfinished += [*self._include(case, wanted[0], wanted[1:], unwanted)][::-1]
                elif unwanted and case.listed is None:
                    # Negations come last, when most turn out to hold already.
                    unfinished += [*self._exclude(case, unwanted[0], unwanted[1:])][::-1]
                else:
                    found.append(case)
            except Unenforceable as refusal:
                found.append(Case(refusal=refusal))
            if len(found) > MAX_CASES:
                raise ConstraintError(
                    f"The JSON Schema's anyOf, oneOf, not, if and dependencies give one value "
                    f"more than {MAX_CASES} forms, which is the limit. Simplify them."
                )
        return found

    def _include(
        self, case: Case, schema: Schema, wanted: tuple, unwanted: tuple
    ) -> Iterator[tuple]:
        if schema is False:
            return
        if schema is True or any(schema is part for part in case.parts):
            yield case, wanted, unwanted
            return
        if self._document.is_only_ref(schema):
            yield case, (self.follow(schema), *wanted), unwanted
            return
        if isinstance(schema, Derived) and "anyOf" in schema:
            yield from ((case, (way, *wanted), unwanted) for way in schema["anyOf"])
            return
        _check_supported(schema)
        case = Case((*case.parts, schema), case.excluded)
        if "not" in schema:
            unwanted = (*unwanted, schema["not"])
        if not isinstance(schema, Derived):
            self.negating |= {word: None for word in ("not", "oneOf", "if") if word in schema}
        if case.types:
            yield case, (*self._implied(schema), *wanted), unwanted

    def follow(self, schema: Schema) -> Schema:
        """Follows references to the first schema that is more than a `$ref`."""
        seen = set()
        while isinstance(schema, dict) and self._document.is_only_ref(schema):
            if id(schema) in seen:
                raise too_deep()
            seen.add(id(schema))
            schema = self._document.target(schema)
        return schema

    def _implied(self, schema: Schema) -> list[Schema]:
        """What `schema` demands of a value besides its plain keywords and `not`."""
        if id(schema) not in self._branchings:
            ways = [schema["anyOf"]] if "anyOf" in schema else []
            if options := schema.get("oneOf"):
                ways.append([self._only(index, options) for index in range(len(options))])
            if "if" in schema:
                met = Derived(allOf=[schema["if"], schema.get("then", True)])
                unmet = Derived(allOf=[self._negation(schema["if"]), schema.get("else", True)])
                ways.append([met, unmet])
            for name, need in _dependencies(schema):
                present = Derived(required=[name], allOf=[need])
                ways.append([Derived(properties={name: False}), present])
            if "contains" in schema:
                ways.append([_containing(schema)])
            tag = schema.get("discriminator")
            if ways and isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):
                ways.append([{"required": [tag["propertyName"]]}])  # Even if it has a default.
            self._branchings[id(schema)] = ways
        targets = [self._document.target(schema)] if "$ref" in schema else []
        branchings = (Derived(anyOf=ways) for ways in self._branchings[id(schema)])
        return [*targets, *schema.get("allOf", ()), *branchings]

    def _only(self, index: int, options: list[Schema]) -> Schema:
        self._document.count_step()
        others = Derived(anyOf=options[:index] + options[index + 1 :])
        return Derived(allOf=[options[index], self._negation(others)])

    def _negation(self, schema: Schema) -> Schema:
        """Returns a schema's negation. It is cached, as recursion is detected by identity."""
        return self._negations.setdefault(id(schema), Derived({"not": schema}))

    def _exclude(self, case: Case, schema: Schema, unwanted: tuple) -> Iterator[tuple]:
        schema = self.follow(schema)
        if schema is True:
            return
        if isinstance(schema, Derived):
            yield case, (), (*schema["anyOf"], *unwanted)
        elif schema is False or self._is_apart(case, schema):
            yield case, (), unwanted
        elif foreign := _foreign_keys(case, schema):
            yield case, (Derived(properties={foreign[0]: False}),), unwanted
        else:
            for keyword in {"enum", "const"} & schema.keys() & self._document.keywords:
                listed = schema["enum"] if keyword == "enum" else [schema["const"]]
                yield Case(case.parts, (*case.excluded, *listed)), (), unwanted
            if id(schema) not in self._violations:
                self._violations[id(schema)] = list(self._ways_to_violate(schema))
            for way in self._violations[id(schema)]:
                yield case, (way,), unwanted

    def _ways_to_violate(self, schema: Schema) -> Iterator[Schema]:
        for keyword, value in schema.items():
            if keyword not in self._document.keywords:
                continue
            if keyword == "type":
                # A fraction is a number and no integer, but "number" would allow both.
                taken = _type_set(value) | ({"number"} if "integer" in _type_set(value) else set())
                yield Derived(type=sorted(ALL_TYPES - taken))
            elif keyword == "required":
                yield from (Derived(type="object", properties={name: False}) for name in value)
            elif keyword == "properties":
                for name, inner in value.items():
                    wrong = {name: self._negation(inner)}
                    yield Derived(type="object", required=[name], properties=wrong)
            elif keyword in _OPPOSITE_BOUNDS:
                kind, opposite, shift = _OPPOSITE_BOUNDS[keyword]
                yield Derived({"type": kind, opposite: value + shift})
            elif keyword == "not":
                yield value
            elif keyword == "$ref":
                yield self._negation(self._document.target(schema))
            elif keyword == "allOf":
                yield from map(self._negation, value)
            elif keyword in ("anyOf", "oneOf"):
                yield Derived(allOf=[self._negation(option) for option in value])

    def _is_apart(self, case: Case, schema: Schema) -> bool:
        """Whether a type, a key or a tag proves that no value of `case` satisfies `schema`."""
        if "type" in schema and not case.types & _type_set(schema["type"]):
            return True
        if case.types != {"object"}:
            return False
        properties = case.all("properties")
        for name in schema.get("required", ()):
            if any(known.get(name) is False for known in properties):
                return True
        required = [name for names in case.all("required") for name in names]
        for name, theirs in schema.get("properties", {}).items():
            if name in required or name in schema.get("required", ()):
                for ours in (self.follow(known[name]) for known in properties if name in known):
                    tags = Case((ours,)).listed if isinstance(ours, dict) else None
                    if tags and not any(self._document.is_valid(tag, [theirs]) for tag in tags):
                        return True
        return False


def _check_supported(schema: Schema) -> None:
    if REFUSED in schema:
        raise Unenforceable(
            f"{schema[REFUSED]} cannot be enforced while decoding. Use a plainer type, and convert "
            "the result."
        )
    for keyword in UNSUPPORTED:
        if schema.get(keyword, True) is not True:
            raise unsupported(keyword, "while decoding")
    if isinstance(schema.get("contains", True), dict):
        raise unsupported("contains", "while decoding")


def _containing(schema: Schema) -> Schema:
    """What a `contains` of true or false demands."""
    counts = {word: schema.get(word) for word in ("minContains", "maxContains")}
    low, high = (count if type(count) is int else None for count in counts.values())
    if schema["contains"] is False:
        return Derived(type=sorted(ALL_TYPES - {"array"}))
    return Derived({"minItems": max(low or 1, 1)} | ({} if high is None else {"maxItems": high}))


def _foreign_keys(case: Case, schema: Schema) -> list[str]:
    """Keys that `schema` requires and `case` has no reason to write."""
    if case.types != {"object"} or not case.names:
        return []
    return [name for name in schema.get("required", ()) if name not in case.names]


def _dependencies(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, need in schema.get(keyword, {}).items():
            yield name, Derived(required=need) if isinstance(need, list) else need
