"""A Hugging Face tokeniser's files, held as bytes, and the tokens that their settings name."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.vocabulary.added_tokens import AddedToken

PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_FILE = "special_tokens_map.json"
ADDED_FILE = "added_tokens.json"
MODEL_FILE = "spiece.model"
FAIRSEQ_FILE = "sentencepiece.bpe.model"
IDS_FILE = "vocab.json"
MERGES_FILE = "merges.txt"
SOURCE_FILE = "source.spm"
TARGET_FILE = "target.spm"
TARGET_IDS_FILE = "target_vocab.json"

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FAIRSEQ_TOKENS = {"bos": "<s>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
_DEFAULT_TOKENS = {
    **dict.fromkeys(("Bart", "Roberta", "MBart", "MBart50", "Nllb"), _FAIRSEQ_TOKENS),
    "M2M100": {"bos": "<s>"},
    "Pegasus": {"mask": "<mask_2>"},
    "Marian": {},
    "T5": {},
}

Json = dict[str, Any]


class TokenizerFiles(Mapping[str, bytes]):
    """Maps each file's name to its content. The `settings` are tokenizer_config.json's."""

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self._contents = dict(sorted(contents.items()))

    def __getitem__(self, name: str) -> bytes:
        return self._contents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def require(self, *names: str) -> None:
        if missing := [name for name in names if name not in self]:
            raise InputError(f"A {self.kind} tokeniser needs {' and '.join(missing)} too.")

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[bytes]:
        """Gives a file's content, and adds its name to an error about it."""
        self.require(name)
        try:
            yield self[name]
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def json(self, name: str) -> Json:
        """Parses a JSON file. A missing file gives an empty dict."""
        try:
            return json.loads(self.get(name, b"{}"))
        except ValueError as error:
            raise InputError(
                f"{name} is not valid JSON ({error}). Correct it, or copy it again."
            ) from None

    def ids(self, name: str) -> dict[str, int]:
        """Parses and checks a file that maps tokens to ids."""
        self.require(name)
        ids = self.json(name)
        for token, index in ids.items():
            if type(index) is not int or index < 0:
                raise InputError(f"{name} gives {token!r} the id {index!r}, not a whole number.")
        return ids

    def with_json(self, name: str, content: Json) -> "TokenizerFiles":
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        return TokenizerFiles({**self, name: text.encode()})

    @functools.cached_property
    def settings(self) -> Json:
        return self.json(SETTINGS_FILE)

    def with_class(self, name: str) -> "TokenizerFiles":
        """Returns a copy whose settings hold the class name and special_tokens_map.json.

        transformers 5 fails on a list of tokens with options in that file, which CodeT5 has.
        """
        settings = self.settings | {"tokenizer_class": name}
        if "added_tokens_decoder" not in settings:  # That key supersedes the file.
            settings |= {key: _typed(entry) for key, entry in self.json(SPECIAL_FILE).items()}
        rest = {file: content for file, content in self.items() if file != SPECIAL_FILE}
        return TokenizerFiles(rest).with_json(SETTINGS_FILE, settings)

    @property
    def kind(self) -> str:
        """The class in short: "MBart50" for MBart50TokenizerFast."""
        name = self.settings.get("tokenizer_class") or ""
        return name.removesuffix("Fast").removesuffix("Tokenizer")

    def token(self, role: str) -> str | None:
        """The text of the token that has a role, such as "eos"."""
        entry = self._entry(role)
        return entry["content"] if isinstance(entry, dict) else entry

    def _entry(self, role: str) -> str | Json | None:
        defaults = {}
        if self.kind in _DEFAULT_TOKENS:
            defaults = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"} | _DEFAULT_TOKENS[self.kind]
        return self.settings.get(f"{role}_token", defaults.get(role))

    def numbered_tokens(self) -> dict[int, AddedToken]:
        """The added tokens whose ids the settings give."""
        if (entries := self.settings.get("added_tokens_decoder")) is not None:
            return {int(n): AddedToken.from_json(n, entry) for n, entry in entries.items()}
        special = {token.content for token in self._special_tokens(())}
        return {
            index: AddedToken(text, index, special=text in special, normalized=text not in special)
            for text, index in self.json(ADDED_FILE).items()
        }

    def added_tokens(self, implied: Sequence[str] = ()) -> list[AddedToken]:
        """Returns the added and special tokens. An id is -1 if the files do not state it.

        Args:
            implied: Special tokens that the class has, whether or not the settings list them.
        """
        special = self._special_tokens(implied)
        names = {token.content for token in special}
        tokens = {
            token.content: dataclasses.replace(
                token, special=token.special or token.content in names
            )
            for _, token in sorted(self.numbered_tokens().items())
        }
        for token in special:
            tokens.setdefault(token.content, token)
        return list(tokens.values())

    def _special_tokens(self, implied: Sequence[str]) -> list[AddedToken]:
        entries = [*map(self._entry, _ROLES)]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self.settings.get(key) or ()
            entries += listed.values() if isinstance(listed, dict) else listed
        full = (e if isinstance(e, dict) else {"content": e} for e in [*entries, *implied] if e)
        return [AddedToken.from_json(-1, entry | {"special": True}) for entry in full]


def _typed(entry: Any) -> Any:
    """Converts entries of special_tokens_map.json to the form of tokenizer_config.json."""
    if isinstance(entry, list):
        return [_typed(each) for each in entry]
    has_options = isinstance(entry, dict) and "content" in entry
    return entry | {"__type": "AddedToken", "special": True} if has_options else entry


def stages(component: Json | None) -> list[Json]:
    """The steps of a normaliser, pre-tokeniser or decoder in tokenizer.json."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    (parts,) = (value for value in component.values() if isinstance(value, list))
    return [stage for part in parts for stage in stages(part)]
