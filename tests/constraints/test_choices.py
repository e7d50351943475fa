import pickle
import random

import numpy as np
import pytest

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Choices
from t5x_lite.constraints.runtime.healing import can_heal, healing_automaton
from tests.constraints.walking import (
    BYTES,
    AutomatonCursor,
    accepts,
    all_completions,
    make_start,
    t5,
)

AWKWARD = [
    "a.b",
    "C++",
    "New",
    "New York",
    " lead",
    "two  spaces ",
    "</s>",
    "<extra_id_0>",
    "{x}",
    "",
]


@pytest.mark.parametrize("prompt", ["", "Answer: "])
def test_each_choice_is_reached_once_and_literally(prompt):
    for vocabulary in (t5(), BYTES):
        start = make_start(prompt, vocabulary=vocabulary)
        assert sorted(all_completions(Choices(AWKWARD * 2), start)) == sorted(AWKWARD)


def test_choices_are_tokenised_as_the_model_saw_them_in_training():
    labels = ["card_arrival", "Barack Obama", "positive"]
    assert all(accepts(Choices(labels), label, t5()) for label in labels)


def test_a_choice_after_a_word_starts_with_a_space():
    assert sorted(all_completions(Choices(["yes", "no"]), make_start("Answer:"))) == [" no", " yes"]


@pytest.mark.parametrize(
    ("prompt", "pending"),
    [("New Yo", ""), ("New Yo", " Yo"), ("New ", ""), ("Ne", " Ne"), ("", "")],
)
def test_a_half_typed_choice_is_finished(prompt, pending):
    names = ["New York", "New Yorker", "New Yo", "Newark", "New Delhi", "Oslo", "Nairobi"]
    found = all_completions(Choices(names), make_start(prompt, through=True, pending=pending))
    assert sorted(prompt + rest for rest in found) == sorted(
        n for n in names if n.startswith(prompt)
    )


def test_a_choice_may_finish_a_healed_word_or_follow_it():
    assert sorted(all_completions(Choices(["us"]), make_start("Ha", pending=" Ha"))) == [
        " us",
        "us",
    ]


def test_a_large_trie_is_sorted_complete_and_built_once():
    rng = random.Random(0)
    names = {" ".join(rng.choices(["Ann", "Li", "van", "Oslo", "x1"], k=6)) for _ in range(3000)}
    automaton = Choices(names).start(make_start("One:"))
    assert automaton is Choices(sorted(names)).start(make_start("Another prompt:", limit=5))
    arrays = [each for each in vars(automaton).values() if each is not None]
    assert {array.dtype for array in arrays} == {np.dtype("int32")}
    assert all((np.diff(t) > 0).all() for t in np.split(automaton.edge_token, automaton.first_edge))
    assert set(all_completions(Choices(names), make_start())) == names


def test_choices_survive_pickling():
    assert pickle.loads(pickle.dumps(Choices(["a", "b"]))) == Choices(["b", "a"])


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        ("yes", "list of strings"),
        ([], "at least one"),
        (["a", 2], "Choice 1"),
        (["\ud800"], "surr"),
    ],
)
def test_bad_choices_are_refused(strings, message):
    with pytest.raises(ConstraintError, match=message):
        Choices(strings)


def test_a_choice_that_cannot_be_written_is_named_with_its_character():
    with pytest.raises(ConstraintError, match=r"'Tokyo 東'.*U\+6771"):
        Choices(["Oslo", "Tokyo 東"]).start(make_start())


def test_a_prompt_that_begins_no_choice_is_refused():
    with pytest.raises(ConstraintError, match="No choice starts with the prompt 'Z'"):
        Choices(["Oslo"]).start(make_start("Z", through=True))


@pytest.mark.parametrize("pending", [" Ha", " Größe", " a<b", " internationalisation"])
def test_healing_allows_exactly_the_tokens_that_agree_with_the_word(pending):
    vocabulary, target = t5(), pending.encode()
    ordinary = [
        (n, t) for n, t in enumerate(vocabulary.token_bytes) if n not in vocabulary.special_ids
    ]
    paths, seen = [(AutomatonCursor(healing_automaton(vocabulary, pending)), b"")], set()
    for cursor, spelled in paths:
        rest = target[len(spelled) :]
        edges = cursor.edges()
        assert list(edges) == [n for n, t in ordinary if t.startswith(rest) or rest.startswith(t)]
        for token, node in edges.items():
            text = spelled + vocabulary.token_bytes[token]
            assert (node == -1) == text.startswith(target)
            if node != -1 and (node, text) not in seen:
                seen.add((node, text))
                fork = cursor.copy()
                fork.advance(token)
                paths.append((fork, text))


def test_healing_a_word_that_cannot_be_written_is_refused():
    assert can_heal(BYTES, "東")
    assert not can_heal(t5(), " 東")
    with pytest.raises(ConstraintError, match="'東'"):
        healing_automaton(t5(), " 東")
