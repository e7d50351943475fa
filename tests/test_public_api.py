"""Pins the public names, signatures, flags and gin names to public_api.txt.

After a change that you mean, run `python -m tests.test_public_api` to update that file. It removes
a line only if CHANGELOG.md tells users what to do about that name.
"""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

LISTING = Path(__file__).with_name("public_api.txt")
CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"
CONFIGS = Path(__file__).parents[1] / "configs"

MODULES = (
    "t5x_lite",
    "t5x_lite.adafactor",
    "t5x_lite.checkpoints",
    "t5x_lite.checkpoints.export",
    "t5x_lite.constraints",
    "t5x_lite.data",
    "t5x_lite.decoding",
    "t5x_lite.gin_utils",
    "t5x_lite.models",
    "t5x_lite.network",
    "t5x_lite.partitioning",
    "t5x_lite.ray",
    "t5x_lite.trainer",
    "t5x_lite.utils",
    "t5x_lite.vocabulary",
)
JOBS = {"train": "train", "eval": "evaluate", "infer": "infer"}
# The members that the manual names. A class's other members are internal.
MEMBERS = {
    "Predictor": "from_pretrained generate generate_iter stream score warm_up stats vocabulary "
    "agenerate astream rank alternatives align translate close",
    "EncoderDecoderModel": "predict_batch_with_aux predict_batch score_batch loss_fn init_params",
    "Vocabulary": "encode decode with_spare_characters eos_id pad_id unk_id",
}
# Users get these, and do not construct them.
RETURNED = {"Checkpoint", "Constraint", "Error", "Predictor", "Ranked", "Result", "Vocabulary"}
# Parameters that only the package passes.
INTERNAL = {"added_tokens", "mesh", "spare_characters", "trainable"}


def signature_lines(name, function):
    """A line for each parameter, so that a new option adds a line and changes none."""
    every = inspect.signature(function).parameters.values()
    parameters = [p for p in every if p.name not in {"self", *INTERNAL}]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name}({parameter.kind.description})"
            continue
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        default = re.sub(r"<function (\w+) at \w+>", r"\1", default)
        yield f"{name}({place}: {parameter.name}{default})"


def object_lines(name, value):
    short_name = name.rpartition(".")[2]
    yield name
    if short_name in ("Transformer", "TightPackingConverter"):  # The rest are Flax's or seqio's.
        yield next(signature_lines(name, value))
    elif short_name in RETURNED:
        yield from (f"{name}.{field}" for field in getattr(value, "_fields", ()))
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    elif callable(value):
        yield from signature_lines(name, value)
    for member in MEMBERS.get(short_name, "").split():
        yield from object_lines(f"{name}.{member}", getattr(value, member))


def python_lines():
    from t5x_lite.base.stats import Stats

    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from object_lines(f"{module.__name__}.{name}", getattr(module, name))
    for job, function in JOBS.items():
        module = importlib.import_module(f"t5x_lite.{job}")
        yield from object_lines(f"{module.__name__}.{function}", getattr(module, function))
    yield from (f"t5x_lite.Predictor.stats.{field.name}" for field in dataclasses.fields(Stats))


def flag_lines():
    from t5x_lite.cli.parser import build_parsers
    from t5x_lite.jobs.flags import build_parser

    top, commands = build_parsers()
    parsers = {"t5x-lite": top} | {f"t5x-lite {name}": each for name, each in commands.items()}
    parsers |= {f"python -m t5x_lite.{job}": build_parser(job) for job in JOBS}
    for command, parser in parsers.items():
        for action in parser._actions:
            value = {0: "", None: " VALUE"}.get(action.nargs, " VALUES")
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield f"{command} {flag}{value}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def gin_lines():
    for path in CONFIGS.rglob("*.gin"):
        name = path.relative_to(CONFIGS).as_posix()
        yield f"gin file t5x_lite/configs/{name}"
        yield from (f"gin macro {macro}" for macro in re.findall(r"%([A-Z_]+)\b", path.read_text()))


def route_lines():
    from unittest import mock

    from t5x_lite.server.app import make_app

    for path, methods in make_app(mock.Mock(), None).openapi()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)


@functools.cache
def present():
    return {*python_lines(), *route_lines(), *flag_lines(), *gin_lines()}


def pinned():
    return set(LISTING.read_text().splitlines())


def name_in(line):
    """The word of a line that users know: a parameter, a flag, a route, a gin file or a name."""
    for pattern in (r"\(\w+: (\w+)", r" (--?[\w-]+)", r"([^ .(]+(\.gin)?)(\(.*)?$"):
        if found := re.search(pattern, line):
            return found[1]


def unexplained(lines, changelog):
    """The lines whose names the changelog does not have as code."""
    code = " ".join(re.findall(r"`([^`]+)`", changelog))
    return {
        line
        for line in lines
        if not re.search(rf"(?<![\w-]){re.escape(name_in(line))}(?![\w-])", code)
    }


def test_nothing_public_is_removed_or_changed_unawares():
    assert sorted(pinned() - present()) == []


def test_nothing_becomes_public_without_being_listed():
    assert sorted(present() - pinned()) == []


def test_a_line_may_go_only_if_the_changelog_has_its_name():
    named = {"t5x_lite.Predictor.generate(keyword: seed=None)", "t5x-lite rank --top-k VALUE"}
    named |= {"t5x_lite.load", "route GET /health", "gin file t5x_lite/configs/a.gin"}
    others = {"t5x_lite.Predictor.generate(keyword: stop=None)", "t5x-lite rank --top VALUE"}
    changelog = "`seed=1`, `--top-k`, `t5x_lite.load`, `/health`, `t5x_lite/configs/a.gin`; stop."
    assert unexplained(named | others, changelog) == others


if __name__ == "__main__":
    kept = unexplained(pinned() - present(), CHANGELOG.read_text())
    LISTING.write_text("".join(f"{line}\n" for line in sorted(kept | present())))
    for line in sorted(kept):
        print(f"Restore this, or give its upgrade step in CHANGELOG.md: {line}")
