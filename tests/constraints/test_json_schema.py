import enum
import http.server
import itertools
import json
import random
import re
import threading
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import regress

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import JsonSchema
from t5x_lite.constraints.compiler.frames import Frames, matches
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.compiler.schema.keywords import pattern_node
from tests.constraints.walking import BYTES, accepts, follows, make_start, random_json

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)
CASES = {
    "closed object": (
        record("b", a=INTEGER, b=STRING),
        [{"a": 1, "b": 'é"\n'}],
        [{"b": "", "c": 1}],
    ),
    "open object": (
        record(ab=INTEGER) | {"additionalProperties": STRING},
        [{"ab": 1, "a": "", "abc": "x"}],
        [{"ab": "x"}],
    ),
    "anything": ({}, [{"a": [1.5, None, {"b": True}]}, "x"], []),
    "no arguments": (record(), [{}], [{"a": 1}]),
    "any key names": ({"type": "object", "propertyNames": True}, [{"a": 1}], []),
    "no key names": ({"type": "object", "propertyNames": False}, [{}], [{"a": 1}]),
    "contains": ({"type": "array", "contains": True}, [[1]], [[]]),
    "embedded": (
        {"type": "string", "contentMediaType": "application/json", "contentSchema": ABC},
        ['{"a": 1}'],
        ["x", '{"a": ""}'],
    ),
    "no type": ({"properties": {"a": INTEGER}}, [{}], [7]),
    "counted keys": (
        ABC | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}, {"b": 1, "c": 1}, {"a": 1, "b": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "key patterns": (
        {"patternProperties": {"^s_": STRING, "^i_": INTEGER}},
        [{"s_a": "x", "i_": 2}],
        [{"s_a": 1}],
    ),
    "key names": ({"propertyNames": {"enum": ["x", "y"]}}, [{"y": 1}], [{"z": 1}]),
    "array": ({"items": INTEGER, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3]]),
    "tuple": ({"prefixItems": [INTEGER, STRING], "minItems": 1}, [[1], [1, ""]], [[1, "", 1]]),
    "old tuple": (DRAFT_7 | {"items": [INTEGER], "additionalItems": STRING}, [[1, ""]], [[1, 1]]),
    "set": ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [1, 3]], [[1, 1]]),
    "enum": ({"enum": [1, 12, "東", None, {"a": [1]}, [], 1e30]}, [12, "東", {"a": [1]}, []], [2]),
    "filtered enum": ({"enum": ["a", "bb", 1], "type": "string", "maxLength": 1}, ["a"], ["bb", 1]),
    "length": ({"minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["é", "abcd"]),
    "pattern": ({"pattern": r'(^a\d"$)|b'}, ['a1"', "xbx"], ["a1", 'xa1"']),
    "sized pattern": (
        {"pattern": "^(ab)+c?$", "minLength": 4, "maxLength": 5},
        ["abab", "ababc"],
        ["abc", "ababab"],
    ),
    "date": ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "unknown format": ({"type": "string", "format": "semver"}, ["x"], []),
    "digits": ({"type": "number"}, [-0.25, 10**17], [10**18]),
    "draft 4 bounds": (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1.001], [1]),
    "allOf": ({"allOf": [record("a", a=INTEGER), record(b=STRING)]}, [{"a": 1, "b": ""}], [{}]),
    "oneOf keys": (
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        [{"a": 1, "b": 1}, {"b": 1, "c": 1}],
        [{"a": 1, "b": 1, "c": 1}],
    ),
    "oneOf ranges": (INTEGER | {"oneOf": [{"minimum": 2}, {"maximum": 5}]}, [1, 6], [2, 5]),
    "oneOf records": (
        {"oneOf": [record(key, **{key: INTEGER, "x": STRING}) for key in "abcdefgh"]},
        [{"a": 1}, {"h": 1, "x": ""}],
        [{"x": ""}],
    ),
    "not": (
        {"type": ["string", "integer"], "not": {"enum": ["ab", 3]}},
        ["a", "abc", 4],
        ["ab", 3],
    ),
    "if": (
        record("a", a=INTEGER, b=STRING)
        | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        [{"a": 2}, {"a": 1, "b": ""}],
        [{"a": 1}],
    ),
    "dependencies": (ABC | {"dependentRequired": {"a": ["c"]}}, [{"a": 1, "c": 1}, {}], [{"a": 1}]),
    "recursion": (record(kids={"items": {"$ref": "#"}}), [{"kids": [{"kids": [{}]}, {}]}], []),
    "ids": (
        {"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", "type": "null"}}},
        [None],
        [1],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_keyword_allows_what_it_should_and_only_valid_json(name):
    schema, allowed, refused = CASES[name]
    constraint = JsonSchema(schema)
    for value in allowed:
        assert accepts(constraint, json.dumps(value, ensure_ascii=False)), value
        assert accepts(constraint, json.dumps(value, separators=(",", ":"))), value
    for value in refused:
        assert not accepts(constraint, json.dumps(value)), value
    for text in random_json(constraint, random.Random(0), count=8, limit=50):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("name", "example"),
    [
        ("date-time", "2024-05-01T10:00:00.5+02:00"),
        ("time", "23:59:59Z"),
        ("duration", "P1Y2MT3H"),
        ("email", "a.b@example.org"),
        ("hostname", "a-b.example"),
        ("ipv4", "192.0.2.1"),
        ("ipv6", "2001:db8::1"),
        ("uri", "https://example.org/a?b=%20#c"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
    ],
)
def test_a_known_format_is_enforced(name, example):
    constraint = JsonSchema({"format": name})
    assert accepts(constraint, json.dumps(example))
    assert not accepts(constraint, json.dumps(example + " "))
    for text in random_json(constraint, random.Random(0), count=3, limit=50):
        jsonschema.Draft202012Validator.FORMAT_CHECKER.check(json.loads(text), name)


