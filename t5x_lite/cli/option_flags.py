"""The library's options as flags. One that is not given is not passed, so defaults live there."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from t5x_lite.cli import values


@dataclasses.dataclass(frozen=True)
class Option:
    """A keyword of `Predictor`. With no `parse`, its flag is a switch."""

    name: str
    help: str
    parse: Callable[[str], Any] | None = None
    metavar: str = "N"
    choices: Sequence[str] | None = None
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def add_to(self, add_argument: Callable[..., object]) -> None:
        if self.parse is None:
            add_argument(self.flag, action="store_true", default=None, help=self.help)
            return
        add_argument(
            self.flag,
            action="append" if self.repeats else "store",
            type=self.parse,
            choices=self.choices,
            metavar=None if self.choices else self.metavar,
            help=self.help,
        )


VOCABULARY = Option(
    "vocabulary", "a SentencePiece file, or 'bytes' (default: the model's own)", str, "FILE"
)
TRUNCATE = Option("truncate", "cut an input that is over the limit, instead of stopping")

MODEL_OPTIONS = (
    VOCABULARY,
    Option("precision", "of the weights (default: float32)", str,
           choices=("float32", "bfloat16", "int8")),
    Option("max_input_tokens", "limit on an input (default: 2048)", values.size),
    Option("max_length", "limit on prompt plus new tokens (default: 2048)", values.size),
    Option("max_batch_size", "inputs decoded at once", values.size),
    Option("prefill_chunk_size", "most prompt tokens in one decoder call", values.size),
    Option("prefill_buckets", "compiled prompt lengths", values.lengths, "N,N,..."),
    Option("decode_buckets", "compiled decoding lengths", values.lengths, "N,N,..."),
    Option("prefix_cache_bytes", "size of the prefix cache; 0 turns it off", values.size_or_zero),
    Option("num_partitions", "devices that the weights are split over", values.size),
    Option("compilation_cache", "where compiled programs are kept between runs", str, "FOLDER"),
)  # fmt: skip

GENERATE_OPTIONS = (
    Option("num_beams", "width of the beam search (default: 1, greedy)", int),
    Option("num_return_sequences", "hypotheses kept for each input", int),
    Option("alpha", "brevity penalty (default: 0.6)", float, "X"),
    Option("early_stopping", "end a search once --num-beams hypotheses have ended"),
    Option("max_new_tokens", "most tokens after the prompt (default: 256)", int),
    Option("min_new_tokens", "fewest tokens after the prompt (default: 0)", int),
    Option("temperature", "sample, at this temperature", float, "X"),
    Option("top_k", "sample among the N likeliest tokens", int),
    Option("top_p", "sample within this much probability", float, "X"),
    Option("seed", "input i, from 0, is sampled with seed N + i", int),
    Option("repetition_penalty", "above 1 discourages repeats", float, "X"),
    Option("no_repeat_ngram_size", "no run of N tokens comes twice", int),
    Option("stop", "end at this text; may be repeated", values.text, "TEXT", repeats=True),
    Option("heal_prompt", "the prompt may end inside a word"),
    Option("constrain_prompt", "prompt and completion together must match the constraint"),
    TRUNCATE,
)

_FLAGS = {option.name: option.flag for option in MODEL_OPTIONS + GENERATE_OPTIONS}
_KEYWORD = re.compile(r"""(?<![\w/'".-])(\w+)\b(?![/'"-])(=True\b|=)?""")


def given(args: argparse.Namespace, options: Sequence[Option]) -> dict[str, Any]:
    pairs = ((option.name, getattr(args, option.name)) for option in options)
    return {name: value for name, value in pairs if value is not None}


def keywords_as_flags(message: str) -> str:
    """Rewords the library's "Raise max_length, or pass truncate=True" for the command line."""

    def replace(match: re.Match[str]) -> str:
        name, assignment = match[1], match[2] or ""
        is_subject = match.start() == 0 and message.startswith(f"{name} is ")
        is_keyword = "_" in name or assignment or is_subject
        if name not in _FLAGS or not is_keyword:
            return match[0]
        has_value = assignment == "=" and message[match.end() : match.end() + 1].strip(" .,")
        return _FLAGS[name] + (" " if has_value else "")

    return _KEYWORD.sub(replace, message)
