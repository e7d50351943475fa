"""Compiles for an H100 and a TPU v5e, neither of which has to be there, and counts what would run.

    scripts/setup-compilers [--tpu]
    .venv-compilers/bin/python scripts/accelerator_report.py [--models ...] [--chips ...]

A compiler cannot time a program. But it shows each kernel and copy, and the memory that is needed.
"""

import os

# Without these, libtpu would ask a cloud's metadata server which machine it is on.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}

import argparse
import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from flax import traverse_util
from jax.experimental import topologies

from t5x_lite import backends
from t5x_lite.backends import meshes
from t5x_lite.backends.base import Unpacked, Weights
from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.base.types import Params
from t5x_lite.constraints import Choices, Regex
from t5x_lite.constraints.base import Start
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Encode, Prefill, Program
from t5x_lite.engine.request import SearchRequest
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network import T5Config
from t5x_lite.network.base import Network
from t5x_lite.network.config import Ties
from t5x_lite.network.families import network_for
from t5x_lite.network.families.bart import BartConfig
from t5x_lite.network.layout import for_prediction
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors.suppress import SuppressTokens
from t5x_lite.search.processors.temperature import Temperature
from t5x_lite.search.state import SearchOptions
from t5x_lite.text.steering import with_constraint
from t5x_lite.vocabulary import ByteVocabulary

REQUESTS, BEAMS, INPUT_TOKENS, NEW_TOKENS = 8, 4, 64, 32


def _flan(width: int, heads: int, layers: int, mlp: int) -> T5Config:
    return T5Config(32128, "float32", width, heads, layers, layers, 64, mlp, ("gelu", "linear"))


MODELS = {
    "flan-t5-small": _flan(512, 6, 8, 1024),
    "bart-large": BartConfig.from_transformers(
        BartConfig.TRANSFORMERS_DEFAULTS["bart"] | {"model_type": "bart"}, Ties(True, True)
    )[0],
    "t5-xxl": _flan(4096, 64, 24, 10240),
}
# JAX cannot lower a host callback without the device, so other grammars fail to compile here.
CONSTRAINTS = {
    "choices": Choices(["yes", "no"]),
    "regex": Regex(r"\d{4}-\d\d-\d\d"),
}
# The first is for a model that is loaded with a precision, the second for parameters as stored.
WHOLE = ("predict_batch_with_aux", "unpacked")
PROGRAMS = ("encoder", "prefill", "beam", "sampling", *WHOLE, *CONSTRAINTS)
PLATFORMS = {"h100": "gpu", "v5e": "tpu"}
# The figures of an H100 SXM5 with 80 GB.
_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "12.8.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_core_limit: 2048  threads_per_block_limit: 1024  threads_per_warp: 32
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
}
"""
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLED = re.compile(r"(?:body|condition|to_apply|calls|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_CONTROL = ("while", "call", "conditional")
_FREE = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
)


class Instruction(NamedTuple):
    name: str
    result: str
    kind: str
    rest: str

    @property
    def called(self) -> list[str]:
        return re.findall(r"[\w.-]+", " ".join(_CALLED.findall(self.rest)))

    @property
    def shapes(self) -> list[list[int]]:
        found = re.findall(r"\w\[([\d,]+)\]", self.result)
        return [[int(size) for size in each.split(",")] for each in found]


class Hlo:
    """The text of a compiled program."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
                body = self.computations.setdefault("ENTRY" if header[1] else header[2], [])
            elif self.computations and (match := _INSTRUCTION.match(line)):
                body.append(Instruction(*match.groups()))

    def launches(self, names: Sequence[str]) -> Iterator[Instruction]:
        """A loop's body and condition count once."""
        for each in (each for name in names for each in self.computations[name]):
            if each.kind in _CONTROL:
                yield from self.launches(each.called)
            elif each.kind not in _FREE and not each.kind.endswith("-done"):
                yield each

    def step(self) -> list[Instruction]:
        """One turn of the largest loop."""
        loops = (
            each for body in self.computations.values() for each in body if each.kind == "while"
        )
        return max((list(self.launches(loop.called)) for loop in loops), key=len)

    def within(self, instruction: Instruction) -> Iterator[Instruction]:
        yield instruction
        for name in instruction.called:
            for each in self.computations.get(name, ()):
                yield from self.within(each)


