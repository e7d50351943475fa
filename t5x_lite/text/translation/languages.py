"""Turns the ISO codes that a translator gives into what a model needs: its codes, or a prefix."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.network.config import ModelConfig
from t5x_lite.vocabulary import iso_codes
from t5x_lite.vocabulary.languages import Languages

_NAMED_CODES = """ar:Arabic bg:Bulgarian bn:Bengali ca:Catalan cs:Czech da:Danish de:German el:Greek
en:English es:Spanish et:Estonian fa:Persian fi:Finnish fr:French ga:Irish gl:Galician he:Hebrew
hi:Hindi hr:Croatian hu:Hungarian id:Indonesian is:Icelandic it:Italian ja:Japanese ko:Korean
lt:Lithuanian lv:Latvian ms:Malay nb:Norwegian nl:Dutch no:Norwegian pl:Polish pt:Portuguese
ro:Romanian ru:Russian sk:Slovak sl:Slovenian sr:Serbian sv:Swedish sw:Swahili ta:Tamil th:Thai
tr:Turkish uk:Ukrainian ur:Urdu vi:Vietnamese zh:Chinese"""
_NAMES = dict(each.split(":") for each in _NAMED_CODES.split())
_CODES = {name.lower(): code for code, name in _NAMES.items()}
_T5_TASK = re.compile(r"(?i)\s*translate (?:from )?(?:(\w+) )?(?:in)?to (\w+)")
_ORIGINAL_T5_PAIRS = {("en", "de"), ("en", "fr"), ("en", "ro")}


@functools.lru_cache(maxsize=256)
def iso_code(language: str | None) -> str | None:
    """Returns the shortest code for "deu", "de-AT", "deu_Latn" or "German"."""
    if language is None:
        return None
    bare = language.strip("_<>")
    return _CODES.get(bare.lower()) or next(iter(iso_codes.languages_in(bare)), None)


def pair_of(
    languages: Languages, source: str | None, target: str | None, text: str
) -> tuple[str, str | None]:
    """Returns the ISO codes of a request: those given, the model's own, or those of a T5 task."""
    task = _T5_TASK.match(text)
    from_task = [_CODES.get((name or "").lower()) for name in (task.groups() if task else "  ")]
    return (
        iso_code(source or languages.default_source) or from_task[0] or "en",
        iso_code(target or languages.default_target) or from_task[1],
    )


def for_model(
    options: Mapping[str, Any], languages: Languages, config: ModelConfig, default_prefix: str
) -> dict[str, Any]:
    """Returns the options of `translate` with its languages as `generate` takes them."""
    source, target = (options.get(f"{side}_language") for side in ("source", "target"))
    for side, value in (("source", source), ("target", target)):
        if not isinstance(value, str | None):
            raise InputError(f"{named(f'{side}_language')} is {value!r:.40}; give one code.")
    if languages.codes or languages.trained_targets is not None:
        if target is None and not (
            languages.default_target or languages.trained_targets is not None
        ):
            raise InputError(f"This model writes many languages. Set {named('target_language')}.")
        codes = {
            "source_language": own_code(source, languages),
            "target_language": own_code(target, languages),
        }
        return {**options, **codes}
    own = {**options, "source_language": iso_code(source), "target_language": None}
    is_own_task = bool(default_prefix) and not _names_others(default_prefix, source, target)
    if config.model_type == "t5" and options.get("prefix") is None and not is_own_task:
        own["prefix"] = _t5_prefix(source or "en", target, config)
    prefix = default_prefix if own.get("prefix") is None else own["prefix"]
    if isinstance(prefix, str) and (task := _T5_TASK.match(prefix)):
        for side, given, name in zip(
            ("source", "target"), (source, target), task.groups(), strict=True
        ):
            if (
                given
                and (code := _CODES.get((name or "").lower()))
                and not iso_codes.is_among(iso_code(given) or given, (code,))
            ):
                raise InputError(
                    f"{named(f'{side}_language')} is {given!r}, but the prefix is {prefix!r}. "
                    f"Give a {named('prefix')} for that language."
                )
    return own


def own_code(language: str | None, languages: Languages) -> str | None:
    """Returns the model's code that is nearest in script and region, or else `language` itself."""
    import langcodes

    if language is None or language in languages.codes or not (code := iso_code(language)):
        return language
    tag = language if langcodes.tag_is_valid(language) else code
    same = [name for name in languages.codes if iso_codes.is_among(name, (code,))]
    return min(same, key=lambda name: langcodes.tag_distance(tag, name), default=tag)


def _names_others(prefix: str, source: str | None, target: str | None) -> bool:
    """Whether a model's own prefix translates between other languages than those asked for."""
    task = re.search(r"translate (?:from )?(\w+) (?:in)?to (\w+)", prefix.lower())
    codes = {name.lower(): code for code, name in _NAMES.items()}
    return task is not None and any(
        asked is not None and word in codes and codes[word] != iso_code(asked)
        for asked, word in zip((source, target), task.groups(), strict=True)
    )


def _t5_prefix(source: str, target: str | None, config: ModelConfig) -> str:
    own_prefix = f"give the task as {named('prefix')}"
    if target is None:
        raise InputError(f"Set {named('target_language')}, such as 'de', or {own_prefix}.")
    pair = iso_code(source) or "", iso_code(target) or ""
    for given, code in zip((source, target), pair, strict=True):
        if code not in _NAMES:
            raise InputError(
                f"There is no T5 task for the language {given!r}. Use an ISO code such as 'de', "
                f"or {own_prefix}."
            )
    # Asked for any other pair, it answers in German or not at all.
    is_original = getattr(config, "mlp_activations", None) == ("relu",)
    if is_original and pair not in _ORIGINAL_T5_PAIRS:
        raise InputError(
            f"T5 translates English to German, French and Romanian, not {_NAMES[pair[0]]} to "
            f"{_NAMES[pair[1]]}. Use another model, or if this one was fine-tuned, {own_prefix}."
        )
    return f"translate {_NAMES[pair[0]]} to {_NAMES[pair[1]]}: "
