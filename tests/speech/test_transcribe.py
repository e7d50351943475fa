"""The real whisper-tiny, on speech that eSpeak makes."""

import asyncio
import functools
import json
import re

import numpy as np
import pytest

import t5x_lite
from t5x_lite import Audio, Terms
from t5x_lite.constraints import Choices, JsonSchema, Span
from tests.speech.voices import RATE, encoded, noise, silence, spoken, tone

IDEA = "I have a good idea about this problem."
STORY = [
    "Good morning, and welcome to the evening news.",
    "The government has decided to build a new school in the city.",
    "Many people think that this is a very good idea.",
    "The children will start to study there next summer.",
    "In other news, the price of coffee is going up again.",
    "Our team won the football game on Sunday afternoon.",
    "Tomorrow it will be cold in the north of the country.",
    "The president is going to visit Europe in November.",
    "Computers can understand many different languages.",
    "Thank you for listening, and have a wonderful day.",
]
KEYWORDS = "morning school people children coffee football tomorrow president computers listening"
ENGLISH = {"source_language": "en"}


def said(text, voice="en-us"):
    return Audio(spoken(text, voice), RATE)


def words_in(text):
    return re.findall(r"\w+", text.lower())


def keywords_in(text):
    return " ".join(word for word in words_in(text) if word in KEYWORDS.split())


@functools.cache
def story():
    """Returns a recording of over 30 s with long gaps, and where each sentence starts and ends."""
    parts = [noise(35)]
    for number, sentence in enumerate(STORY):
        parts += [spoken(sentence), tone(32) if number == 8 else silence(0.4)]
    bounds = np.cumsum([len(part) for part in parts])[:-1].reshape(-1, 2) / RATE
    return Audio(np.concatenate([*parts, silence(31)]), RATE), bounds


@pytest.fixture(scope="module")
def long_result(whisper):
    return whisper.transcribe(story()[0], align=True)


def test_a_path_bytes_and_samples_give_one_transcript(whisper, tmp_path):
    (path := tmp_path / "idea.wav").write_bytes(encoded(spoken(IDEA)))
    results = [*whisper.transcribe([str(path), path.read_bytes()]), whisper.generate(said(IDEA))]
    for result in results:
        assert (result.text, result.language, result.finish_reason) == (IDEA, "en", "eos")
        assert result.segments == [t5x_lite.Segment(IDEA, 0, round(result.duration, 3))]


@pytest.mark.parametrize("options", [{}, {"timestamps": True}, {"context": "The news at ten."}])
def test_tokens_are_those_of_transformers(whisper, options):
    import torch
    import transformers

    audio, name = said(" ".join(STORY[:3])), "openai/whisper-tiny"
    theirs = {"return_timestamps": options.get("timestamps", False), "language": "en"}
    if "context" in options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        theirs["prompt_ids"] = tokenizer.get_prompt_ids(options["context"], return_tensors="pt")
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = peer.generate(torch.tensor(audio.features()[None]), **theirs)[0].tolist()
    assert whisper.transcribe(audio, **ENGLISH, **options).tokens[:-1] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels"), [("openai/whisper-tiny.en", "on"), ("openai/whisper-tiny", "off")]
)
def test_an_english_model_and_xla_alone_give_transformers_tokens_too(name, kernels, monkeypatch):
    import torch
    import transformers

    monkeypatch.setenv("T5X_LITE_CPU_KERNELS", kernels)
    audio, theirs = said(" ".join(STORY[:3])), {"language": "en"} if kernels == "off" else {}
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = peer.generate(torch.tensor(audio.features()[None]), **theirs)[0].tolist()
    with t5x_lite.Predictor.from_pretrained(name) as predictor:
        assert predictor.transcribe(audio).tokens[:-1] == expected
        assert keywords_in(predictor.transcribe(story()[0], align=True).text) == KEYWORDS


def test_the_language_is_detected_and_can_be_translated(whisper):
    import torch
    import transformers

    audio = said("Buenos días. Muchas gracias por todo, amigos.", "es")
    heard, translated = whisper.transcribe([audio] * 2, target_language=[None, "en"], temperature=0)
    assert heard.language == translated.language == "es"
    assert "gracias" in words_in(heard.text)
    # This small model translates poorly, so the answer to match is transformers'.
    peer = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.tensor(audio.features()[None])
    expected = peer.generate(features, language="es", task="translate")[0].tolist()
    assert heard.tokens[:-1] != translated.tokens[:-1] == expected


