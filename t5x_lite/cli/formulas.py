"""Keeps a spreadsheet from running the text of a table's cell as a formula.

A spreadsheet splits a file at the separator of the user's locale, which may not be the file's. A
cell's quotes then count for nothing, as they no longer start a field. So the text after each
separator and line break inside a cell is guarded as the cell's start is.
"""

import re

_FORMULA = r"[\t\r]|[\s\"]*[=+\-@＝＋－＠]"
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")
_SEPARATORS = ",;|\t\r\n"
_INNER_FORMULA = re.compile(r"[ \"]*[=+\-@＝＋－＠]")
# Such as "cold, -5 degrees" or a list's "- item". With no "(" or "!", it can call nothing.
_PROSE = re.compile(r"( +[+\-@]|[+\-@] |-+$)[^(!]*")
_GUARD = re.compile(f"'(?={_FORMULA})")


def guarded(text: str, delimiter: str) -> str:
    """Puts `'` before each stretch that could be a formula. Quotes protect `delimiter` itself."""
    if _NUMBER.fullmatch(text):
        return text
    others = _SEPARATORS.replace(delimiter, "")
    inside = re.sub(f"(?<=[{others}])[^{others}]+", _guard_stretch, text)
    return f"'{inside}" if re.match(_FORMULA, text) else inside


def unguarded(text: str) -> str:
    """Removes the guards, so that two cells can be compared however they were guarded."""
    return _GUARD.sub("", text)


def _guard_stretch(match: re.Match[str]) -> str:
    text = match[0]
    # The bar of "cmd|..." starts another program.
    is_prose = _PROSE.fullmatch(text) and not match.string.startswith("|'", match.end())
    is_formula = _INNER_FORMULA.match(text) and not (is_prose or _NUMBER.fullmatch(text))
    return f"'{text}" if is_formula else text
