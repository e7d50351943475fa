import pytest

from t5x_lite.base.errors import InputError
from t5x_lite.readers import Decoding
from tests.localisation.fake import translate

PAGE = """<!doctype html>
<HTML LANG=en>
<head>
  <meta charset='utf-8'>
  <meta name=description content="[A small shop]">
  <meta name="viewport" content="width=device-width">
  <title>[Tea &amp; cake]</title>
  <style>p > b { content: "some words" }</style>
  <script>if (a < b) document.write("<p>some words</p>")</script>
</head>
<body class = 'wide'>
  <!-- A comment. -->
  <nav><a href=/>[Home]</a> | <a href="/?a=1&b=2" title='[Who we are]'>[About us]</a></nav>
  <p>[Call] <code>open(<b>file</b>)</code> [or press] <kbd>Enter</kbd>
     [to] <em>[read the <A HREF=x>terms</A>]</em>[, &copy; 2020.]
  <p translate="no">Brand name <span translate=yes>[a slogan]</span> <img alt="A logo">
  <p><img src=a.png alt="[A cat]"> [Ten]&nbsp;[days in] <span lang="fr">la ville</span>
  <pre>some words
  in lines</pre>
  <ul><li class="x notranslate">Left alone<li>[First line]<br>[Second line]</ul>
  <textarea placeholder="[Your name]">some words</textarea>
  <input type=submit value="[Send]"><input type=submit name=do value=Delete>
  <noscript><p>[Turn on scripts]</p></noscript>
  {% if user %}[Hello] {{ user|default:"<you>" }}{% endif %} <?php echo "<b>some words" ?>
</body>
</HTML>
"""


def test_a_page_changes_only_in_its_text():
    """What is in brackets is translated."""
    parts = PAGE.replace("]", "[").split("[")
    expected = "".join(part.upper() if index % 2 else part for index, part in enumerate(parts))
    for old, new in [("&AMP;", "&amp;"), ("&COPY;", "&copy;"), ("=X", "=x"), ("=en", '="de"')]:
        expected = expected.replace(old, new)
    assert translate("html", "".join(parts)).text == expected


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("<option> Dark  red </option>", '<option value="Dark red"> DARK RED </option>'),
        (
            '<OPTION selected>A "big" one',
            '<OPTION value="A &quot;big&quot; one" selected>A "BIG" ONE',
        ),
        ("<option>Size {{ n }}", '<option value="Size {{ n }}">SIZE {{ n }}'),
        ("<option value>Choose<option>12", "<option value>CHOOSE<option>12"),
        ("<option translate=no>Red", "<option translate=no>Red"),
    ],
)
def test_a_form_sends_what_it_sent_before(option, expected):
    assert translate("html", f"<select>{option}</select>").text == f"<select>{expected}</select>"


def test_a_sentence_is_translated_whole_and_its_tags_move_with_their_words():
    source = '<p>Could not <b class="x">open</b>\n  <code>a&lt;b</code><!-- c --> now.</p>'
    answers = {"Could not <1>open</1> {2}<3></3> now.": "{2}<3></3> ging jetzt nicht <1>auf</1>."}
    assert translate("html", source, answers).text == (
        '<p><code>a&lt;b</code><!-- c --> ging jetzt\n  nicht <b class="x">auf</b>.</p>'
    )


@pytest.mark.parametrize(
    ("source", "passages"),
    [
        ("<a>Home</a> <a>News</a>", ["Home", "News"]),
        ("<span>The</span> <span>house</span>", ["<1>The</1> <2>house</2>"]),
        ("It goes<br>on here.<br>Then ends", ["It goes <!--1--> on here.", "Then ends"]),
        ("<a>Card<div>Its title</div></a>", ["Card", "Its title"]),
        ("<b>Badly <i>nested</b> tags</i>", ["Badly", "nested", "tags"]),
        ("Click <img src=a> to save", ["Click {1} to save"]),
        ("Use &lt;div&gt; or {1}", ["Use {2} or {1}"]),
        ("A &#x3C;b> tag&emsp;here", ["A {1} tag <!--2--> here"]),
        ("<tr><td translate=no>Brand<td>Price", ["Price"]),
        ("", []),
    ],
)
def test_passages_are_whole_sentences(source, passages):
    assert translate("html", source).passages == passages


def test_the_models_text_is_escaped():
    evil = """<script>"a" & 'b'"""
    outcome = translate(
        "html",
        "<p title=One lang=en><i title='Two'>Three",
        dict.fromkeys(["One", "Two", "Three"], evil),
    )
    assert outcome.text == (
        """<p title="&lt;script&gt;&quot;a&quot; &amp; 'b'" lang="de">"""
        """<i title='&lt;script&gt;"a" &amp; &#x27;b&#x27;'>&lt;script&gt;"a" &amp; 'b'"""
    )


def test_a_page_declares_its_new_language_direction_and_encoding():
    assert translate("html", "<html><head></head>", target="he").text == (
        '<html lang="he" dir="rtl"><head><meta charset="utf-8"/></head>'
    )
    page = '<meta http-equiv=Content-Type content="text/html; charset=%s"><code>café</code>'
    assert translate("html", (page % "iso-8859-1").encode("latin-1")).text == page % "utf-8"


@pytest.mark.parametrize("charset", ["iso-8859-1", "ASCII"])
@pytest.mark.parametrize(
    ("format", "file"),
    [
        ("html", "<meta charset=%s><code>Größe</code>"),
        (
            "po",
            'msgid ""\nmsgstr "Content-Type: text/plain; charset=%s\\n"\n\n'
            'msgid "Size"\nmsgstr "Größe"\n',
        ),
    ],
)
def test_utf_8_under_another_declared_charset_is_not_garbled(format, file, charset):
    with pytest.raises(InputError, match="--encoding utf-8"):
        translate(format, file % charset)
    assert "Größe" in translate(format, file % charset, decoding=Decoding("utf-8")).text
    assert "Größe" in translate(format, "\ufeff" + file % charset).text


@pytest.mark.parametrize("fault", ["<!-- open", '<a href="x>text</a>', "<script>x"])
def test_what_would_swallow_the_page_is_an_error_with_its_line(fault):
    with pytest.raises(InputError, match="file, line 3: "):
        translate("html", f"<p>One</p>\ntext\n{fault}\n<p>Two</p>\n")
