"""Every text that a Pydantic type's constraint allows passes that type's `validate_json`."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import pathlib
import random
import re
import typing
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import pydantic
import pydantic.networks
import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import JsonSchema
from tests.constraints.walking import accepts, random_json


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)
    DAY = dt.date(2020, 1, 1)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: "Dog | None" = None


class Tidy(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, val_json_bytes="hex", strict=True)
    word: str = Field(min_length=2, max_length=3, alias="Word")
    name: str = Field(pattern="^[a ]{2,}$")
    data: bytes
    colour: Literal[Colour.RED, 5]


class Row(TypedDict):
    day: dt.date


class Point(typing.NamedTuple):
    x: float
    y: uuid.UUID


@dataclasses.dataclass
class Box:
    size: pydantic.PositiveInt
    area: int = dataclasses.field(init=False, default=0)


def model(kind, **options):
    return pydantic.create_model("Model", field=(kind, Field(**options)))


def field(kind, **options):
    return Annotated[kind, Field(**options)]


def named(module, names):
    return [getattr(module, name) for name in names.split()]


NOON = dt.datetime(2024, 2, 28, 12)
EAST = dt.timezone(dt.timedelta(hours=14))
Size = TypeAliasType("Size", pydantic.ByteSize)
SAME = pydantic.AfterValidator(lambda value: value)
IN_THE_SCHEMA = [
    *(bool, int, float, str, bytes, None, Any, Level, Cat, Dog, Row, Point),
    *(dt.date, dt.time, dt.datetime, dt.timedelta, uuid.UUID, pathlib.Path, re.Pattern),
    *(zoneinfo.ZoneInfo, Fraction, tuple[int, str], tuple[()], list[int], dict[str, int]),
    *named(ipaddress, "IPv4Address IPv6Address IPv4Interface IPv6Interface"),
    *named(ipaddress, "IPv4Network IPv6Network"),
    *named(pydantic, "UUID1 UUID3 UUID4 UUID5 UUID6 UUID7 UUID8 AnyUrl AnyHttpUrl HttpUrl"),
    *named(pydantic, "EmailStr NameEmail IPvAnyAddress IPvAnyInterface IPvAnyNetwork"),
    *named(pydantic, "Base64Str Base64Bytes Base64UrlStr Base64UrlBytes SecretStr Json JsonValue"),
    *named(pydantic, "StrictInt StrictFloat StrictBool StrictStr StrictBytes AwareDatetime"),
    *named(pydantic, "NegativeInt NonNegativeFloat PositiveFloat FiniteFloat"),
    *(pydantic.Json[list[int]], pydantic.Json[Cat], pydantic.conbytes(min_length=2, max_length=3)),
    field(Cat | Dog, discriminator="kind"),
    field(str, pattern=r"^\p{Lu}[[:alpha:]]\W\S$"),
]
ONLY_IN_THE_TYPE = [
    *(Decimal, complex, Colour, Tidy, Box, typing.Hashable, Literal[b"x", "y", 1.5, None]),
    *named(pydantic, "NaiveDatetime PastDate FutureDate PastDatetime FutureDatetime ByteSize"),
    *named(pydantic, "FileUrl FtpUrl WebsocketUrl AnyWebsocketUrl"),
    *(getattr(pydantic, name) for name in pydantic.networks.__all__ if name.endswith("Dsn")),
    *(set[int], frozenset[Cat], set[Any], set[Level], collections.deque[int], typing.Sequence[int]),
    *(dict[key, bool] for key in (int, float, bool, Level, Decimal, uuid.UUID, dt.date, Colour)),
    *(dict[int | None, int], dict[pydantic.NegativeInt, int], dict[Literal["a", 1], int]),
    dict[field(str, pattern="^[ab]$"), int],
    *(
        collections.Counter[int],
        collections.OrderedDict[int, int],
        collections.defaultdict[int, int],
    ),
    *(pydantic.Secret[dt.date], field(pydantic.SecretBytes, max_length=2)),
    pydantic.condecimal(max_digits=4, decimal_places=2, gt=1),
    pydantic.condecimal(max_digits=2, decimal_places=2),
    pydantic.condecimal(max_digits=3, strict=True),
    pydantic.condecimal(multiple_of=Decimal("0.01"), le=Decimal("0.3")),
    pydantic.constr(strip_whitespace=True, min_length=1, max_length=2, to_upper=True),
    Annotated[str, pydantic.StringConstraints(ascii_only=True)],
    field(str, pattern=re.compile("^a b$", re.VERBOSE)),
    field(Fraction, ge=Fraction(1, 3), le=1),
    field(dt.date, gt=dt.date(2023, 12, 30), le=dt.date(2025, 1, 2)),
    field(dt.datetime, gt=NOON, lt=NOON + dt.timedelta(days=3)),
    field(pydantic.AwareDatetime, ge=NOON.replace(tzinfo=EAST), le=NOON.replace(day=2, month=3)),
    field(dt.time, gt=dt.time(9, 58, 30), le=dt.time(10, 2)),
    field(dt.timedelta, gt=dt.timedelta(hours=-1), lt=dt.timedelta(days=1, seconds=0.5)),
    field(int | float, gt=3, le=5),
    tuple[Size, Size],
    dict[typing.Hashable, int],
    field(pydantic.HttpUrl, max_length=14),
    field(typing.Sequence[bool], min_length=2),
    field(Annotated[int, SAME], multiple_of=7),
    field(Annotated[str, SAME], pattern="^x+$"),
    *(field(kind, strict=True) for kind in (dt.date, dt.timedelta, uuid.UUID, Level, set[int])),
]


def assert_valid(kind, constraint, rng, count, limit=100):
    adapter = TypeAdapter(kind)
    for text in random_json(constraint, rng, count, limit):
        assert text is not None, kind
        adapter.validate_json(text)


@pytest.mark.parametrize("kind", IN_THE_SCHEMA + ONLY_IN_THE_TYPE, ids=lambda k: str(k)[-50:])
def test_a_type_accepts_all_that_its_constraint_allows(kind):
    assert_valid(kind, JsonSchema(TypeAdapter(kind)), random.Random(0), count=4)


def test_the_formats_of_a_types_own_schema_are_enough():
    rng = random.Random(1)
    for kind in IN_THE_SCHEMA:
        assert_valid(kind, JsonSchema(TypeAdapter(kind).json_schema()), rng, count=2)


def random_type(rng, depth):
    if depth == 0:
        return rng.choice(IN_THE_SCHEMA + ONLY_IN_THE_TYPE)
    left, right = random_type(rng, depth - 1), random_type(rng, rng.randrange(depth))
    forms = [list[left], tuple[left, right], dict[right, left], set[left], model(left)]
    return rng.choice([*forms, typing.Union[left, right], model(right, default=None)])  # noqa: UP007


def test_nested_types_and_unions_are_valid_or_refused():
    rng, compiled = random.Random(0), 0
    for _ in range(40):
        kind = random_type(rng, depth=2)
        try:
            constraint = JsonSchema(TypeAdapter(kind))
        except ConstraintError as error:
            assert re.search("cannot be hashed|dict whose keys", str(error)), kind
            continue
        compiled += 1
        assert_valid(kind, constraint, rng, count=2, limit=220)
    assert compiled > 28


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.HttpUrl, "https://www.example.org:8080/a/b?c=d#e"),
        (pydantic.EmailStr, "ada.lovelace@mail.example.co.uk"),
        (pydantic.PastDate, "1984-02-29"),
        (pydantic.NaiveDatetime, "2024-05-01T10:00:00"),
        (pydantic.IPvAnyNetwork, "192.168.0.0/16"),
        (pydantic.Base64Str, "SGVsbG8sIHdvcmxkIQ=="),
        (pydantic.condecimal(max_digits=5, decimal_places=2), "-123.45"),
        (field(dt.time, ge=dt.time(9), le=dt.time(17)), "17:00:00"),
        (dict[int, set[str]], {"1": ["a", "b"], "-20": []}),
        (Tidy, {"Word": "a b", "name": "a a", "data": "0f", "colour": 5}),
    ],
)
def test_an_ordinary_value_can_be_written(kind, value):
    assert accepts(JsonSchema(TypeAdapter(kind)), json.dumps(value))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((getattr(pydantic, name), name) for name in ("FilePath", "DirectoryPath", "NewPath")),
        (pydantic.ImportString, "ImportString"),
        (pydantic.PaymentCardNumber, "PaymentCardNumber"),
        (type[int], "type"),
        (set[pydantic.NameEmail], "cannot be hashed"),
        (pydantic.Json[pydantic.Base64Str], "contentSchema"),
        (field(pydantic.EmailStr, pattern="^a"), "string constraint"),
        (typing.Callable, "Callable"),
        (set[list[int]], "cannot be hashed"),
        (pydantic.conset(int, min_length=2), "uniqueItems"),
        (field(pydantic.Base64Bytes, min_length=4), "min_length"),
        (field(dt.datetime, gt=NOON, lt=NOON.replace(hour=13)), "datetime"),
        (model(int, validation_alias=pydantic.AliasPath("a", 0)), "AliasPath"),
        (model(SkipJsonSchema[int]), "SkipJsonSchema"),
    ],
)
def test_a_type_that_cannot_be_enforced_is_refused_by_name_unless_optional(kind, name, caplog):
    with pytest.raises(ConstraintError, match=rf"{name}.* is at \$\.field"):
        JsonSchema(model(kind))
    assert random_json(JsonSchema(model(kind, default=None)), random.Random(0), 1, 3) == ["{}"]
    assert name in caplog.text
