"""Declares an option once: its default, its check and its help.

Flags and docstrings are derived from the declarations. An error names an option through `named`,
so that it reads `max_length` in Python and `--max-length` on the command line.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from t5x_lite.base import buckets, checks

Check = Callable[[str, Any], Any]
"""Takes an option's name and value, and returns the value in its plain form, or raises."""
Spelling = Callable[[str, Any], str]
"""Takes an option's name and its value or None, and returns them as some caller writes them."""

_spelling = contextvars.ContextVar[Spelling | None]("spelling", default=None)


@dataclasses.dataclass(frozen=True)
class Kind:
    """The values that an option takes, and how a flag spells one. A switch has no `parse`."""

    check: Check
    parse: Callable[[str], Any] | None = None
    metavar: str | None = None
    choices: Sequence[str] | None = None
    repeats: bool = False
    has_flag: bool = True


def whole(minimum: int, maximum: int = 2**31 - 1) -> Kind:
    return Kind(functools.partial(checks.check_int, minimum=minimum, maximum=maximum), int, "N")


def real(minimum: float, maximum: float) -> Kind:
    return Kind(functools.partial(checks.check_float, minimum=minimum, maximum=maximum), float, "X")


def one_of(*choices: str) -> Kind:
    return Kind(functools.partial(checks.check_choice, choices=choices), str, choices=choices)


def lengths(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


SWITCH = Kind(checks.check_flag)
LENGTHS = Kind(buckets.checked, lengths, "N,N,...")


def option(
    default: Any, kind: Kind, description: str, *, per_input: bool = False, **more: Any
) -> Any:
    """A dataclass field. With `per_input`, a call may give one value for each of its inputs.

    An option of `generate` may have these too:
        processor: Its logits processor, as "module:Class" in `search/processors`.
        off: A value that turns it off, as None and 0 do.
        needs_sampling: It is an error without a temperature.
        for_audio: It is an error for a model that reads text.
    """
    metadata = {"kind": kind, "help": description, "per_input": per_input, **more}
    return dataclasses.field(default=default, metadata=metadata)


class Options:
    """The base of a frozen dataclass whose fields are `option`s."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                checked = field.metadata["kind"].check(named(field.name), value)
                object.__setattr__(self, field.name, checked)


def _help(field: dataclasses.Field[Any]) -> str:
    each = " One value, or one for each input." * field.metadata["per_input"]
    return field.metadata["help"] + each


def documents(options: type) -> Callable[[Any], Any]:
    """Adds the help of each option to the `Args` that a function's docstring ends with."""

    def decorate(function: Any) -> Any:
        lines = (f"    {f.name}: {_help(f)}" for f in dataclasses.fields(options))
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])
        return function

    return decorate


def takes(options: type) -> Callable[[Any], Any]:
    """Shows the declared keywords in the signature of a function that takes them as `**options`.

    That way the function knows which of them its caller left out.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        declared = [
            inspect.Parameter(
                f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=f.type
            )
            for f in dataclasses.fields(options)
        ]
        function.__signature__ = signature.replace(parameters=own + declared)
        return documents(options)(function)

    return decorate


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def named(name: str, value: Any = None) -> str:
    """Returns an option, with a value if one is given, as the present caller would write it."""
    if spell := _spelling.get():
        return spell(name, value)
    return name if value is None else f"{name}={value!r}"


@contextlib.contextmanager
def named_by(spell: Spelling) -> Iterator[None]:
    """Within the block, `named` spells options with this function."""
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)


def named_as_flags() -> contextlib.AbstractContextManager[None]:
    return named_by(
        lambda name, value: flag(name) + ("" if value is None or value is True else f" {value}")
    )
