import itertools
import random

import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Gbnf, Lark
from tests.constraints.walking import BYTES, accepts, follows, make_start

LONGEST = 4
TEXTS = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product("ab0", repeat=n)]
LEAVES = {
    '"a"': {"a"},
    '"ab"': {"ab"},
    '"b0"': {"b0"},
    '""': {""},
    "[ab]": {"a", "b"},
    "[^a]": {"b", "0"},
    "[0-9]": {"0"},
    ".": {"a", "b", "0"},
}
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{2,}": (2, 9), "{1,3}": (1, 3)}
FEATURES = r"""
# Comments, escapes, ranges and line breaks.
root ::=
  greeting ( "," # inside a group
     " "? my-name2 ){0, 2} end
greeting ::= "hi" |
   "\x41\u00e9\U0001F600" | "\"\\\t\[\]"
   | [-+] [a\]-] [^\x00-\x7f]
my-name2 ::= [A-Z] [a-z]{2,}
end ::= | "\r"? "\n" | "#" .
"""


def concatenated(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= LONGEST}


def repeated(texts, low, high):
    found, power = set(), {""}
    for count in range(high + 1):
        found |= power if count >= low else set()
        power = concatenated(power, texts)
    return found


def random_expression(rng, names, depth):
    """Its GBNF, and a function from each rule's short strings to its own."""
    if depth == 0 or rng.random() < 0.2:
        text = rng.choice([*LEAVES, *names, *names])
        return text, lambda rules: (LEAVES | rules)[text]
    (left, of_left), (right, of_right) = (random_expression(rng, names, depth - 1) for _ in "lr")
    sign = rng.choice(list(REPEATS))
    return rng.choice(
        [
            (f"{left} {right}", lambda rules: concatenated(of_left(rules), of_right(rules))),
            (f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)),
            (f"({left}){sign}", lambda rules: repeated(of_left(rules), *REPEATS[sign])),
        ]
    )


@pytest.mark.parametrize("recursive", [False, True])
def test_random_grammars_agree_with_brute_force(recursive):
    rng, names, compared = random.Random(0), ["root", "x", "y"], 0
    for _ in range(150):
        bodies = {
            name: random_expression(rng, names if recursive else names[index + 1 :], depth=3)
            for index, name in enumerate(names)
        }
        strings, before = {name: set() for name in names}, None
        while strings != before:
            before, strings = strings, {name: of(strings) for name, (_, of) in bodies.items()}
        text = "\n".join(f"{name} ::= {body}" for name, (body, _) in bodies.items())
        try:
            cursor = Gbnf(text).start(make_start(vocabulary=BYTES))
        except ConstraintError:
            assert not strings["root"], text
            continue
        assert {t for t in TEXTS if follows(cursor, BYTES.encode(t))} == strings["root"], text
        compared += bool(strings["root"])
    assert compared > 90


def test_a_repeat_gives_back_what_follows_it():
    assert accepts(Gbnf('root ::= num "0"\nnum ::= [0-9]+'), "10")
    assert accepts(Gbnf('root ::= num "0" | "(" root ")"\nnum ::= [0-9]+'), "(10)")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_whole_format_is_read(line_end):
    grammar = Gbnf(FEATURES.replace("\n", line_end))
    for text in ["hi", "Aé😀, Ann,Bob\r\n", '"\\\t[]#\n', "-]é", "+-東"]:
        assert accepts(grammar, text), text
    for text in ["hi,Al", "hi,Ann,Ann,Ann", "+aa", "hi#", ""]:
        assert not accepts(grammar, text), text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a" b', "line 1, column 14: the rule b is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, column 1: .* twice"),
        ('root = "a"', "column 6: expected ::="),
        ('root ::= "a', "column 10: .* never closed"),
        ('root ::= ("a"', "closing parenthesis"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "backwards"),
        (r'root ::= "\q"', "an escape"),
        (r'root ::= "\ud800"', "not a Unicode character"),
        ("root ::= *", "found '\\*'"),
        ('root ::= "a" !<think\nb ::= ">"', "column 14: this < is never closed"),
        ("root ::= <[x]>", "column 12: expected a token's id"),
        ("root ::= <[1,5-3]>", "column 14: the range from 5 to 3 runs backwards"),
        ("root ::= <[1;5]>", "column 13: expected ]>"),
        ("root ::= <a> [" + "".join(map(chr, range(200, 5000, 2))) + "]", "2,400 ranges"),
        ('root ::= !"a"', "found '!'"),
        ('root ::= <a> "' + "a" * 5000 + '"', "limit is 2,000"),
        ('other ::= "a"', "no rule named root"),
        ("root ::= root", "matches no text"),
        ("root ::= " + "(" * 5000, "100 deep"),
        ('root ::= "a"' + "*" * 5000, "limit is 1,000"),
        ('root ::= "a"{999999999}', "limit is 100,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_grammar_is_refused_with_its_place(text, message):
    with pytest.raises(ConstraintError, match=message):
        Gbnf(text)


@pytest.mark.parametrize(
    ("kind", "seed_text"),
    [
        (Gbnf, FEATURES),
        (Gbnf, 'root ::= <unk> (!<[100]> | "é" x)* <[3]>?\nx ::= [^a] !<unk>{1,2} | root'),
        (Lark, 'start: a+ [B] -> x\n | "c"i ~ 2\na: ("a".."f" | /x\\d/){1,2}\nB: "\\n"'),
    ],
    ids=["gbnf", "references", "lark"],
)
def test_a_damaged_grammar_is_refused_or_works(kind, seed_text):
    rng, worked = random.Random(0), 0
    for _ in range(1000):
        text = list(seed_text)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 2)] = rng.choices(
                '()[]{}"\\|*+?.,-^#/~:=<>!\n 09aux\0é', k=1
            )
        try:
            cursor = kind("".join(text)).start(make_start(vocabulary=BYTES))
        except ConstraintError:
            continue
        worked += cursor.mask().any()
    assert 50 < worked < 900
