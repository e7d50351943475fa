"""Terms on a model of thirteen tokens, against regular expressions and brute force."""

import itertools
import random

import numpy as np
import pytest

import t5x_lite
from t5x_lite import Terms
from t5x_lite.constraints import Choices, Gbnf
from tests import tiny
from tests.steering.letters import CONFIG, PIECES, Letters, occurrences

SOURCE = [5, 6, 7, 1]
WORDS = ["a", "b", "ab", "ba", "bab", "aä", "a b", "b.a", "ab ab"]


def every_output(limit):
    """Each list of tokens that ends or reaches the limit, with its log-probability."""
    prefixes = [([], 0.0)]
    for _ in range(limit):
        longer = []
        for tokens, total in prefixes:
            row = tiny.log_probs(CONFIG, SOURCE, tokens)[-1]
            yield [*tokens, 1], total + row[1]
            longer += [([*tokens, n], total + row[n]) for n in range(len(PIECES)) if n != 1]
        prefixes = longer
    yield from prefixes


def test_with_a_wide_beam_the_best_is_that_of_brute_force(letters):
    outputs = [(tokens, total, Letters().decode([0, *tokens])) for tokens, total in every_output(3)]
    cases = [
        Terms(required=["ab"]),
        Terms(required=["bab"]),
        Terms(required=["a", "b"]),
        Terms(required=[("bab", "aä"), "a"]),
        Terms(required=["b"], banned=["a", "ab"], boosted={"ba": 4.0, "b b": -2.0}),
        Terms(required=["a"], boosted={"abba": 30.0}),
    ]
    results = letters.generate([SOURCE] * len(cases), terms=cases, num_beams=150, max_new_tokens=3)
    for terms, result in zip(cases, results, strict=True):
        score, tokens = max(
            (
                (total + sum(b * occurrences(t, text) for t, b in terms.boosted))
                / tiny.penalty(len(ids)),
                ids,
            )
            for ids, total, text in outputs
            if all(any(occurrences(form, text) for form in forms) for forms in terms.required)
            and not any(occurrences(term, text) for term in terms.banned)
        )
        assert (result.tokens, result.score) == (tokens, pytest.approx(score, abs=1e-4))
        exact = tiny.token_log_probs(CONFIG, SOURCE, [], tokens).sum()
        assert result.log_prob == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_required_terms_are_all_in_however_tight_the_limit(letters, beams):
    rng, rows = random.Random(beams), []
    for _ in range(40):
        required = rng.sample(WORDS, rng.randint(1, 3))
        banned = [
            w for w in rng.sample(WORDS[:6], 2) if not any(occurrences(w, r) for r in required)
        ]
        limit = sum(len(Letters().encode(word)) for word in required) + rng.choice([0, 1, 5])
        rows.append(([rng.randrange(3, 13), 1], Terms(required, banned), limit))
    sources, terms, limits = map(list, zip(*rows, strict=True))
    options = {"num_beams": beams, "no_repeat_ngram_size": 2}
    results = letters.generate(sources, terms=terms, max_new_tokens=limits, **options)
    for own, result in zip(terms, results, strict=True):
        assert all(occurrences(word, result.text) for (word,) in own.required), (own, result)
        assert not any(occurrences(word, result.text) for word in own.banned), (own, result)
    pieces = letters.stream(sources[0], terms=terms[0], max_new_tokens=limits[0], **options)
    assert "".join(pieces) == results[0].text
    # A term that the prompt has needs no token.
    typed = letters.generate(
        SOURCE, prompts="bab a", terms=Terms(["bab", "b"], ["aä"]), max_new_tokens=1, **options
    )
    assert typed.text == "bab a b"


def test_a_banned_word_never_appears_though_words_that_contain_it_do(letters):
    rng = random.Random(0)
    bans = [rng.sample(WORDS, rng.randint(1, 3)) for _ in range(16)]
    options = {"temperature": 4.0, "seed": 0, "num_return_sequences": 40}
    options["max_new_tokens"] = [rng.randint(1, 9) for _ in bans]
    free, steered = (
        letters.generate([SOURCE] * 16, terms=[Terms(banned=each) for each in lists], **options)
        for lists in ([["äää"]] * 16, bans)
    )

    def count(results, matches):
        rows = zip(bans, results, strict=True)
        return sum(matches(w, h.text) for words, r in rows for w in words for h in r.hypotheses)

    assert count(steered, occurrences) == 0 and count(free, occurrences) > 50
    assert count(steered, lambda word, text: word in text) > 50


