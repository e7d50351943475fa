"""Files and samples become the same 16 kHz mono, or a clear error."""

import tracemalloc

import numpy as np
import pytest

import t5x_lite
from t5x_lite import Audio
from t5x_lite.speech.audio import Tape, at_most
from tests.speech.voices import RATE, encoded, noise, spoken, tone


def samples_of(audio):
    with Tape(audio) as tape:
        return tape.read(0, 2**40)


def assert_is_the_tone(samples, seconds):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.1)
    middle = samples[RATE // 2 :][:RATE]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)
    assert abs(middle.mean()) < 0.01


@pytest.mark.parametrize("num_mels", [80, 128])
@pytest.mark.parametrize("seconds", [0.01, 1.3, 30])
def test_features_are_those_of_transformers(num_mels, seconds):
    import transformers

    samples = np.resize(spoken("The small house."), int(seconds * RATE)) + noise(seconds, 1e-3)
    extractor = transformers.WhisperFeatureExtractor(feature_size=num_mels)
    expected = extractor(samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(Audio(samples, RATE).features(num_mels), expected, atol=2e-4)


@pytest.mark.parametrize(
    "container, codec, rate, layout",
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_mulaw", 8000, "stereo"),
        ("flac", "flac", 44100, "stereo"),
        ("mp3", "libmp3lame", 22050, "stereo"),
        ("ipod", "aac", 44100, "mono"),
        ("webm", "libopus", 48000, "stereo"),
        ("mpegts", "mp2", 32000, "mono"),
    ],
)
def test_a_file_gives_its_sound_from_a_path_or_its_bytes(container, codec, rate, layout, tmp_path):
    data = encoded(tone(2, rate=rate), rate, container, codec, layout)
    (path := tmp_path / "café: 50%d.bin").write_bytes(data)
    assert_is_the_tone(samples_of(Audio(data)), 2)
    np.testing.assert_array_equal(samples_of(Audio(str(path))), samples_of(Audio(data)))


def test_files_that_were_joined_may_change_their_rate():
    parts = [(32000, "mono"), (44100, "stereo")]
    data = b"".join(encoded(tone(2, rate=r), r, "mp2", "mp2", layout) for r, layout in parts)
    samples = samples_of(Audio(data))
    assert_is_the_tone(samples[: 2 * RATE], 2)
    assert_is_the_tone(samples[2 * RATE :], 2)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("float64").tolist(),
        lambda x: (x * 2**15).astype("int16"),
        lambda x: (x * 2**31).astype("int32"),
        lambda x: (x * 128 + 128).round().astype("uint8"),
        lambda x: np.stack([1.5 * x, 0.5 * x]),
        lambda x: np.stack([x, x], axis=1),
    ],
)
@pytest.mark.parametrize("rate", [8000, 16000, 44100.0])
def test_samples_of_any_type_shape_and_rate_give_the_same_sound(convert, rate):
    assert_is_the_tone(samples_of(Audio(convert(tone(2, rate=rate)), rate)), 2)


def _flac():
    return encoded(noise(10), container="flac", codec="flac")


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Audio(tone(1)), "need their rate"),
        (lambda: Audio(tone(1), 16), "rate"),
        (lambda: Audio(encoded(tone(1)), RATE), "states its own rate"),
        (lambda: Audio(np.r_[tone(1), np.nan], RATE), "NaN .* at 1.00 s"),
        (lambda: Audio(np.r_[tone(1), np.inf, tone(1)], 8000), "NaN or infinite"),
        (lambda: Audio(tone(1) * 32768, RATE), "divided by 32768"),
        (lambda: Audio([0, 300, -200], RATE), "full scale is unclear"),
        (lambda: Audio(np.zeros((80, 3000)), RATE), "spectrogram"),
        (lambda: Audio({"array": []}, RATE), "takes a path"),
        (lambda: Audio("https://example.invalid/talk.mp3"), "is a URL"),
        (lambda: Audio("no such file.wav"), "No such file"),
        (lambda: Audio("."), "Is a directory"),
        (lambda: Audio(b""), "empty or damaged"),
        (lambda: Audio(b"Dear diary,\n" * 99), "cannot be read as audio"),
        (lambda: Audio(_flac()[:100_000]), "is cut off at"),
        (lambda: Audio(_flac()[:50_000] + bytes(60_000) + _flac()[110_000:]), "is damaged at"),
        (lambda: at_most(Audio(tone(3), RATE), 2), "limit of 2 s"),
    ],
)
def test_bad_audio_is_refused_with_its_cause(make, message):
    with pytest.raises(t5x_lite.Error, match=message):
        samples_of(make())


@pytest.mark.parametrize(
    "name, text",
    [
        ("list.txt", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_cannot_open_another_file(name, text, tmp_path, monkeypatch):
    import av

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(encoded(tone(2), RATE, "mpegts", "mp2"))
    (tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    for source in (name, text.encode()):
        with pytest.raises(t5x_lite.Error, match="playlist"):
            samples_of(Audio(source))


def test_a_long_file_is_never_held_whole():
    audio, window = Audio(encoded(tone(300))), 10 * RATE
    tracemalloc.start()
    with Tape(audio) as tape:
        for start in range(0, 300 * RATE, window):
            tape.forget_before(start)
            assert len(tape.read(start, start + window)) == window
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * RATE * 4 / 4


def test_the_tests_speech_does_not_depend_on_what_was_said_before():
    first, second = (spoken.__wrapped__("Good morning, ladies and gentlemen.") for _ in range(2))
    np.testing.assert_array_equal(first, second)