def count(compiled: Any, config: Any, *, is_loop: bool, shards: int) -> dict[str, Any]:
    hlo, memory = Hlo(compiled.as_text()), compiled.memory_analysis()
    launches = hlo.step() if is_loop else list(hlo.launches(["ENTRY"]))
    cache_size = REQUESTS * config.num_heads * config.head_dim // shards
    cache_sizes = {cache_size * INPUT_TOKENS, cache_size * NEW_TOKENS * BEAMS}

    def copies_a_cache(each: Instruction) -> bool:
        """It moves one into another buffer or layout. A prefetch into faster memory does not."""
        moves = any(
            inner.kind in ("copy", "transpose") and is_cache(inner) for inner in hlo.within(each)
        )
        return moves and is_cache(each)

    def is_cache(each: Instruction) -> bool:
        return any(REQUESTS in s and math.prod(s) in cache_sizes for s in each.shapes)

    sorts = [inner for each in launches for inner in hlo.within(each) if inner.kind == "sort"]
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {
        "launches": len(launches),
        "cache copies": sum(map(copies_a_cache, launches)) if is_loop else None,
        "sorts": len(sorts),
        "vocabulary sorts": sum(
            max(each.shapes[0]) >= config.vocab_size // shards for each in sorts
        ),
        "host callbacks": sum(
            "callback" in e.rest.partition("metadata")[0] or e.kind == "recv" for e in launches
        ),
        "MB": round((total - memory.alias_size_in_bytes) / 1e6),
    }


@functools.cache
def devices_of(chip: str) -> list[Any]:
    if chip == "v5e":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology="1x1x4"
    ).devices


