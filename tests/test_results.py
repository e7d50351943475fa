import dataclasses
import html.parser

from t5x_lite import Result


def parse(result):
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(result._repr_html_())
    return tags, texts


def test_a_notebook_shows_text_as_text_with_each_tokens_probability():
    pieces = ["<script>", " &amp;'"]
    best = Result("<b>" + "".join(pieces), "".join(pieces), [5, 6], [0.0, -2.3026], -2.3, -2, "eos")
    result = dataclasses.replace(best, hypotheses=[best, best], pieces=pieces)
    tags, texts = parse(result)
    assert {tag for tag, _ in tags} == {"div", "p", "span", "table", "tr", "th", "td"}
    assert texts[:3] == ["<b>", *pieces]
    titles = [attributes["title"] for _, attributes in tags if "title" in attributes]
    assert titles[:3] == ["prompt", "p = 1.000", "p = 0.100"]
    assert sum(tag == "tr" for tag, _ in tags) == 3
