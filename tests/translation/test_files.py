"""The formats' markers, through t5-small. tests/localisation has the formats themselves."""

import pytest

from t5x_lite.localisation.formats import SourceFile
from t5x_lite.localisation.passages import Passages
from t5x_lite.readers import UTF_8

CUES = "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n2\n00:00:02,000 --> 00:00:03,000\n{}\n"


@pytest.mark.parametrize(
    ("format", "source", "expected"),
    [
        (
            "html",
            "<p>The <b>house</b> is <!-- c -->small.<br>We need <code>a&lt;b</code>.",
            "<p>Das <b>Haus</b> ist <!-- c -->klein.<br>Wir brauchen <code>a&lt;b</code>.",
        ),
        (
            "srt",
            CUES.format("<i>The house is</i>", "very small."),
            CUES.format("<i>Das Haus ist</i>", "sehr klein."),
        ),
        (
            "po",
            '#, c-format\nmsgid "%s has % d files\\n"\nmsgstr ""\n',
            'msgstr "%s hat % d Dateien\\n"\n',
        ),
    ],
)
def test_a_model_keeps_each_kind_of_marker(t5, format, source, expected):
    file = SourceFile(source.encode(), format, Passages("file", "en", "de"), UTF_8)
    translated = file.translated(lambda texts: t5.translate(texts, target_language="de"))
    assert translated.data.decode().endswith(expected)
