"""Parses a command line."""

import argparse
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from t5x_lite import __version__
from t5x_lite.cli import commands
from t5x_lite.cli.flags import UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"{commands.__name__}.{name}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    top, by_command = build_parsers()
    if argv and argv[0] in by_command and "--" not in argv:
        # Only this method takes texts on both sides of a flag. It cannot parse subcommands or "--".
        return by_command[argv[0]].parse_intermixed_args(argv[1:])
    return top.parse_args(argv)


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the top parser, and the parser of each command."""
    top = _Parser(
        prog="t5x-lite", description="Fast prompted prediction for encoder-decoder models."
    )
    top.add_argument("--version", action="version", version=f"t5x-lite {__version__}")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    by_command: dict[str, argparse.ArgumentParser] = {}
    for name in commands.NAMES:
        module = command_module(name)
        by_command[name] = parser = subparsers.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            usage=f"%(prog)s {module.USAGE} [options]",
            allow_abbrev=False,
        )
        parser.set_defaults(command=name)
        parser.add_argument("-q", "--quiet", action="store_true", help="report only errors")
        module.add_arguments(parser)
    return top, by_command
