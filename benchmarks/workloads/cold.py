"""Times whole processes that translate a file, with no compiled program of ours on disk."""

import shutil
import sys
import tempfile
from pathlib import Path

import huggingface_hub

from benchmarks.bench import Bench
from benchmarks.cache import converted
from benchmarks.protocol import OURS, BenchmarkError
from benchmarks.workloads import startup
from benchmarks.workloads.corpus import read_sample, with_task
from t5x_lite import backends
from t5x_lite.backends import self_check

BATCH_SIZE = 32
# It gives each core batches of its own, which is its fastest way.
CTRANSLATE2_SCRIPT = """
import sys, ctranslate2, sentencepiece

inputs, model, tokeniser, precision, threads, batch_size = sys.argv[1:]
pieces = sentencepiece.SentencePieceProcessor(tokeniser)
translator = ctranslate2.Translator(
    model, compute_type=precision, inter_threads=int(threads), intra_threads=1
)
sources = [[*pieces.encode(line, out_type=str), "</s>"] for line in open(inputs, encoding="utf-8")]
for result in translator.translate_batch(sources, beam_size=4, max_batch_size=int(batch_size)):
    print(pieces.decode(result.hypotheses[0]))
"""
PEAK_SCRIPT = """
import atexit, sys
from benchmarks.worker import MemoryGauge
atexit.register(lambda: print(MemoryGauge().run_peak(), file=sys.stderr))
"""


def run(bench: Bench) -> None:
    import sacrebleu

    pairs = read_sample(bench)
    # A checkout builds the kernels now, as an install would have.
    backends.for_platform("cpu", "int8")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.txt")
        inputs.write_text("".join(f"{text}\n" for text in with_task(pairs)), encoding="utf-8")
        programs = [_program(bench, *tool, inputs) for tool in bench.tools]
        for _ in range(bench.repeats):
            for program in programs:
                program.environment["T5X_LITE_COMPILATION_CACHE"] = tempfile.mkdtemp(dir=folder)
                shutil.rmtree(self_check.verdicts_folder(), ignore_errors=True)
                program.run()
    for program in programs:
        translations = program.output.split("\n")
        if len(translations) != len(pairs):
            raise BenchmarkError(f"{program.family} gave {len(translations)} translations.")
        bleu = sacrebleu.corpus_bleu(translations, [[german for _, german in pairs]]).score
        peak = int(program.errors.split()[-1])
        bench.record(program.fields() | {"bleu": bleu, "peak_bytes": peak})


def _program(bench: Bench, family: str, precision: str, inputs: Path) -> startup.Program:
    model, options = bench.model.source, bench.options
    if family in OURS:
        script = startup.OUR_SCRIPT
        arguments = ["predict", "--input", inputs, "--model", model, "--precision", precision]
        arguments += ["--num-beams", 4, "--early-stopping"]
    else:
        script = CTRANSLATE2_SCRIPT
        tokeniser = huggingface_hub.hf_hub_download(model, "spiece.model")
        arguments = [inputs, converted(model, family, precision), tokeniser, precision]
        arguments += [options.threads, options.batch_size or BATCH_SIZE]
    command = [sys.executable, "-c", PEAK_SCRIPT + script, *map(str, arguments)]
    models = {"HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}
    return startup.Program(family, precision, command, startup.offline(bench, family) | models)
