"""Metrics in seqio's form, from 0 to 100."""

from collections.abc import Sequence

import sacrebleu


def exact_match(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """The share of predictions that equal their target, any run of whitespace being one space."""
    pairs = zip(targets, predictions, strict=True)
    matches = sum(target.split() == prediction.split() for target, prediction in pairs)
    return {"exact_match": 100 * matches / len(targets)}


def bleu(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """sacreBLEU over the corpus, with its default settings."""
    return {"bleu": sacrebleu.corpus_bleu(list(predictions), [list(targets)]).score}
