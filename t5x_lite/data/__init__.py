"""seqio tasks, vocabularies and feature converters. Importing it imports TensorFlow."""

import importlib.util

from t5x_lite.types import MissingExtraError

for _module in ("seqio", "gin", "sacrebleu", "tensorboard"):
    if importlib.util.find_spec(_module) is None:
        raise MissingExtraError(
            f"The train, eval and infer jobs need {_module}, which is not installed. "
            "Run: pip install 't5x-lite[seqio]'"
        )

from t5x_lite.data.files import FileTask  # noqa: E402
from t5x_lite.data.metrics import bleu, exact_match  # noqa: E402
from t5x_lite.data.packing import TightPackingConverter  # noqa: E402
from t5x_lite.data.vocabularies import SeqioVocabulary  # noqa: E402

__all__ = ["FileTask", "SeqioVocabulary", "TightPackingConverter", "bleu", "exact_match"]
