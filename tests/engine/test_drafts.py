"""A draft saves decoder calls, and changes no token."""

import random

import pytest

import t5x_lite
from t5x_lite.base.options import named_as_flags
from t5x_lite.constraints import Choices, Regex

SENTENCES = [
    "The committee will publish their report on the flooding in the northern valleys next week.",
    "She have lived in Lisbon for twelve years and still walks to the harbour every morning.",
]


def spoiled(rng, text):
    return "".join(rng.choice("xyz") if rng.random() < 0.1 else each for each in text)


def test_right_wrong_and_missing_drafts_give_the_same_tokens(byte_predictor):
    predictor, rng = byte_predictor(max_input_tokens=64, max_length=64), random.Random(0)
    sources = ["".join(rng.choices("abc", k=9)) for _ in range(8)]
    options = {
        "prompts": [rng.choice(["", "ab"]) for _ in sources],
        "constraint": [Regex("[a-d]{20,50}"), Choices(["abcdabc" * 4, "abcdd" * 5])] * 4,
        "temperature": [0, 0, 1.0, 1.0] * 2,
        "max_new_tokens": [60] * 6 + [7, 13],
        "seed": 3,
    }
    plain = predictor.generate(sources, **options)
    right = [result.completion for result in plain]
    mixed = [*(spoiled(rng, text) for text in right[:4]), True, None, right[6][:3], "d" * 500]
    for drafts in (mixed, right):
        before = predictor.stats
        drafted = predictor.generate(sources, draft=drafts, **options)
        assert [(r.tokens, r.finish_reason) for r in drafted] == [
            (r.tokens, r.finish_reason) for r in plain
        ]
        assert [r.log_prob for r in drafted] == pytest.approx([r.log_prob for r in plain], abs=1e-4)
        guessed = predictor.stats.draft_tokens - before.draft_tokens
        assert 20 < predictor.stats.accepted_draft_tokens - before.accepted_draft_tokens <= guessed


def test_correction_takes_few_decoder_calls_and_translation_few_guesses(flan_predictor):
    def counts(text, **options):
        before = flan_predictor.stats
        result, after = flan_predictor.generate(text, **options), flan_predictor.stats
        steps = after.decode_steps - before.decode_steps
        return result.tokens, steps, after.draft_tokens - before.draft_tokens

    for sentence in SENTENCES:
        plain, steps, _ = counts("Fix the grammar: " + sentence)
        drafted, fewer, _ = counts("Fix the grammar: " + sentence, draft=True)
        assert drafted == plain and fewer <= steps / 2
        tokens, _, guessed = counts("translate English to German: " + sentence, draft=True)
        assert guessed < len(tokens)


def test_a_draft_is_refused_with_beams(byte_predictor):
    with pytest.raises(t5x_lite.Error, match=r"draft is only for greedy.*num_beams=1"):
        byte_predictor().generate("a", draft=True, num_beams=2)
    with named_as_flags(), pytest.raises(t5x_lite.Error, match="Pass --num-beams 1, or"):
        byte_predictor().generate("a", draft=True, num_beams=2)
