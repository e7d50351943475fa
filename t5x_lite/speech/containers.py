"""Decodes a media file's sound with FFmpeg, a block at a time, and resamples it for Whisper."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from t5x_lite.base.errors import AudioError
from t5x_lite.base.extras import require
from t5x_lite.speech.features import RATE, Samples

# FFmpeg opens what a playlist names through a protocol, and this list allows none of them.
_NO_OTHER_FILES = {"protocol_whitelist": "none"}
# Many MP3 files have a broken frame or two, and players skip them.
_MOST_SECONDS_LOST = 0.5
# These formats state their length exactly. Others guess it, or are written without knowing it.
_EXACT_FORMATS = {"flac", "mp4"}
# A smaller step in the timestamps is jitter, and a larger one is a clock that was reset.
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 600.0


def decoded(file: BinaryIO, name: str) -> Iterator[Samples]:
    """Yields the main audio track as 16 kHz mono. `name` stands for the file in errors."""
    av = require("av")
    try:
        container = _opened(file)
    except (av.FFmpegError, OSError, ValueError):
        raise AudioError(
            f"{name} cannot be read as audio. It is empty or damaged, is another kind of file, or "
            "is a playlist, whose entries are never opened. Give a whole audio or video file."
        ) from None
    with container:
        stream = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise AudioError(f"{name} has no audio track that can be decoded.")
        yield from resampled(_frames(container, stream, name))


def stated_seconds(file: BinaryIO) -> float | None:
    av = require("av")
    try:
        with _opened(file) as container:
            return max(container.duration or 0, 0) / av.time_base or None
    except (av.FFmpegError, OSError, ValueError):
        return None


def _opened(file: BinaryIO) -> Any:
    return require("av").open(file, container_options=_NO_OTHER_FILES, metadata_errors="ignore")


def _frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """Yields FFmpeg's frames, and the seconds of each gap, so that times match a player's."""
    av = require("av")
    origin = (container.start_time or 0) / av.time_base
    position, lost = origin, 0.0

    def damaged(how: str) -> AudioError:
        return AudioError(
            f"{name} {how} at {position - origin:.1f} s. Copy it again, or save what is left with: "
            "ffmpeg -i FILE repaired.flac"
        )

    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                lost += float(packet.duration * packet.time_base) if packet.duration else 0.1
                if lost > _MOST_SECONDS_LOST:
                    raise
                continue
            for frame in frames:
                gap = 0.0 if frame.time is None else frame.time - position
                if _SHORTEST_GAP < gap < _LONGEST_GAP:
                    if container.format.name == "flac" and gap > _MOST_SECONDS_LOST:
                        raise damaged("is damaged")  # Its parser drops broken frames unseen.
                    position += gap
                    yield gap
                position += frame.samples / frame.sample_rate
                yield frame
    except av.FFmpegError:
        raise damaged("is damaged") from None
    if lost and position == origin:
        raise damaged("is damaged")
    is_exact = stream.duration and not _EXACT_FORMATS.isdisjoint(container.format.name.split(","))
    if is_exact and position - origin < stream.duration * stream.time_base - _MOST_SECONDS_LOST:
        raise damaged("is cut off")


def frames_of(blocks: Iterable[Samples], rate: int) -> Iterator[Any]:
    for block in blocks:
        frame = require("av").AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
        frame.sample_rate = rate
        yield frame


def resampled(frames: Iterable[Any]) -> Iterator[Samples]:
    """Yields the mean of the frames' channels at 16 kHz. A float is that many silent seconds."""

    def form(frame: Any) -> Any:
        if isinstance(frame, float):
            return None
        return frame.sample_rate, frame.format.name, frame.layout.name

    # Files that were joined end to end can change their rate and channels on the way.
    for kind, run in itertools.groupby(frames, form):
        if kind is None:
            yield from (np.zeros(round(seconds * RATE), np.float32) for seconds in run)
            continue
        resampler = require("av").AudioResampler(format="flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1).mean(axis=1)
