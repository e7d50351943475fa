"""`Audio`: a recording, which is decoded only as far as it is read."""

import contextlib
import copy
import io
import math
import os
from collections.abc import Generator, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from t5x_lite.base.checks import check_int
from t5x_lite.base.errors import AudioError, FileError
from t5x_lite.speech import containers
from t5x_lite.speech.features import RATE, WINDOW, Samples, log_mel

_BLOCK = 2**16
_MAX_CHANNELS = 32
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000
# Mixing can push floats somewhat past 1. Far larger ones are integers that were never scaled.
_LOUDEST = 64


class Audio:
    """A recording: a file's path, a file's bytes, or samples with their rate.

    A file may be any audio or video that FFmpeg reads. Samples are floats from -1 to 1, or 8-, 16-
    or 32-bit integers, in an array of shape `[samples]`, `[samples, channels]` or
    `[channels, samples]`. They are not copied, so leave them unchanged during a call.

    Args:
        rate: The samples in a second. A file states its own.
    """

    def __init__(self, source: Any, rate: int | None = None) -> None:
        self._source: Path | bytes | np.ndarray
        self._rate, self._max_seconds = RATE, math.inf
        if isinstance(source, str | os.PathLike):
            self._source = _local_path(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._source = bytes(source)
        else:
            self._source, self._rate = _channels_last(source), _checked_rate(rate)
            return
        if rate is not None:
            raise AudioError(
                "A file states its own rate, so leave rate out. For raw 16-bit samples, give "
                "Audio(numpy.frombuffer(data, 'int16'), rate)."
            )

    def __repr__(self) -> str:
        if isinstance(self._source, np.ndarray):
            return f"Audio({len(self._source):,} samples, rate={self._rate})"
        if isinstance(self._source, bytes):
            return f"Audio({len(self._source):,} bytes)"
        return f"Audio({str(self._source)!r})"

    def features(self, num_mels: int = 80) -> Float[np.ndarray, "mels 3000"]:
        """Returns the spectrogram that `predict_batch_with_aux` takes, for at most 30 s.

        large-v3 and the models made from it have 128 mels.
        """
        check_int("num_mels", num_mels, minimum=1, maximum=256)
        with Tape(self) as tape:
            samples = tape.read(0, WINDOW + 1)
        if len(samples) > WINDOW:
            raise AudioError(f"{self} is over 30 s long. Cut it, or use Predictor.transcribe.")
        return log_mel(samples, num_mels)

    def _blocks(self) -> Generator[Samples, None, None]:
        """Yields the recording as 16 kHz mono, in blocks of any size."""
        source = self._source
        if isinstance(source, bytes):
            yield from containers.decoded(io.BytesIO(source), "The file")
        elif isinstance(source, Path):
            try:
                with source.open("rb") as file:
                    yield from containers.decoded(file, str(source))
            except OSError as error:
                raise FileError(f"{source} cannot be read ({error.strerror}).") from None
        elif self._rate == RATE:
            yield from _as_floats(source)
        else:
            yield from containers.resampled(containers.frames_of(_as_floats(source), self._rate))


def at_most(audio: Audio, seconds: float) -> Audio:
    """Returns the same recording, whose reading fails once it has given this many seconds."""
    limited = copy.copy(audio)
    limited._max_seconds = seconds
    return limited


def stated_seconds(audio: Audio) -> float | None:
    """Returns the length that a file claims, without decoding it. A pipe is left unread."""
    source = audio._source
    if isinstance(source, np.ndarray):
        return len(source) / audio._rate
    if isinstance(source, bytes):
        return containers.stated_seconds(io.BytesIO(source))
    with contextlib.suppress(OSError):
        if source.is_file():
            with source.open("rb") as file:
                return containers.stated_seconds(file)
    return None


class Tape:
    """Reads a recording from start to end, and holds only the samples that may be read again."""

    def __init__(self, audio: Audio) -> None:
        self._blocks, self._max_seconds = audio._blocks(), audio._max_seconds
        self._held, self._first = np.zeros(0, np.float32), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.close()

    @property
    def decoded(self) -> int:
        """How many samples have been decoded. At the end, that is the recording's length."""
        return self._first + len(self._held)

    def read(self, start: int, stop: int) -> Samples:
        """Returns those samples, or fewer at the end of the recording."""
        assert start >= self._first
        blocks, end = [], self.decoded
        while end < stop and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            end += len(block)
        if end > self._max_seconds * RATE:
            raise AudioError(
                f"The recording is over the limit of {self._max_seconds:,g} s. Cut it."
            )
        if blocks:
            _check_values(fresh := np.concatenate(blocks), self.decoded)
            self._held = np.concatenate([self._held, fresh])
        return self._held[start - self._first : stop - self._first]

    def forget_before(self, start: int) -> None:
        start = min(max(start, self._first), self.decoded)
        self._held, self._first = self._held[start - self._first :], start


def _local_path(source: str | os.PathLike[str]) -> Path:
    if isinstance(source, str) and "://" in source:
        raise AudioError(f"{source:.80} is a URL. Download it, and give its path or its bytes.")
    path = Path(source).expanduser()
    try:
        path.stat()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise FileError(f"{str(path)!r:.200} cannot be read ({reason}).") from None
    return path


def _checked_rate(rate: Any) -> int:
    if rate is None:
        raise AudioError("Samples need their rate: write t5x_lite.Audio(samples, rate=16000).")
    whole = int(rate) if isinstance(rate, Real) and float(rate).is_integer() else rate  # type: ignore[call-overload]
    return check_int("rate", whole, minimum=_LOWEST_RATE, maximum=_HIGHEST_RATE)


def _channels_last(source: Any) -> np.ndarray:
    samples: np.ndarray = np.zeros((), object)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        samples = np.asarray(source)
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise AudioError(
            f"Audio takes a path, a file's bytes or an array of samples, not {source!r:.40}."
        )
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(-1, 1)
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.shape[1] > _MAX_CHANNELS:
        raise AudioError(
            f"The samples have {samples.shape[1]:,} channels; the limit is {_MAX_CHANNELS}. "
            "Give one recording's samples, and not a batch or a spectrogram."
        )
    if samples.dtype.kind != "f" and samples.dtype.itemsize > 2 and samples.any():
        peak = max(int(samples.max()), -int(samples.min()))
        if samples.dtype.itemsize > 4 or peak <= 2**16:
            raise AudioError(
                f"The samples are {samples.dtype} up to {peak:,}, so their full scale is unclear. "
                "Convert them to int16, or to floats from -1 to 1."
            )
    return samples


def _as_floats(samples: np.ndarray) -> Iterator[Samples]:
    kind, half_range = samples.dtype.kind, 2.0 ** (8 * samples.dtype.itemsize - 1)
    for start in range(0, len(samples), _BLOCK):
        block = samples[start : start + _BLOCK].mean(axis=1, dtype=np.float32)
        yield block if kind == "f" else block / half_range - np.float32(kind == "u")


def _check_values(samples: Samples, first: int) -> None:
    if (is_fine := np.abs(samples) <= _LOUDEST).all():
        return
    index = int(is_fine.argmin())
    seconds = (first + index) / RATE
    if not np.isfinite(samples[index]):
        raise AudioError(
            f"The recording has a NaN or infinite sample at {seconds:.2f} s. Replace those, as "
            "numpy.nan_to_num(samples, posinf=0, neginf=0) does."
        )
    raise AudioError(
        f"The recording has a sample of {samples[index]:,.0f} at {seconds:.2f} s, but floats run "
        "from -1 to 1. Scale them: 16-bit values are divided by 32768."
    )
