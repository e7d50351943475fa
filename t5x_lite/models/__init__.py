"""T5X's interface for predicting, scoring and training on arrays."""

from t5x_lite.models.encoder_decoder import DecoderParams, EncoderDecoderModel

__all__ = ["DecoderParams", "EncoderDecoderModel"]
