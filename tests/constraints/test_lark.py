"""Lark grammars, against the `lark` package."""

import importlib.resources
import itertools
import random

import lark
import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Lark
from t5x_lite.constraints.compiler.lark_terminals import LIBRARY
from tests.constraints.walking import BYTES, EOS, accepts, follows, make_start, walk

SQL = r"""
?start: query ";"?
query.2: SELECT listed{column} FROM NAME [WHERE test] -> select
!?column: NAME | STRING | NUMBER | "*"
?test: column ("=" | "<>") column \
       | "(" test ")"
listed{item}: item ("," item)*
SELECT.10: /select\b/i
FROM.10: /from\b/i
WHERE . 10: "where"i
NAME.-1: /(?!(?:from|where)\b)[a-z_]+/
STRING: /'.*?(?<!\\)(\\\\)*?'/
%extend test: test "and"i test
%override NUMBER: "0".."9"~1..3
%import common (WS, NUMBER, C_COMMENT)
%import common.WS
%declare _INDENT
%ignore WS
%ignore C_COMMENT
"""


def shipped(name):
    return (importlib.resources.files("lark") / "grammars" / f"{name}.lark").read_text()


def samples(text, count, alphabet):
    rng, liked = random.Random(0), {EOS, *BYTES.encode(alphabet)}

    def pick(allowed):
        return rng.choice(sorted(liked.intersection(allowed.tolist())) or allowed)

    start = make_start(vocabulary=BYTES, limit=150)
    texts = (walk(Lark(text), start, pick)[0] for _ in range(count))
    return [text for text in texts if text is not None]


def parses(parser, text):
    try:
        return bool(parser.parse(text))
    except lark.UnexpectedInput:
        return False


def test_an_sql_grammar_with_all_of_larks_features_writes_what_lark_parses():
    parser = lark.Lark(SQL)
    for text, is_valid in [
        (r"SELECT a, 'x\'y', 'z' from t /* c */ WHERE (a = b) and 12 <> 'c';", True),
        ("select fromage from t", True),
        ("selecta from t", False),
        ("select 1 fromt", False),
        ("select from from t", False),
        ("select 'a'b' from t", False),
        ("select 1234 from t", False),
    ]:
        assert accepts(Lark(SQL), text) == parses(parser, text) == is_valid, text
    texts = samples(SQL, 30, "fromSELECT 1'*;")
    assert len(texts) > 10
    assert [text for text in texts if not parses(parser, text)] == []


@pytest.mark.parametrize(
    "body",
    [
        r'(/a.*?b/ | "\\")+',
        '/ab+?/ "b"?',
        r'/a.*?(?<!\\)(\\\\)*?a/ "b"',
        'X+\nX: "a" /.*?/ "b"+',
        r"/(?!ab\b)[ab]+/",
        r'/a+(?![b])/ "\\"',
        r'"\a" | "\x61" | /^b$/',
    ],
)
def test_lazy_repeats_and_assertions_match_what_lark_does(body):
    parser, cursor = (
        lark.Lark(f"start: {body}"),
        Lark(f"start: {body}").start(make_start(vocabulary=BYTES)),
    )
    for text in ("".join(t) for n in range(6) for t in itertools.product("ab\\", repeat=n)):
        assert follows(cursor, BYTES.encode(text)) == parses(parser, text), text


@pytest.mark.parametrize("name", LIBRARY)
def test_an_imported_terminal_is_larks(name):
    text = f"start: X\n%import {name} -> X"
    parser, found = lark.Lark(text), samples(text, 8, '1.e-a"\\*/\n ')
    assert found and all(parses(parser, each) for each in found)


@pytest.mark.parametrize("body", [r"/a\b/ /[b,]/", r"/[a,]/ /\bb/", "/[a,]/ /(?<!a)b/"])
def test_terminals_that_may_not_touch_are_kept_apart(body):
    text = f'start: {body}\n%ignore " "'
    assert [accepts(Lark(text), each) for each in ("ab", "a b")] == [False, True]


def test_an_optional_terminal_that_cannot_be_followed_is_left_out_with_a_warning(caplog):
    assert set(samples(r'start: "a" | /(b)\1/ | /c(?=c)c/', 5, "bc")) == {"a"}
    assert "backreference" in caplog.text and "lookahead" in caplog.text


def test_the_grammars_that_come_with_lark_load():
    assert accepts(Lark(shipped("lark")), 'a.2: "x\\"" B* |/c+/i -> d\nB: "b"\n%ignore B\n')
    python = Lark(shipped("python") + "\nstart: file_input")
    assert accepts(python, "x = [f(0x1F, 'b\\'' ) for a in 'c' if a]\n")
    assert not accepts(python, "x = 'a'b'\n")
    assert accepts(Lark(shipped("common") + "\nstart: C_COMMENT SIGNED_NUMBER"), "/* a */-1e5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start: A\nA: "a" A?', "line 1, column 8: A may hold only other terminals"),
        ('start: A\nA: b\nb: "b"', "A may hold only other terminals"),
        (r'start: /a\b/ "b"', "line 1, column 8: .* the terminal next to it"),
        (r"start: /a(?=b)/", "column 8: .* lookahead"),
        ("start: A\n%import .other.A", "other files are never read"),
        ("start: A\n%import common.A", "common has no terminal A"),
        ('start: f{"a", "b"}\nf{x}: x', "no template f takes 2 arguments"),
        ('start: f{"a"}\nf{x}: x | f{g{x}}\ng{x}: x x', "more than 1,000 rules"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_place(text, message):
    with pytest.raises(ConstraintError, match=message):
        Lark(text)
