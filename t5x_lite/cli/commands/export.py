"""`t5x-lite export`."""

import argparse
import logging

from t5x_lite.cli import flags, model, option_flags

SUMMARY = "Write a model as a Hugging Face folder."
USAGE = "SOURCE FOLDER"

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.MODEL_HELP)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--adapter",
        action="store_true",
        help="write a LoRA checkpoint as a PEFT folder, instead of merging it into its base",
    )
    parser.add_argument("--vocabulary", metavar="FILE", help=flags.VOCABULARY_HELP)
    option_flags.add_flags(parser, option_flags.SOURCE_OPTIONS.values())


def run(args: argparse.Namespace) -> None:
    from t5x_lite.checkpoints.export import export

    where = option_flags.given(args, option_flags.SOURCE_OPTIONS)
    vocabulary = model.vocabulary(args)
    export(args.source, args.folder, adapter=args.adapter, vocabulary=vocabulary, **where)
    logger.info("Wrote %s.", args.folder)
