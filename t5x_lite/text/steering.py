"""Gives a request the logits processors for its constraint and its terms."""

import dataclasses
import functools
from collections.abc import Sequence

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Automaton, Constraint, Start, has_spellings
from t5x_lite.constraints.choices import Choices
from t5x_lite.constraints.runtime.banning import BanningCursor
from t5x_lite.constraints.runtime.term_tables import Required, bias_table, required_table
from t5x_lite.constraints.runtime.term_trie import token_bytes_of
from t5x_lite.constraints.terms import Terms
from t5x_lite.engine.request import SearchRequest
from t5x_lite.search.processors.automaton import TokenAutomaton
from t5x_lite.search.processors.forced_eos import ForcedEos
from t5x_lite.search.processors.grammar import Grammar
from t5x_lite.search.processors.merging import MergeSpellings
from t5x_lite.search.processors.required_terms import RequiredTerms
from t5x_lite.search.processors.term_biases import TermBiases
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import WORD, classified


def with_constraint(
    request: SearchRequest,
    constraint: Constraint,
    start: Start,
    terms: Terms | None,
    max_seconds: float | None = None,
) -> SearchRequest:
    if not (terms and terms.banned):
        guide = constraint.guide(start, num_beams=request.lanes if request.kind.beams else 1)
    elif isinstance(constraint, Choices):
        guide = _unbanned(constraint, terms.banned, start.vocabulary, start.vocab_size).start(start)
    else:
        guide = constraint.start(start)
    if not isinstance(guide, Automaton):
        return request.with_processors(Grammar(guide, max_seconds))
    merging = [MergeSpellings()] * (request.kind.beams and has_spellings(guide))
    return request.with_processors(TokenAutomaton(guide), *merging)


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


def with_terms(
    request: SearchRequest,
    terms: Terms | None,
    more: Sequence[Required],
    vocabulary: Vocabulary,
    vocab_size: int,
    *,
    held_back: int = 0,
    after_space: bool = False,
    framed: int = 0,
) -> SearchRequest:
    """Adds the processors for `terms`, and for `more` required terms.

    `held_back` of the new tokens only spell the prompt's end again.
    `after_space` says that the prompt's text ends with a space that its tokens lack. Its first
    `framed` tokens are not part of the output.
    """
    if not (terms or more):
        return request
    terms, biases, tokens = terms or Terms(), None, token_bytes_of(vocabulary, vocab_size)
    prompt = b"".join(tokens.texts[token] for token in request.prompt[framed:]) + b" " * after_space
    if terms.banned or terms.boosted:
        biases = bias_table(terms.banned, terms.boosted, vocabulary, vocab_size)
        node = biases.node_after(prompt)
        request = request.with_processors(TermBiases(biases, node, tokens=biases.tokens))  # type: ignore[arg-type]
        if terms.banned and isinstance(
            grammar := request.settings.get(Grammar().compile_key), Grammar
        ):
            cursor = BanningCursor(grammar.cursor, biases, tokens, node)
            request = request.with_processors(dataclasses.replace(grammar, cursor=cursor))
    if not (required := list(dict.fromkeys([*map(Required, terms.required), *more]))):
        return request
    for index, term in enumerate(required):
        forms = tuple(f for f in term.forms if not (biases and biases.bans(classified(f.encode()))))
        if not forms:
            raise ConstraintError(f"{term.forms[0]!r} is required and banned. Leave one out.")
        required[index] = term._replace(forms=forms)
    table = required_table(tuple(required), prompt, vocabulary, vocab_size)
    room = request.max_new_tokens - held_back - (ForcedEos().compile_key in request.settings)
    if table.tokens_needed > room:
        raise ConstraintError(
            f"The required terms take {table.tokens_needed} tokens, and there is room for {room}. "
            f"Raise {named('max_new_tokens')}."
        )
    return requiring(request, RequiredTerms.of(table))


def requiring(request: SearchRequest, terms: RequiredTerms) -> SearchRequest:
    """The beam search that required terms need. Greedy search becomes a beam of one."""
    # It stops early, as beams that still lack their terms could hope to win until the limit.
    ranking: dict = {} if request.kind.beams else {"alpha": 0.0, "power_penalty": False}
    kind = request.kind._replace(beams=True, rank_live=True, rescale_log_probs=False)
    request = request.with_options(early_stopping=True, **ranking).with_processors(terms)
    return dataclasses.replace(request, kind=kind)