def test_an_enum_is_checked_against_boolean_items():
    schema = DRAFT_7 | {"enum": [[1]], "items": True, "additionalItems": False}
    assert accepts(JsonSchema(schema), "[1]")


def test_number_ranges_agree_with_arithmetic():
    rng = random.Random(0)
    texts = [
        f"{sign}{whole}{part}"
        for sign, whole, part in itertools.product(
            ["", "-"],
            [0, 1, 2, 9, 10, 12, 99, 100, 105],
            ["", ".0", ".05", ".25", ".5", ".50", ".999"],
        )
    ]
    texts = [text for text in texts if float(text) or text[0] != "-"]
    for _ in range(60):
        low, high = sorted(rng.sample([-100, -9.5, -0.05, 0, 0.25, 1, 10, 12.5, 105], 2))
        schema = {"type": rng.choice(["integer", "number"])}
        schema |= rng.choice([{}, {"minimum": low}, {"exclusiveMinimum": low}])
        schema |= rng.choice([{}, {"maximum": high}, {"exclusiveMaximum": high}])
        schema |= rng.choice([{}, {}, {"multipleOf": rng.choice([3, 5, 0.25])}])
        validator = jsonschema.Draft202012Validator(schema)
        valid = [text for text in texts if validator.is_valid(json.loads(text))]
        try:
            cursor = JsonSchema(schema).start(make_start(vocabulary=BYTES))
        except ConstraintError:
            assert not valid, schema
            continue
        found = [text for text in texts if follows(cursor, BYTES.encode(text))]
        assert set(found) <= set(valid), schema
        assert set(map(Fraction, found)) == set(map(Fraction, valid)), schema


def random_schema(rng, depth):
    def inner():
        return rng.random() < 0.7 if rng.random() < 0.2 else random_schema(rng, depth - 1)

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    plain = {
        "type": lambda: rng.sample(["object", "array", "string", "integer", "number", "null"], 2),
        "enum": lambda: rng.sample([0, 1, 2.5, "a", "", None, True, [], {"a": 1}], 3),
        "required": keys,
        "pattern": lambda: "^a+b?$",
        "multipleOf": lambda: 2,
        "uniqueItems": lambda: True,
    }
    for bound in ("imum", "Length", "Items", "Properties"):
        plain["min" + bound] = plain["max" + bound] = lambda: rng.randint(0, 3)
    nested = {
        "properties": lambda: {key: inner() for key in keys()},
        "patternProperties": lambda: {rng.choice(["^a", "b$"]): inner()},
        "dependentSchemas": lambda: {"a": inner()},
        "$ref": lambda: "#/$defs/shared",
    }
    single = ["items", "additionalProperties", "not", "if", "then", "else", "propertyNames"]
    nested |= dict.fromkeys(single, inner)
    nested |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
    schema = {key: plain[key]() for key in rng.sample(sorted(plain), rng.randint(0, 2))}
    return schema | {key: nested[key]() for key in rng.sample(sorted(nested), 2 if depth else 0)}


