"""`t5x-lite translate`."""

import argparse
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_lite.base.errors import FileError
from t5x_lite.cli import encodings, flags, inputs, model, option_flags, output, steering, values
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.unknown import UnknownCharacters
from t5x_lite.readers import STANDARD_INPUT, UTF_8, name_of, path_of, read_bytes

if TYPE_CHECKING:
    from t5x_lite.localisation.formats import SourceFile, TranslatedFile

SUMMARY = "Translate text, a gettext catalogue, an HTML page or subtitles."
USAGE = "[FILE | TEXT ...]"
DEFAULT_MODEL = "google-t5/t5-small"
INCOMPLETE = 3
"""The exit status if the output was written with some passages left untranslated."""

_EXTENSIONS = {
    "text": ".txt",
    "lines": ".txt",
    "po": ".po .pot",
    "html": ".html .htm .xhtml",
    "srt": ".srt",
    "vtt": ".vtt",
}
# Translated as plain text, these would lose their structure.
_TABLES = ".csv .tsv .jsonl .xlsx"
_OTHERS = """.ass .doc .docx .epub .gz .ini .json .md .mo .odt .pdf .properties .resx .rst .rtf .ssa
.strings .sub .tex .tmx .ts .xlf .xliff .xml .yaml .yml .zip"""
_SIGNS = {
    "vtt": r"\AWEBVTT",
    "srt": r"\A\s*\d+\s+[\d:,.]+ --> ",
    "po": r'\A(?:#.*\n|\n)*+msgid "',
    "html": r"(?i)\A\s*<(?:!doctype html|html)",
}
_SEARCH_FLAGS = (
    *("source_language", "target_language", "num_beams", "alpha", "length_penalty"),
    *("max_new_tokens", "repetition_penalty", "no_repeat_ngram_size"),
)
_NAMED_PROBLEMS = 10

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("texts", nargs="*", metavar="FILE | TEXT", help="(default: standard input)")
    add("-i", "--input", metavar="FILE", help="the same as FILE")
    add("--input-format", choices=_EXTENSIONS,
        help="(default: by extension, or else text; lines never joins two lines)")  # fmt: skip
    flags.add_encoding(add)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="FILE", help="(default: standard output)")
    add("--overwrite", action="store_true", help="replace an output file that exists")
    add("--progress", action=argparse.BooleanOptionalAction,
        help="draw a progress bar (default: on a terminal)")  # fmt: skip
    group = parser.add_argument_group("translation")
    option_flags.add_flags(group, [option_flags.SEARCH_OPTIONS[name] for name in _SEARCH_FLAGS])
    group.add_argument("--prefix", type=values.text, metavar="TEXT",
        help="put before each sentence (default: for T5, made from the languages)")  # fmt: skip
    group.add_argument("--placeholders", type=values.text, metavar="PATTERN",
        help="a regular expression for more text that comes out unchanged")  # fmt: skip
    flags.add_terms(parser)
    flags.add_model(parser, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    path = _input_path(args)
    format = args.input_format or _format_of(path or "")
    destination = _destination(args, path, format)
    source = _read(args, path, format)
    args.target_language = source.passages.target_language  # A catalogue may name it.
    options = _options(args)

    def translate(texts: list[str]) -> Any:
        predictor = model.load(args)
        if source.passages.target_language is None:
            source.passages.target_language = predictor.vocabulary.source.languages.default_target
        progress = False if args.quiet and not args.progress else args.progress
        return predictor.translate(texts, progress=progress, **options)

    translated = source.translated(translate)
    output.write_whole(destination, translated.data)
    _report(source.passages.name, translated)
    return INCOMPLETE if translated.problems else 0


def _input_path(args: argparse.Namespace) -> str | None:
    """Returns the file to read, or None if the arguments are the text."""
    files = [text for text in args.texts if _names_a_file(text)]
    if len(args.texts) + bool(args.input) > 1 and (files or args.input):
        raise UsageError("Give one file, or texts as arguments. Run it again for another file.")
    if args.texts and not files:
        return None
    path, args.texts = args.input or next(iter(files), STANDARD_INPUT), []
    return str(path)


def _names_a_file(text: str) -> bool:
    """A name that is mistyped is an error, and not a text to translate."""
    known = " ".join([*_EXTENSIONS.values(), _TABLES, _OTHERS]).split()
    if text == STANDARD_INPUT or (" " not in text and text.lower().endswith(tuple(known))):
        return True
    # Path raises on a name that is too long.
    return os.path.exists(text) and ("/" in text or not os.path.isdir(text))  # noqa: PTH110, PTH112


def _format_of(path: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix in _TABLES.split():
        raise UsageError(f"{path} is a table. To translate a column, use t5x-lite predict.")
    if suffix in _OTHERS.split():
        raise UsageError(
            f"{suffix} files cannot be translated. Convert it to .po, .html, .srt or .vtt, or if "
            "it is plain text, pass --input-format text."
        )
    return next((name for name, own in _EXTENSIONS.items() if suffix in own.split()), "text")


def _destination(args: argparse.Namespace, path: str | None, format: str) -> Path | None:
    destination = None if args.output in (None, "-") else path_of(args.output)
    suffix = destination.suffix.lower() if destination else ""
    if suffix in " ".join(_EXTENSIONS.values()).split() and suffix not in [
        ".txt",
        *_EXTENSIONS[format].split(),
    ]:
        raise UsageError(
            f"The input is read as {format}, and the output has the same format, not {suffix}. "
            "Rename --output, or pass --input-format."
        )
    status = None if path is None else inputs.status_of(path)
    if output.check_destination(destination, status) and destination and not args.overwrite:
        raise FileError(f"{destination} exists. Pass --overwrite to replace it.")
    return destination


def _read(args: argparse.Namespace, path: str | None, format: str) -> "SourceFile":
    from t5x_lite.localisation.formats import SourceFile
    from t5x_lite.localisation.passages import Passages

    name = "the text" if path is None else name_of(path)
    passages = Passages(name, args.source_language, args.target_language)
    if path is None:
        data = os.fsencode("\n\n".join(args.texts) + "\n")
        return SourceFile(data, format, passages, UTF_8)
    if path == STANDARD_INPUT and sys.stdin.isatty():
        logger.info("Type the text; Ctrl-D ends it.")
    source = SourceFile(read_bytes(path), format, passages, encodings.of_input(args, path))
    if format == "text" and not args.input_format:
        for other, sign in _SIGNS.items():
            if re.match(sign, source.text):
                raise UsageError(
                    f"{name} looks like {other}. Pass --input-format {other}, or text."
                )
    return source


def _options(args: argparse.Namespace) -> dict[str, Any]:
    from t5x_lite.localisation.markers import MARKER
    from t5x_lite.text.translation.placeholders import USUAL

    options = option_flags.given(args, [*_SEARCH_FLAGS, "prefix", "placeholders"])
    options |= steering.options(args, steering.read_files(args))
    model.check_options(args, options)
    if args.placeholders:
        # The first branch that matches wins, and the formats' own markers must always hold.
        options["placeholders"] = f"{MARKER.pattern}|(?:{args.placeholders})|{USUAL}"
    return options


def _report(name: str, translated: "TranslatedFile") -> None:
    if not translated.results:
        logger.warning("There was nothing to translate in %s.", name)
    for line, cause in translated.problems[:_NAMED_PROBLEMS]:
        logger.error("%s, line %d is left untranslated: %s.", name, line, cause)
    if len(translated.problems) > _NAMED_PROBLEMS:
        logger.error("In all, %s passages are left untranslated.", f"{len(translated.problems):,}")
    unknown = UnknownCharacters()
    for result in translated.results:
        unknown.add(result.unknown)
    unknown.report()
