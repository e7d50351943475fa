"""Compiles programs on other threads. Meanwhile a larger one that is ready may stand in.

A stand-in gives the same results: it has more padding, more processors, or fewer rows at a time.
"""

import atexit
import collections
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from t5x_lite.base.memory import trim_heap
from t5x_lite.base.process import refuse_forked_child
from t5x_lite.base.stats import Stats
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.plans import DecoderPass, Encode, Program

T = TypeVar("T")

logger = logging.getLogger(__name__)

# How many compile at once. Each takes a core and some 100 MB.
_turns = threading.Semaphore(min(os.cpu_count() or 1, 4))
_urgent_turns = threading.Semaphore(3)
_exiting = threading.Event()
_THREAD_NAME = "t5x_lite compiler"
_QUIET_SECONDS = 1.0  # A longer wait is logged.
_COMPILE_SECONDS = 1.0  # About what one program takes.
_LEAST_PATIENCE = 2.0


class Compilation:
    """Runs on its own thread. Whoever waits for it holds no lock, so Ctrl-C can land anywhere."""

    def __init__(self) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        self._claim = threading.Lock()

    @property
    def done(self) -> bool:
        return self.result is not None or self.error is not None

    def start(self, build: Callable[[], Any], *, urgent: bool) -> None:
        """An urgent compilation queues only behind other urgent ones."""
        turn = _urgent_turns if urgent else _turns
        threading.Thread(None, self._run, _THREAD_NAME, (build, turn), daemon=True).start()

    def wait(self) -> None:
        while not self.done:
            time.sleep(0.02)

    def _run(self, build: Callable[[], Any], turn: threading.Semaphore) -> None:
        with turn:
            if self._claim.acquire(blocking=False):
                try:
                    if _exiting.is_set():
                        raise RuntimeError("The process is ending.")
                    self.result = build()
                except Exception as error:
                    self.error = error
                trim_heap()


class Compilable(Protocol):
    stats: Stats

    def compile(self, program: Program) -> Any: ...

    def forget(self) -> None:
        """Clears the other caches that refer to dropped programs."""

    def identity(self, program: Program) -> Hashable:
        """A program holds no weights, so models whose identities are equal share it."""


_compilations: dict[Hashable, Compilation] = {}