def test_a_long_recording_has_each_sentence_once_and_nothing_in_its_gaps(long_result):
    assert keywords_in(long_result.text) == KEYWORDS
    assert abs(len(words_in(long_result.text)) - len(words_in(" ".join(STORY)))) <= 2
    assert " ".join(segment.text for segment in long_result.segments) == long_result.text
    assert " ".join(word.text for word in long_result.words) == long_result.text
    times = [time for each in long_result.segments for time in (each.start, each.end)]
    assert times == sorted(times) and times[0] > 34 and times[-1] < long_result.duration - 29


def test_words_are_timed_inside_their_own_sentences(long_result):
    bounds = story()[1]
    for word in long_result.words:
        inside = (bounds[:, 0] - 0.3 <= word.start) & (word.end <= bounds[:, 1] + 0.3)
        assert inside.any(), word
        if keyword := keywords_in(word.text):
            assert inside[KEYWORDS.split().index(keyword)]


def test_recordings_that_share_batches_equal_their_solo_runs(whisper, long_result):
    clips = [said(IDEA), story()[0], Audio(silence(1), RATE), said(STORY[1])]
    steps = whisper.stats.decode_steps
    together = list(whisper.generate_iter(clips, align=True))
    steps = whisper.stats.decode_steps - steps
    alone = [long_result if n == 1 else whisper.generate(clips[n], align=True) for n in range(4)]
    assert [(r.tokens, r.segments) for r in together] == [(r.tokens, r.segments) for r in alone]
    assert steps < sum(len(each.tokens) for each in together) + len(alone[1].segments) * 3


def test_segments_stream_before_the_recording_has_been_heard(whisper, long_result, encoder_passes):
    stream = whisper.stream(story()[0])
    first = next(stream)
    assert stream.segments == long_result.segments[:1] and len(encoder_passes) <= 1
    assert first + "".join(stream) == stream.result.text == long_result.text

    async def collect():
        return [piece async for piece in whisper.astream(said(IDEA))]

    assert asyncio.run(collect()) == [IDEA]


@pytest.mark.parametrize(
    "samples", [silence(0), silence(5), noise(5), noise(40, 0.3), tone(5), tone(5, 150)]
)
def test_silence_noise_and_tones_give_nothing(whisper, samples):
    for options in ({}, {"constraint": Choices(["lights on", "lights off"]), "truncate": True}):
        result = whisper.transcribe(Audio(samples, RATE), **options)
        assert (result.text, result.finish_reason, result.segments) == ("", "no_speech", [])


def test_a_loop_is_sampled_again_and_never_reaches_the_result(whisper):
    sorry = whisper.vocabulary.encode("sorry")

    def run(bias):
        return whisper.transcribe(said(IDEA), **ENGLISH, sequence_bias=bias, max_new_tokens=40)

    admissions = whisper.stats.admissions
    result = run([(sorry, 100.0)])
    assert (result.text, result.finish_reason) == ("sorry", "loop")
    assert whisper.stats.admissions - admissions == 6


def test_a_phrase_that_is_really_repeated_is_kept(whisper):
    samples = np.tile(np.r_[spoken(IDEA), silence(0.5)], 4)
    result = whisper.transcribe(Audio(samples, RATE), **ENGLISH)
    assert (words_in(result.text).count("idea"), result.finish_reason) == (4, "eos")


def test_without_the_detector_the_model_rejects_noise_even_when_steered(whisper):
    options = {"constraint": Choices(["lights on", "lights off"]), "vad_filter": False}
    assert whisper.transcribe(Audio(noise(5), RATE), **options).finish_reason == "no_speech"


def test_a_transcript_is_corrected_word_by_word_with_one_encoder_pass(whisper, encoder_passes):
    audio = said("Please turn on the light in the kitchen.")
    assert whisper.transcribe(audio).text.endswith("in the kitchen.")
    assert whisper.alternatives(audio, "Please turn on the light in the")[0].text == "kitchen"
    healed = whisper.transcribe(
        audio, prompts="Pleeze turn on the light in the kit", heal_prompt=True
    )
    assert healed.text == "Pleeze turn on the light in the kitchen."
    whole = whisper.transcribe(audio, prompts=healed.text, align=True)
    assert whole.completion == "" and whole.words[0].text == "Pleeze"
    assert [word.end for word in whisper.align(audio, healed.text)] == [w.end for w in whole.words]
    timed = whisper.transcribe(audio, prompts="Please, turn", timestamps=True)
    assert timed.segments[0].text == timed.text == "Please, turn on the light in the kitchen."
    assert len(encoder_passes) == 1


