"""Language codes, and where each kind of translation model wants them."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.vocabulary import iso_codes

# Each matches a code's token. Its group is the code's name.
FAIRSEQ_CODE = re.compile(r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")
M2M100_CODE = re.compile(r"__([a-z]{2,3})__")
MARIAN_CODE = re.compile(r">>([\w-]+)<<")
MADLAD_CODE = re.compile(r"<2([A-Za-z][\w-]+)>")
_NEAREST = 5


class Framing(NamedTuple):
    """The ids that a model expects around its input and output, for one pair of languages."""

    before_input: tuple[int, ...]
    after_input: tuple[int, ...]
    start: int
    """The decoder's first input."""
    forced_first: tuple[int, ...]
    """What every output begins with."""


class Code(NamedTuple):
    token: str
    id: int


def find_codes(pattern: re.Pattern[str], tokens: Iterable[tuple[int, str]]) -> dict[str, Code]:
    """Finds the language codes among (id, text) pairs, and returns them by name."""
    return {match[1]: Code(text, n) for n, text in tokens if (match := pattern.fullmatch(text))}


@dataclasses.dataclass(frozen=True)
class Languages:
    """A model's language codes. The defaults describe a model that has none."""

    codes: Mapping[str, Code] = dataclasses.field(default_factory=dict)
    source_place: Literal["before_input", "after_input"] | None = None
    target_place: Literal["in_input", "start", "forced_first"] = "in_input"
    default_source: str | None = None
    """The language of inputs when the caller names none, such as "de" or "eng_Latn"."""
    default_target: str | None = None
    """The language of outputs when the caller names none."""
    trained_sources: tuple[str, ...] | None = None
    """The languages that an OPUS-MT reads with no code; empty for a whole family of them."""
    trained_targets: tuple[str, ...] | None = None
    """The languages that an OPUS-MT writes with no code; empty for a whole family of them."""

    @classmethod
    def of_opus_mt(cls, codes: Mapping[str, Code], settings: Mapping[str, Any]) -> "Languages":
        """Reads the `source_lang` and `target_lang` of an OPUS-MT's tokenizer_config.json."""
        sources, targets = (
            iso_codes.languages_in(settings[key]) if settings.get(key) else None
            for key in ("source_lang", "target_lang")
        )
        if codes and len(targets or ()) != 1:
            targets = None  # Only a code can choose among several.
        return cls(
            codes,
            default_source=sources[0] if sources and len(sources) == 1 else None,
            default_target=targets[0] if targets and len(targets) == 1 else None,
            trained_sources=sources,
            trained_targets=targets,
        )

    def with_source(self, framing: Framing, language: str | None) -> Framing:
        if language is None and self.source_place is None:
            return framing
        if language is not None and self.trained_sources is not None:
            _check_trained("source_language", language, self.trained_sources, "from")
            return framing
        if self.source_place is None and self.codes:
            raise InputError(
                f"{named('source_language')} is {language!r}, but this model has codes only for "
                "the target language. Leave it out."
            )
        code = self._code("source_language", self.default_source if language is None else language)
        if self.source_place == "before_input":
            return framing._replace(before_input=(code.id, *framing.before_input))
        return framing._replace(after_input=(*framing.after_input, code.id))

    def with_target(
        self,
        framing: Framing,
        language: str | None,
        own: SpecialTokens,
        encode: Callable[[str], list[int]],
    ) -> Framing:
        """Adds the target language's code to `framing`.

        Args:
            own: The tokeniser's special tokens, without the config's overrides.
            encode: Encodes input text.
        """
        if language == "" and self.target_place == "in_input":
            return framing  # A fine-tuned model may have been taught to do without a code.
        if language is None:
            # A code that belongs in the input may have been typed there.
            if self.target_place == "in_input" or self._has_target(framing):
                return framing
            language = self.default_target
        elif self.trained_targets is not None and self._find(language) is None:
            _check_trained("target_language", language, self.trained_targets, "into")
            return framing
        code = self._code("target_language", language)
        if self.target_place == "in_input":
            return framing._replace(before_input=(*framing.before_input, *encode(code.token)))
        if self.target_place == "start":
            return framing._replace(start=code.id, forced_first=())
        return framing._replace(start=own.end, forced_first=(code.id,))

    def check_has_target(self, input_ids: Sequence[int]) -> None:
        """Refuses an input with no code, which a model of many languages would answer in any."""
        if self.target_place != "in_input" or self.default_target or len(self.codes) < 2:
            return
        if {code.id for code in self.codes.values()}.isdisjoint(input_ids):
            raise InputError(
                f"names no language, but this model writes {len(self.codes)}. Set "
                f"{named('target_language')} to a code, such as {self._nearest('en')[0]!r}."
            )

    def _has_target(self, framing: Framing) -> bool:
        first = (framing.start, *framing.forced_first)
        return any(code.id in first for code in self.codes.values())

    def _find(self, language: str) -> Code | None:
        found = (code for name, code in self.codes.items() if language in (name, code.token))
        return next(found, None)

    def _code(self, option: str, language: str | None) -> Code:
        if not self.codes:
            raise InputError(
                f"{named(option)} is {language!r}, but this model has no language codes. "
                "Leave it out."
            )
        if language is None:
            raise InputError(
                f"This model writes {len(self.codes)} languages. Set {named(option)} to one of "
                f"its codes, such as {self._nearest('en')[0]!r}."
            )
        if code := self._find(language):
            return code
        raise InputError(
            f"{named(option)} is {language!r}, which is not one of this model's "
            f"{len(self.codes)} codes. The nearest are {', '.join(self._nearest(str(language)))}."
        )

    def _nearest(self, language: str) -> list[str]:
        wanted = language.lower()

        def closeness(name: str) -> tuple[bool, float]:
            ratio = difflib.SequenceMatcher(None, wanted, name.lower()).ratio()
            return name.startswith(wanted[:2]), ratio

        return sorted(self.codes, key=closeness, reverse=True)[:_NEAREST]


def _check_trained(option: str, language: str, trained: tuple[str, ...], direction: str) -> None:
    if trained and not iso_codes.is_among(language, trained):
        raise InputError(
            f"{named(option)} is {language!r}, but this model translates only {direction} "
            f"{' or '.join(map(repr, trained))}. Load a model for that language, or leave it out."
        )
