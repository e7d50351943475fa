"""The groups of flags that several commands share."""

import argparse
from collections.abc import Callable

from t5x_lite.base.errors import InputError
from t5x_lite.cli import values
from t5x_lite.cli.option_flags import ENGINE_OPTIONS, add_flags
from t5x_lite.readers import FORMATS

DEFAULT_MODEL = "google/flan-t5-small"
MODEL_HELP = "a hub name, a Hugging Face or LoRA folder, or a T5X or t5x_lite checkpoint"
VOCABULARY_HELP = "a SentencePiece file, or 'bytes' (default: the model's own)"


class UsageError(InputError):
    """The flags are wrong, whatever the files and the model hold."""


def add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("texts", nargs="*", type=values.text, metavar="TEXT", help="inputs, in place of a file")
    add("-i", "--input", metavar="FILE", help="a file of inputs (default: standard input)")
    add("--input-format", choices=FORMATS, help="(default: by extension, or else text)")
    add("--input-column", type=values.text, metavar="NAME", help="(default: input)")
    add("--prefix", type=values.text, metavar="TEXT",
        help="put before each input, or each of its sentences, such as 'summarize: ' "
        "(default: the one that the checkpoint was trained with)")  # fmt: skip
    add("--sheet", type=values.text, metavar="NAME", help="(default: the one with the columns)")
    add_encoding(add)
    add("--delimiter", type=values.delimiter, metavar="CHAR", help="(default: the header's)")
    add("--no-quotes", dest="quotes", action="store_false", help="a table's quotes are plain text")


def add_encoding(add: Callable[..., object]) -> None:
    add("--encoding", metavar="[FILE=]NAME", action="append",
        help="the encoding of the input, or of FILE, if it is not UTF-8")  # fmt: skip


def add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add = group.add_argument
    add("-o", "--output", metavar="FILE", help="(default: standard output)")
    add("--output-format", choices=FORMATS, help="(default: by extension, or else text)")
    add("--no-formula-guard", action="store_true",
        help="in a table, put no ' before text that a spreadsheet would run")  # fmt: skip
    add("--progress", action=argparse.BooleanOptionalAction,
        help="draw a progress bar (default: on a terminal)")  # fmt: skip
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="finish the output of a run that was stopped")
    add("--overwrite", action="store_true", help="replace an output file that exists")


def add_choices(add: Callable[..., object]) -> None:
    add("--choices", nargs="+", type=values.text, metavar="CHOICE",
        help="the answers allowed: separate words, or one with commas")  # fmt: skip
    add("--choices-file", metavar="FILE", help="one choice on each line, or a .json array")


def add_constraint(parser: argparse.ArgumentParser, *, spans: bool = True) -> None:
    add = parser.add_argument_group("constraint").add_mutually_exclusive_group().add_argument
    add_choices(add)
    if spans:
        add("--span", action="store_true", default=None, help="the answer is part of the input")
        add("--span-column", type=values.text, metavar="NAME", help="or of the text in this column")
    add("--regex", type=values.text, metavar="PATTERN", help="the whole answer must match it")
    add("--json-schema", metavar="FILE", help="the answer is JSON that fits this schema")
    add("--grammar", metavar="FILE", help="a GBNF or Lark grammar")


def add_terms(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("terms").add_argument
    add("--glossary", metavar="FILE", help="a table of terms and the translations to use for them")
    add_ban(add)


def add_ban(add: Callable[..., object]) -> None:
    add("--ban", type=values.text, metavar="TEXT", action="append",
        help="a word or phrase that no answer may have; repeat it for more")  # fmt: skip


def add_model(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("-m", "--model", default=default, help=f"{MODEL_HELP} (default: %(default)s)")
    add("--vocabulary", metavar="FILE", help=VOCABULARY_HELP)
    add_flags(group, ENGINE_OPTIONS.values())
    add("--no-compilation-cache", dest="compilation_cache", action="store_const", const=False,
        help="keep no compiled programs on disk")  # fmt: skip
