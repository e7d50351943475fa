"""Runs the kernels in another process: under sanitisers, or on an emulated instruction set."""

import ctypes
import shutil
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from t5x_lite.backends.cpu import building, processor

HERE = Path(__file__).parent
# XLA's numbers for the types.
TYPES = {"bool": 1, "int8": 2, "int32": 4, "uint8": 6, "uint16": 7, "float32": 11}


class Build(NamedTuple):
    compiler: str
    flags: list[str]
    emulator: tuple[str, ...] = ()

    def is_possible(self):
        """Whether the programs and the headers are installed."""
        command = [self.compiler, *self.flags, "-E", "-xc++", "/dev/null"]
        found = all(map(shutil.which, (self.compiler, *self.emulator)))
        return found and not subprocess.run(command, capture_output=True).returncode


def builds():
    native, found = processor.instruction_sets(), {}
    if native:
        checks = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        found["sanitised"] = Build("g++", [*building.instruction_flags(native[0]), *checks])
    if "avx2" in native:
        arm = [*building.instruction_flags("neon"), "-static"]
        found["emulated neon"] = Build("aarch64-linux-gnu-g++", arm, ("qemu-aarch64",))
        simde = [
            *building.instruction_flags("avx2"),
            "-O0",
            "-w",
            "-include",
            str(HERE / "avx512.h"),
        ]
        for level, name in enumerate(("avx512", "avx512_vnni", "avx512_bf16")):
            if name not in native:
                found[f"emulated {name}"] = Build("g++", [*simde, f"-DLEVEL={level}"])
    return found


class Driver:
    """Stands in for the loaded library, and for XLA's calls into it."""

    def __init__(self, build, folder):
        includes = ["-I", building.SOURCES, "-isystem", jax.ffi.include_dir()]
        flags = [*building.FLAGS, "-Werror", *build.flags, *includes]
        program = folder / "driver"
        subprocess.run([build.compiler, *flags, HERE / "driver.cc", "-o", program], check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*build.emulator, program], **pipes)
        self._lock = threading.Lock()

    def call(self, handler, results, *arguments, input_output_aliases=None):
        shapes, structure = jax.tree.flatten(results)
        aliases = {result: argument for argument, result in (input_output_aliases or {}).items()}
        arguments = [np.zeros(0, "f") if each is None else each for each in arguments]
        found = jax.pure_callback(
            lambda *arrays: self._send(handler, arrays, shapes, aliases), shapes, *arguments
        )
        return structure.unflatten(found)

    def set_threads(self, count):
        return self._send("direct_threads", [np.int32(count)], [np.int32([0, 0])], {})[0]

    def panel_width(self):
        return int(self.set_threads(2)[0])

    def weight_offset(self):
        return int(self.set_threads(2)[1])

    def pack(self, item_bytes, words, scales, *rest):
        *sizes, source, factors = rest
        arrays = [_bytes_of(each) for each in (words, scales, source, factors)]
        arguments = [np.int32([item_bytes, *sizes]), *arrays]
        arrays[0][:], arrays[1][:] = self._send("direct_pack", arguments, arrays[:2], {0: 1, 1: 2})

    def _send(self, handler, arguments, results, aliases):
        message = [_numbers(len(handler)), handler.encode(), _numbers(len(arguments))]
        for each in map(np.asarray, arguments):
            message += [_header(each), each.tobytes()]
        message.append(_numbers(len(results)))
        outputs = [np.empty(each.shape, each.dtype) for each in results]
        for index, each in enumerate(outputs):
            message += [_header(each), _numbers(aliases.get(index, -1))]
        with self._lock:
            self.process.stdin.write(b"".join(message))
            self.process.stdin.flush()
            for each in outputs:
                assert self.process.stdout.readinto(each) == each.nbytes, "The driver has ended."
        return outputs


def _numbers(*values):
    return np.int64(values).tobytes()


def _header(array):
    return _numbers(TYPES[array.dtype.name], array.ndim, *array.shape, array.nbytes)


def _bytes_of(pointer):
    size = pointer.shape[0] * pointer.strides[0]
    return np.ctypeslib.as_array(pointer.data_as(ctypes.POINTER(ctypes.c_uint8)), (size,))
