"""Translates a real gettext catalogue with `t5x-lite translate`, and has `msgfmt` check it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub

from benchmarks.bench import Bench
from benchmarks.protocol import BenchmarkError
from benchmarks.workloads import startup


def run(bench: Bench) -> None:
    import polib

    if not shutil.which("msgfmt"):
        raise BenchmarkError("catalogue needs msgfmt. Install gettext.")
    catalogue = polib.pofile(str(bench.options.catalogue))
    references = {e.msgid_with_context: e.msgstr for e in catalogue.translated_entries()}
    for entry in catalogue:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    with tempfile.TemporaryDirectory() as folder:
        catalogue.save(blank := str(Path(folder, "blank.po")))
        for family, precision in bench.tools:
            arguments = ["translate", blank, "--model", bench.model.source]
            arguments += ["--precision", precision, "--target-language", "de"]
            environment = startup.offline(bench, family) | {
                "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE,
                "T5X_LITE_COMPILATION_CACHE": tempfile.mkdtemp(dir=folder),
            }
            command = [sys.executable, "-c", startup.OUR_SCRIPT, *arguments]
            program = startup.Program(family, precision, command, environment)
            for _ in range(1 + bench.repeats):
                program.run(good_statuses=(0, 3))  # 3 means that some entries are left empty.
            first, *later = program.seconds
            times = {"cold_seconds": first, "seconds": later}
            bench.record(program.fields() | times | _checked(program.output + "\n", references))


def _checked(output: str, references: dict[str, str]) -> dict[str, Any]:
    """`references` has the catalogue's own translations, which may be none."""
    import polib
    import sacrebleu

    command = ["msgfmt", "--check", "--use-fuzzy", "--output-file=-", "-"]
    checked = subprocess.run(command, input=output.encode(), capture_output=True)
    if checked.returncode:
        raise BenchmarkError(f"msgfmt refuses the catalogue:\n{checked.stderr.decode()}")
    entries = [entry for entry in polib.pofile(output) if not entry.obsolete]
    unfilled = sum(not (each.msgstr or any(each.msgstr_plural.values())) for each in entries)
    known = [each for each in entries if references.get(each.msgid_with_context)]
    ours, theirs = [e.msgstr for e in known], [references[e.msgid_with_context] for e in known]
    chrf = sacrebleu.corpus_chrf(ours, [theirs]).score if known else None
    return {"texts": len(entries), "unfilled": unfilled, "chrf": chrf}