class Target:
    """A model on a chip, with the shapes of its weights and none of their values."""

    def __init__(self, name: str, chip: str, precision: str) -> None:
        self.config, self.platform, self.precision = MODELS[name], PLATFORMS[chip], precision
        self.shards = 4 if name == "t5-xxl" else 1
        self.mesh = meshes.make_mesh(self.shards, devices_of(chip)[: self.shards])
        self.device = devices_of(chip)[0]
        self.vocabulary = ByteVocabulary()

    def array(self, shape: Sequence[int], dtype: Any, axes: Sequence[str] = ()) -> Any:
        sharding: Any = jax.sharding.make_single_device_sharding(self.device)
        if self.shards > 1:
            sharding = meshes.named_sharding(self.mesh, axes, shape)
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)

    def described(self) -> contextlib.AbstractContextManager[Any]:
        """Pallas asks which GPU it is lowering for."""
        if self.platform != "gpu" or self.shards > 1:
            return contextlib.nullcontext()
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
        return jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        )

    def lower(self, program: str) -> jax.stages.Lowered:
        if program == "predict_batch_with_aux":
            return self._lower_whole(self._model.network, self._model.params)
        if program == "unpacked":
            return self._lower_whole(*self._unpacked())
        shape = Shape(REQUESTS, INPUT_TOKENS, NEW_TOKENS * BEAMS)
        if program == "encoder":
            return self._model.lower(Program(Encode, shape._replace(capacity=0)))
        if program == "prefill":
            return self._model.lower(Program(Prefill, shape, NEW_TOKENS))
        start = Start(self.vocabulary, self.config.vocab_size, "", False, NEW_TOKENS)
        request = SearchRequest(
            input=EncoderInput.of_ids([1]),
            start_token=0,
            kind=SearchKind(beams=program != "sampling", lanes=BEAMS),
            options=SearchOptions(),
            processors=(SuppressTokens.of([self.vocabulary.unk_id]),),
        )
        if program == "sampling":
            request = request.with_processors(Temperature())
        if program in CONSTRAINTS:
            request = with_constraint(request, CONSTRAINTS[program], start, None)
        return self._model.lower(Decode(shape, [request], frozenset(request.settings)).program)

    @functools.cached_property
    def _model(self) -> Model:
        mesh = self.mesh if self.shards > 1 else None
        backend = backends.for_platform(self.platform, self.precision, mesh, self.device)
        zeros = {p.path: np.broadcast_to(np.float32(0), p.shape) for p in self.config.parameters()}
        network = network_for(self.config, self.vocabulary.special_tokens)
        with (
            mock.patch.object(type(backend), "pack", lambda _, each: map(self._weights, each)),
            mock.patch.object(
                meshes, "place", lambda x, _, axes: self.array(x.shape, x.dtype, axes)
            ),
        ):
            parts = for_prediction(network, traverse_util.unflatten_dict(zeros), backend)
        return Model(*parts, self.vocabulary)

    def _weights(self, unpacked: Unpacked) -> Weights:
        parts, axes = len(unpacked.read_parts), unpacked.axes
        shape = parts * unpacked.shape[0], unpacked.shape[1]
        vector = self.array(shape[:1], np.float32, axes[:1])
        is_balanced = self.precision == "int8" and axes[0] == "vocab"
        return Weights(
            self.array(shape, jax.numpy.dtype(self.precision), axes),
            vector if self.precision == "int8" else None,
            None if unpacked.bias is None else vector,
            self.array(shape[1:], np.float32, ()) if is_balanced else None,
            parts,
        )

    def _unpacked(self) -> tuple[Network, Params]:
        """As a job has it: float32 parameters, and products in the config's dtype."""
        config = self.config.replace(dtype="float32" if self.precision == "float32" else "bfloat16")
        network = network_for(config, self.vocabulary.special_tokens)
        network = network.clone(backend=backends.for_platform(self.platform, device=self.device))
        params = {p.path: self.array(p.shape, np.float32, p.axes) for p in config.parameters()}
        return network, traverse_util.unflatten_dict(params)

    def _lower_whole(self, network: Network, params: Params) -> jax.stages.Lowered:
        model = EncoderDecoderModel(network, self.vocabulary, self.vocabulary)
        batch = {
            "encoder_input_tokens": self.array((REQUESTS, INPUT_TOKENS), np.int32),
            "decoder_input_tokens": self.array((REQUESTS, NEW_TOKENS), np.int32),
        }
        predict = jax.jit(functools.partial(model.predict_batch_with_aux, num_decodes=BEAMS))
        return predict.lower(params, batch)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["flan-t5-small"])
    parser.add_argument("--chips", nargs="+", choices=PLATFORMS, default=["h100"])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--json", action="store_true", help="a JSON line for each program")
    parser.add_argument("--hlo", type=Path, help="a folder for the compiled programs' text")
    options = parser.parse_args(arguments)
    is_first = True
    for name, chip in ((name, chip) for name in options.models for chip in options.chips):
        target = Target(name, chip, options.precision)
        for program in options.programs:
            with target.described():
                compiled = target.lower(program).compile()
            if options.hlo:
                (options.hlo / f"{name}-{chip}-{program}.txt").write_text(compiled.as_text())
            is_loop = program not in ("encoder", "prefill")
            row = {"model": name, "chip": chip, "program": program}
            row |= count(compiled, target.config, is_loop=is_loop, shards=target.shards)
            if is_first and not options.json:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            cells = ("-" if value is None else str(value) for value in row.values())
            print(json.dumps(row) if options.json else f"| {' | '.join(cells)} |", flush=True)
            is_first = False


if __name__ == "__main__":
    main(sys.argv[1:])
