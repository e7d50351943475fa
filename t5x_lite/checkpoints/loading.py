"""Makes an `EncoderDecoderModel` and its parameters from a checkpoint."""

import os
from typing import Any

import jax
import numpy as np

from t5x_lite import backends
from t5x_lite.backends import forks
from t5x_lite.base.checks import check_choice
from t5x_lite.base.limits import PRECISIONS
from t5x_lite.base.types import Params
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network.families import network_for
from t5x_lite.network.layout import for_prediction
from t5x_lite.vocabulary import Vocabulary


def load(
    source: str | os.PathLike[str],
    *,
    vocabulary: str | os.PathLike[str] | Vocabulary | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    precision: str | None = None,
    **model_kwargs: Any,
) -> tuple[EncoderDecoderModel, Params]:
    """Loads a hub name, a Hugging Face folder, or a T5X or t5x_lite checkpoint.

    `vocabulary`, `revision` and `subfolder` are those of `open_checkpoint`. The other keywords go
    to `EncoderDecoderModel`. The parameters have T5X's names and shapes.

    With a `precision`, they are packed for this machine's kernels instead, as a `Predictor`'s are.
    The model then predicts and scores faster, but cannot be trained, sharded or exported.
    """
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    forks.check_not_forked()
    checkpoint = open_checkpoint(
        source, vocabulary=vocabulary, revision=revision, subfolder=subfolder
    )
    vocabulary = checkpoint.vocabulary
    network = network_for(checkpoint.config, vocabulary.special_tokens)
    if precision is None:
        # Waiting for each transfer keeps one leaf in flight, and not a second copy of the model.
        params = jax.tree.map(
            lambda leaf: jax.device_put(np.asarray(leaf)).block_until_ready(), checkpoint.params
        )
    else:
        backend = backends.for_prediction(precision)
        network, params = for_prediction(network, checkpoint.params, backend)
    return EncoderDecoderModel(network, vocabulary.source, vocabulary, **model_kwargs), params
