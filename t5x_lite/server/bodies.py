"""The fields that the routes share. Those of `generate` are derived from its options."""

import dataclasses
import typing
from typing import Annotated, Any

import pydantic

from t5x_lite.text.options import GenerateOptions


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class ConstraintBody(Body):
    """Exactly one of these."""

    choices: list[str] | None = None
    regex: str | None = None
    json_schema: dict[str, Any] | None = None
    gbnf: str | None = None
    lark: str | None = None
    span: str | None = None


class TermsBody(Body):
    required: list[str | list[str]] = []
    banned: list[str] = []
    boosted: dict[str, float] = {}


TextOrIds = str | list[int]
Texts = str | list[int] | list[TextOrIds]
Languages = str | list[str | None] | None
Timeout = Annotated[float | None, pydantic.Field(gt=0, description="In seconds.")]

_AS_JSON: dict[str, Any] = {
    "constraint": ConstraintBody,
    "terms": TermsBody,
    "glossary": dict[str, str | list[str]],
    "stop": str | list[str],
}


def _field(option: dataclasses.Field[Any]) -> tuple[Any, Any]:
    kind = _AS_JSON.get(option.name, option.type) | None
    if option.metadata["per_input"]:
        kind |= list[kind]  # type: ignore[valid-type]
    return kind, pydantic.Field(None, description=option.metadata["help"])


_FIELDS: dict[str, Any] = {each.name: _field(each) for each in dataclasses.fields(GenerateOptions)}

if typing.TYPE_CHECKING:
    OptionsBody = Body
else:
    OptionsBody = pydantic.create_model("Options", __base__=Body, **_FIELDS)


def options_in(body: Body) -> dict[str, Any]:
    """Those of `generate` that the body gives. A null leaves one out."""
    return {name: value for name in _FIELDS if (value := getattr(body, name, None)) is not None}
