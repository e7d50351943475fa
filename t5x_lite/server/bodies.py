"""Declares the JSON fields that the routes share. `generate`'s are derived from its options."""

import dataclasses
import typing
from typing import Annotated, Any

import pydantic

from t5x_lite.text.options import FOR_AUDIO, GenerateOptions


class Body(pydantic.BaseModel):
    """A JSON object in a request. A null field counts as left out; an unknown one is refused."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class ConstraintBody(Body):
    """A constraint has exactly one of these fields."""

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
TextForEach = str | list[str | None] | None
Timeout = Annotated[float | None, pydantic.Field(gt=0, description="In seconds.")]

_AS_JSON: dict[str, Any] = {
    "constraint": ConstraintBody,
    "terms": TermsBody,
    "glossary": dict[str, str | list[str]],
    "hints": list[str] | dict[str, float],
    "stop": str | list[str],
    "sequence_bias": list[list[list[int] | float]],
}


def _field(option: dataclasses.Field[Any]) -> tuple[Any, Any]:
    kind = _AS_JSON.get(option.name, option.type) | None
    if option.metadata["per_input"]:
        kind |= list[kind]  # type: ignore[valid-type]
    return kind, pydantic.Field(None, description=option.metadata["help"])


_FIELDS: dict[str, Any] = {
    each.name: _field(each)
    for each in dataclasses.fields(GenerateOptions)
    if each.name != "logits_processors"  # The server runs nobody's code.
    and each not in FOR_AUDIO
}

if typing.TYPE_CHECKING:
    OptionsBody = Body
else:
    OptionsBody = pydantic.create_model("Options", __base__=Body, **_FIELDS)


def options_in(body: Body) -> dict[str, Any]:
    """Returns the options of `generate` that the body gives."""
    return {name: value for name in _FIELDS if (value := getattr(body, name, None)) is not None}