def test_random_schemas_give_only_valid_json():
    rng, compiled = random.Random(0), 0
    for _ in range(80):
        schema = random_schema(rng, depth=2) | {"$defs": {"shared": random_schema(rng, depth=0)}}
        try:
            constraint = JsonSchema(schema)
        except ConstraintError:
            continue
        compiled += 1
        validator = jsonschema.Draft202012Validator(schema)
        for text in random_json(constraint, rng, count=2, limit=40):
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert compiled > 40


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    age: int = pydantic.Field(ge=0, lt=30)


class Owner(pydantic.BaseModel):
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
    place: tuple[float, float]
    friend: "Owner | None" = None


def test_a_pydantic_model_reads_what_its_constraint_allows():
    owner = Owner(pets=[Cat(kind="cat", colour="red"), Dog(kind="dog", age=3)], place=(1, 2))
    assert accepts(JsonSchema(Owner), owner.model_dump_json())
    assert accepts(JsonSchema(pydantic.TypeAdapter(list[int])), "[1, 2]")
    for text in random_json(JsonSchema(Owner), random.Random(0), count=10):
        Owner.model_validate_json(text)


def ref_chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return DRAFT_7 | {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"enum": [1]}}}


REFUSALS = [
    ('{"type": "string",}', "line 1 column 1[89]"),
    ('{"minimum": 1e999}', "not a JSON number"),
    (record(a={"type": "text"}), r"\$\.properties\.a\.type"),
    ({"pattern": "a("}, "pattern 'a\\(' is malformed.*position 1"),
    ({"pattern": "(?!a)"}, "pattern .* lookahead"),
    ({"contains": INTEGER}, "'contains'"),
    ({"unevaluatedProperties": False}, "'unevaluatedProperties'"),
    ({"items": STRING, "uniqueItems": True}, "'uniqueItems'"),
    ({"multipleOf": 0.01}, "'multipleOf'"),
    ({"multipleOf": 7919}, "'multipleOf'"),
    ({"minProperties": 2}, "'minProperties'"),
    (STRING | {"not": {"pattern": "a"}}, "'not'"),
    (record("a", a={"minimum": 2, "maximum": 1}), "'a' is 'required'"),
    (False, "allow no value"),
    ({"$ref": "#/$defs/gone"}, "gone"),
    ({"$ref": "#/title", "title": "x"}, "not a schema"),
    ({"$ref": "#"}, "back to itself"),
    ('{"items":' * 100 + "{}" + "}" * 100, "64 deep"),
    ("[" * 50_000, "64 deep"),
    (ref_chain(200, lambda ref: {"items": ref}), "64 deep"),
    (ref_chain(40, lambda ref: {"allOf": [ref, ref]}), "limit"),
    ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(30)]}, "limit"),
    ({"description": "x" * 100_000}, "limit is 100,000"),
    ({"anyOf": [{}] * 3000}, "limit is 2,000"),
    ({"minItems": 10**9}, "limit is 100,000"),
    ({"enum": [{1, 2}]}, "holds a set"),
    (7, "not int"),
]


@pytest.mark.parametrize(("schema", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, message):
    with pytest.raises(ConstraintError, match=message):
        JsonSchema(schema)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (STRING | {"pattern": "^(?!x)[a-z]+$"}, "lookahead"),
        ({"type": "array", "contains": INTEGER}, "'contains'"),
        ({"type": "object", "unevaluatedProperties": False}, "'unevaluatedProperties'"),
        ({"type": "number", "multipleOf": 0.01}, "'multipleOf'"),
        ({"$ref": "other.json"}, "never fetched"),
    ],
)
def test_an_optional_part_that_cannot_be_enforced_is_left_out_with_a_warning(part, cause, caplog):
    optional = [
        ({"anyOf": [{"type": "null"}, part]}, "", None),
        (record("b", a=part, b={"const": 1}), r"at \$\.a", {"b": 1}),
        ({"type": "array", "items": part}, "", []),
        ({"type": "object", "additionalProperties": part}, "", {}),
    ]
    for schema, place, only in optional:
        caplog.clear()
        texts = random_json(JsonSchema(schema), random.Random(0), count=4)
        assert [json.loads(text) for text in texts] == [only] * 4
        assert re.search(f"left out.*{cause}.*{place}", caplog.text)
    with pytest.raises(ConstraintError, match=rf"{cause}.* is at \$\.a"):
        JsonSchema(record("a", b={"pattern": r"(b)\1"}, a=part))


