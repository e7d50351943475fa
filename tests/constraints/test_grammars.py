import itertools
import pickle
import random
import re
import subprocess
import sys
import warnings

import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Gbnf, Lark, Regex, grammars
from t5x_lite.constraints.compiler.frames import matches
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.runtime.matcher import unpack_mask
from tests.constraints.walking import (
    BYTES,
    accepts,
    all_completions,
    assert_mask_agrees,
    follows,
    make_start,
    t5,
    walk,
)

SQL = r"""
start: "SELECT " column (", " column)* " FROM people" [" WHERE " test]  // a comment
?test: column OPERATOR INT -> comparison
     | "(" test " AND "i test ")"
column: "name" | "age"
OPERATOR: / [<>=] /
%import common.INT
"""
# The only valid syntax that may be refused: how the error names it, and how a pattern shows it.
REFUSED_SYNTAX = {
    "word boundary": r"\\b",
    "not at its edge": r"[$^]|\\[AZ]",
    "possessive": r"[*+?}]\+",
}


def test_every_string_of_a_regex_can_be_reached():
    assert set(all_completions(Regex("(x|xyz)(yw)?"), make_start())) == {"x", "xyz", "xyw", "xyzyw"}


def random_pattern(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(["a", "B", "é", ".", "[^a]", r"\d", r"\W", r"[^\s1]", "[a-c]", ""])
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    repeat = rng.choice(["*", "+", "?", "{2}", "{,2}", "{2,}?", "{0}"])
    forms = [left + right, f"({left}|{right})", f"(?:{left}){repeat}", f"(?i:{left}){right}"]
    return rng.choice([*forms, f"(?s:{left})", f"(?a:{left}){right}"])


def test_regexes_agree_with_python():
    rng = random.Random(0)
    texts = ["".join(t) for n in range(4) for t in itertools.product("abÉ1\n", repeat=n)]
    for _ in range(100):
        pattern = rng.choice(["{}", "^{}$", "^a$|{}"]).format(random_pattern(rng))
        cursor = Regex(pattern).start(make_start(vocabulary=BYTES))
        found = [text for text in texts if follows(cursor, BYTES.encode(text))]
        assert found == [text for text in texts if re.fullmatch(pattern, text)], pattern


def test_every_piece_of_pythons_syntax_is_read_as_python_does():
    rng, compared = random.Random(0), 0
    pieces = [
        *"aaAé1[[]]^--(()|*+?{},. #\n$",
        "[^",
        "{1}",
        "{1,",
        "(?:",
        "(?P<n>",
        "(?#a)",
        "(?-i:",
    ]
    pieces += [
        *(rf"\{c}" for c in r"dDwWsSnb0]-\ AZ"),
        r"\x61",
        r"\141",
        r"\u00e9",
        r"\N{DIGIT ONE}",
    ]
    texts = ["".join(t) for n in range(3) for t in itertools.product("aAé1]-{, \n\b", repeat=n)]
    while compared < 400:
        pattern = rng.choice(["", "", "(?x)", "(?i)", "(?as)"])
        pattern += "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        with warnings.catch_warnings(action="ignore"):
            try:
                compiled = re.compile(pattern)
            except re.error:
                with pytest.raises(ConstraintError, match="is malformed"):
                    parse_pattern(pattern, "It")
                continue
            try:
                node = parse_pattern(pattern, "It")
            except ConstraintError as error:
                causes = [sign for name, sign in REFUSED_SYNTAX.items() if name in str(error)]
                assert any(re.search(sign, pattern) for sign in causes), (pattern, error)
                continue
        compared += 1
        assert [t for t in texts if matches(node, t)] == [*filter(compiled.fullmatch, texts)], (
            pattern
        )


@pytest.mark.parametrize(
    ("pattern", "prompt", "options", "expected"),
    [
        ("yes|no", "", {}, {"yes", "no"}),
        (" ?a", "", {}, {"a", " a"}),
        ("yes", "Answer:", {}, {"yes", " yes"}),
        (" yes", "Answer:", {}, {" yes"}),
        ("yes", "Answer: ", {}, {"yes"}),
        ("us", "Das Ha", {"pending": " Ha"}, {"us", " us"}),
        ("Das Ha(us|nd)", "Das Ha", {"through": True}, {"us", "nd"}),
        ("Das Ha(us|nd)?", "Das Ha", {"through": True, "pending": " Ha"}, {"us", "nd", ""}),
        ("Ha(us| ha)", "Ha", {"through": True, "pending": " Ha"}, {"us", " ha"}),
        ("Das Haus", "Das ", {"through": True}, {"Haus"}),
        ("Das Haus", "Das ", {"through": True, "pending": " "}, {"Haus"}),
        ("東 is east", "東", {"through": True}, {" is east"}),
    ],
)
def test_completions_fit_the_prompt(pattern, prompt, options, expected):
    assert set(all_completions(Regex(pattern), make_start(prompt, **options))) == expected


@pytest.mark.parametrize(
    ("constraint", "prompt", "options"),
    [
        (Regex("[^x]*"), "", {}),
        (Regex(r"\w+( \w+)?"), "Name:", {}),
        (Regex("[a-z]+"), "a t", {"pending": " t"}),
        (Lark("start: /[^x]+/"), "a ", {"through": True}),
        (Lark(SQL), "SELECT na", {"through": True, "pending": " na"}),
        (Gbnf('root ::= [a-e ]+ | "(" root ")"'), "", {}),
    ],
)
def test_the_mask_is_what_allows_says_and_has_no_special_token(constraint, prompt, options):
    rng, cursor = random.Random(0), constraint.start(make_start(prompt, **options))
    for _ in range(3):
        assert_mask_agrees(cursor, 32128)
        allowed = set(unpack_mask(cursor.mask()).tolist()) - {1}
        assert not allowed & (t5().special_ids | set(range(t5().vocab_size, 32128)))
        cursor.advance(rng.choice(sorted(allowed)))


def test_a_lark_grammar_takes_sql_with_a_spare_character():
    assert accepts(Lark(SQL), "SELECT name, age FROM people WHERE (age < 3 and age > 1)", t5())
    assert not accepts(Lark(SQL), "SELECT city FROM people", t5())
    assert accepts(Lark('start: "a".."c" ~ 2..3 "x"{2}\n%ignore " "'), "a b xx")


def test_a_dead_end_has_an_empty_mask_and_no_eos():
    cursor = Lark('start: "a" "東" | "b"').start(make_start())
    cursor.advance(t5().token_bytes.index(b"a"))
    assert not cursor.mask().any()
    assert not cursor.allows(1)


def test_a_branch_that_cannot_be_written_is_never_entered():
    rng = random.Random(0)
    for constraint in (Regex("a+東|b"), Gbnf('root ::= "a" root "東" | "b"')):
        assert {walk(constraint, make_start(), rng.choice)[0] for _ in range(10)} == {"b"}


@pytest.mark.parametrize(
    "constraint",
    [Regex("[a-z]+[東-杲]"), Gbnf('root ::= "a" root | "東"'), Lark('start: "a"+ X\nX: /東+/')],
)
def test_a_missing_character_is_named(constraint):
    with pytest.raises(ConstraintError, match=r"'東' \(U\+6771\)"):
        constraint.start(make_start())
    assert accepts(constraint, "a東")


@pytest.mark.parametrize(
    "constraint",
    [
        Regex("yes|東"),
        Regex("City: (Paris|東京)"),
        Gbnf('root ::= city ("," city)*\ncity ::= "Paris" | tokyo\ntokyo ::= "東京"'),
        Lark('start: CITY\nCITY: "Paris" | "東京"'),
        Lark('start: "Paris" | "東"\n%ignore " "'),
    ],
    ids=repr,
)
def test_a_label_that_could_never_be_the_answer_is_refused(constraint):
    with pytest.raises(ConstraintError, match=r"alternative '東京?' needs the character '東'"):
        constraint.start(make_start())
    constraint.start(make_start(vocabulary=BYTES))


def test_a_spelling_that_the_vocabulary_lacks_is_only_left_out():
    assert set(all_completions(Regex("a(ő|o)b(‽|!)"), make_start())) == {"aob!"}


def test_a_model_with_no_free_ids_cannot_write_a_brace():
    with pytest.raises(ConstraintError, match=r"'\{'"):
        Regex(r"\{a").start(make_start(vocabulary=t5(32100)))


def test_a_prompt_that_begins_no_match_is_refused_with_its_place():
    with pytest.raises(ConstraintError, match="'x' at position 2 of the prompt"):
        Regex("é+b").start(make_start("ééx", through=True))


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (Regex, "ab(c", "position 2"),
        (Regex, "a(?=b)", "lookahead"),
        (Regex, r"(a)\1", "backreference"),
        (Regex, r"a\bc", "word boundary"),
        (Regex, "a" * 10_001, "limit is 10,000"),
        (Regex, "(" * 3000 + ")" * 3000, "100 deep"),
        (Regex, "a{1000000}", "limit is 100,000"),
        (Regex, re.compile("a"), "must be a string"),
        (Lark, 'start: a\na: ("x"', "line 2, column 8"),
        (Lark, "start: a", "rule a is not defined"),
        (Lark, 'a: "x"', "no rule named start"),
        (Lark, 'start: "x" a\na: /b(/', "line 2, column 4: the regex is malformed"),
        (Lark, 'start: %json {"$ref": "other.json"}', "use JsonSchema"),
        (Lark, "start: <[3]>", "column 8: a token reference .* use Gbnf"),
        (Lark, 'start: "a" start', "matches no text"),
        (Lark, "start: " + "(" * 3000, "100 deep"),
        (Lark, "start: " + '"a"? ' * 3000, "limit is 2,000"),
        (Lark, " " * 100_001, "limit is 100,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_when_it_is_made(kind, text, message):
    with pytest.raises(ConstraintError, match=message):
        kind(text)


@pytest.mark.parametrize(("kind", "root", "sign"), [(Lark, "start", ":"), (Gbnf, "root", "::=")])
def test_a_long_chain_of_rules_works_or_is_refused_and_never_crashes(kind, root, sign):
    def chain(length):
        rules = [f'r{n} {sign} "a" r{n + 1} | "b"' for n in range(length)]
        return "\n".join([f"{root} {sign} r0", *rules, f'r{length} {sign} "c" {root}'])

    assert accepts(kind(chain(998)), "aab")
    with pytest.raises(ConstraintError, match="limit is 1,000"):
        kind(chain(999))


def test_constraints_are_equal_by_kind_and_text():
    assert len({Regex("a"), Regex("a"), Regex("b"), pickle.loads(pickle.dumps(Regex("a")))}) == 2


def test_a_grammar_is_parsed_and_translated_once_for_equal_constraints():
    def misses():
        return [each.cache_info().misses for each in (grammars._parsed, grammars._writable_lark)]

    before = misses()
    for prompt in ("", "a"):
        Regex("only (here|once)").start(make_start(prompt))
    assert misses() == [count + 1 for count in before]


def test_choices_need_neither_llguidance_nor_jax():
    code = (
        "import sys; from t5x_lite.constraints import Choices; Choices(['a']);"
        "sys.exit(bool({'llguidance', 'jsonschema', 'jax'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
