"""Computes the log-mel spectrogram that Whisper's encoder reads."""

import functools
import math

import numpy as np
from jaxtyping import Float

Samples = Float[np.ndarray, " samples"]

RATE = 16_000
WINDOW = 30 * RATE
"""The samples that the encoder reads at once."""
SAMPLES_PER_POSITION = 320
"""One position of the encoder's output, and one step of the timestamps, is 0.02 s."""
_HOP, _FFT_SIZE = 160, 400
_LEAST_POWER, _DECADES_KEPT = 1e-10, 8


def log_mel(samples: Samples, num_mels: int) -> Float[np.ndarray, "mels 3000"]:
    """Returns the features of at most one window of samples, which is padded with silence."""
    total, half = WINDOW // _HOP, _FFT_SIZE // 2
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), half, mode="reflect")
    # The frames that hold only padding have no power, so they need no transform.
    sounding = min(total, (len(samples) + half) // _HOP + 1)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FFT_SIZE)[::_HOP][:sounding]
    spectrum = np.fft.rfft(frames * np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32))
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    mels = np.zeros((num_mels, total), np.float32)
    # A matrix product would wake BLAS's threads, which then take cores from the kernels.
    for row, (bins, weights) in zip(mels, _filters(num_mels), strict=True):
        row[:sounding] = (power[bins] * weights[:, None]).sum(axis=0)
    decades = np.log10(np.maximum(mels, _LEAST_POWER))
    return (np.maximum(decades, decades.max() - _DECADES_KEPT) + 4) / 4


@functools.cache
def _filters(num_mels: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Makes Slaney's triangles of equal area, each as its frequency bins and their weights."""
    # His scale has 15 even steps up to 1 kHz, and then 27 steps for each factor of 6.4.
    highest = 15 + 27 * math.log(RATE / 2 / 1000, 6.4)
    steps = np.linspace(0, highest, num_mels + 2)
    corners = 1000 * np.where(steps < 15, steps / 15, 6.4 ** ((steps - 15) / 27))
    hertz, filters = np.fft.rfftfreq(_FFT_SIZE, 1 / RATE), []
    for low, middle, high in np.lib.stride_tricks.sliding_window_view(corners, 3):
        weights = np.interp(hertz, [low, middle, high], [0, 2 / (high - low), 0])
        filters.append((np.flatnonzero(weights), weights[weights > 0].astype(np.float32)))
    return filters
