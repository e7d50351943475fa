"""Files that list the answers allowed."""

import json
from pathlib import Path

from t5x_lite.base.errors import InputError
from t5x_lite.readers.lines import UTF_8, Decoding, FilePath, name_of, read_text
from t5x_lite.readers.rows import composed


def read_choices(path: FilePath, decoding: Decoding = UTF_8, *, noun: str = "choices") -> list[str]:
    """Reads the strings of a .json array, or else the lines that are not blank, trimmed."""
    text, name = read_text(path, decoding), name_of(path)
    if Path(path).suffix.lower() == ".json":
        try:
            choices = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}: not valid JSON ({error}).") from None
        if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
            raise InputError(f'{name}: expected an array of strings, such as ["yes", "no"].')
    else:
        choices = [line.strip() for line in text.split("\n") if line.strip()]
    if not choices:
        raise InputError(f"{name}: it has no {noun}. List at least one.")
    return [composed(choice) for choice in choices]
