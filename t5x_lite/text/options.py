"""The options of `Predictor`: declared, checked, and dealt out to each input.

`t5x-lite --help` reads these, so nothing here imports JAX or NumPy.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from t5x_lite.base.buckets import Buckets
from t5x_lite.base.checks import check_biases, check_flag, check_functions
from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import MAX_BEAMS, MAX_STOP_BYTES, MAX_STOPS, MAX_TOP_LOG_PROBS, PRECISIONS
from t5x_lite.base.options import LENGTHS, SWITCH, Kind, Options, named, one_of, option, real, whole
from t5x_lite.base.source_options import SourceOptions

if TYPE_CHECKING:
    from t5x_lite.constraints import Constraint
    from t5x_lite.constraints.hints import Hints
    from t5x_lite.constraints.terms import Terms
    from t5x_lite.text.translation.glossary import Glossary


def _check_stops(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
        raise InputError(f"{name} is {value!r}; give a list of strings that are not empty.")
    if len(stops) > MAX_STOPS:
        raise InputError(f"{name} has {len(stops)} strings; the limit is {MAX_STOPS}.")
    for stop in stops:
        if stop != stop.encode(errors="replace").decode():
            raise InputError(f"The stop {stop!a} is not valid Unicode.")
        if len(stop.encode()) > MAX_STOP_BYTES:
            raise InputError(f"The stop {stop!r} is over {MAX_STOP_BYTES} bytes; shorten it.")
    return tuple(stops)


def _check_constraint(name: str, value: Any) -> "Constraint":
    from t5x_lite.constraints import Constraint

    if not isinstance(value, Constraint):
        raise InputError(
            f"{name} is {value!r:.40}; wrap it in Choices, Regex, JsonSchema, Gbnf, Lark or Span, "
            "from t5x_lite.constraints."
        )
    return value


def _check_terms(name: str, value: Any) -> "Terms":
    from t5x_lite.constraints.terms import Terms

    if not isinstance(value, Terms):
        raise InputError(f"{name} is {value!r:.40}; write t5x_lite.Terms(required=[...]).")
    return value


def _check_hints(name: str, value: Any) -> "Hints":
    from t5x_lite.constraints.hints import check_hints

    return check_hints(name, value)


def _check_glossary(name: str, value: Any) -> "Glossary":
    from t5x_lite.text.translation.glossary import Glossary

    if not isinstance(value, Glossary | Mapping):
        raise InputError(f"{name} is {value!r:.40}; give a dict, such as {{'house': 'Haus'}}.")
    return value if isinstance(value, Glossary) else Glossary.of(value)


def _check_pattern(name: str, value: Any) -> str:
    import regex

    from t5x_lite.text.translation.placeholders import USUAL

    if isinstance(value, bool):
        return USUAL if value else ""
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        flags = "".join(c for c in "aimsx" if value.flags & getattr(re, c.upper()))
        value = f"(?{flags})" * bool(flags) + value.pattern
    if not isinstance(value, str):
        raise InputError(f"{name} is {value!r:.40}; give True or a regular expression.")
    try:
        regex.compile(value)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise InputError(f"{name} is not a regular expression: {error}.") from None
    return value


def _check_early_stopping(name: str, value: Any) -> bool | str:
    return value if value == "never" else check_flag(name, value)


def _check_code(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {value!r}; give one of the model's language codes.")
    return value


def _check_prefix(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {value!r:.40}; give text, such as 'summarize: '.")
    return value


def _check_draft(name: str, value: Any) -> bool | str:
    if not (isinstance(value, str) or value in (None, True, False)):
        raise InputError(f"{name} is {value!r:.40}; give True, False or a text to copy from.")
    return value if isinstance(value, str) else bool(value)


_CODE = Kind(_check_code, str, "CODE")


def _check_cache(name: str, value: Any) -> Any:
    if not isinstance(value, bool | str | os.PathLike):
        raise InputError(f"{name} is {value!r}; give a folder, True or False.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions(SourceOptions):
    """How a model is found and run."""

    precision: str = option("float32", one_of(*PRECISIONS), "The precision of the weights.")
    defaults: str | None = option(
        None,
        one_of("model", "t5x"),
        "Whose search settings hold where a call gives none. By default T5X's for T5 and mT5, and "
        "those of the model's generation_config.json for the rest.",
    )
    max_input_tokens: int = option(2048, whole(1), "The limit on an input.")
    max_length: int = option(2048, whole(1), "The limit on a prompt and its new tokens together.")
    max_batch_size: int | None = option(None, whole(1), "How many inputs are decoded at once.")
    prefill_chunk_size: int | None = option(
        None, whole(1), "The most prompt tokens of one input in one decoder call."
    )
    prefill_buckets: Buckets | None = option(None, LENGTHS, "The prompt lengths to compile.")
    decode_buckets: Buckets | None = option(None, LENGTHS, "The decoding lengths to compile.")
    prefix_cache_bytes: int | None = option(
        None,
        whole(0, 2**62),
        "Memory for inputs and prompts seen before; 0 keeps none. By default 256 MiB, or a "
        "sixteenth of the memory if that is less.",
    )
    max_programs: int | None = option(
        None, whole(4), "Past this many compiled programs, the least recently used are dropped."
    )
    num_partitions: int | None = option(
        None, whole(1), "Splits the model this many ways, and the batch over the other devices."
    )
    compilation_cache: bool | str | os.PathLike[str] = option(
        True, Kind(_check_cache, str, "FOLDER"), "Where compiled programs are kept between runs."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(Options):
    """What one input asks for."""

    prefix: str | None = option(
        None,
        Kind(_check_prefix, str, "TEXT"),
        "Goes before each input, or each of its sentences, such as 'summarize: '.",
        per_input=True,
    )
    num_beams: int = option(
        1, whole(1, MAX_BEAMS), "1 is greedy search, or sampling when there is a temperature."
    )
    num_return_sequences: int = option(1, whole(1), "The hypotheses to keep for each input.")
    alpha: float = option(0.6, real(-10, 10), "The exponent of T5X's brevity penalty.")
    length_penalty: float | None = option(
        None, real(-10, 10), "Ranks and stops beams by transformers' rule, with this exponent."
    )
    early_stopping: bool | str = option(
        False,
        Kind(_check_early_stopping),
        "Stops once as many hypotheses have ended as there are beams. By default, the search stops "
        "once no live beam is ahead at its present length. In Python, 'never' is T5X's rule.",
    )
    max_new_tokens: int | None = option(
        None,
        whole(1),
        "Counted after the prompt. By default 3 for each input token, at least 256, or what fits.",
        per_input=True,
    )
    min_new_tokens: int = option(0, whole(0), "EOS may not come before this many.", per_input=True)
    temperature: float = option(0.0, real(0, 1e6), "Samples, if above 0.", per_input=True)
    top_k: int | None = option(
        None,
        whole(0),
        "Samples among this many tokens.",
        per_input=True,
        processor="truncation:TopK",
        needs_sampling=True,
    )
    top_p: float | None = option(
        None,
        real(1e-30, 1),
        "Samples within this much probability.",
        per_input=True,
        processor="truncation:TopP",
        off=1,
        needs_sampling=True,
    )
    min_p: float | None = option(
        None,
        real(0, 1),
        "Samples among the tokens with at least this share of the best one's probability.",
        per_input=True,
        processor="min_p:MinP",
        needs_sampling=True,
    )
    seed: int | None = option(
        None, whole(0, 2**64 - 1), "Input i, from 0, is sampled with this plus i.", per_input=True
    )
    repetition_penalty: float | None = option(
        None,
        real(1e-6, 1e6),
        "Above 1 discourages repeats.",
        processor="repetition:RepetitionPenalty",
        off=1,
    )
    no_repeat_ngram_size: int | None = option(
        None,
        whole(0),
        "No run of this many tokens comes twice.",
        processor="repetition:NoRepeatNgram",
    )
    sequence_bias: Any = option(
        None,
        Kind(check_biases, has_flag=False),
        "Pairs of ids and a number, which is added to the last id once the others have come.",
        processor="sequence_bias:SequenceBias",
    )
    logits_processors: Sequence[Callable[..., Any]] | None = option(
        None,
        Kind(check_functions, has_flag=False),
        "Pure JAX functions (tokens, length, logits) -> logits, which are compiled into the step.",
        processor="user:UserFunctions",
    )
    stop: tuple[str, ...] | None = option(
        None,
        Kind(_check_stops, str, "TEXT", repeats=True),
        "The output ends with the token that completes one of these strings.",
    )
    constraint: "Constraint | None" = option(
        None, Kind(_check_constraint), "What the completion must match.", per_input=True
    )
    constrain_prompt: bool = option(
        False, SWITCH, "The prompt and the completion together must match the constraint."
    )
    terms: "Terms | None" = option(
        None, Kind(_check_terms), "Words that are required, banned or boosted.", per_input=True
    )
    hints: "Hints | None" = option(
        None,
        Kind(_check_hints, str, "TEXT", repeats=True),
        "Words and phrases that may come: each token that goes on with one gets a bonus, which is "
        "taken back if the phrase is left. A dict gives each its own bonus. With hints, 5 beams "
        "replace a default of greedy search.",
        per_input=True,
    )
    glossary: "Glossary | None" = option(
        None, Kind(_check_glossary), "A dict from words of the input to their translations."
    )
    placeholders: str | bool | None = option(
        None,
        Kind(_check_pattern, str, "PATTERN"),
        "A regular expression. Each match in the input comes out unchanged. In Python and over "
        "HTTP, True stands for the usual ones.",
    )
    align: bool = option(False, SWITCH, "Links each word of the output to its place in the input.")
    top_log_probs: int | None = option(
        None, whole(1, MAX_TOP_LOG_PROBS), "Records this many of the likeliest tokens at each step."
    )
    heal_prompt: bool = option(False, SWITCH, "The prompt may end inside a word.")
    draft: bool | str = option(
        False,
        Kind(_check_draft),
        "Guesses ahead by copying from the input: faster, with the same result. In Python and "
        "over HTTP, it may also be a text to copy from.",
        per_input=True,
    )
    allow_unknown: bool = option(
        False,
        SWITCH,
        "Lets the model read and write the unknown id, and write sentinels, as transformers does.",
    )
    truncate: bool = option(False, SWITCH, "Cuts an input that is over the limit.")
    source_language: str | None = option(
        None,
        _CODE,
        "In the model's codes. It also chooses the rules that split sentences.",
        per_input=True,
    )
    target_language: str | None = option(None, _CODE, "In the model's codes.", per_input=True)
    split_sentences: bool = option(
        False, SWITCH, "Answers each sentence, and joins the answers in the input's lines."
    )
    context: str | None = option(
        None,
        Kind(_check_prefix, str, "TEXT"),
        "What was said before a recording. It holds for every window, and is not in the result.",
        per_input=True,
        for_audio=True,
    )
    timestamps: bool | None = option(
        None,
        SWITCH,
        "Has Whisper time its segments. By default, only in a recording that is over 30 s long.",
        for_audio=True,
    )
    vad_filter: bool = option(
        True,
        SWITCH,
        "Skips the parts of a recording in which no voice is detected. Turn it off for songs.",
        for_audio=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        sampling = self.temperature > 0
        if sampling and self.num_beams > 1:
            raise InputError(
                f"{self._states('num_beams')} and {self._states('temperature')}, but beam search "
                "does not sample. Leave one of them out."
            )
        if self.draft and self.num_beams > 1:
            raise InputError(
                f"{named('draft')} is only for greedy search and sampling, but "
                f"{self._states('num_beams')}, as given or as the model's default. "
                f"Pass {named('num_beams', 1)}, or leave out {named('draft')}."
            )
        for field in () if sampling else dataclasses.fields(self):
            off = None, 0, field.metadata.get("off")
            if field.metadata.get("needs_sampling") and getattr(self, field.name) not in off:
                raise InputError(
                    f"{named(field.name)} only applies to sampling. Give a temperature above 0."
                )
        if not sampling and self.num_return_sequences > self.num_beams:
            raise InputError(
                f"{self._states('num_return_sequences')}, but {self._states('num_beams')}. "
                f"Raise {named('num_beams')}, or sample with a temperature."
            )
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise InputError(
                f"{self._states('min_new_tokens')}, but {self._states('max_new_tokens')}."
            )
        if self.split_sentences and (self.num_return_sequences > 1 or self.constraint):
            other = "a constraint" if self.constraint else named("num_return_sequences")
            raise InputError(f"{named('split_sentences')} does not go with {other}. Leave one out.")
        self._check_required_terms()

    def _check_required_terms(self) -> None:
        has_own = bool(self.terms and self.terms.required)
        sources = {
            "Required terms": has_own,
            named("glossary"): self.glossary,
            named("placeholders"): self.placeholders,
        }
        others = {
            f"sampling ({named('temperature')})": self.temperature > 0,
            "a constraint": self.constraint,
            named("stop"): self.stop,
            named("split_sentences"): self.split_sentences and has_own,
        }
        source, other = (next(filter(each.get, each), None) for each in (sources, others))
        if source and other:
            raise InputError(f"{source} and {other} do not go together. Leave one out.")

    @property
    def pattern(self) -> str:
        """The regular expression of `placeholders`, or the empty string."""
        return str(self.placeholders or "")

    def _states(self, name: str) -> str:
        return f"{named(name)} is {getattr(self, name)}"


FOR_AUDIO = [f for f in dataclasses.fields(GenerateOptions) if "for_audio" in f.metadata]


def is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def from_column(name: str, value: Any) -> Any:
    """A column or an array of NumPy, pandas, Polars or Arrow as a list, and all else as it is."""
    if hasattr(value, "columns") or hasattr(value, "column_names"):
        raise InputError(
            f"{name} is a {type(value).__name__}, which is a whole table. Pass one of its columns, "
            "as in table['text']."
        )
    converters = (getattr(value, each, None) for each in ("to_pylist", "tolist", "to_list"))
    convert = next(filter(None, converters), None)
    return value if convert is None else convert()


def check_count(name: str, values: Sequence[Any], count: int) -> None:
    if len(values) != count:
        raise InputError(
            f"There are {count:,} inputs, but {name} has {len(values):,} values. "
            "Give one for each input."
        )


def _known(names: Iterable[str]) -> dict[str, bool]:
    """Whether each option may differ among the inputs. Refuses any other name."""
    known = {f.name: f.metadata["per_input"] for f in dataclasses.fields(GenerateOptions)}
    if unknown := set(names) - known.keys():
        raise InputError(f"There is no option {min(unknown)!r}. There are: {', '.join(known)}.")
    return known


FillIn = Callable[[Mapping[str, Any]], dict[str, Any]]


class OptionTable:
    """A call's options, some of which may have one value for each input."""

    def __init__(
        self, values: Mapping[str, Any], count: int | None, fill_in: FillIn = dict
    ) -> None:
        """`count` is None when the number of inputs is not known. `fill_in` adds the model's."""
        known = _known(values)
        values = {n: from_column(n, v) if known[n] else v for n, v in values.items()}
        if values.get("glossary") is not None:  # It is indexed once, not for each input.
            values = {**values, "glossary": _check_glossary(named("glossary"), values["glossary"])}
        hints = values.get("hints")
        # A list of strings is one value, for all the inputs.
        if hints is not None and (not is_listed(hints) or all(isinstance(h, str) for h in hints)):
            values = {**values, "hints": _check_hints(named("hints"), hints)}
        self._columns = {n: list(v) for n, v in values.items() if known[n] and is_listed(v)}
        self._shared = {name: value for name, value in values.items() if name not in self._columns}
        # Before the counts, as a list of labels would pass for one constraint for each input.
        constraints = self._columns.get("constraint", [values.get("constraint")])
        for each in filter(lambda each: each is not None, constraints):
            _check_constraint("constraint", each)
        for name, column in self._columns.items():
            if count is None:
                raise InputError(f"{name} takes one value here. Only generate takes a list.")
            check_count(name, column, count)
        if values.get("constrain_prompt") and all(each is None for each in constraints):
            raise InputError(f"{named('constrain_prompt')} is set, but there is no constraint.")
        if "alpha" in values and values.get("length_penalty") is not None:
            raise InputError(
                f"{named('alpha')} chooses T5X's beam rule, and {named('length_penalty')} that of "
                "transformers. Leave one out."
            )
        self.names, self._fill_in = frozenset(values), fill_in
        self._common = None if self._columns else self._completed(self._shared)

    def _completed(self, values: Mapping[str, Any]) -> GenerateOptions:
        """Drops unset options, then applies the model's defaults."""
        given = {k: v for k, v in values.items() if not (v is None is getattr(GenerateOptions, k))}
        return GenerateOptions(**self._fill_in(given))

    def row(self, index: int, more: Mapping[str, Any] | None = None) -> GenerateOptions:
        """One input's options. Those in `more` apply to it alone."""
        if more:
            _known(more)
        own = {name: column[index] for name, column in self._columns.items()} | dict(more or {})
        own = {name: value for name, value in own.items() if value is not None or name == "seed"}
        options = self._completed(self._shared | own) if own or not self._common else self._common
        if options.seed is None or "seed" in own:
            return options
        return dataclasses.replace(options, seed=(int(options.seed) + index) % 2**64)
