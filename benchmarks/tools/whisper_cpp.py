"""whisper.cpp, through one run of its `whisper-cli` for all the recordings.

`python -m benchmarks.tools.whisper_cpp MODEL PRECISION FOLDER` writes a model in its format, since
its packages come with no converter.
"""

import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from benchmarks.protocol import LANGUAGE, BenchmarkError, Job, Setup
from benchmarks.tools import Answer, Call, Tool

_FILE = "model.bin"
_MAGIC = 0x67676D6C
# From transformers' names for the weights to OpenAI's, in order.
_RENAMINGS = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"\.self_attn_layer_norm": ".attn_ln",
    r"\.encoder_attn_layer_norm": ".cross_attn_ln",
    r"\.final_layer_norm": ".mlp_ln",
    r"\.self_attn": ".attn",
    r"\.encoder_attn": ".cross_attn",
    r"\.q_proj": ".query",
    r"\.k_proj": ".key",
    r"\.v_proj": ".value",
    r"\.out_proj": ".out",
    r"\.fc1": ".mlp.0",
    r"\.fc2": ".mlp.2",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise BenchmarkError(
            f"{name} is not on the PATH. Install whisper.cpp, as from conda-forge."
        )
    return path


class WhisperCpp(Tool):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.program = setup, _program("whisper-cli")
        self.versions = {}  # The program cannot tell its version.

    def prepare(self, job: Job) -> Call:
        outputs = [Path(self.setup.scratch, f"{row}.txt") for row in range(len(job.recordings))]
        command = [self.program, "--model", str(Path(self.setup.model, _FILE)), "--output-txt"]
        command += ["--language", LANGUAGE, "--threads", str(self.setup.threads), "--no-prints"]
        command += ["--beam-size", str(job.num_beams), *["--no-timestamps"] * (not job.is_long)]
        for recording, output in zip(job.recordings, outputs, strict=True):
            output.unlink(missing_ok=True)
            command += ["--file", recording, "--output-file", str(output.with_suffix(""))]

        def call() -> list[Answer]:
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            return [Answer([], text=each.read_text("utf-8", "replace")) for each in outputs]

        return call


def write_model(source: str, path: Path) -> None:
    """Writes the sizes, the mel filters, the text tokens, and then each tensor."""
    import transformers

    from t5x_lite.checkpoints import open_checkpoint

    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    filters = transformers.WhisperFeatureExtractor.from_pretrained(source).mel_filters.T
    config, vocabulary = model.config, open_checkpoint(source).vocabulary
    encoder = config.max_source_positions, config.d_model, config.encoder_attention_heads
    decoder = config.max_target_positions, config.d_model, config.decoder_attention_heads
    with path.open("wb") as file:

        def integers(*values: int) -> None:
            file.write(struct.pack(f"<{len(values)}i", *values))

        integers(_MAGIC, config.vocab_size, *encoder, config.encoder_layers)
        integers(*decoder, config.decoder_layers, config.num_mel_bins, True, *filters.shape)
        file.write(filters.astype("<f4").tobytes())
        integers(vocabulary.eos_id)
        for token in vocabulary.token_bytes[: vocabulary.eos_id]:
            integers(len(token))
            file.write(token)
        for name, tensor in model.model.state_dict().items():
            for pattern, replacement in _RENAMINGS.items():
                name = re.sub(pattern, replacement, name)
            is_half = tensor.ndim > 1 and "positional" not in name
            array = tensor.float().numpy().astype("<f2" if is_half else "<f4")
            array = array[:, None] if re.search(r"conv\d\.bias", name) else array
            integers(array.ndim, len(name), is_half, *array.shape[::-1])
            file.write(name.encode() + array.tobytes())


def convert(source: str, precision: str, folder: Path) -> None:
    folder.mkdir()
    write_model(source, halves := folder / "float16.bin")
    if precision == "int8":
        subprocess.run([_program("whisper-quantize"), halves, folder / _FILE, "q8_0"], check=True)
        halves.unlink()
    else:
        halves.rename(folder / _FILE)


if __name__ == "__main__":
    convert(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
