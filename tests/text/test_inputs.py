"""Prefixes, sentences, limits, and the containers that inputs come in."""

import asyncio
import dataclasses

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import t5x_lite
from t5x_lite.text.sentences import Document
from t5x_lite.vocabulary import ByteVocabulary
from t5x_lite.vocabulary.languages import Languages
from tests.families.table import saved

SHORT = {"max_new_tokens": 4}
TEXTS = ["one", "two"]


@pytest.fixture(scope="module")
def predictor(byte_predictor):
    return byte_predictor()


def inputs_of(call):
    return [ByteVocabulary().decode(request.input.read()) for request in call.requests]


def test_every_method_puts_the_prefix_before_its_input(predictor):
    async def in_asyncio(text, **options):
        pieces = [piece async for piece in predictor.astream(text, **options)]
        return pieces, await predictor.agenerate(text, **options)

    methods = [
        lambda text, **given: predictor.generate(text, **SHORT, **given),
        lambda text, **given: list(predictor.generate_iter([text], **SHORT, **given)),
        lambda text, **given: list(predictor.stream(text, **SHORT, **given)),
        lambda text, **given: asyncio.run(in_asyncio(text, **SHORT, **given)),
        lambda text, **given: predictor.score(text, "ab", **given),
        lambda text, **given: predictor.rank(text, ["a", "b"], **given),
    ]
    for method in methods:
        assert method("text", prefix="Do this: ") == method("Do this: text") != method("text")
    assert inputs_of(predictor.calls.alternatives("text", "", 2, {"prefix": "Do: "})) == [
        "Do: text"
    ]
    with pytest.raises(t5x_lite.Error, match="prefix only goes before text"):
        predictor.generate([5, 1], prefix="Do: ")


def test_each_sentence_gets_the_prefix_which_nothing_else_sees(predictor):
    options = {"prefix": "Do {it}. cat: ", "split_sentences": True}
    steering = {"glossary": {"cat": "Katze"}, "placeholders": r"\{\w+\}", "draft": True}
    call = predictor.calls.generate("It rains. Why?", None, options | steering)
    assert inputs_of(call) == ["Do {it}. cat: It rains.", "Do {it}. cat: Why?"]
    alone = predictor.calls.generate(["It rains.", "Why?"], None, {"draft": True})
    for request, plain in zip(call.requests, alone.requests, strict=True):
        assert request.settings.keys() == plain.settings.keys()
        np.testing.assert_equal(jax.tree.leaves(request.proposer), jax.tree.leaves(plain.proposer))


def test_a_default_prefix_gives_way_to_the_callers_and_leaves_ids_alone(predictor):
    maker = dataclasses.replace(predictor.calls.maker, default_prefix="own: ")
    calls = dataclasses.replace(predictor.calls, maker=maker)
    call = calls.generate(["a", "a", "a", [100, 1]], None, {"prefix": [None, "", "x: ", None]})
    assert inputs_of(call) == ["own: a", "a", "x: a", "a"]


def test_sentences_are_cut_by_the_rules_of_the_source_language(predictor, byte_folder):
    class FromGerman(ByteVocabulary):
        languages = Languages(default_source="de", trained_sources=("de",))

    text, split = "Am 3. Oktober kommt Herr bzw. Frau Meier.", {"split_sentences": True}
    german = t5x_lite.Predictor.from_pretrained(byte_folder, vocabulary=FromGerman())
    named = split | {"source_language": "de"}
    assert len(predictor.calls.generate(text, None, split).requests) > 1
    for model, options in ((predictor, named), (german, split), (german, named)):
        assert inputs_of(model.calls.generate(text, None, options)) == [text]


@pytest.mark.parametrize(
    ("gap", "answer", "expected"),
    [
        ("", "Hello.", " "),
        ("\u3000", "Hello.", " "),
        ("  ", "It is 中文.", "  "),
        (" ", "你好。", ""),
        (" ", "こんにちは.", ""),
        (" ", "我用 Microsoft Windows。", ""),
        (" \n", "你好。", " \n"),
        ("", "안녕하세요.", " "),
    ],
)
def test_answers_are_joined_as_their_script_wants(gap, answer, expected):
    assert (
        Document([None, None], gap, [(0, 0), (len(gap), len(gap))]).gap_after(0, answer) == expected
    )


