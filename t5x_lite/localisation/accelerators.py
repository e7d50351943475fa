"""Finds the mark of a label's key, as in "_Open" or "E&xit", and puts it into a translation."""

from collections.abc import Sequence

import regex

from t5x_lite.text.translation.placeholders import USUAL

_LONGEST_LABEL = 10
_PLACEHOLDER = regex.compile(USUAL)
_KEY = regex.compile(rf"(?:{USUAL})(*SKIP)(*FAIL)|[A-Za-z0-9]")


class Accelerators:
    """The accelerators of one catalogue. "_" or "&" is a mark only if some label starts with it."""

    def __init__(self, messages: Sequence[str]) -> None:
        labels = (text for text in messages if regex.match(r"[_&]\p{Lu}(?:\p{Ll}|K\Z)", text))
        self._marks = sorted({label[0] for label in labels})
        self._words = set(regex.findall(r"\p{L}+", " ".join(messages).lower()))

    def find(self, message: str) -> int | None:
        """Returns the offset of the mark. A label starts with a capital, and has its mark once."""
        bare = _PLACEHOLDER.sub(lambda placeholder: "%" * len(placeholder[0]), message)
        if len(message.split()) > _LONGEST_LABEL or not regex.match(r"\W*_?\p{Lu}", bare):
            return None
        for mark in (mark for mark in self._marks if bare.count(mark) == 1):
            word = regex.search(rf"(?<!\w)(\p{{L}}\p{{Ll}}*)?{mark}(\w\p{{Ll}}*|OK)\b", bare)
            if word is None or (word[1] and word[2][0].isupper()):
                continue
            # "fi_le" is a word with a mark, and "pg_dump" is a name.
            if not word[1] or word[1][0].isupper() or word[1] + word[2] in self._words:
                return word.start(2) - 1
        return None


def with_accelerator(text: str, mark: str, key: str) -> str:
    """Marks the same letter, at best where it starts a word, or else the first that a key has."""

    def merit(letter: regex.Match[str]) -> tuple[bool, bool]:
        starts_word = not text[letter.start() - 1 : letter.start()].isalpha()
        return letter[0].lower() == key.lower(), starts_word

    if letter := max(_KEY.finditer(text), key=merit, default=None):
        return text[: letter.start()] + mark + text[letter.start() :]
    label = text.rstrip(".…:： \n")
    return f"{label}({mark}{key.upper()}){text[len(label) :]}"