class Compiler:
    """One model's programs."""

    def __init__(self, source: Compilable, limits: Limits) -> None:
        self._source, self._stats, self._limits = source, source.stats, limits
        self._stood_in: collections.Counter[Program] = collections.Counter()
        """For each wanted program, how many seconds stand-ins have run in its place."""
        self._own: dict[Program, Compilation] = {}
        """This model's programs, from the least recently used to the most."""
        self._awaited: dict[Program, tuple[Compilation, float]] = {}
        """What each wanted program is waiting for, and when that is to be logged."""
        self.prefers_narrow = False
        """Whether a program with too few slots may stand in, for a few rows at a time."""

    def start(self, program: Program, *, urgent: bool = False) -> Compilation:
        refuse_forked_child()
        compilation = self._find(program)
        if is_new := compilation is None or compilation.error is not None:
            compilation = Compilation()
        assert compilation is not None
        if is_new or (urgent and not compilation.done):
            compilation.start(functools.partial(self._source.compile, program), urgent=urgent)
        if is_new:  # Not before, since one that got no thread would never end.
            _compilations[self._source.identity(program)] = compilation
        self._stats.compilations += self._own.pop(program, None) is None
        self._own[program] = compilation
        return compilation

    def _find(self, program: Program) -> Compilation | None:
        """Looks in this model's programs first, since another may drop the shared entry."""
        return self._own.get(program) or _compilations.get(self._source.identity(program))

    def _drop_oldest(self) -> None:
        """Drops the least recently used programs, a quarter of the limit at a time."""
        if (most := self._limits.max_programs) is None or len(self._own) <= most:
            return
        awaited = {compilation for compilation, _ in self._awaited.values()}
        oldest = list(self._own.items())[: len(self._own) - most * 3 // 4]
        unneeded = [program for program, each in oldest if each.done and each not in awaited]
        # The caller that awaited a finished program may have left, so it is spared only once.
        self._awaited = {key: wait for key, wait in self._awaited.items() if not wait[0].done}
        for program in unneeded:
            del self._own[program]
            _compilations.pop(self._source.identity(program), None)
        if unneeded:
            self._stood_in.clear()
            self._source.forget()

    def prepare(self, wanted: Program) -> None:
        """Starts to compile `wanted`, unless a close stand-in is ready or under way."""
        near = (self._is_near(each, wanted) for each in self._stand_ins(wanted))
        if not any(near):
            self.start(wanted)

    def is_ready(self, wanted: Program) -> bool:
        """Whether it or a stand-in can run now. If not, compiles one, or raises that error."""
        if wanted not in self._awaited:
            if self._is_compiled(wanted):
                self.start(wanted)
                return True
            if self._ready_stand_ins(wanted):
                return True
            near = (each for each in self._stand_ins(wanted) if self._is_near(each, wanted))
            coming = next(near, wanted)
            self._stats.compilation_waits += 1
            self._awaited[wanted] = (
                self.start(coming, urgent=True),
                time.monotonic() + _QUIET_SECONDS,
            )
        compilation, when = self._awaited[wanted]
        if not compilation.done:
            if time.monotonic() > when:
                logger.info("Compiling program %d (%s).", len(self._own), wanted.plan.__name__)
                self._awaited[wanted] = compilation, float("inf")
            return False
        del self._awaited[wanted]
        if compilation.error is not None:
            raise compilation.error
        return self.is_ready(wanted)

    def run(self, wanted: Program, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work(program, executable, *arguments)` with `wanted` or its best stand-in.

        `is_ready` must have said yes.
        """
        nearest = wanted if self._is_compiled(wanted) else self._ready_stand_ins(wanted)[0]
        if nearest != wanted and self._has_waited_enough(nearest, wanted):
            self.start(wanted)
        began = time.monotonic()
        result = work(nearest, self.start(nearest).result, *arguments)
        if nearest != wanted:
            self._stood_in[wanted] += time.monotonic() - began  # type: ignore[assignment]
        self._drop_oldest()  # Only after progress, so that waiting calls cannot evict each other.
        return result

    def run_all_rows(self, plan: Encode | DecoderPass, work: Callable[..., T]) -> list[T]:
        """Calls `work(program, executable, plan)`: once, or for each part that a stand-in holds."""
        results, done = [], 0

        def next_part(program: Program, executable: Any) -> int:
            results.append(
                work(program, executable, plan.part(slice(done, done + program.shape.slots)))
            )
            return program.shape.slots

        while done < plan.num_rows:
            done += self.run(plan.program, next_part)
        return results

    def _has_waited_enough(self, stand_in: Program, wanted: Program) -> bool:
        """Whether to compile `wanted` now. A job's tail often ends sooner than that would."""
        patience = self._patience(stand_in, wanted)
        least = _LEAST_PATIENCE if patience else 0
        return self._stood_in[wanted] >= max(patience - _COMPILE_SECONDS, least)

    def _is_compiled(self, program: Program) -> bool:
        compilation = self._find(program)
        return compilation is not None and compilation.result is not None

    def _ready_stand_ins(self, wanted: Program) -> list[Program]:
        return [each for each in self._stand_ins(wanted) if self._is_compiled(each)]

    def _stand_ins(self, wanted: Program) -> list[Program]:
        """The started programs that can do its work, best first."""
        started = list(self._own)  # A warm-up adds to them from its caller's thread.
        return sorted(
            (each for each in started if self._holds(each, wanted)),
            key=lambda each: (each.shape.slots < wanted.shape.slots, _waste(each, wanted)),
        )

    def _is_near(self, program: Program, wanted: Program) -> bool:
        return self._patience(program, wanted) > _COMPILE_SECONDS

    def _holds(self, program: Program, wanted: Program) -> bool:
        return (
            holds(program, wanted)
            and (self.prefers_narrow or program.shape.slots >= wanted.shape.slots)
            and program.shape.entries <= self._limits.max_entries
        )

    def _patience(self, program: Program, wanted: Program) -> float:
        """For how many seconds it may stand in before the wanted one should be ready.

        Only padding is cheap. Fewer rows at a time, or processors that no row needs, are not.
        """
        if program.shape.slots < wanted.shape.slots or len(program.settings) > len(wanted.settings):
            return 0
        return self._limits.tuning.patience / _waste(program, wanted) ** 2


def holds(program: Program, wanted: Program) -> bool:
    """Whether `program` can do the work of `wanted`, if perhaps for fewer rows at a time."""
    own, needed = dict(program.settings), dict(wanted.settings)
    if (program.plan, program.kind) != (wanted.plan, wanted.kind) or needed.keys() - own.keys():
        return False
    sizes: list = [((*program.shape[1:], program.size), (*wanted.shape[1:], wanted.size))]
    for key in needed:
        # The wanted sizes are those of all its rows together. Any one row fits in the largest.
        if not (program.shape.slots == 1 and own[key] == key.largest_sizes()):
            sizes.append((own[key], needed[key]))
    is_large_enough = all(a >= b for pair in sizes for a, b in zip(*pair, strict=True))
    return is_large_enough and not any(key.exclusive for key in own.keys() - needed.keys())


def _waste(program: Program, wanted: Program) -> float:
    """How many times as much it computes. A spare slot costs more than spare entries do."""
    (slots, *_), (needed, *_) = program.shape, wanted.shape
    rows = max(slots / needed, needed / slots) ** 1.5
    entries = sum(program.shape[1:]) / sum(wanted.shape[1:])
    return rows * entries * max(program.size, 1) / max(wanted.size, 1)


@atexit.register
def _finish() -> None:
    """A thread that is inside XLA when the interpreter goes would abort the process."""
    _exiting.set()
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME and thread.is_alive():
            thread.join()