def test_a_source_language_is_a_code_or_a_name(predictor):
    def sentences(language):
        options = {"split_sentences": True, "source_language": language}
        return len(predictor.calls.generate("Am 3. Oktober kommt er.", None, options).requests)

    assert (sentences("German"), sentences("de"), sentences("en")) == (1, 1, 2)
    with pytest.raises(t5x_lite.Error, match="Give a code such as 'de'"):
        sentences("Germna")


@pytest.mark.parametrize(("name", "code"), [("marian", ">>nld<<"), ("madlad", "<2de>")])
def test_a_model_of_many_languages_must_be_told_which_to_write(name, code):
    calls = t5x_lite.Predictor.from_pretrained(saved(name).folder).calls
    with pytest.raises(t5x_lite.Error, match="Input 0 names no language"):
        calls.generate("good weather", None, {})
    typed = calls.generate(f"{code} good weather", None, {})
    given = calls.generate("good weather", None, {"target_language": code})
    assert typed.requests[0].input == given.requests[0].input


def test_results_and_streams_put_a_space_where_the_input_had_none(predictor):
    first, second = (each.text for each in predictor.generate(["你好。", "再见。"], **SHORT))
    options = SHORT | {"split_sentences": True}
    assert predictor.generate("你好。再见。", **options).text == f"{first} {second}"
    assert "".join(predictor.stream("你好。再见。", **options)) == f"{first} {second}"


def test_the_default_limit_grows_with_the_input_as_far_as_it_fits(predictor):
    call = predictor.calls.generate([[5] * 10, [5] * 400, [5] * 1000], None, {})
    assert [request.max_new_tokens for request in call.requests] == [256, 1200, 2048]


def test_a_stream_that_ends_at_its_limit_says_so(predictor, caplog):
    async def read(stream):
        return [piece async for piece in stream]

    options = SHORT | {"min_new_tokens": 4}
    plain, awaited = predictor.stream("a", **options), predictor.astream("a", **options)
    assert plain.result is None and list(plain) == asyncio.run(read(awaited))
    assert plain.result == awaited.result == predictor.generate("a", **options)
    assert caplog.text.count("ended at its limit, after 4 tokens") == 2
    caplog.clear()
    stream = predictor.stream("a", constraint=t5x_lite.constraints.Choices(["ab"]))
    assert "".join(stream) == "ab" and stream.result.finish_reason == "eos" and not caplog.text


def shuffled_index(values):
    return pd.Series(values, index=[7, 3])


@pytest.mark.parametrize(
    "column", [np.array, shuffled_index, pa.array, lambda values: pa.chunked_array([values])]
)
def test_a_column_is_a_list(predictor, column):
    def answers(wrap):
        texts, others = wrap(TEXTS), wrap(["a", "b"])
        return (
            predictor.generate(texts, prompts=others, prefix=others, max_new_tokens=wrap([2, 3])),
            list(predictor.generate_iter(texts, **SHORT)),
            predictor.score(texts, others),
            predictor.rank(texts, others),
        )

    assert answers(column) == answers(list)


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, dict])
def test_a_whole_table_is_refused_with_the_way_to_pass_a_column(predictor, make):
    table = make({"text": TEXTS})
    calls = [
        lambda: predictor.generate(table),
        lambda: predictor.generate_iter(table),
        lambda: predictor.score(table, "a"),
        lambda: predictor.score("a", table),
        lambda: predictor.rank(table, ["a"]),
    ]
    if make is not dict:  # A dict's keys are good choices.
        calls += [
            lambda: predictor.rank("a", table),
            lambda: predictor.generate("a", prompts=table),
        ]
    for call in calls:
        with pytest.raises(t5x_lite.Error, match="Pass one of its columns"):
            call()
