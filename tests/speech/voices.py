"""Speech and noise that the tests make for themselves, and files that hold them."""

import functools
import io
import subprocess
import sys
from pathlib import Path

import numpy as np

RATE = 16_000


@functools.cache
def spoken(text, voice="en-us"):
    """Returns eSpeak's reading of a text, as floats at 16 kHz."""
    import scipy.io.wavfile
    import scipy.signal

    # Each reading changes the next in its process, which would tie a clip to the tests' order.
    command = [sys.executable, Path(__file__).with_name("espeak.py"), voice]
    data = subprocess.check_output(command, input=text.encode())
    rate, samples = scipy.io.wavfile.read(io.BytesIO(data))
    return scipy.signal.resample_poly(samples / np.float32(32768), RATE, rate).astype(np.float32)


def tone(seconds, hertz=440, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate).astype("float32")


def noise(seconds, level=0.05):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype("float32")


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def encoded(samples, rate=RATE, container="wav", codec="pcm_s16le", layout="mono"):
    """Returns the bytes of a media file."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        channels = np.tile(samples, (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
