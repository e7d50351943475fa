"""The JSON Schema of a Pydantic type, tightened to what the type itself accepts.

Pydantic's own schema leaves much out: a URL's schemes, a date's bounds, the type of a dict's keys.
A type that cannot be enforced gets the keyword `REFUSED`. Users' own validators are not read.
"""

import functools
from collections.abc import Hashable
from typing import Any

import pydantic
import pydantic.types
import pydantic_core

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler.schema.keywords import TRIMMED
from t5x_lite.constraints.compiler.schema.pydantic_scalars import (
    NUMERIC,
    Json,
    ScalarGenerator,
    matching,
    quoted,
    refused,
)

_SCALARS = ["string", "number", "boolean", "null"]
_MAPS = ("dict", "ordered-dict", "counter", "frozendict")
_PATH_CHECKS = {
    pydantic.types.PathType.validate_file: "FilePath",
    pydantic.types.PathType.validate_directory: "DirectoryPath",
    pydantic.types.PathType.validate_new: "NewPath",
}
_BYTE_SIZE = r"[0-9]{1,15}(\.[0-9]{1,6})?( ?(B|[kKMGTP]B|[KMGTP]iB))?"


def tightened_schema(model: Any) -> Json:
    """Returns the JSON Schema of a `BaseModel`, a Pydantic dataclass or a `TypeAdapter`."""
    try:
        generate = getattr(model, "model_json_schema", None) or getattr(model, "json_schema", None)
        generate = generate or pydantic.TypeAdapter(model).json_schema
        return generate(schema_generator=_Generator)
    except pydantic.PydanticUserError as error:
        raise ConstraintError(f"Pydantic cannot give a JSON Schema: {error.message}") from None


