"""Counts the programs that XLA really compiles, on any thread."""

import contextlib

import jax.monitoring

_recordings = []


def _note(event, duration, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
        for names in _recordings:
            names.append(fun_name)


jax.monitoring.register_event_duration_secs_listener(_note)


@contextlib.contextmanager
def compiled_programs():
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
