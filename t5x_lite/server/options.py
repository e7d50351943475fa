"""Declares the server's options. `t5x-lite --help` reads them, so this imports little."""

import dataclasses
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import SWITCH, Kind, Options, option, real, whole

DEFAULT_MAX_PROGRAMS = 200


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} is {value!r}; give some text.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", Kind(_check_text, str, "ADDRESS"), "Where to listen.")
    port: int = option(8000, whole(0, 65535), "The port. 0 takes a free one.")
    api_key_file: str | None = option(
        None, Kind(_check_text, str, "FILE"), "Holds the key that clients send as a bearer token."
    )
    no_api_key: bool = option(False, SWITCH, "Listens beyond this machine with no key.")
    prefix: str | None = option(
        None,
        Kind(lambda name, text: text, str, "TEXT"),
        "Goes before each input of a request that has no prefix of its own.",
    )
    warm_up_beams: int = option(
        4, whole(1), "Compiles greedy search and this many beams before it is ready."
    )
    max_body_bytes: int = option(2**20, whole(1), "The limit on a request's body.")
    max_audio_bytes: int = option(25 * 2**20, whole(1), "The limit on a body with a recording.")
    max_audio_seconds: float = option(7200.0, real(0.01, 1e7), "The limit on a decoded recording.")
    max_recordings: int = option(64, whole(1), "With this many under way, more get a 429.")
    max_inputs: int = option(1024, whole(1), "The limit on a request's inputs times its samples.")
    max_choices: int = option(10_000, whole(1), "The limit on the choices, or terms, in one list.")
    max_beams: int = option(16, whole(1), "The limit on beams, and on sequences for one input.")
    max_tokens: int = option(2048, whole(1), "The limit on new tokens.")
    max_grammar_characters: int = option(20_000, whole(1), "The limit on a grammar or a schema.")
    max_grammar_seconds: float = option(
        5.0, real(0.01, 3600), "The limit on compiling a grammar, and again on following it."
    )
    max_queue: int = option(4096, whole(1), "With this many inputs under way, more get a 429.")
    max_seconds: float = option(600.0, real(0.01, 1e6), "The limit on a whole request.")
    max_idle_seconds: float = option(
        10.0, real(0.01, 1e6), "The limit on waiting for a client to send its headers, or to read."
    )
