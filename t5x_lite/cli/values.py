"""Parsers for the values of flags."""

import argparse
import os


def text(value: str) -> str:
    try:
        # Python keeps the bytes that the locale cannot decode, as it must under LANG=C.
        return value.encode("utf-8", "surrogateescape").decode("utf-8")
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{os.fsencode(value)!r} is not UTF-8 text") from None


def delimiter(value: str) -> str:
    return "\t" if value in ("tab", r"\t") else value
