import json
import re

import jsonschema
import pytest

from benchmarks import schemas
from t5x_lite import Predictor
from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Choices, Gbnf, JsonSchema, Lark, Regex
from tests.constraints.test_closing import ORDER, PERSON
from tests.masking import masking_first

INPUT = "Ada is 36."


@pytest.fixture(scope="module")
def predictor(tiny_folder):
    """With one length of cache, since each length is compiled."""
    return Predictor.from_pretrained(
        tiny_folder, max_batch_size=8, max_length=64, decode_buckets=[64], prefill_buckets=[64]
    )


def best_eight(predictor, constraint):
    result = predictor.generate(
        INPUT, constraint=constraint, num_beams=8, num_return_sequences=8, max_new_tokens=16
    )
    assert {hypothesis.finish_reason for hypothesis in result.hypotheses} == {"eos"}
    return sorted(hypothesis.text for hypothesis in result.hypotheses)


@pytest.mark.parametrize("strings", [["no", "yes"], ["New", "New York"], ["C++", "a.b"]])
def test_eight_beams_over_two_choices_give_exactly_those_two(predictor, strings):
    assert best_eight(predictor, Choices(strings)) == strings


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        ("red|green|blue", ["blue", "green", "red"]),
        ("[0-6] years old", [f"{n} years old" for n in range(7)]),
    ],
)
def test_eight_beams_give_each_text_of_a_regex_once(predictor, pattern, texts):
    assert best_eight(predictor, Regex(pattern)) == texts


def test_sampling_reaches_every_string_of_a_regex(predictor):
    regex = Regex("(x|xyz)(yw)?")
    results = predictor.generate(
        [INPUT] * 96, constraint=regex, temperature=50.0, seed=0, max_new_tokens=16
    )
    assert {result.text for result in results} == {"x", "xyz", "xyw", "xyzyw"}


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 0}, {"num_beams": 8}], ids=str
)
def test_a_model_without_braces_that_never_closes_writes_valid_json(predictor, options):
    result = predictor.generate(INPUT, constraint=JsonSchema(ORDER), max_new_tokens=60, **options)
    assert (result.finish_reason, result.forced_close) == ("eos", True)
    assert len(result.tokens) <= 60
    jsonschema.validate(json.loads(result.text), ORDER)


def test_a_dead_end_is_reported_and_the_other_rows_go_on(predictor):
    stuck = Lark('start: "a" /(?!b)[b東]/')
    results = predictor.generate([INPUT] * 2, constraint=[stuck, Regex("a{9}")], max_new_tokens=16)
    assert [(r.text, r.finish_reason) for r in results] == [("a", "dead_end"), ("a" * 9, "eos")]


@pytest.mark.parametrize(
    "constraint",
    [Regex("(a b ){9}"), Choices(["a b " * 9]), JsonSchema(PERSON)],
    ids=["regex", "choices", "json"],
)
@pytest.mark.parametrize("num_beams", [1, 8])
def test_a_limit_before_the_grammar_ends_is_reported_as_length(predictor, constraint, num_beams):
    result = predictor.generate(INPUT, constraint=constraint, max_new_tokens=4, num_beams=num_beams)
    assert result.finish_reason == "length"


def test_constrained_and_free_requests_in_one_batch_match_their_solo_runs(predictor):
    nested = Gbnf('root ::= "(" root ")" | [a-c]')
    constraints = [
        None,
        Choices(["yes", "no"]),
        Regex("[0-9]{3}"),
        JsonSchema(PERSON),
        nested,
        None,
    ]
    inputs = [f"{INPUT} {index}" for index in range(len(constraints))]
    together = predictor.generate(inputs, constraint=constraints, max_new_tokens=24)
    for text, constraint, result in zip(inputs, constraints, together, strict=True):
        solo = predictor.generate(text, constraint=constraint, max_new_tokens=24)
        assert (result.tokens, result.finish_reason) == (solo.tokens, solo.finish_reason)


@pytest.mark.parametrize("heal_prompt", [False, True])
@pytest.mark.parametrize("prompt", ["SEL", "SELECT ", "SELECT na", "SELECT name WHERE age <"])
def test_half_typed_text_is_finished_to_a_match(predictor, prompt, heal_prompt):
    pattern = "SELECT (name|age) WHERE age [<>] [0-9]"
    for constraint in (
        Regex(pattern),
        Choices(["SELECT name WHERE age < 3", "SELECT age WHERE age > 4"]),
    ):
        result = predictor.generate(
            INPUT,
            prompts=prompt,
            constraint=constraint,
            constrain_prompt=True,
            heal_prompt=heal_prompt,
            max_new_tokens=40,
        )
        assert result.finish_reason == "eos"
        assert re.fullmatch(pattern, result.text)


SPANS = Gbnf('root ::= <extra_id_0> " " [a-z]{1,6} <extra_id_1> !<extra_id_1> <[32097]>')


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 0}, {"num_beams": 8}], ids=str
)
def test_spans_are_filled_between_sentinels_as_if_by_masking_first(predictor, options):
    options = {"constraint": SPANS, "constrain_prompt": True, "max_new_tokens": 16, **options}
    for prompt, heal in [("", False), ("<extra_id_0> dog ", False), ("<extra_id_0> do", True)]:
        result = predictor.generate(INPUT, prompts=prompt, heal_prompt=heal, **options)
        assert (result.finish_reason, result.tokens[-4], result.tokens[-2]) == ("eos", 32098, 32097)
        assert re.fullmatch("<extra_id_0> [a-z]{1,6} <extra_id_1>.+ <extra_id_2>", result.text)
        with masking_first():
            masked = predictor.generate(INPUT, prompts=prompt, heal_prompt=heal, **options)
        assert masked.tokens == result.tokens


def test_a_stream_gives_the_text_of_a_constrained_result(predictor):
    options = {"constraint": JsonSchema(PERSON), "max_new_tokens": 24}
    streamed = "".join(predictor.stream(INPUT, **options))
    assert streamed == predictor.generate(INPUT, **options).text
    jsonschema.validate(json.loads(streamed), PERSON)


def test_a_refusal_names_the_input_and_the_character(predictor):
    with pytest.raises(ConstraintError, match=r"Input 1 .*'東'"):
        predictor.generate([INPUT] * 2, constraint=[None, Regex("東")])


def test_the_schema_count_tells_valid_refused_and_cut_off_apart(predictor):
    given = {"a": PERSON, "b": {"contains": {}}, "c": {"minItems": 99}}
    records = [{"name": name, "schema": schema} for name, schema in given.items()]
    outcomes = schemas.measure(predictor, records, max_new_tokens=24)
    assert {o.name: o.verdict for o in outcomes} == {"a": "valid", "b": "refused", "c": "length"}
    assert "valid: 1 of 3" in schemas.summary(outcomes)
    assert not schemas.is_valid('{"name": "Ada"}', PERSON)


def test_grammars_keep_their_place_when_the_batch_shrinks(predictor):
    texts = ["a b " * count for count in (9, 8, 7, 1, 1, 1, 1, 1)]
    results = predictor.generate(
        [INPUT] * 8, constraint=[Regex(t) for t in texts], max_new_tokens=60
    )
    assert [(r.text, r.finish_reason) for r in results] == [(text, "eos") for text in texts]


def test_the_default_limit_has_room_for_a_large_schema(tiny_folder):
    predictor = Predictor.from_pretrained(tiny_folder)
    numbers = list(range(150))
    result = predictor.generate(INPUT, constraint=JsonSchema({"const": numbers}))
    assert len(result.tokens) > 256
    assert (json.loads(result.text), result.forced_close) == (numbers, False)
