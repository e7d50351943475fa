"""Reads and edits SentencePiece model files, which are protocol buffers.

sentencepiece's own `sentencepiece_model_pb2` cannot be imported beside a protobuf that is older
than the one that generated it. So the few fields that we use are declared here, at run time.
Protobuf keeps all other fields as they are.
"""

import enum
import functools
from typing import Any

UNIGRAM = 1
"""The `model_type` of T5's tokenisers."""

# Each field's number, type and default in sentencepiece_model.proto. The two specs stay bytes in
# the model, so that it is written back byte for byte.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Piece": {"piece": (1, "STRING", None), "score": (2, "FLOAT", None), "type": (3, "INT32", "1")},
    "TrainerSpec": {
        "model_type": (3, "INT32", str(UNIGRAM)),
        "byte_fallback": (35, "BOOL", None),
        "unk_piece": (45, "STRING", None),
    },
    "NormalizerSpec": {"precompiled_charsmap": (2, "BYTES", None)},
    "Model": {"trainer_spec": (2, "BYTES", None), "normalizer_spec": (3, "BYTES", None)},
}


class PieceType(enum.IntEnum):
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    BYTE = 6


def parse_model(content: bytes = b"") -> Any:
    """Returns a message with `pieces`, and the bytes of `trainer_spec` and `normalizer_spec`."""
    return _classes()["t5x_lite.Model"].FromString(content)


def parse_trainer_spec(content: bytes = b"") -> Any:
    return _classes()["t5x_lite.TrainerSpec"].FromString(content)


def parse_normalizer_spec(content: bytes = b"") -> Any:
    return _classes()["t5x_lite.NormalizerSpec"].FromString(content)


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory  # Slow, and seldom needed.

    file = descriptor_pb2.FileDescriptorProto(name="t5x_lite/model.proto", package="t5x_lite")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Model":
            message.field.add(
                name="pieces", number=1, label="LABEL_REPEATED", type_name=".t5x_lite.Piece"
            ).type = descriptor_pb2.FieldDescriptorProto.TYPE_MESSAGE
        for field, (number, kind, default) in fields.items():
            message.field.add(
                name=field,
                number=number,
                label="LABEL_OPTIONAL",
                type=f"TYPE_{kind}",
                default_value=default,
            )
    return message_factory.GetMessages([file])
