"""Gives a request the tables for its terms."""

import dataclasses
import functools
from collections.abc import Sequence

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Automaton, Constraint, Cursor, Start
from t5x_lite.constraints.choices import Choices
from t5x_lite.constraints.runtime.banning import BanningCursor
from t5x_lite.constraints.runtime.term_tables import Required, bias_table, required_table
from t5x_lite.constraints.runtime.term_trie import token_bytes_of
from t5x_lite.constraints.terms import Terms
from t5x_lite.engine.request import Request
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import WORD, classified


def guide_of(
    constraint: Constraint, start: Start, terms: Terms | None, *, num_beams: int
) -> Automaton | Cursor:
    if not (terms and terms.banned):
        return constraint.guide(start, num_beams=num_beams)
    if isinstance(constraint, Choices):
        constraint = _unbanned(constraint, terms.banned, start.vocabulary, start.vocab_size)
    return constraint.start(start)


@functools.lru_cache(maxsize=16)
def _unbanned(
    choices: Choices, banned: tuple[str, ...], vocabulary: Vocabulary, vocab_size: int
) -> Choices:
    biases = bias_table(banned, (), vocabulary, vocab_size)
    return choices.without(lambda text: biases.bans(classified(text.encode())))


def has_ended_ban(text: str, terms: Terms | None) -> bool:
    """Whether a banned term may end inside `text`, so that the model could not spell it again."""
    last_words = {WORD.findall(term)[-1] for term in terms.banned} if terms else set()
    return not last_words.isdisjoint(WORD.findall(text)[:-1])


def steered(
    request: Request,
    terms: Terms | None,
    more: Sequence[Required],
    vocabulary: Vocabulary,
    vocab_size: int,
    held_back: int = 0,
    after_space: bool = False,
) -> Request:
    """`more` is required too. `held_back` of the new tokens only spell the prompt's end again.

    `after_space` says that the prompt's text ends with a space that its tokens lack.
    """
    if not (terms or more):
        return request
    terms, options, biases = terms or Terms(), dict(request.options), None
    tokens = token_bytes_of(vocabulary, vocab_size)
    prompt = b"".join(tokens.texts[token] for token in request.prompt) + b" " * after_space
    if terms.banned or terms.boosted:
        biases = bias_table(terms.banned, terms.boosted, vocabulary, vocab_size)
        options["first_bias_node"] = biases.node_after(prompt)
        if terms.banned and isinstance(request.guide, Cursor):
            guide = BanningCursor(request.guide, biases, tokens, options["first_bias_node"])
            request = dataclasses.replace(request, guide=guide)
    if not (required := list(dict.fromkeys([*map(Required, terms.required), *more]))):
        return dataclasses.replace(request, options=options, biases=biases)
    for index, term in enumerate(required):
        forms = tuple(f for f in term.forms if not (biases and biases.bans(classified(f.encode()))))
        if not forms:
            raise ConstraintError(f"{term.forms[0]!r} is required and banned. Leave one out.")
        required[index] = term._replace(forms=forms)
    table = required_table(tuple(required), prompt, vocabulary, vocab_size)
    room = request.max_new_tokens - held_back - options.get("forced_end", False)
    if table.tokens_needed > room:
        raise ConstraintError(
            f"The required terms take {table.tokens_needed} tokens, and there is room for {room}. "
            f"Raise {named('max_new_tokens')}."
        )
    # Beams that have not paid for their terms yet could hope to win until the very limit.
    options |= {"first_term_node": table.first_node, "early_stopping": True}
    if not request.kind.beams:  # Greedy search is then a beam of one.
        options |= {"alpha": 0.0, "plain_penalty": False}
    kind = request.kind._replace(beams=True, t5x_scores=False, required_forms=table.width)
    return dataclasses.replace(request, kind=kind, options=options, biases=biases, required=table)
