"""The counts behind `Predictor.stats`."""

import dataclasses


@dataclasses.dataclass
class Stats:
    """Running counts.

    Attributes:
        compilations: Programs that run the network, each counted when it is first asked for.
        compilation_waits: Times that requests stood still, as no program was ready for them.
        prefill_calls: Decoder calls that filled the cache with a chunk of prompts.
        decode_steps: Decoder calls that gave each running request one token or more.
        admissions: Groups of requests that were started together.
        prefix_cache_tokens: Prompt tokens that did not have to be prefilled.
        prefix_cache_hits: Inputs that did not have to be encoded.
        grammar_checks: Single tokens put to a grammar.
        grammar_rejections: Times that a sample's token was refused, or a beam ran out of
            candidates.
        grammar_masks: Full masks: one for each rejection, and at every step under top-k or top-p.
        draft_tokens: Tokens that were guessed from a draft.
        accepted_draft_tokens: Those of them that the search picked too.
    """

    compilations: int = 0
    prefill_calls: int = 0
    decode_steps: int = 0
    admissions: int = 0
    prefix_cache_tokens: int = 0
    grammar_checks: int = 0
    grammar_rejections: int = 0
    grammar_masks: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    compilation_waits: int = 0
    prefix_cache_hits: int = 0
