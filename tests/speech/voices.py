"""Speech and noise that the tests make for themselves, and files that hold them."""

import ctypes
import functools
import io

import numpy as np

RATE = 16_000
_RECEIVER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p
)


@functools.cache
def _espeak():
    import espeakng_loader

    library = ctypes.CDLL(espeakng_loader.get_library_path())
    synchronous = 2
    rate = library.espeak_Initialize(synchronous, 0, espeakng_loader.get_data_path().encode(), 0)
    return library, rate


@functools.cache
def spoken(text, voice="en-us"):
    """Returns eSpeak's reading of a text, as floats at 16 kHz."""
    import scipy.signal

    (library, rate), blocks = _espeak(), []

    @_RECEIVER
    def receive(samples, count, _):
        blocks.append(np.array(samples[:count] if samples else [], np.float32) / 32768)
        return 0

    words_per_minute, utf8, data = 1, 1, text.encode() + b"\0"
    library.espeak_SetSynthCallback(receive)
    library.espeak_SetVoiceByName(voice.encode())
    library.espeak_SetParameter(words_per_minute, 150, 0)
    library.espeak_Synth(data, ctypes.c_size_t(len(data)), 0, 0, 0, utf8, None, None)
    return scipy.signal.resample_poly(np.concatenate(blocks), RATE, rate).astype(np.float32)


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
