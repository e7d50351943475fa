"""The options of `Predictor.generate`: checked, and dealt out to each input."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5x_lite.base.checks import check_flag, check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.constraints.base import Constraint
from t5x_lite.search.state import MAX_STOP_BYTES, MAX_STOPS

MAX_BEAMS = 1024
_PER_INPUT = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "constraint",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    num_beams: int = 1
    num_return_sequences: int = 1
    alpha: float = 0.6
    early_stopping: bool = False
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    stop: str | Sequence[str] | None = None
    constraint: Constraint | None = None
    constrain_prompt: bool = False
    heal_prompt: bool = False
    truncate: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        self._check_values()
        self._check_stops()
        self._check_agreement()

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def _check_values(self) -> None:
        check_int("num_beams", self.num_beams, minimum=1, maximum=MAX_BEAMS)
        check_int("num_return_sequences", self.num_return_sequences, minimum=1)
        check_int("min_new_tokens", self.min_new_tokens, minimum=0)
        check_float("alpha", self.alpha, minimum=-10, maximum=10)
        check_float("temperature", self.temperature, minimum=0, maximum=1e6)
        for name in ("early_stopping", "constrain_prompt", "heal_prompt", "truncate"):
            check_flag(name, getattr(self, name))
        for name, minimum in (("max_new_tokens", 1), ("top_k", 0), ("no_repeat_ngram_size", 0)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), minimum=minimum)
        if self.seed is not None:
            check_int("seed", self.seed, minimum=0, maximum=2**64 - 1)
        if self.top_p is not None:
            check_float("top_p", self.top_p, minimum=1e-30, maximum=1)
        if self.repetition_penalty is not None:
            check_float("repetition_penalty", self.repetition_penalty, minimum=1e-6, maximum=1e6)

    def _check_stops(self) -> None:
        listed = isinstance(self.stop, Sequence | None)
        if not listed or not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop is {self.stop!r}; give a list of strings that are not empty.")
        if len(self.stops) > MAX_STOPS:
            raise InputError(f"stop has {len(self.stops)} strings; the limit is {MAX_STOPS}.")
        for stop in self.stops:
            if stop != stop.encode(errors="replace").decode():
                raise InputError(f"The stop {stop!a} is not valid Unicode.")
            if len(stop.encode()) > MAX_STOP_BYTES:
                raise InputError(f"The stop {stop!r} is over {MAX_STOP_BYTES} bytes; shorten it.")

    def _check_agreement(self) -> None:
        sampling = self.temperature > 0
        if sampling and self.num_beams > 1:
            raise InputError(
                f"num_beams is {self.num_beams} and temperature is {self.temperature}, but beam "
                "search does not sample. Leave one of them out."
            )
        for name, cuts in (("top_k", self.top_k), ("top_p", self.top_p not in (None, 1))):
            if cuts and not sampling:
                raise InputError(f"{name} only applies to sampling. Give a temperature above 0.")
        if not sampling and self.num_return_sequences > self.num_beams:
            raise InputError(
                f"num_return_sequences is {self.num_return_sequences}, but num_beams is "
                f"{self.num_beams}. Raise num_beams, or sample with a temperature."
            )
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise InputError(
                f"min_new_tokens is {self.min_new_tokens}, but max_new_tokens is only "
                f"{self.max_new_tokens}."
            )


def is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0


def check_count(name: str, values: Sequence[Any], count: int) -> None:
    if len(values) != count:
        raise InputError(
            f"There are {count:,} inputs, but {name} has {len(values):,} values. "
            "Give one for each input."
        )


class OptionTable:
    """A call's options, some of which may have one value for each input."""

    def __init__(self, values: Mapping[str, Any], count: int | None) -> None:
        """`count` is None when the number of inputs is not known."""
        known = [field.name for field in dataclasses.fields(GenerateOptions)]
        if unknown := values.keys() - set(known):
            raise InputError(f"There is no option {min(unknown)!r}. There are: {', '.join(known)}.")
        self._columns = {n: list(values[n]) for n in _PER_INPUT if is_listed(values.get(n))}
        self._shared = {name: value for name, value in values.items() if name not in self._columns}
        constraints = self._columns.get("constraint", [values.get("constraint")])
        # Before the counts, as a list of labels would pass for one constraint for each input.
        if not all(isinstance(each, Constraint | None) for each in constraints):
            raise InputError(
                f"constraint is {values['constraint']!r:.40}; wrap it in Choices, Regex, "
                "JsonSchema, Gbnf or Lark, from t5x_lite.constraints."
            )
        for name, column in self._columns.items():
            if count is None:
                raise InputError(f"{name} takes one value here. Only generate takes a list.")
            check_count(name, column, count)
        if values.get("constrain_prompt") and all(each is None for each in constraints):
            raise InputError("constrain_prompt is set, but there is no constraint. Give one.")
        self._common = None if self._columns else GenerateOptions(**self._shared)

    def row(self, index: int) -> GenerateOptions:
        own = {name: column[index] for name, column in self._columns.items()}
        options = self._common or GenerateOptions(**self._shared, **own)
        if options.seed is None or "seed" in own:
            return options
        return dataclasses.replace(options, seed=(int(options.seed) + index) % 2**64)
