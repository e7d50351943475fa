"""`t5x-lite transcribe`."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import t5x_lite
from t5x_lite.base.errors import FileError, InputError
from t5x_lite.cli import encodings, flags, model, option_flags, steering, transcripts, values
from t5x_lite.cli.flags import UsageError
from t5x_lite.readers import STANDARD_INPUT, name_of, path_of, read_bytes, read_choices
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import Result, Segment

if TYPE_CHECKING:
    from t5x_lite.text.rounds import Done, Part

SUMMARY = "Write down the speech in audio or video files, as text or subtitles."
USAGE = "FILE ..."
DEFAULT_MODEL = "openai/whisper-base"

_OPTIONS = {field.name: field for field in dataclasses.fields(GenerateOptions)}
_STEERING = ("hints", "context", "heal_prompt", "constrain_prompt")
_SEARCH = (
    *("num_beams", "length_penalty", "temperature", "seed", "num_return_sequences"),
    *("max_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "truncate"),
)
_SPEECH = ("source_language", "target_language", "align", "timestamps", "vad_filter")
_BAR = "{l_bar}{bar}| {n:,.0f}/{total:,.0f} s of audio [{elapsed}<{remaining}{postfix}]"
_WARNINGS = {
    "no_speech": "no speech was heard. If it has singing or whispers, pass --no-vad-filter",
    "length": "a part reached the limit on tokens, so words may be missing",
    "dead_end": "it is unfinished, as the constraint allowed no next token",
}

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch: Any = argparse.BooleanOptionalAction
    add = parser.add_argument_group("input").add_argument
    add("files", nargs="+", metavar="FILE", help="audio or video; - is standard input")
    add("--source-language", "--language", metavar="CODE", help="(default: detected)")
    add("--target-language", metavar="CODE", help="en translates the speech into English")
    add("--no-vad-filter", dest="vad_filter", action="store_false", default=None,
        help="also hear the parts in which no voice is detected, as for songs")  # fmt: skip

    group = parser.add_argument_group("output")
    add = group.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="FILE", help="(default: standard output)")
    add("--output-dir", metavar="FOLDER", help="write a file here for each recording")
    add = group.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="replace output files that exist")
    add("--skip-existing", action="store_true", help="keep the files that --output-dir has")
    add = group.add_argument
    add("--output-format", choices=transcripts.EXTENSIONS, action="append",
        help="repeat it for more, with --output-dir (default: by extension, or text)")  # fmt: skip
    add("--align", action="store_true", default=None, help="time each word, in JSON Lines")
    add("--timestamps", action=switch, help=_OPTIONS["timestamps"].metadata["help"])
    add("--progress", action=switch, help="draw a progress bar (default: on a terminal)")

    group = parser.add_argument_group("steering")
    option_flags.add_flags(group, [_OPTIONS[name] for name in _STEERING])
    add = group.add_argument
    add("--hints-file", metavar="FILE", help="one hint on each line, or a .json array")
    add("--prompt", type=values.text, metavar="TEXT", help="text that a transcript starts with")
    flags.add_ban(add)
    flags.add_encoding(add)
    flags.add_constraint(parser, spans=False)
    option_flags.add_flags(parser.add_argument_group("search"), [_OPTIONS[n] for n in _SEARCH])
    flags.add_model(parser, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> None:
    args.files = list(dict.fromkeys(args.files))
    options = _options(args)
    folder = args.output_dir is not None
    output = transcripts.OutputFolder(args) if folder else transcripts.OneOutput(args)
    if not set(output.formats).isdisjoint(transcripts.SUBTITLES):
        options["align"] = True
    elif args.align and "jsonl" not in output.formats:
        raise UsageError("Plain text has no times. With --align, pass --output-format jsonl.")
    wanted = list(filter(output.wants, args.files))
    if skipped := len(args.files) - len(wanted):
        logger.info("%s already has %s transcript(s).", args.output_dir, f"{skipped:,}")
    recordings = {name: audio for name in wanted if (audio := _opened(name)) is not None}
    names, failures = list(recordings), len(wanted) - len(recordings)
    with contextlib.ExitStack() as stack:
        updates = _updates(args, list(recordings.values()), options, stack) if names else ()
        progress = stack.enter_context(_progress(args, list(recordings.values())))
        for update in updates:
            name, result = names[update.job], update.value
            if isinstance(result, Segment):
                progress.reach(update.job, result.end)
            elif not isinstance(result, str):
                progress.finish(update.job)
                failures += not _is_heard(name, update)  # type: ignore[arg-type]
                with tqdm.external_write_mode():
                    output.add(update.job, name, result)
    if failures:
        others = " The others are written." if failures < len(wanted) else ""
        raise InputError(f"{failures:,} of {len(wanted):,} recording(s) failed.{others}")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    # Recordings have no encoding, so a bare --encoding is for the other files.
    args.texts = args.files
    options = option_flags.given(args, [*_STEERING, *_SEARCH, *_SPEECH])
    options |= steering.options(args, steering.read_files(args))
    if (path := args.hints_file) is not None:
        listed = read_choices(path, encodings.of_other_file(args, path), noun="hints")
        options["hints"] = [*listed, *options.get("hints", ())]
    model.check_options(args, options)
    return options


def _opened(name: str) -> "t5x_lite.Audio | None":
    try:
        if name == STANDARD_INPUT:
            if sys.stdin.isatty():
                raise FileError("Standard input is a terminal. Pipe a file in, or give its name.")
            return t5x_lite.Audio(read_bytes(name))
        audio = t5x_lite.Audio(name)
        if path_of(name).is_dir():
            raise FileError(f"{name} is a folder. Give its files, as in {path_of(name)}/*.mp3.")
    except (InputError, FileError) as error:
        logger.error("%s", error)
        return None
    return audio


def _updates(
    args: argparse.Namespace,
    recordings: Sequence[Any],
    options: dict[str, Any],
    stack: contextlib.ExitStack,
) -> Iterator["Part | Done"]:
    """Starts the recordings as jobs, which share batches but each end or fail by itself."""
    from t5x_lite.text import rounds
    from t5x_lite.text.speech.calls import SpeechCalls

    predictor = stack.enter_context(model.load(args))
    if not isinstance(predictor.calls, SpeechCalls):
        raise InputError(f"{args.model} reads text. Pass a Whisper, such as {DEFAULT_MODEL}.")
    many = predictor.calls.generate_iter(recordings, args.prompt, options)
    jobs = iter(many.jobs)
    try:
        first = next(jobs)  # All have the same options, so making one checks them.
    except InputError as error:
        raise UsageError(f"The command {error.problem}" if error.problem else str(error)) from None
    updates = rounds.run(predictor.engine, itertools.chain([first], jobs), many.pace)
    return stack.enter_context(contextlib.closing(updates))


def _is_heard(name: str, done: "Done") -> bool:
    """Reports what went wrong with one recording. An error that is not its own stops the run."""
    name = name_of(name)
    if isinstance(done.error, InputError | FileError):
        problem = getattr(done.error, "problem", "").removeprefix("cannot be heard. ")
        problem = problem or str(done.error)
        subject = "" if problem.startswith(str(path_of(name))) else f"{name}: "
        logger.error(
            "%s%s", subject, f"It {problem}" if subject and problem[0].islower() else problem
        )
        return False
    result: Result = done.result()
    if result.finish_reason in _WARNINGS:
        logger.warning("%s: %s.", name, _WARNINGS[result.finish_reason])
    if result.truncated:
        logger.warning("%s: only its first 30 s were heard.", name)
    return True


@dataclasses.dataclass
class _Progress:
    """Counts the seconds heard, out of those that the files state."""

    bar: tqdm
    lengths: list[float]
    heard: dict[int, float] = dataclasses.field(default_factory=dict)
    finished: int = 0

    def reach(self, number: int, seconds: float) -> None:
        earlier, self.heard[number] = self.heard.get(number, 0), min(seconds, self.lengths[number])
        self.bar.update(min(self.heard[number] - earlier, self.bar.total - self.bar.n))

    def finish(self, number: int) -> None:
        self.finished += 1
        self.bar.set_postfix_str(f"{self.finished:,}/{len(self.lengths):,} files", refresh=False)
        self.reach(number, self.lengths[number])


@contextlib.contextmanager
def _progress(args: argparse.Namespace, recordings: Sequence[Any]) -> Iterator[_Progress]:
    from t5x_lite.speech.audio import stated_seconds

    is_usual = sys.stderr.isatty() and not args.quiet
    is_shown = bool(recordings) and (is_usual if args.progress is None else args.progress)
    lengths = [(is_shown and stated_seconds(each)) or 1.0 for each in recordings]
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=sum(lengths), bar_format=_BAR, disable=not is_shown))
        if is_shown:
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("t5x_lite")]))
        yield _Progress(bar, lengths)
