"""Each stated limit: a constraint at it works, and one just past it is refused."""

import json

import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Gbnf, JsonSchema, Lark, Regex
from tests.constraints.walking import BYTES, make_start


def nested(opening, middle, closing):
    return lambda n: opening * n + middle + closing * n


def chain(root, sign, name, body):
    """`n` rules deep."""

    def text(n):
        rules = [f"{name}{k} {sign} {body.format(f'{name}{k + 1}')}" for k in range(2, n)]
        return "\n".join([f"{root} {sign} {name}2", *rules, f'{name}{n} {sign} "c"'])

    return text


def schema(make):
    return lambda n: json.dumps(make(n), separators=(",", ":"))


def keys(n, value):
    return {f"k{k}": value for k in range(n)}


def distinct_characters(n):
    return "".join(chr(0x100 + 2 * k) for k in range(n))


LIMITS = {
    "regex length": (Regex, 10_000, lambda n: "a" * n),
    "grammar length": (Gbnf, 100_000, lambda n: 'root ::= "a"'.ljust(n)),
    "literal length": (Gbnf, 100_000, lambda n: f'root ::= "{"a" * (n - 11)}"'),
    "Lark length": (Lark, 100_000, lambda n: f'start: "{"a" * (n - 9)}"'),
    "Lark regex length": (Lark, 10_000, lambda n: f"start: /{'a' * n}/"),
    "schema length": (JsonSchema, 100_000, lambda n: '{"type":"null"}'.ljust(n)),
    "regex groups": (Regex, 100, nested("(a|b", "c", ")*")),
    "pattern groups": (
        JsonSchema,
        100,
        schema(lambda n: {"pattern": nested("(a|b", "c", ")?")(n)}),
    ),
    "GBNF groups": (Gbnf, 100, lambda n: "root ::= " + nested('("a" | "b" ', "root", ")*")(n)),
    "Lark groups": (Lark, 100, lambda n: "start: " + nested('("a" | "b" ', '"c"', ")*")(n)),
    "GBNF rules": (Gbnf, 1_000, chain("root", "::=", "r", '"a" {}? | "b"')),
    "recursive GBNF rules": (Gbnf, 1_000, chain("root", "::=", "r", '"a" {}? | "b" root')),
    "Lark rules": (Lark, 1_000, chain("start", ":", "r", '"a" {}? | "b"')),
    "Lark terminals": (Lark, 1_000, chain("start", ":", "T", '"a" {}? | "b"')),
    "regex parts": (Regex, 2_000, lambda n: "a?" * n),
    "GBNF parts": (Gbnf, 2_000, lambda n: "root ::= " + '"a" ' * (n - 1) + "root?"),
    "Lark parts": (Lark, 2_000, lambda n: "start: " + '"a" ' * n),
    "regex count": (Regex, 100_000, lambda n: f"a{{{n}}}"),
    "GBNF count": (Gbnf, 100_000, lambda n: f'root ::= "a"{{{n}}} root?'),
    "Lark count": (Lark, 100_000, lambda n: f'start: "a"~{n}'),
    "minLength": (JsonSchema, 100_000, schema(lambda n: {"minLength": n})),
    "minItems": (JsonSchema, 100_000, schema(lambda n: {"minItems": n})),
    "bytes beside a reference": (Gbnf, 2_000, lambda n: f'root ::= <unk> "{"a" * n}"'),
    "ranges beside a reference": (
        Gbnf,
        2_000,
        lambda n: f"root ::= <unk> [{distinct_characters(n)}]",
    ),
    "objects": (JsonSchema, 2_000, schema(lambda n: {"properties": keys(n - 2, {"type": "null"})})),
    "nesting": (JsonSchema, 64, lambda n: nested('{"items":', '{"type":"null"}', "}")(n - 1)),
    "forms": (JsonSchema, 256, schema(lambda n: {"anyOf": [{"const": k} for k in range(n)]})),
    "counted keys": (
        JsonSchema,
        32,
        schema(lambda n: {"properties": keys(n, True), "maxProperties": 16}),
    ),
    "counted members": (
        JsonSchema,
        32,
        schema(lambda n: {"items": {"enum": [*range(n)]}, "uniqueItems": True, "minItems": 16}),
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_stated_limit_is_the_real_one(name):
    kind, limit, text = LIMITS[name]
    assert kind(text(limit)).start(make_start(vocabulary=BYTES)).mask().any()
    with pytest.raises(ConstraintError, match=f"{limit:,}"):
        kind(text(limit + 1))
