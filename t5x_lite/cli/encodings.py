"""Says which `--encoding` applies to each file that a command reads.

Files of one run often differ, and UTF-8 that is read as another encoding is garbled with no error.
So a bare `--encoding NAME` is only the input's, and `--encoding FILE=NAME` is any other file's.
"""

import argparse
import shlex

from t5x_lite.readers import Decoding


def of_input(args: argparse.Namespace, path: str) -> Decoding:
    names = _names_by_file(args)
    return Decoding(names.get(path, names.get("")), option="--encoding ")


def of_other_file(args: argparse.Namespace, path: str) -> Decoding:
    """For a glossary, a grammar and the like."""
    names = _names_by_file(args)
    # With texts as arguments there is no input file, so a bare name can only be meant for this.
    bare = names.get("") if getattr(args, "texts", None) else None
    return Decoding(names.get(path, bare), option=f"--encoding {shlex.quote(path)}=")


def _names_by_file(args: argparse.Namespace) -> dict[str, str]:
    given = (each.rpartition("=") for each in args.encoding or ())
    return {path: name for path, _, name in given}
