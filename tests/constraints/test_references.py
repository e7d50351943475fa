"""GBNF's token references, against every short sequence of a small vocabulary's tokens."""

import functools
import itertools
import random
import re

import numpy as np
import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Gbnf
from t5x_lite.constraints.runtime.matcher import unpack_mask
from t5x_lite.vocabulary import Vocabulary
from tests.constraints.walking import BYTES, EOS, assert_mask_agrees, follows, make_start, t5

PIECES = (b"", b"", b"<unk>", b" <x>", b" ", b"a", b" a", b" aa", b"\xc3\xa9", b"\xc3", b"\xa9")
X, SPACED_A = 3, 6
WRITTEN = range(2, len(PIECES))
TEXTS = {'"a"': ["a"], '" a"': [" a"], '"aé"': ["aé"], "[aé]": "aé", "[^a]": " é", ".": " aé"}
TOKENS = {"<x>": {X}, "<[6]>": {6}, "<[9]>": {9}, "!<x>": {*WRITTEN} - {X}, "!<[1]>": {*WRITTEN}}
TOKENS |= {"<[1,5-7,9]>": {5, 6, 7, 9}, "!<[3-5, 8]>": {*WRITTEN} - {3, 4, 5, 8}}
PLACES = 11


class Small(Vocabulary):
    adds_leading_space = True
    vocab_size, token_bytes, special_ids = len(PIECES), PIECES, frozenset({0, 1, 2, X})

    def _encode(self, text):
        return [PIECES.index(f" {word}".encode()) for word in text.split()]

    def _content(self):
        return PIECES


def seen_by_grammar(start, tokens, skips_space):
    """Each token with its text, or None if the tokens do not spell the end of the prompt."""
    pending, seen = start.pending.encode(), [(token, PIECES[token]) for token in tokens]
    if start.constrain_prompt and start.prompt.endswith(" "):
        pending = b" "
    if pending == b" " and not tokens and not start.constrain_prompt:
        return []  # A trailing space needs no token before EOS.
    if not b"".join(text for _, text in seen).startswith(pending):
        return None
    if start.constrain_prompt:
        given = start.vocabulary.encode(start.prompt)[: -1 if start.pending.strip() else None]
        seen, skips_space = [(token, PIECES[token]) for token in given] + seen, True
    else:
        while pending:
            (token, text), *seen = seen
            seen = [(token, text[len(pending) :])] * (len(text) > len(pending)) + seen
            pending = pending[len(text) :]
    if seen and skips_space:
        seen[0] = (seen[0][0], seen[0][1].removeprefix(b" "))
    return seen


def leaf_spans(sequences):
    """For each leaf, `[sequence, i, j]` says that it matches from byte `i` up to byte `j`."""
    spans = {leaf: np.zeros((len(sequences), PLACES, PLACES), "f4") for leaf in TEXTS | TOKENS}
    whole = np.zeros((len(sequences), PLACES, PLACES), bool)
    for row, seen in enumerate(sequences):
        # ! is a special token, and _ a space that was skipped, which only text may pass over.
        parts = [b"!" if token <= X else text or b"_" for token, text in seen]
        data, edges = b"".join(parts), [0, *itertools.accumulate(map(len, parts))]
        whole[row, 0, len(data)] = True
        whole[row, 1, 1] = data == b"_"
        for leaf, ids in TOKENS.items():
            for (token, _), (begin, end) in zip(seen, itertools.pairwise(edges), strict=True):
                spans[leaf][row, begin, end] = token in ids
        for leaf, texts in TEXTS.items():
            for found in re.finditer(f"(?=(_?(?:{'|'.join(texts)})))".encode(), data):
                spans[leaf][row, found.start(), found.end(1)] = 1
    return spans, whole


def closure(spans):
    spans = spans + np.eye(PLACES, dtype="f4")
    for _ in range(4):
        spans = np.sign(spans @ spans)
    return spans


def random_expression(rng, names, depth=3):
    if depth == 0 or rng.random() < 0.15:
        text = rng.choice([*TEXTS, *TOKENS, *TOKENS, *names])
        return text, lambda spans: spans[text]
    (left, of_left), (right, of_right) = (random_expression(rng, names, depth - 1) for _ in "lr")
    return rng.choice(
        [
            (f"{left} {right}", lambda spans: of_left(spans) @ of_right(spans)),
            (f"({left} | {right})", lambda spans: of_left(spans) + of_right(spans)),
            (f"({left})* {right}", lambda spans: closure(of_left(spans)) @ of_right(spans)),
            (f"({left})?", lambda spans: of_left(spans) + np.eye(PLACES, dtype="f4")),
        ]
    )


