"""Reads the arguments of `Predictor`'s methods that may be one item or many."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.text.options import check_count, from_column, is_listed
from t5x_lite.text.tasks import TextOrIds, is_one_item


@contextlib.contextmanager
def blaming(index: int, link: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as cause:
        error = type(cause)(f"Input {index} {link}{cause}")
        error.index, error.problem = index, f"{link}{cause}"
        raise error from None


def items_of(name: str, value: Any) -> list[Any]:
    """The inputs or the targets of a call, as a list."""
    if is_one_item(value):
        return [value]
    _refuse_mapping(name, value)
    if isinstance(value, bytes | set | frozenset) or not isinstance(value, Iterable):
        raise InputError(
            f"{name} is a {type(value).__name__}; give a string, a list of ids, or a list of those."
        )
    return list(value)


def stream_of(inputs: Any) -> Iterable[Any]:
    """The inputs of `generate_iter`, which may be endless."""
    inputs = from_column("inputs", inputs)
    _refuse_mapping("inputs", inputs)
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise InputError("generate_iter takes an iterable of inputs. For one, use generate.")
    return inputs


def _refuse_mapping(name: str, value: Any) -> None:
    if isinstance(value, Mapping):
        raise InputError(
            f"{name} is a {type(value).__name__}. Pass one of its columns, as in table['text'], or "
            "a list of its values."
        )


def prompts_for(prompts: Any, count: int) -> list[Any]:
    prompts = from_column("prompts", prompts)
    if not is_listed(prompts) or is_one_item(prompts) or (count == 1 and len(prompts) == 0):
        return [prompts] * count
    check_count("prompts", prompts, count)
    return list(prompts)


def unpacked(item: Any, default_prompt: TextOrIds | None) -> tuple[Any, Any, Mapping[str, Any]]:
    """An item of `generate_iter`, as its input, its prompt and its own options."""
    if not (isinstance(item, tuple) and len(item) in (2, 3)) or is_one_item(item):
        return item, default_prompt, {}
    source, prompt, own = item if len(item) == 3 else (*item, dict[str, Any]())
    if not isinstance(own, Mapping):
        return item, default_prompt, {}
    return source, default_prompt if prompt is None else prompt, own


def choices_of(choices: Any) -> list[str]:
    """The choices of `rank`, without repeats."""
    choices = from_column("choices", choices)
    given = [] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
    if not given or not all(isinstance(each, str) for each in given):
        raise InputError(f"choices is {choices!r:.40}; give a list of one or more strings.")
    return list(dict.fromkeys(given))
