"""`t5x-lite serve`."""

import argparse
import functools

from t5x_lite.base import extras
from t5x_lite.cli import flags, model, option_flags
from t5x_lite.server.options import DEFAULT_MAX_PROGRAMS, ServerOptions

SUMMARY = "Answer requests over HTTP."
USAGE = "--model MODEL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    option_flags.add_flags(group, option_flags.SERVER_OPTIONS.values())
    flags.add_model(parser)


def run(args: argparse.Namespace) -> None:
    args.max_programs = DEFAULT_MAX_PROGRAMS if args.max_programs is None else args.max_programs
    model.check_options(args, {})
    options = ServerOptions(**option_flags.given(args, option_flags.SERVER_OPTIONS))
    try:
        from t5x_lite.server import app
    except ModuleNotFoundError as error:
        raise extras.missing(error.name, "serve") from error
    app.serve(functools.partial(model.load, args), args.model, options)
