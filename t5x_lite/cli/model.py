"""Checks the options that the flags give, and loads the model that they name."""

import argparse
from typing import TYPE_CHECKING, Any

import t5x_lite
from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import MAX_BEAMS
from t5x_lite.cli import option_flags
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.settings import may_have_own_settings
from t5x_lite.text.options import EngineOptions, OptionTable

if TYPE_CHECKING:
    from t5x_lite.text.predictor import Predictor


def check_options(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Checks `generate`'s options and the engine's, so that a mistake shows before a slow load."""
    # The model's own number of beams is not known yet, so assume that it has enough.
    has_one_beam = options.get("temperature") or options.get("draft")
    if may_have_own_settings(args) and not has_one_beam and "num_return_sequences" in options:
        options = {"num_beams": MAX_BEAMS} | options
    try:
        EngineOptions(**option_flags.given(args, option_flags.ENGINE_OPTIONS))
        OptionTable(options, None)
    except InputError as error:
        raise UsageError(str(error)) from error


def load(args: argparse.Namespace) -> "Predictor":
    keywords = option_flags.given(args, option_flags.ENGINE_OPTIONS)
    return t5x_lite.Predictor.from_pretrained(args.model, vocabulary=vocabulary(args), **keywords)


def vocabulary(args: argparse.Namespace) -> Any:
    """Returns what `--vocabulary` names: a path, the byte vocabulary or None."""
    if args.vocabulary != "bytes":
        return args.vocabulary

    from t5x_lite.vocabulary import ByteVocabulary

    return ByteVocabulary()
