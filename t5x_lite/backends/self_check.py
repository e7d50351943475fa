"""Compares a back end's kernels with plain XLA, once for each machine, and keeps the verdict.

The kernels switch themselves on for processors and GPUs that they have never run on, where a
compiler or a driver could make them wrong.
"""

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from t5x_lite.backends.base import HIDDEN, Backend, Bans, Norm, Readout, Unpacked, Weights
from t5x_lite.backends.xla import XlaBackend

# The largest error of any row, relative to a typical row's norm. Each is at least four times what
# rounding causes.
_TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 0.025, "int8": 0.1}
# The sizes suit the GPU kernels, and leave the CPU kernels a partly filled tile, panel and block.
_BATCH, _TOKENS, _FEATURES, _OUTPUTS = 2, 7, 128, 80
_HEADS, _HEAD_DIM, _ENTRIES, _VOCAB = 2, 64, 80, 600


def verdicts_folder() -> Path:
    return platformdirs.user_cache_path("t5x_lite") / "checked"


@functools.cache
def problem_of(backend: Backend) -> str | None:
    """Says how the back end's kernels fail, or returns None if they agree with XLA."""
    identity = repr((backend.kernels, backend.precision, jax.__version__)).encode()
    digest = hashlib.sha256(identity + Path(__file__).read_bytes()).hexdigest()
    path = verdicts_folder() / f"{digest[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Absent or damaged.
        return json.loads(path.read_bytes())["problem"]
    try:
        problem = compare_with_xla(backend)
    except Exception as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise  # It says nothing about the kernels.
        problem = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
    with contextlib.suppress(OSError):  # With a read-only cache, each process checks.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"problem": problem}))
    return problem


def compare_with_xla(backend: Backend) -> str | None:
    """Runs each kernel on a small case, and names the first that differs from float32 in XLA."""
    case, reference = _make_case(), XlaBackend(backend.platform, "float32")
    weights = [_pack(each, case) for each in (backend, reference)]
    both = jax.jit(lambda ours, theirs, x: (_run(backend, ours, x), _run(reference, theirs, x)))
    # The program runs once, so optimising it would take longer than it saves.
    options = backend.compiler_options(reads_vocabulary=False)
    options["xla_backend_optimization_level"] = 0
    program = both.lower(*weights, case).compile(options)
    actual, expected = jax.device_get(program(*weights, case))
    for name, right in expected.items():
        is_exact = name in ("normalise", "log_normaliser", "top_k", "shortlist")
        tolerance = _TOLERANCES["float32" if is_exact else str(backend.precision)]
        error = np.linalg.norm(actual[name] - right, axis=-1).max()
        error /= np.linalg.norm(right, axis=-1).mean()
        if not error <= tolerance:
            return f"{name} differs from XLA's by {error:.2g}, where {tolerance:g} is allowed"
    return None


def _make_case() -> dict[str, np.ndarray]:
    shapes = {
        "x": (_BATCH, _TOKENS, _FEATURES),
        "norm": (2, _FEATURES),
        "matrices": (2, _OUTPUTS, _FEATURES),
        "bias": (2 * _OUTPUTS,),
        "residual": (_BATCH, _TOKENS, _OUTPUTS),
        "queries": (_BATCH, _TOKENS, _HEADS, _HEAD_DIM),
        "entries": (2, _BATCH, _ENTRIES, _HEADS, _HEAD_DIM),
        "attention bias": (_BATCH, _HEADS, _TOKENS, _ENTRIES),
        "logits": (_BATCH, _VOCAB),
        "output layer": (_VOCAB, _FEATURES),
    }
    rng = np.random.default_rng(0)
    case = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    case["matrices"] *= _FEATURES**-0.5
    case["output layer"] *= _FEATURES**-0.5
    # One row ends in padding. The other has scattered entries, as beams do.
    case["attention bias"][0, ..., -5:] = case["attention bias"][1, ..., 1::3] = HIDDEN
    return case | {"banned": case["logits"].argmax(axis=-1, keepdims=True).astype(np.int32)}


def _pack(backend: Backend, case: dict[str, np.ndarray]) -> list[Weights]:
    reads, shape = [each.copy for each in case["matrices"]], (_OUTPUTS, _FEATURES)
    gated = Unpacked(reads, shape, ("mlp", "embed"), case["bias"])
    axes, output = ("vocab", "embed"), case["output layer"]
    tables = (
        Unpacked(reads[:1], shape, axes, None),
        Unpacked([output.copy], output.shape, axes, None),
    )
    return list(backend.pack([gated, *tables]))


def _run(backend: Backend, weights: list[Weights], case: dict[str, Any]) -> dict[str, jax.Array]:
    """Each kernel reads the case itself, so that one's rounding does not reach another."""
    (gated, table, output), x = weights, case["x"]
    norm = Norm(case["norm"][0], case["norm"][1], epsilon=1e-6)
    dtype = backend.cache_dtype
    keys = backend.write_entries(None, case["entries"][0], None, backend.key_dtype(dtype))
    values = backend.write_entries(None, case["entries"][1], None, dtype)
    values = backend.write_entries(values, case["queries"], jnp.array([3, 9]), dtype)
    bans = Bans(case["banned"], jnp.array([_VOCAB - 30]))
    # Rounding may change which ids are the best, so the back end's two ways must agree on them.
    readout, some_bans = Readout(x, output), Bans(jnp.arange(0, _VOCAB, 50), bans.end)
    scores = backend.shortlist(readout, 4, some_bans, bans.end), backend.logits(readout)
    shortlisted, best = (backend.top_k(each, 4, some_bans)[1] for each in scores)
    return {
        "embed": backend.embed(table, jnp.array([0, 17, _OUTPUTS - 1])),
        "normalise": backend.normalise(x, norm),
        "project": backend.project(x, table, residual=case["residual"])[0],
        "gated project": backend.project(x, gated, norm=norm, activations=("gelu", "linear"))[0],
        "attend": backend.attend(case["queries"], keys, values, case["attention bias"], 0.125),
        "log_normaliser": backend.log_normaliser(case["logits"]),
        "shortlist": 1.0 * (shortlisted == best),
        "log_probs": backend.log_probs(readout, *jnp.indices((_BATCH, _TOKENS))[::-1]),
        "top_k": backend.top_k(case["logits"], 4, bans)[1],
    }