def test_patterns_agree_with_an_ecma_262_engine():
    rng, compared = random.Random(0), 0
    pieces = [*"aaé1[[]]^-(()|*+?.$", "[^", "[]", "[^]", "{1,2}", "(?:", "(?<n>", r"\cJ", r"\u{e9}"]
    pieces += [*(rf"\{c}" for c in "dDwWsS/]"), r"\p{L}", r"\P{Ll}", r"\p{Script=Greek}"]
    pieces += [r"\ud83d\ude00"]
    texts = [
        "".join(t) for n in range(3) for t in itertools.product("aéΩ1٣-\r\n\ufeff😀", repeat=n)
    ]
    while compared < 300:
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        try:
            engine = regress.Regex(pattern, "u")
            exact, portable = pattern_node(pattern), pattern_node(pattern, portable=True)
        except regress.RegressError:
            continue
        except ConstraintError as error:
            assert "not at its edge" in str(error)
            continue
        compared += 1
        for text in rng.sample(texts, 25):
            assert matches(portable, text) <= matches(exact, text) == bool(engine.find(text)), (
                pattern
            )


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Éa", "a1"),
        ("^(?<y>[0-9]{4})$", "2024", "202"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"(?i)\A(?P<a>ab)[^]]\Z", "Abc", "ab]"),
    ],
)
def test_a_pattern_is_read_alike_for_values_keys_and_enums(pattern, good, bad):
    keyed = {"patternProperties": {pattern: True}, "additionalProperties": False}
    for schema, value_of in [
        ({"pattern": pattern}, str),
        ({"pattern": pattern, "enum": [good, bad]}, str),
        (keyed, lambda key: {key: 1}),
        (keyed | {"enum": [{good: 1}, {bad: 1}]}, lambda key: {key: 1}),
    ]:
        texts = (json.dumps(value_of(text), ensure_ascii=False) for text in (good, bad))
        assert [accepts(JsonSchema(schema), text) for text in texts] == [True, False]


def test_a_pattern_that_makes_re_backtrack_for_ever_is_harmless():
    constraint = JsonSchema({"enum": ["a" * 60 + "b", "aa"], "pattern": "^(a+)+$"})
    assert set(random_json(constraint, random.Random(0), count=3)) == {'"aa"'}


def test_a_remote_ref_is_refused_and_never_fetched():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            for schema in (
                {"$ref": f"{address}/a.json"},
                {"$id": f"{address}/", "enum": [1], "not": {"$ref": "b.json"}},
            ):
                with pytest.raises(ConstraintError, match="never fetched"):
                    JsonSchema(schema)
            assert accepts(JsonSchema({"$schema": f"{address}/draft", "type": "null"}), "null")
        finally:
            server.shutdown()
    assert requests == []


def test_a_pattern_with_a_million_empty_rounds_is_followed_in_a_few_steps():
    frames = Frames()
    frames.moves(frames.enter(parse_pattern("((a?){1000}){1000}b", "The pattern")))
    assert len(frames._frames) < 50
    constraint = JsonSchema({"pattern": "^((a?){3}){2}b$", "minLength": 7})
    assert set(random_json(constraint, random.Random(0), count=2, limit=10)) == {'"aaaaaab"'}


def test_a_damaged_schema_is_refused_or_works():
    rng, worked = random.Random(0), 0
    keywords = [*jsonschema.Draft202012Validator.VALIDATORS, "dependencies", "$id", "id", "then"]
    values = [0, -1, 2.5, True, False, None, "", "#", "a", [], ["a"], [{}], {}, {"a": 1}, {"a": []}]
    for _ in range(600):
        damage = {key: rng.choice(values) for key in rng.sample(keywords, rng.randint(1, 2))}
        schema = rng.choice([{}, DRAFT_4, DRAFT_7]) | rng.choice([damage, record(a=damage)])
        try:
            constraint = JsonSchema(schema)
        except ConstraintError:
            continue
        worked += constraint.start(make_start(vocabulary=BYTES, limit=30)).mask().any()
    assert 50 < worked < 550