def accepted(cursor, most_tokens):
    allowed = [token for token in range(len(PIECES)) if cursor.allows(token)]
    found = {()} if EOS in allowed else set()
    if most_tokens:
        assert unpack_mask(cursor.mask()).tolist() == allowed
        for token in set(allowed) - {EOS}:
            fork = cursor.copy()
            fork.advance(token)
            found |= {(token, *rest) for rest in accepted(fork, most_tokens - 1)}
    return found


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("", {}),
        ("a", {}),
        ("a", {"pending": " a"}),
        ("a ", {"pending": " "}),
        ("<x>", {"through": True}),
        ("<x> ", {"through": True}),
        ("a", {"through": True, "pending": " a"}),
        ("<x> a", {"through": True, "pending": " a"}),
    ],
    ids=str,
)
def test_random_grammars_agree_with_brute_force_over_tokens(prompt, options):
    rng, start = (
        random.Random(f"{prompt}{options}"),
        make_start(prompt, vocabulary=Small(), **options),
    )
    sequences = [each for n in range(4) for each in itertools.product(WRITTEN, repeat=n)]
    sequences = [each for each in sequences if seen_by_grammar(start, each, False) is not None]

    @functools.cache
    def leaves(skips_space):
        return leaf_spans([seen_by_grammar(start, each, skips_space) for each in sequences])

    def matches(meaning, skips_space):
        spans, whole = leaves(skips_space or start.constrain_prompt)
        root, before = 0 * spans["."], None
        while not np.array_equal(root, before):
            before, root = root, np.sign(meaning(spans | {"root": root}))
        return set(itertools.compress(sequences, (root * whole).any(axis=(1, 2))))

    compared = 0
    while compared < 8:
        body, meaning = random_expression(rng, ["root"] * 6 * (compared % 2))
        if "<" not in body:
            continue
        try:
            cursor = Gbnf(f"root ::= {body}")._cursor(start)
        except ConstraintError:
            own = (SPACED_A,) if start.pending.strip() else ()
            assert not any(each[: len(own)] == own for each in matches(meaning, True)), body
            continue
        expected = matches(meaning, cursor.lead_in.may_skip_space)
        assert accepted(cursor, 3) == expected, body
        compared += bool(expected)


def test_a_token_that_fits_two_branches_keeps_both():
    cursor = Gbnf('root ::= <[100]> "x" | !<[9]> "y" | "a" "z"').start(make_start(vocabulary=BYTES))
    assert [last for last in "axyz" if follows(cursor, BYTES.encode("a" + last))] == list("xyz")


def test_character_ranges_keep_their_edges_beside_a_reference():
    rng = random.Random(0)
    edges = [0x40, 0x80, 0x7C0, 0x800, 0x1040, 0xE000, 0x10000, 0x41000, 0x80000, 0x10FFC0]
    points = [edge + shift for edge in edges for shift in (0, 1, 62)]
    points += [edge - shift for edge in edges if edge != 0xE000 for shift in (1, 2)]
    for _ in range(40):
        low, high = sorted(rng.sample(points, 2))
        grammar = Gbnf(rf"root ::= <unk> [\U{low:08x}-\U{high:08x}]")
        cursor = grammar.start(make_start(vocabulary=BYTES))
        for point in points:
            assert follows(cursor, [2, *BYTES.encode(chr(point))]) == (low <= point <= high)


def test_a_sentinel_is_matched_by_name_or_id_and_never_as_text():
    cursor = Gbnf('root ::= <extra_id_0> " " [^!]+ <[32098]>').start(make_start())
    assert follows(cursor, t5().encode("<extra_id_0> a dog <extra_id_1>"))
    assert not follows(cursor, t5().encode("<extra_id_0> a <extra_id_2> <extra_id_1>"))
    assert not follows(cursor, t5().encode("<extra_id_0> a dog"))
    assert_mask_agrees(cursor, 32128)


@pytest.mark.parametrize(
    ("text", "prompt", "message"),
    [
        ('root ::=\n "a" <think>', "", "line 2, column 6: <think> is not one token"),
        ("root ::= !<[32128]>", "", "column 10: there is no token 32128"),
        ("root ::= <[5,32000-40000]>", "", "column 10: there is no token 40000"),
        ('root ::= "a" </s>', "", "column 14: token 1 is EOS"),
        ('root ::= <extra_id_0> " a"', "<extra_id_0> dog", "' dog' as token 1 of the prompt"),
        ('root ::= <extra_id_0> "a"', "<extra_id_0> ", "' ' at position 12 of the prompt"),
    ],
)
def test_what_does_not_fit_the_vocabulary_is_refused_with_its_place(text, prompt, message):
    with pytest.raises(ConstraintError, match=message):
        Gbnf(text).start(make_start(prompt, through=True))
