import pysubs2
import pytest

from t5x_lite.base.errors import InputError
from tests.localisation.fake import translate

WEBVTT = """WEBVTT - some words
Kind: captions

STYLE
::cue(b) { color: red }

NOTE some words
on two lines

intro
00:01.000 --> 00:02.000 line:0 align:start
<v Ann Lee>[Tom] &amp; [I went]

00:02.000 --> 00:03.000
<v Ann Lee>[to the] <c.loud>[big]</c> [house.]</v>

00:00:03.000 --> 00:00:04.000

00:04.000 --> 00:05.000
<v Bob>[Did you?]
<v Ann Lee>[Yes.]
"""


def srt(*texts, pause=0):
    times = [1 + index * (1 + pause) for index in range(len(texts))]
    return "".join(
        f"{7 + at}\n00:00:{at:02},000 --> 00:00:{at + 1:02},000  X1:5\n{text}\n\n"
        for at, text in zip(times, texts, strict=True)
    )


def test_webvtt_changes_only_in_its_text():
    """What is in brackets is translated."""
    parts = WEBVTT.replace("]", "[").split("[")
    outcome = translate("vtt", "".join(parts))
    assert outcome.text == "".join(p.upper() if n % 2 else p for n, p in enumerate(parts))
    assert outcome.passages == [
        "Tom & I went <!--1--> to the <2>big</2> house.",
        "Did you?",
        "Yes.",
    ]


def test_the_models_text_cannot_start_a_cue_or_a_tag():
    source = "WEBVTT\n\n00:01.000 --> 00:02.000\n%s\n"
    assert (
        translate("vtt", source % "Yes", {"Yes": "<b --> &"}).text == source % "&lt;b --&gt; &amp;"
    )


@pytest.mark.parametrize(
    ("cues", "passages"),
    [
        (["{\\an8}<i>It was late</i>\n<i>when he came.</i>"], ["It was late when he came."]),
        (["- Who is it?\n- Me with", "my dog."], ["Who is it?", "Me with <!--1--> my dog."]),
        (["<i>- Yes.\n- No.</i>"], ["Yes.", "No."]),
        (["I thought...", "...you had left."], ["I thought <!--1--> you had left."]),
        (["I saw", "London. It was", "big."], ["I saw <!--1--> London. It was <!--1--> big."]),
        (["Ask Mr.", "Smith."], ["Ask Mr. <!--1--> Smith."]),
        (["[door slams]\nANN: Get out", "(laughs)"], ["door slams", "Get out", "laughs"]),
        (["♪ Row your boat ♪", "♪ Down the stream ♪"], ["Row your boat", "Down the stream"]),
        (["<i>No</i>, not <b>now</b>"], ["<2>No</2>, not <3>now</3>"]),
        (["It was\n(I think) late."], ["It was (I think) late."]),
        (["1984", "♪♪"], []),
    ],
)
def test_a_passage_is_whole_sentences_of_one_speaker(cues, passages):
    outcome = translate("srt", srt(*cues))
    assert outcome.passages == passages
    assert outcome.text.upper() == srt(*cues).upper()


def test_capitals_are_translated_as_ordinary_text():
    answers = {"No. I think <2>so</2>.": "Nein. Ich denke <2>schon</2>."}
    outcome = translate("srt", srt("NO. I THINK <i>SO</i>."), answers)
    assert outcome.text == srt("NEIN. ICH DENKE <i>SCHON</i>.")


def test_a_long_pause_or_a_long_run_ends_a_sentence():
    assert translate("srt", srt("the end", "of it", pause=9)).passages == ["the end", "of it"]
    cues = [f"some words of cue {number}" for number in range(50)]
    assert max(map(len, translate("srt", srt(*cues)).passages)) < 450


@pytest.mark.parametrize(
    ("translation", "shares"),
    [
        ("Ich habe <!--1--> das Haus <!--1--> gesehen.", ["Ich habe", "das Haus", "gesehen."]),
        ("Eins <!--1--> <!--1--> zwei drei.", ["Eins", "zwei", "drei."]),
        ("Gut, <!--1--> <!--1--> ja.", ["Gut,", "Gut,", "ja."]),
        ("私は <!--1--> 家を <!--1--> 見た。", ["私は", "家を", "見た。"]),
    ],
)
def test_a_sentence_is_dealt_back_and_no_cue_is_left_empty(translation, shares):
    answers = {"I have <!--1--> seen the <!--1--> house.": translation}
    outcome = translate("srt", srt("I have", "seen the", "house."), answers)
    assert outcome.text == srt(*shares)
    assert [cue.text for cue in pysubs2.SSAFile.from_string(outcome.text)] == shares


def test_tags_are_closed_in_each_cue_and_a_long_line_is_broken():
    long = "gesehen</2>, das dort oben auf dem hohen Berge steht."
    answers = {"I <2>saw</2> <!--1--> it.": f"Ich <2>habe <!--1--> {long}"}
    assert translate("srt", srt("I <b>saw</b>", "it."), answers).text == srt(
        "Ich <b>habe</b>", "<b>gesehen</b>, das dort oben\nauf dem hohen Berge steht."
    )


@pytest.mark.parametrize(
    ("format", "source", "line"),
    [
        ("srt", srt("One", "Two").replace("02,000 -->", "02,000 ->"), 6),
        ("srt", srt("One", "Two").replace("00:00:03,000", "soon"), 6),
        ("srt", srt("One\n\nstray"), 5),
        ("vtt", srt("One"), 1),
    ],
)
def test_broken_subtitles_are_an_error_with_the_line(format, source, line):
    with pytest.raises(InputError, match=f"file, line {line}: "):
        translate(format, source)
