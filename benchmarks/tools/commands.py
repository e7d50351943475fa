"""`t5x-lite predict` and the infer job, each run whole from a file of texts to one of results.

Every run loads the weights again. Those after the first find their compiled programs on disk.
"""

import importlib.metadata
import json
import os
import tempfile
from pathlib import Path

from benchmarks.protocol import BenchmarkError, Job, Setup
from benchmarks.tools import Answer, Call, Tool


class Command(Tool):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.versions = {"jax": importlib.metadata.version("jax")}
        self.device_name = setup.device
        os.environ["T5X_LITE_COMPILATION_CACHE"] = str(Path(setup.scratch, "compiled"))

    def prepare(self, job: Job) -> Call:
        folder = Path(tempfile.mkdtemp(dir=self.setup.scratch))
        inputs = folder / "inputs.jsonl"
        inputs.write_text("".join(json.dumps({"input": text}) + "\n" for text in job.texts or ()))
        run = self._predict if self.setup.family == "predict" else self._infer
        return lambda: [Answer([], text=text) for text in run(job, inputs, folder / "out")]

    def _predict(self, job: Job, inputs: Path, output: Path) -> list[str]:
        from t5x_lite.cli import main

        flags = {
            "model": self.setup.model,
            "precision": self.setup.precision,
            "input": inputs,
            "output": output,
            "output-format": "jsonl",
            "num-beams": job.num_beams,
            "max-new-tokens": job.max_new_tokens,
        }
        as_the_job = ["--allow-unknown", "--no-early-stopping"]
        status = main(
            ["predict", "--quiet", *as_the_job, *(f"--{k}={value}" for k, value in flags.items())]
        )
        return _column(status, [output], "text")

    def _infer(self, job: Job, inputs: Path, output: Path) -> list[str]:
        from t5x_lite.jobs.launch import main

        bindings: dict[str, object] = {
            "CHECKPOINT_PATH": repr(self.setup.model),
            "PRECISION": repr(self.setup.precision),
            "TEST_FILE": repr(str(inputs)),
            "INFER_OUTPUT_DIR": repr(str(output)),
            "TASK_FEATURE_LENGTHS": {"targets": job.max_new_tokens},
            "models.EncoderDecoderModel.predict_batch_with_aux.num_decodes": job.num_beams,
        }
        if job.num_beams == 1:  # A beam search of one beam goes on after its first hypothesis.
            bindings["models.EncoderDecoderModel.decode_fn"] = "@decoding.temperature_sample"
            bindings["decoding.temperature_sample.temperature"] = 0.0
        flags = (f"--gin.{name}={value}" for name, value in bindings.items())
        status = main("infer", ["--gin_file=t5x_lite/configs/runs/infer.gin", *flags])
        return _column(status, list(output.glob("*-of-00001")), "prediction")


def _column(status: int, files: list[Path], field: str) -> list[str]:
    if status:
        raise BenchmarkError(f"The command ended with status {status}.")
    return [json.loads(line)[field] for file in files for line in file.read_bytes().splitlines()]