def test_a_recording_is_encoded_once_without_a_prefix_cache(encoder_passes):
    sizes = {"prefill_buckets": [], "decode_buckets": [], "prefix_cache_bytes": 0}
    with t5x_lite.Predictor.from_pretrained("openai/whisper-tiny", **sizes) as whisper:
        assert whisper.transcribe(said(IDEA), align=True).text == IDEA
    assert len(encoder_passes) == 1


def test_rank_agrees_with_score_and_finds_the_command(whisper):
    commands = ["Open the door.", "Close the window.", "Play some music."]
    rankings = whisper.rank([said(each) for each in commands], commands, **ENGLISH)
    assert [ranking[0].text for ranking in rankings] == commands
    scores = whisper.score(said(commands[0]), [each.text for each in rankings[0]], **ENGLISH)
    assert scores == pytest.approx([each.log_prob for each in rankings[0]], abs=1e-3)
    result = whisper.transcribe(said(commands[0]), **ENGLISH)
    assert whisper.score(said(commands[0]), result.text) == pytest.approx(result.log_prob, abs=1e-3)


def test_a_grammar_may_use_the_characters_that_whisper_suppresses(whisper):
    schema = {"type": "object", "properties": {"light": {"enum": ["on", "off"]}}}
    schema |= {"required": ["light"], "additionalProperties": False}
    result = whisper.transcribe(said("Light off."), constraint=JsonSchema(schema), **ENGLISH)
    assert json.loads(result.text) == {"light": "off"}


def test_a_span_says_which_part_of_a_script_was_read(whisper):
    script = f"Good evening. {IDEA} Thank you."
    result = whisper.transcribe(said(IDEA), constraint=Span(script), **ENGLISH)
    assert script[slice(*result.span)] == result.text == IDEA


def test_hints_and_banned_terms_change_a_spelling(whisper):
    audio, options = said("I would like to speak with Katherine about C sharp."), ENGLISH
    assert not {"Kathryn", "C#"} & set(whisper.transcribe(audio, **options).text.split())
    many = [f"{first}{last}" for first in ("Zy", "Qu") for last in range(5000)]
    hinted = whisper.transcribe(
        audio,
        max_new_tokens=30,
        num_beams=1,
        hints=dict.fromkeys(many) | {"Kathryn": 5, "C#": 4},
        **options,
    )
    assert re.search(r"with Kathryn about C#", hinted.text)
    # A banned word at the end of the context is not part of the output.
    options = options | {"terms": Terms(banned=["good"]), "context": "It is good"}
    text = whisper.transcribe(said(IDEA), timestamps=True, **options).text
    assert "problem" in words_in(text) and "good" not in words_in(text)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda w: w.generate("talk.wav"), "Input 0 is 'talk.wav', but this model reads audio"),
        (lambda w: w.transcribe(tone(1)), "need their rate"),
        (lambda w: w.transcribe([said("Hi."), b"text"]), "Input 1 cannot be heard"),
        (lambda w: w.transcribe(said("Hi."), source_language="klingon"), "Its codes are af"),
        (lambda w: w.transcribe(said("Hi."), target_language="de"), "only into English"),
        (lambda w: w.transcribe(said("Hi."), prefix="say: "), "prefix is only for text"),
        (lambda w: w.transcribe(said("Hi."), hints=[1, 2]), "hints"),
        (lambda w: w.transcribe(story()[0], constraint=Choices(["a"])), "over 30 s .* constraint"),
        (lambda w: w.rank([said("Hi."), story()[0]], ["a"]), "Input 1 is over 30 s"),
        (
            lambda w: w.score([said("Hi.")] * 2, ["a", "b " * 500], **ENGLISH),
            "Input 1 has a target",
        ),
    ],
)
def test_a_mistake_is_named(whisper, call, message):
    with pytest.raises(t5x_lite.Error, match=message):
        call(whisper)


def test_a_text_model_refuses_what_is_for_recordings(byte_predictor):
    predictor = byte_predictor()
    for call, message in [
        (lambda: predictor.transcribe("talk.wav"), "reads text"),
        (lambda: predictor.generate(said("Hi.")), "is a recording"),
        (lambda: predictor.generate("a", context="b"), "context is only for recordings"),
    ]:
        with pytest.raises(t5x_lite.Error, match=message):
            call()
