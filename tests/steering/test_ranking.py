import random

import pytest

from t5x_lite.engine import trees
from tests import tiny
from tests.steering.letters import CONFIG, Letters


def test_rank_gives_each_choices_own_score_from_one_encoder_pass(letters, monkeypatch):
    monkeypatch.setattr(trees, "TREE_NODES", 20)
    rng = random.Random(0)
    choices = ["", *{"a" + "".join(rng.choices("ab.", k=rng.randrange(9))) for _ in range(40)}]
    sources = [[5, 6, 1], [7] * 20]
    for source, ranking in zip(sources, letters.rank(sources, choices), strict=True):
        exact = {
            c: tiny.token_log_probs(CONFIG, source, [], [*Letters().encode(c), 1]) for c in choices
        }
        assert {e.text: e.log_prob for e in ranking} == pytest.approx(
            {c: v.sum() for c, v in exact.items()}, abs=1e-4
        )
        assert ranking == sorted(ranking, key=lambda each: -each.log_prob)
        assert sum(each.probability for each in ranking) == pytest.approx(1)
    assert [e.text for e in letters.rank(source, choices, top_k=2)] == [e.text for e in ranking[:2]]
    assert letters.score(source, choices[5], per_token=True) == pytest.approx(
        exact[choices[5]], abs=1e-4
    )


def test_a_shared_beginning_is_one_node():
    targets = [(5, 6, 7, 1), (5, 6, 1), (5, 8, 1), (9, 1), (5, 6, 1)]
    (tree,), edges = trees.as_trees(0, targets)
    assert tree.tokens == [0, 5, 6, 7, 8, 9] and tree.last_descendants == [5, 4, 3, 3, 4, 5]
    assert [tuple(tree.edge_tokens[edge] for edge in path) for path in edges] == targets
