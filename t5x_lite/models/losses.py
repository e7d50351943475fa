"""Log-probabilities and T5X's training loss."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Int


def target_logits(
    logits: Float[Array, "*tokens vocab"], targets: Int[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    return jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]


def token_log_probs(
    logits: Float[Array, "*tokens vocab"], targets: Int[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    return target_logits(logits, targets) - jax.nn.logsumexp(logits, axis=-1)


def token_losses(
    logits: Float[Array, "*tokens vocab"],
    targets: Int[Array, "*tokens"],
    *,
    label_smoothing: float,
    z_loss: float,
) -> tuple[Float[Array, "*tokens"], Float[Array, "*tokens"]]:
    """The smoothed cross-entropy of each token, and its z-loss.

    Optax spreads the smoothing over all ids, and T5X over the other ids. T5X also subtracts the
    labels' own entropy, so that a perfect model scores 0.
    """
    log_normaliser = jax.nn.logsumexp(logits, axis=-1)
    expected_logit = target_logits(logits, targets)
    entropy: Array | float = 0.0
    if label_smoothing:
        confidence = 1.0 - label_smoothing
        other = label_smoothing / (logits.shape[-1] - 1)
        expected_logit = (confidence - other) * expected_logit + other * logits.sum(axis=-1)
        entropy = -(xlogy(confidence, confidence) + xlogy(label_smoothing, other))
    return log_normaliser - expected_logit - entropy, z_loss * log_normaliser**2
