"""The commands and their flags."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

from t5x_lite import __version__
from t5x_lite.base.errors import InputError
from t5x_lite.cli import values
from t5x_lite.cli.option_flags import (
    ENGINE_OPTIONS,
    SCORE_OPTIONS,
    SEARCH_OPTIONS,
    SERVER_OPTIONS,
    SOURCE_OPTIONS,
    add_flags,
)
from t5x_lite.readers import FORMATS

DEFAULT_MODEL = "google/flan-t5-small"

_SOURCES = "a hub name, a Hugging Face or LoRA folder, or a T5X or t5x_lite checkpoint"
_VOCABULARY = "a SentencePiece file, or 'bytes' (default: the model's own)"


class UsageError(InputError):
    """The flags are wrong, whatever the files and the model hold."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parsers()
    if argv and argv[0] in commands and "--" not in argv:
        # Only this method takes texts on both sides of a flag; it knows no subcommands or "--".
        return commands[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The top parser, and the parser of each command."""
    parser = _Parser(
        prog="t5x-lite", description="Fast prompted prediction for encoder-decoder models."
    )
    parser.add_argument("--version", action="version", version=f"t5x-lite {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {}
    for name, summary, usage, add_arguments in (
        ("predict", "Generate an answer for each input.", "[TEXT ...]", _add_predict),
        ("score", "Give each target's log-probability.", "[TEXT ...]", _add_score),
        ("rank", "Give the likeliest choices, with probabilities.", "[TEXT ...]", _add_rank),
        ("serve", "Answer requests over HTTP.", "--model MODEL", _add_serve),
        ("export", "Write a model as a Hugging Face folder.", "SOURCE FOLDER", _add_export),
    ):
        commands[name] = command = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"%(prog)s {usage} [options]",
            allow_abbrev=False,
        )
        command.set_defaults(command=name)
        command.add_argument("-q", "--quiet", action="store_true", help="report only errors")
        add_arguments(command)
    return parser, commands


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt").add_argument
    add("--prompt", type=values.text, metavar="TEXT", default="",
        help="text that each output starts with, unless its row has a prompt")  # fmt: skip
    add("--prompt-column", type=values.text, metavar="NAME", help="(default: prompt)")
    _add_input(parser)
    _add_output(parser)
    add_flags(parser.add_argument_group("search"), SEARCH_OPTIONS.values())
    _add_constraint(parser)
    add = parser.add_argument_group("terms").add_argument
    add("--glossary", metavar="FILE", help="a table of terms and the translations to use for them")
    add("--ban", type=values.text, metavar="TEXT", action="append",
        help="a word or phrase that no answer may have; repeat it for more")  # fmt: skip
    _add_model(parser)


def _add_score(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("target")
    add = group.add_argument
    add("--target", type=values.text, metavar="TEXT", action="append",
        help="one for all inputs, one for each TEXT, or several for one TEXT")  # fmt: skip
    add("--target-column", type=values.text, metavar="NAME", help="(default: target)")
    add_flags(group, (SEARCH_OPTIONS[name] for name in SCORE_OPTIONS))
    _add_input(parser)
    _add_output(parser)
    _add_model(parser)


def _add_rank(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choices")
    _add_choices(group.add_mutually_exclusive_group(required=True).add_argument)
    group.add_argument(
        "--top-k", type=int, metavar="N", default=1, help="how many to write (default: 1)"
    )
    add_flags(group, (SEARCH_OPTIONS[name] for name in SCORE_OPTIONS))
    _add_input(parser)
    _add_output(parser)
    _add_model(parser)


def _add_serve(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("server"), SERVER_OPTIONS.values())
    _add_model(parser)


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=_SOURCES)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--vocabulary", metavar="FILE", help=_VOCABULARY)
    add_flags(parser, SOURCE_OPTIONS.values())


def _add_input(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("texts", nargs="*", type=values.text, metavar="TEXT", help="inputs, in place of a file")
    add("-i", "--input", metavar="FILE", help="a file of inputs (default: standard input)")
    add("--input-format", choices=FORMATS, help="(default: by extension, or else text)")
    add("--input-column", type=values.text, metavar="NAME", help="(default: input)")
    add("--prefix", type=values.text, metavar="TEXT", default="",
        help="put before each input, such as 'summarize: '")  # fmt: skip
    add("--encoding", metavar="NAME", help="(default: UTF-8, UTF-16 or Windows-1252)")
    add("--delimiter", type=values.delimiter, metavar="CHAR", help="(default: the header's)")
    add("--no-quotes", dest="quotes", action="store_false", help="a table's quotes are plain text")


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add = group.add_argument
    add("-o", "--output", metavar="FILE", help="(default: standard output)")
    add("--output-format", choices=FORMATS, help="(default: by extension, or else text)")
    add("--no-formula-guard", action="store_true",
        help="in a table, put no ' before a cell that a spreadsheet would run")  # fmt: skip
    add("--progress", action=argparse.BooleanOptionalAction,
        help="draw a progress bar (default: on a terminal)")  # fmt: skip
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="finish the output of a run that was stopped")
    add("--overwrite", action="store_true", help="replace an output file that exists")


def _add_choices(add: Callable[..., object]) -> None:
    add("--choices", nargs="+", type=values.text, metavar="CHOICE",
        help="the answers allowed: separate words, or one with commas")  # fmt: skip
    add("--choices-file", metavar="FILE", help="one choice on each line, or a .json array")


def _add_constraint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("constraint").add_mutually_exclusive_group().add_argument
    _add_choices(add)
    add("--span", action="store_true", default=None, help="the answer is a stretch of the input")
    add("--span-column", type=values.text, metavar="NAME", help="or of the text in this column")
    add("--regex", type=values.text, metavar="PATTERN", help="the whole answer must match it")
    add("--json-schema", metavar="FILE", help="the answer is JSON that fits this schema")
    add("--grammar", metavar="FILE", help="a GBNF or Lark grammar")


def _add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("-m", "--model", default=DEFAULT_MODEL, help=f"{_SOURCES} (default: %(default)s)")
    add("--vocabulary", metavar="FILE", help=_VOCABULARY)
    add_flags(group, ENGINE_OPTIONS.values())
    add("--no-compilation-cache", dest="compilation_cache", action="store_const", const=False,
        help="keep no compiled programs on disk")  # fmt: skip