def test_bans_and_boosts_hold_under_a_constraint(letters):
    choices = ["a", "ab", "b a", "bab"]
    grammar = Gbnf("root ::= " + " | ".join(f'"{each}"' for each in choices))
    cases = list(itertools.product([Choices(choices), grammar], choices))
    results = letters.generate(
        [SOURCE] * (len(cases) + 2),
        constraint=[each for each, _ in cases] + [Choices(choices), grammar],
        terms=[Terms(boosted={text: 90.0}) for _, text in cases] + [Terms(banned=["a", "ab"])] * 2,
        num_beams=4,
        max_new_tokens=8,
    )
    for (_, text), result in zip(cases, results, strict=False):
        assert occurrences(text, result.text)
    assert [each.text for each in results[-2:]] == ["bab", "bab"]
    # A sampler cannot back out of a word, so it must not be let into one that has to end there.
    options = {"temperature": 9.0, "seed": 0, "num_return_sequences": 30, "max_new_tokens": 8}
    for constraint in (Choices(["ab", "b", "ba"]), Gbnf('root ::= "ab" | "b" | "ba"')):
        result = letters.generate(
            SOURCE, constraint=constraint, terms=Terms(banned=["ab", "b"]), **options
        )
        found = {(each.text, each.finish_reason) for each in result.hypotheses}
        assert found - {("a", "dead_end")} == {("ba", "eos")}


def test_the_end_of_a_prompt_is_read_as_it_was_typed(letters):
    options = {"num_beams": 3, "no_repeat_ngram_size": 2, "max_new_tokens": 2}
    spaced = letters.generate(SOURCE, prompts="b ", terms=Terms(["bab"], ["aä"]), **options)
    assert spaced.text == "b bab"
    healed = letters.generate(
        SOURCE, prompts="ab.", heal_prompt=True, terms=Terms(["b"], ["ab"]), **options
    )
    assert healed.finish_reason != "dead_end"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"terms": Terms(["bab", "a"]), "max_new_tokens": 2},
            "take 3 tokens.*room for 2.*max_new_tokens",
        ),
        ({"terms": Terms(["a b"], ["b"])}, "'a b' is required and banned"),
        ({"terms": Terms(["abc"])}, "'abc' needs the character 'c'"),
        (
            {"terms": Terms(["a"]), "temperature": 1.0},
            r"Required terms and sampling \(temperature\)",
        ),
        ({"glossary": {"a": "b"}, "constraint": Choices(["a"])}, "glossary and a constraint"),
        ({"placeholders": "a", "stop": "b"}, "placeholders and stop"),
        ({"placeholders": "("}, "not a regular expression"),
        ({"terms": ["a"]}, "t5x_lite.Terms"),
        ({"terms": Terms(["a" + "b" * n for n in range(129)])}, "the limit is 128"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(letters, options, message):
    steps = letters.stats.decode_steps
    with pytest.raises(t5x_lite.Error, match=message):
        letters.generate("a", **options)
    assert letters.stats.decode_steps == steps


def test_alternatives_are_the_likeliest_next_words(letters):
    prompt, words = Letters().encode("ab"), {}
    breaks = [n for n, piece in enumerate(PIECES) if n == 1 or piece[:1] in tuple(" .<،")]
    letters_only = [n for n in range(3, len(PIECES)) if n not in breaks]
    for first, size in itertools.product(breaks[1:], range(3)):
        for rest in itertools.product(letters_only, repeat=size):
            rows = tiny.log_probs(CONFIG, SOURCE, [*prompt, first, *rest])[len(prompt) :]
            own = (
                np.exp(rows[np.arange(size + 1), [first, *rest]].sum())
                * np.exp(rows[-1, breaks]).sum()
            )
            word = "".join(PIECES[n] for n in (first, *rest)).strip()
            words[word] = words.get(word, 0) + own
    found = letters.alternatives(SOURCE, "ab", count=3)
    assert [each.text for each in found] == sorted(words, key=words.get, reverse=True)[:3]
    assert found[0].probability == pytest.approx(words[found[0].text], rel=0.02)
    # The beam may miss an unlikely spelling of a word.
    assert all(0.7 < each.probability / words[each.text] < 1.02 for each in found)


@pytest.mark.parametrize("beams", [1, 3])
def test_top_log_probs_are_the_models_own_at_each_token(letters, beams):
    options = {"prompts": "a", "num_beams": beams, "min_new_tokens": 4, "max_new_tokens": 4}
    result = letters.generate(SOURCE, top_log_probs=3, **options)
    rows = tiny.log_probs(CONFIG, SOURCE, [3, *result.tokens])[1:-1]
    for row, top in zip(rows, result.top_log_probs, strict=True):
        best = np.argsort(-row)[:3]
        assert top == [(PIECES[n], pytest.approx(row[n], abs=1e-4)) for n in best]
    assert "".join(result.pieces) == result.completion and len(result.pieces) == 4