class _Generator(ScalarGenerator):
    """Adds the schemas of containers, unions, fields and Pydantic's validator functions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cores: dict[str, Any] = {}

    def generate_inner(self, schema: Any) -> Json:
        self._cores |= {each["ref"]: each for each in schema.get("definitions", ())}
        self._configs.append(schema.get("config", self._configs[-1]))
        try:
            found = super().generate_inner(schema)
        finally:
            self._configs.pop()
        if not schema["type"].startswith("function-"):
            return found
        if "ref" not in schema:
            return self._with_validator(schema["function"]["function"], found)
        definition = self.get_schema_from_definitions(found["$ref"]) or {}  # That of a type alias.
        tightened = self._with_validator(schema["function"]["function"], dict(definition))
        definition.clear()
        definition.update(tightened)
        return found

    def sort(self, value: Json, parent_key: str | None = None) -> Json:
        return value  # An enum's dicts keep their order too.

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return refused(error_info.removeprefix("core_schema."))

    def _with_validator(self, function: Any, found: Json) -> Json:
        """Handles Pydantic's own types and constraints that wrap a schema in a function."""
        owner = getattr(function, "__self__", None)
        if owner is pydantic.ByteSize:
            return {"anyOf": [{"type": "integer", "minimum": 0}, matching(_BYTE_SIZE)]}
        for check, name in _PATH_CHECKS.items():
            if function is check:
                return refused(name)
        if getattr(owner, "__name__", "") == "PaymentCardNumber":
            return refused("PaymentCardNumber")
        if getattr(function, "__name__", "") == "import_string":
            return refused("ImportString")
        if isinstance(function, functools.partial) and function.func.__module__[:9] == "pydantic.":
            return self._constrained(found, function.keywords)
        return found

    def _constrained(self, found: Json, constraints: Json) -> Json:
        """Applies a constraint on the parsed value, if parsing leaves the JSON value unchanged."""
        ways, keywords = self._ways(found), dict[str, Any]()
        types = {str(way.get("type")) for way in ways} - {"null"}
        for name, value in constraints.items():
            if name in NUMERIC and types <= {"integer", "number"}:
                keywords[NUMERIC[name]] = value if isinstance(value, int) else float(value)
            elif name in ("min_length", "max_length") and not any(map(_is_parsed, ways)):
                keywords |= {name[:3] + noun: value for noun in ("Length", "Items", "Properties")}
            elif name == "max_length" and found.get("format") in ("uri", "multi-host-uri"):
                keywords["maxLength"] = value - 1
            elif name in (*NUMERIC, "min_length", "max_length", "max_digits", "decimal_places"):
                return refused(f"{name} on a union, a parsed string or a validator's result")
        kept = {key: value for key, value in found.items() if key not in NUMERIC}
        return kept | {"allOf": [*found.get("allOf", ()), keywords]} if keywords else found

    def _ways(self, found: Json) -> list[Json]:
        """The members of a union, with references followed."""
        if "$ref" in found:
            try:
                return self._ways(self.get_schema_from_definitions(found["$ref"]) or {})
            except KeyError:  # It is being defined.
                return [{}]
        return (
            [w for way in found["anyOf"] for w in self._ways(way)] if "anyOf" in found else [found]
        )

    def is_subclass_schema(self, schema: Any) -> Json:
        return refused("type[...]")

    def chain_schema(self, schema: Any) -> Json:
        first, *others = schema["steps"]
        if others[-1:] and others[-1].get("cls") is Hashable:
            return {"type": _SCALARS}
        found = self.generate_inner(first)
        texts = [step for step in others if step.get("schema", step)["type"] == "str"]
        if texts and any(_is_parsed(way) or "format" in way for way in self._ways(found)):
            return refused("string constraint on a parsed string")
        return {"allOf": [found, *map(self.generate_inner, texts)]} if texts else found

    def tagged_union_schema(self, schema: Any) -> Json:
        """Requires the tag, even if it has a default. It picks one member, so they may overlap."""
        found, tag = super().tagged_union_schema(schema), schema["discriminator"]
        while isinstance(tag, list):
            tag = tag[-1]
        return {"anyOf": found["oneOf"]} | ({"required": [tag]} if isinstance(tag, str) else {})

    def _field(self, schema: Any) -> Json:
        alias = schema.get("validation_alias")
        if isinstance(alias, list) and not any(isinstance(p, list) and len(p) == 1 for p in alias):
            by_name = self._configs[-1].get("validate_by_name")
            return self.generate_inner(schema["schema"]) if by_name else refused("AliasPath")
        try:
            return self.generate_inner(schema["schema"])
        except pydantic_core.PydanticOmit:
            if schema["schema"]["type"] == "default" or schema.get("required") is False:
                raise
            return refused("SkipJsonSchema on a required field")

    model_field_schema = dataclass_field_schema = typed_dict_field_schema = _field

    def set_schema(self, schema: Any) -> Json:
        """Allows repeats, which Pydantic drops, unless the set has a `min_length`."""
        found, items = super().set_schema(schema), schema.get("items_schema", {"type": "any"})
        if items["type"] == "any":
            found["items"] = {"type": _SCALARS}
        elif not self._is_hashable(items, set()):
            return refused("set of items that cannot be hashed")
        is_listed = all("enum" in way for way in self._ways(found["items"]))
        return found | {"uniqueItems": is_listed or schema.get("min_length", 0) > 1}

    frozenset_schema = set_schema

    def _is_hashable(self, schema: Any, seen: set[str]) -> bool:
        if not isinstance(schema, dict):
            members = schema if isinstance(schema, list | tuple) else ()
            return all(self._is_hashable(member, seen) for member in members)
        kind = schema.get("type")
        if kind == "definition-ref" and (name := schema["schema_ref"]) not in seen:
            return self._is_hashable(self._cores[name], seen | {name})
        if kind in ("list", "set", "deque", "typed-dict", "any", *_MAPS[:3]):
            return False
        function = schema.get("function", {}).get("function")
        made = (
            schema["cls"] if kind in ("model", "dataclass") else getattr(function, "__self__", None)
        )
        if isinstance(made, type) and made.__hash__ is None:
            return False
        if kind == "json" and "schema" not in schema:
            return False
        inner = [schema.get(key) for key in ("schema", "items_schema", "json_schema", "lax_schema")]
        for group in (schema.get(key) for key in ("choices", "fields", "arguments_schema")):
            inner.append(list(group.values()) if isinstance(group, dict) else group)
        return self._is_hashable(inner, seen)

    def dict_schema(self, schema: Any) -> Json:
        anything = {"type": "any"}
        keys, values = schema.get("keys_schema", anything), schema.get("values_schema", anything)
        found = {"type": "object", "additionalProperties": self.generate_inner(values)}
        self.update_with_validations(found, schema, self.ValidationsMapping.object)
        names = self._keys(self.generate_inner(keys))
        if keys["type"] != "any" and not self._is_hashable(keys, set()):
            names = refused("dict whose keys cannot be hashed")
        return found if names in ({}, {"type": "string"}) else found | {"propertyNames": names}

    ordered_dict_schema = counter_schema = frozendict_schema = dict_schema

    def _keys(self, found: Json) -> Json:
        """Returns the schema of a dict's keys: strings that Pydantic may parse as other types."""
        ways = self._ways(found)
        types = {
            str(way.get("type")) if "enum" not in way or "$ref" in found else "" for way in ways
        }
        if types <= {"integer", "number", "boolean"}:
            if any("enum" in way for way in ways):
                return {"enum": [str(value) for way in ways for value in way.get("enum", ())]}
            return quoted(found)
        if len(ways) > 1 and found.keys() == {"anyOf"}:
            return {"anyOf": [self._keys(way) for way in found["anyOf"] if way != {"type": "null"}]}
        if any(_may_be_text(way) for way in ways):
            return found
        return refused("dict whose keys cannot be read from a JSON string")


def _may_be_text(way: Json) -> bool:
    if "enum" in way:
        return any(isinstance(value, str) for value in way["enum"])
    return "string" in way.get("type", "string")


def _is_parsed(way: Json) -> bool:
    """Whether a value's length may differ from that of its JSON."""
    is_text = way.get("format") in (None, "password", "binary", "email")
    return (
        not is_text
        or bool(way.keys() & {"contentSchema", TRIMMED})
        or way.get("uniqueItems") is False
    )
