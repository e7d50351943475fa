"""`SearchKind`: the part of a search that is compiled in. It imports no JAX, for the scheduler."""

from typing import NamedTuple


class SearchKind(NamedTuple):
    """Only requests of one kind can share a batch.

    Attributes:
        beams: Beam search, as opposed to greedy search or sampling.
        lanes: How many beams or samples each request has.
        rank_live: At the limit, live beams compete with finished ones. In T5X a finished one wins.
        renormalise: Beams are scored by their probability among the ids that are not banned.
        rescale_log_probs: Samples are scored under the distribution that they were drawn from.
        top_log_probs: How many of the likeliest tokens are recorded at each step.
    """

    beams: bool
    lanes: int
    rank_live: bool = True
    renormalise: bool = False
    rescale_log_probs: bool = False
    top_log_probs: int = 0
