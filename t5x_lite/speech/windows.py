"""Chooses the stretches of a recording that Whisper hears, leaving out those with no voice."""

import dataclasses
import functools
import hashlib

import numpy as np

from t5x_lite.base.encoder_input import EncoderInput, Encoding
from t5x_lite.speech.audio import Tape
from t5x_lite.speech.features import RATE, SAMPLES_PER_POSITION, WINDOW, Samples, log_mel
from t5x_lite.speech.voice import CERTAIN, first_voice

# A window ends at a pause this long. Whisper copes with shorter ones, and invents text in these.
_PAUSE = 3 * RATE
# Speech is checked only this often, as a shorter lapse cannot be part of a pause that matters.
_STRIDE = RATE
# The detector reacts late, most of all after noise, so this much is kept on each side of a voice.
_MARGIN = RATE * 3 // 4
# A pause between words is at least this long, and has at most this share of the speech's power.
_BREATH, _QUIET = RATE // 5, 0.01
_TOKENS_PER_SECOND = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """At most 30 s of a recording.

    Attributes:
        start: The index of its first sample in the recording.
        is_cut: Speech may go on past its end.
        is_doubtful: The voice detector is not sure that it has speech.
    """

    start: int
    samples: Samples
    is_cut: bool = False
    is_doubtful: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.samples)

    def encoder_input(self, num_mels: int, *, is_remembered: bool) -> EncoderInput:
        samples = self.samples
        return EncoderInput(
            key=hashlib.sha256(samples.data).digest(),
            read=functools.cache(lambda: log_mel(samples, num_mels)),
            length=WINDOW // SAMPLES_PER_POSITION,
            likely_output_length=_TOKENS_PER_SECOND * len(samples) // RATE,
            encoding=Encoding(is_remembered),
        )


def whole(samples: Samples, *, detects_voice: bool) -> Window | None:
    """Makes a short recording into one window, unchanged, or returns None if it has no voice."""
    if not detects_voice or first_voice(samples, CERTAIN) is not None:
        return Window(0, samples) if samples.any() else None
    return None if first_voice(samples) is None else Window(0, samples, is_doubtful=True)


def next_window(tape: Tape, seek: int, *, detects_voice: bool) -> Window | int | None:
    """Finds the window from the first voice after `seek` up to a pause.

    If there is no voice nearby, it returns where to look next; and at the recording's end, None.
    """
    tape.forget_before(seek)
    ahead = tape.read(seek, seek + WINDOW + 1)
    if not len(ahead):
        return None
    if not detects_voice:
        is_cut, samples = len(ahead) > WINDOW, ahead[:WINDOW]
        return Window(seek, samples, is_cut) if samples.any() else seek + WINDOW
    if (voice := first_voice(ahead)) is None:
        return seek + WINDOW - _MARGIN if len(ahead) > WINDOW else None
    start = seek + max(voice - _MARGIN, 0)
    ahead = tape.read(start, start + WINDOW + _PAUSE)
    sure = first_voice(ahead[:WINDOW], CERTAIN)
    if sure is None:
        return Window(start, ahead[:WINDOW], len(ahead) > WINDOW, is_doubtful=True)
    if sure > _PAUSE:
        return Window(start, ahead[: sure - _MARGIN], is_doubtful=True)
    length = _length_to_pause(ahead, sure)
    return Window(start, ahead[: min(length, WINDOW)], is_cut=length > WINDOW)


def _length_to_pause(samples: Samples, voice: int) -> int:
    while (probe := voice + _STRIDE) < min(len(samples), WINDOW):
        found = first_voice(samples[probe : probe + _PAUSE], CERTAIN)
        if found is None:
            # The end of a recording may be too short for the detector to be sure of.
            return len(samples) if len(samples) < probe + _STRIDE else probe + _MARGIN
        voice = probe + found
    return len(samples)


def ending_quietly(window: Window) -> Window:
    """Shortens a window to the quietest moment near its end, so that no word is cut in two."""
    length = len(window.samples)
    middle, _ = _quietest(window.samples, length - 5 * RATE, length)
    return dataclasses.replace(window, samples=window.samples[:middle])


def pause_near(samples: Samples, index: int) -> int:
    """Moves a sentence's end into the pause just before it, since timestamps often come late."""
    usual = float(np.square(samples).mean())
    start, stop = max(index - RATE * 6 // 10, 0), min(index + _BREATH // 2, len(samples))
    if stop - start < _BREATH:
        return index
    middle, power = _quietest(samples, start, stop)
    return middle if power < _QUIET * usual else index


def _quietest(samples: Samples, start: int, stop: int) -> tuple[int, float]:
    """Finds the middle of the quietest short stretch between two indices, and its mean power."""
    sums = np.cumsum(np.square(samples[start:stop]), dtype=np.float64)
    powers = (sums[_BREATH - 1 :] - sums[: len(sums) - _BREATH + 1]) / _BREATH
    return start + int(powers.argmin()) + _BREATH // 2, float(powers.min())
