"""Beam search and sampling, with T5X's signatures."""

from t5x_lite.decoding.callbacks import DecodingState
from t5x_lite.decoding.functions import beam_search, temperature_sample

__all__ = ["DecodingState", "beam_search", "temperature_sample"]
