import dataclasses
import inspect

import pytest

import t5x_lite
from t5x_lite.text.options import EngineOptions, GenerateOptions, OptionTable


@pytest.mark.parametrize("num_inputs", [1, 2, None])
def test_a_list_of_labels_is_not_taken_for_one_constraint_for_each_input(num_inputs):
    with pytest.raises(t5x_lite.Error, match="wrap it in Choices"):
        OptionTable({"constraint": ["yes", "no"]}, num_inputs)


@pytest.mark.parametrize(
    ("method", "options", "others"),
    [
        ("from_pretrained", EngineOptions, {"vocabulary"}),
        ("generate", GenerateOptions, {"prompts", "progress", "timeout"}),
    ],
)
def test_the_keywords_are_the_declared_options(method, options, others):
    function = getattr(t5x_lite.Predictor, method)
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    declared = {field.name: field.default for field in dataclasses.fields(options)}
    assert {name: keywords[name] for name in keywords.keys() - others} == declared
    assert all(f"    {name}: " in function.__doc__ for name in keywords)
