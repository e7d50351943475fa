"""OpenAI's client, against a server in this process that has the other tests' whisper-tiny."""

import json
import socket
import threading

import numpy as np
import openai
import pytest
import uvicorn

import t5x_lite
from t5x_lite.server import connections
from t5x_lite.server.app import make_app
from t5x_lite.server.options import ServerOptions
from t5x_lite.server.service import Service
from tests.server.calling import wait_for
from tests.speech.voices import encoded, silence, spoken

LIMITS = {"max_audio_bytes": 2_000_000, "max_audio_seconds": 50.0, "max_recordings": 2}
GREETING = "Good morning, ladies and gentlemen."


@pytest.fixture(scope="module")
def client(whisper):
    service = Service(whisper, "tiny", ServerOptions(**LIMITS))
    service.grammars.open()
    app = make_app(service, None)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    with connections.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        options = {"max_retries": 0, "_strict_response_validation": True}
        try:
            with openai.OpenAI(base_url=url, api_key="none", **options) as opened:
                yield opened
        finally:
            server.should_exit = True
            thread.join()
            service.grammars.close()


@pytest.fixture(scope="module")
def clip():
    return encoded(spoken(GREETING))


@pytest.fixture(scope="module")
def two_windows():
    """It is larger than the limit on other bodies."""
    return encoded(np.r_[spoken(GREETING), silence(33), spoken("Welcome to the evening news.")])


def send(client, data, **fields):
    fields = {"model": "tiny", "language": "en"} | fields
    return client.audio.transcriptions.create(file=("a.wav", data), **fields)


def test_every_format_holds_the_librarys_transcript(client, whisper, clip):
    result = whisper.transcribe(clip, source_language="en", align=True)
    assert "morning" in result.text
    plain = send(client, clip, model="whisper-1", temperature=0, include=["logprobs"])
    assert plain.text == result.text == "".join(each.token for each in plain.logprobs)
    assert plain.usage.seconds == np.ceil(result.duration)
    assert send(client, clip, response_format="text") == result.text + "\n"
    for format in ("srt", "vtt"):
        assert send(client, clip, response_format=format) == t5x_lite.subtitles(result, format)
    verbose = send(client, clip, response_format="verbose_json", timestamp_granularities=["word"])
    assert [(w.word, w.end) for w in verbose.words] == [(w.text, w.end) for w in result.words]
    assert (verbose.language, verbose.language_code) == ("english", "en")
    assert (verbose.segments, verbose.duration) == (None, result.duration)


def test_a_long_recording_has_segments_and_streams_them(client, whisper, two_windows):
    verbose = send(client, two_windows, response_format="verbose_json")
    first, second = verbose.segments
    assert first.end < 10 and second.start > 30 and first.text + second.text == verbose.text
    for segment in verbose.segments:
        assert whisper.vocabulary.decode(segment.tokens).strip() == segment.text.strip()
    *deltas, done = send(client, two_windows, stream=True)
    assert [each.delta for each in deltas] == [first.text, second.text]
    assert (done.type, done.text) == ("transcript.text.done", verbose.text)


def test_silence_gives_an_empty_transcript_and_says_why(client):
    found = send(client, encoded(silence(1)), response_format="verbose_json", language="")
    assert (found.text, found.segments, found.finish_reason) == ("", [], "no_speech")


def test_the_translation_route_asks_for_english(client, whisper):
    data = encoded(spoken("Guten Morgen, meine Damen und Herren.", "de"))
    fields = {"model": "tiny", "response_format": "verbose_json", "extra_body": {"language": "de"}}
    found = client.audio.translations.create(file=("a.wav", data), **fields)
    german = {"source_language": "de", "timestamps": True}
    expected = whisper.transcribe(data, target_language="en", **german).text
    assert found.text == expected != whisper.transcribe(data, **german).text


def test_steering_comes_through_a_form(client, clip):
    for constraint in (
        {"choices": ["Good evening", "No"]},
        json.dumps({"regex": "Good evening|No"}),
    ):
        assert send(client, clip, extra_body={"constraint": constraint}).text == "Good evening"
    hinted = send(client, clip, extra_body={"hints": {"Good mourning": 7}})
    assert hinted.text == GREETING.replace("morning", "mourning")
    many = [f"word{number}" for number in range(1100)]
    assert "morning" in send(client, clip, keywords=many, prompt="This is the news.").text


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"language": "klingon"}, "language", "klingon"),
        ({"languages": ["de", "fr"]}, "languages", "one language"),
        ({"response_format": "diarized_json"}, "response_format", "verbose_json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"response_format": "srt", "stream": True}, "stream", "json or text"),
        ({"known_speaker_names": ["Ada"]}, "known_speaker_names", "not supported"),
        ({"extra_body": {"num_beams": 17}}, "num_beams", "--max-beams"),
        ({"extra_body": {"constraint": {"json_schema": {"type": "string"}}}}, "constraint", "JSON"),
    ],
)
def test_a_bad_field_is_named(client, clip, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        send(client, clip, **fields)
    assert caught.value.param == param


def test_bytes_and_decoded_seconds_are_limited_before_the_model_runs(client, clip, encoder_passes):
    with pytest.raises(openai.APIStatusError, match="--max-audio-bytes") as caught:
        send(client, bytes(LIMITS["max_audio_bytes"]))
    assert caught.value.status_code == 413
    small_but_long = encoded(np.r_[spoken(GREETING), silence(60)], container="flac", codec="flac")
    with pytest.raises(openai.BadRequestError, match="limit of 50 s"):
        send(client, small_but_long, stream=True)
    with pytest.raises(openai.BadRequestError, match="cannot be read as audio"):
        send(client, b"This is no sound.")
    assert not encoder_passes


def test_uploads_under_way_are_limited_and_a_dropped_one_frees_its_place(client):
    def status():
        with pytest.raises(openai.APIStatusError) as caught:
            send(client, b"This is no sound.")
        return caught.value.status_code

    head = b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    address = "127.0.0.1", client.base_url.port
    with socket.create_connection(address) as first, socket.create_connection(address) as second:
        for upload in (first, second):
            upload.sendall(head + b"Expect: 100-continue\r\n\r\n")
            assert b"100 Continue" in upload.recv(100)
        assert status() == 429
    wait_for(lambda: status() == 400)


def test_text_and_other_sites_forms_are_refused(client, clip):
    with pytest.raises(openai.BadRequestError, match="reads audio"):
        client.completions.create(model="tiny", prompt="Hello")
    with pytest.raises(openai.PermissionDeniedError):
        send(client, clip, extra_headers={"Origin": "null"})
    assert send(client, clip, extra_headers={"Origin": "http://localhost:3000"}).text
    assert [model.id for model in client.models.list()] == ["tiny"]
