"""The JSON Schemas of Pydantic's strings, numbers, URLs, dates and enums."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from t5x_lite.constraints.compiler.expressions import satisfiable
from t5x_lite.constraints.compiler.schema import formats, temporal
from t5x_lite.constraints.compiler.schema.keywords import DECIMALS, REFUSED, TRIMMED, pattern_node
from t5x_lite.constraints.compiler.schema.numbers import EXACT_DIGITS

Json = dict[str, Any]

BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
NUMERIC = BOUNDS | {"multiple_of": "multipleOf"}
_REAL = r"[0-9]{1,15}(\.[0-9]{1,15})?"
_BYTES = {"hex": "([0-9a-f]{2})*", "base64": formats.PATTERNS["base64"]}


def refused(what: str) -> Json:
    return {REFUSED: f"Pydantic's {what}"}


def matching(pattern: str) -> Json:
    return {"type": "string", "pattern": f"^({pattern})$"}


def quoted(content: Json) -> Json:
    return {"type": "string", "contentMediaType": "application/json", "contentSchema": content}


def _temporal(pattern_of: Callable[[Any], str]) -> Any:
    def method(self: Any, schema: Any) -> Json:
        found = matching(pattern_of(schema)) | {"format": schema["type"]}
        if (node := pattern_node(found["pattern"])) in satisfiable(node):
            return found
        return refused(f"{schema['type']} within such narrow bounds, or bounds with an offset,")

    return method


class ScalarGenerator(GenerateJsonSchema):
    """Writes the schemas of scalars. Each `*_schema` method takes that kind's core schema."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configs: list[Any] = [{}]  # The configs of the enclosing models.

    def _setting(self, schema: Any, name: str) -> Any:
        return schema.get(name, self._configs[-1].get(f"str_{name}"))

    def str_schema(self, schema: Any) -> Json:
        found = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            letters = {"i": re.I, "s": re.S, "x": re.X, "a": re.A}
            flags = "".join(letter for letter, flag in letters.items() if pattern.flags & flag)
            found["pattern"] = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        if schema.get("ascii_only"):
            found["allOf"] = [matching(formats.PATTERNS["binary"])]
        if self._setting(schema, "strip_whitespace") and (pattern or found.get("minLength")):
            found[TRIMMED] = True
        return found

    def bytes_schema(self, schema: Any) -> Json:
        found, encoding = super().bytes_schema(schema), self._configs[-1].get("val_json_bytes")
        if encoding not in _BYTES:
            # SecretBytes puts its own format in place of the outer one.
            return found | {"format": "binary", "allOf": [{"format": "binary"}]}
        if found.keys() & {"minLength", "maxLength"}:
            return refused(f"bytes of a bounded length in {encoding}")
        return matching(_BYTES[encoding])

    def url_schema(self, schema: Any) -> Json:
        schemes = schema.get("allowed_schemes") or ["https", "http"]
        ways = [f"{re.escape(name)}://" for name in schemes if name != "file"]
        address = f"({'|'.join(ways) or '[]'}){formats.HOST}{formats.PATH}"
        if "file" in schemes and not schema.get("host_required"):
            address += r"|file://(/[\w.-]+)+"
        # Pydantic may add a slash before it counts.
        most = {"maxLength": schema["max_length"] - 1} if schema.get("max_length") else {}
        return matching(address) | {"format": "uri"} | most

    multi_host_url_schema = url_schema
    date_schema = _temporal(temporal.date_pattern)
    datetime_schema = _temporal(temporal.datetime_pattern)
    time_schema = _temporal(temporal.time_pattern)
    timedelta_schema = _temporal(temporal.duration_pattern)

    def uuid_schema(self, schema: Any) -> Json:
        return {"type": "string", "format": f"uuid{schema.get('version') or ''}"}

    def complex_schema(self, schema: Any) -> Json:
        return matching(f"-?{_REAL}(j|[+-]{_REAL}j)?")

    def fraction_schema(self, schema: Any) -> Json:
        bounds = {name: schema[name] for name in BOUNDS if name in schema}
        if not bounds:
            return {"anyOf": [{"type": "number"}, {"type": "string", "format": "fraction"}]}
        # The float of a number on the bound may be on either side of it.
        strict = {BOUNDS[name[0] + "t"]: float(value) for name, value in bounds.items()}
        return {"type": "number"} | strict

    def decimal_schema(self, schema: Any) -> Json:
        number: Json = {
            word: float(schema[name]) for name, word in NUMERIC.items() if name in schema
        }
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        sizes = [(digits and digits - (places or 0), places)]
        if digits is not None and places is None:
            sizes = [(digits - n, n) for n in range(min(digits, EXACT_DIGITS))]
        step = Decimal(str(schema.get("multiple_of", 0))).normalize().as_tuple()
        most = EXACT_DIGITS
        if step.digits == (1,) and int(step.exponent) < 0:
            most = -int(step.exponent)
            del number["multipleOf"]
        ways = []
        for whole, decimals in sizes:
            way: Json = {DECIMALS: most if decimals is None else min(decimals, most)}
            if whole is not None:
                way |= {"exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}
            ways.append(way | ({"not": {"const": 0}} if whole == 0 else {}))
        number = {"type": "number", **number, "allOf": [{"anyOf": ways}]}
        return {"anyOf": [number, quoted(dict(number))]}

    def literal_schema(self, schema: Any) -> Json:
        return self._listed(schema, schema["expected"])

    def enum_schema(self, schema: Any) -> Json:
        return self._listed(schema, [member.value for member in schema["members"]])

    def _listed(self, schema: Any, values: list[Any]) -> Json:
        """Returns an `enum` of the values that Pydantic accepts as JSON, unlike a tuple or date."""
        validator, valid = pydantic_core.SchemaValidator(schema, self._configs[-1]), []
        for value in values:
            try:
                validator.validate_json(text := pydantic_core.to_json(value))
                valid.append(pydantic_core.from_json(text, allow_inf_nan=False))
            except ValueError:
                continue
        if not valid:
            return refused(f"{schema['type']} of {values[:3]}, which no JSON matches,")
        kinds = {{str: "string", int: "integer"}.get(type(value)) for value in valid}
        return {"enum": valid} | ({"type": kinds.pop()} if len(kinds) == 1 and all(kinds) else {})
