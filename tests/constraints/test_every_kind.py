"""Runs each kind of constraint once. scripts/test-colab runs this, with no extra installed."""

import json
import re

import pydantic
import pytest

from t5x_lite.constraints import Choices, Gbnf, JsonSchema, Lark, Regex, Span, Terms

PASSAGE = "Ada lives in London."
QUESTION = f"{PASSAGE} Where does Ada live?"
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["London", "Paris"]}},
    "required": ["city"],
}


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(pattern="^(London|Paris)$")


def is_city(text):
    return text in ("London", "Paris")


KINDS = {
    "choices": (Choices(["London", "Paris"]), is_city),
    "small regex": (Regex(r"\{(London|Paris)\}"), re.compile(r"\{(London|Paris)\}").fullmatch),
    "large regex": (Regex(r"<[A-Za-z]{2,12}>"), re.compile(r"<[A-Za-z]{2,12}>").fullmatch),
    "gbnf": (Gbnf('root ::= "London" | "Paris"'), is_city),
    "lark": (Lark('start: CITY\nCITY: "London" | "Paris"'), is_city),
    "schema": (JsonSchema(PLACE), lambda text: is_city(json.loads(text)["city"])),
    "pydantic": (JsonSchema(Place), Place.model_validate_json),
    "span": (Span(PASSAGE), lambda text: text and text in PASSAGE),
}


@pytest.fixture(scope="module")
def predictor(tiny_folder):
    from t5x_lite import Predictor

    return Predictor.from_pretrained(tiny_folder)


@pytest.mark.parametrize("num_beams", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_a_constraint_is_met(predictor, kind, num_beams):
    constraint, is_met = KINDS[kind]
    result = predictor.generate(
        QUESTION, constraint=constraint, num_beams=num_beams, max_new_tokens=24
    )
    assert result.finish_reason == "eos"
    assert is_met(result.text)


def test_a_required_term_is_written(predictor):
    result = predictor.generate(
        QUESTION, terms=Terms(required=["Paris"]), num_beams=4, max_new_tokens=24
    )
    assert "Paris" in result.text
