"""seqio tasks, vocabularies and feature converters. Importing it imports TensorFlow."""

from t5x_lite.data import extra

extra.require()

from t5x_lite.data.files import FileTask  # noqa: E402
from t5x_lite.data.metrics import bleu, exact_match  # noqa: E402
from t5x_lite.data.packing import TightPackingConverter  # noqa: E402
from t5x_lite.data.vocabularies import SeqioVocabulary  # noqa: E402

__all__ = ["FileTask", "SeqioVocabulary", "TightPackingConverter", "bleu", "exact_match"]
