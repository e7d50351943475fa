"""A program that writes eSpeak's reading of a text: `espeak.py VOICE < text > speech.wav`."""

import ctypes
import sys
import wave

import espeakng_loader

_RECEIVER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)


def main(voice):
    library, blocks = ctypes.CDLL(espeakng_loader.get_library_path()), []
    synchronous = 2
    rate = library.espeak_Initialize(synchronous, 0, espeakng_loader.get_data_path().encode(), 0)

    @_RECEIVER
    def receive(samples, count, _):
        if samples:
            blocks.append(ctypes.string_at(samples, 2 * count))
        return 0

    words_per_minute, utf8, data = 1, 1, sys.stdin.buffer.read() + b"\0"
    library.espeak_SetSynthCallback(receive)
    library.espeak_SetVoiceByName(voice.encode())
    library.espeak_SetParameter(words_per_minute, 150, 0)
    library.espeak_Synth(data, ctypes.c_size_t(len(data)), 0, 0, 0, utf8, None, None)
    with wave.open(sys.stdout.buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(b"".join(blocks))


if __name__ == "__main__":
    main(sys.argv[1])
