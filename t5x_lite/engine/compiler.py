"""Compiles programs on other threads, and finds one that is ready to stand in meanwhile."""

import atexit
import collections
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

from t5x_lite.base.memory import trim_heap
from t5x_lite.base.process import refuse_forked_child
from t5x_lite.base.stats import Stats
from t5x_lite.engine.limits import Limits, Shape

logger = logging.getLogger(__name__)

# How many compile at once. Each takes a core and some 100 MB.
_turns = threading.Semaphore(min(os.cpu_count() or 1, 4))
_urgent_turns = threading.Semaphore(3)
_exiting = threading.Event()
_THREAD_NAME = "t5x_lite compiler"
_QUIET_SECONDS = 1.0  # A longer wait is logged.
_COMPILE_SECONDS = 1.0  # About what one program takes.
_LEAST_PATIENCE = 2.0


class Program(NamedTuple):
    """What is to be compiled. More of anything but `name` and `kind` gives the same results."""

    name: str
    kind: Hashable
    shape: Shape
    size: int = 0
    """That of a prefill chunk, or of a search's table of automata."""
    features: frozenset[str] = frozenset()
    term_tables: tuple[int, int, int] = (0, 0, 0)
    """The nodes of the required terms; the nodes and the tokens of the banned and boosted."""

    def holds(self, other: "Program") -> bool:
        """Whether it can do the other's work, if perhaps for fewer rows at a time."""
        sizes = zip(*((*p.shape[1:], p.size, *p.term_tables) for p in (self, other)), strict=True)
        same_work = self[:2] == other[:2] and self.features >= other.features
        return same_work and all(own >= needed for own, needed in sizes)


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
        """One that is urgent waits only for other urgent ones."""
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


class Source(Protocol):
    stats: Stats

    def compile(self, program: Program) -> Any: ...

    def forget(self) -> None:
        """Lets go of what else refers to the programs that have been dropped."""

    def identity(self, program: Program) -> Hashable:
        """A program holds no weights, so models whose identities are equal share it."""


_compilations: dict[Hashable, Compilation] = {}


class Compiler:
    """One model's programs."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._stats, self._limits = source, source.stats, limits
        self._stood_in: collections.Counter[Program] = collections.Counter()
        """For how many seconds others have run in each one's place."""
        self._own: dict[Program, Compilation] = {}
        """The one that was used last comes last."""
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
        if is_new:  # Only now, as one that got no thread would be waited for without end.
            _compilations[self._source.identity(program)] = compilation
        self._stats.compilations += self._own.pop(program, None) is None
        self._own[program] = compilation
        return compilation

    def _find(self, program: Program) -> Compilation | None:
        """Its own comes first, since another model's compiler may drop the shared one."""
        return self._own.get(program) or _compilations.get(self._source.identity(program))

    def _drop_oldest(self) -> None:
        """Those that were used longest ago go, a quarter of the limit at a time."""
        if (most := self._limits.max_programs) is None or len(self._own) <= most:
            return
        awaited = {compilation for compilation, _ in self._awaited.values()}
        oldest = list(self._own.items())[: len(self._own) - most * 3 // 4]
        unneeded = [program for program, each in oldest if each.done and each not in awaited]
        # Whoever waited for one that is done may have gone, so it is spared only this once.
        self._awaited = {key: wait for key, wait in self._awaited.items() if not wait[0].done}
        for program in unneeded:
            del self._own[program]
            _compilations.pop(self._source.identity(program), None)
        if unneeded:
            self._stood_in.clear()
            self._source.forget()

    def prepare(self, wanted: Program) -> None:
        """Starts on it, unless a program that is nearly as good is there or on its way."""
        near = (self._is_near(each, wanted) for each in self._stand_ins(wanted))
        if not any(near):
            self.start(wanted)

    def is_ready(self, wanted: Program) -> bool:
        """Whether it or a stand-in can run now. If not, one is started. Its failure is raised."""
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
                logger.info("Compiling program %d (%s).", len(self._own), wanted.name)
                self._awaited[wanted] = compilation, float("inf")
            return False
        del self._awaited[wanted]
        if compilation.error is not None:
            raise compilation.error
        return self.is_ready(wanted)

    @contextlib.contextmanager
    def using(self, wanted: Program) -> Iterator[tuple[Program, Any]]:
        """Once `is_ready`: the program, or the nearest that holds it, and its executable."""
        nearest = wanted if self._is_compiled(wanted) else self._ready_stand_ins(wanted)[0]
        if nearest != wanted and self._has_waited_enough(nearest, wanted):
            self.start(wanted)
        began = time.monotonic()
        yield nearest, self.start(nearest).result
        if nearest != wanted:
            self._stood_in[wanted] += time.monotonic() - began  # type: ignore[assignment]
        self._drop_oldest()  # Only after progress, so that waiting calls cannot evict each other.

    def _has_waited_enough(self, stand_in: Program, wanted: Program) -> bool:
        """However wasteful, padding gets a moment: a job's tail ends before a compilation would."""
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
            program.holds(wanted)
            and (self.prefers_narrow or program.shape.slots >= wanted.shape.slots)
            and program.shape.entries <= self._limits.max_entries
        )

    def _patience(self, program: Program, wanted: Program) -> float:
        """For how many seconds it may stand in before the wanted one should be ready.

        Only padding is cheap. Fewer rows at a time, or rules that nobody needs, are not.
        """
        if program.shape.slots < wanted.shape.slots or program.features != wanted.features:
            return 0
        return self._limits.tuning.patience / _waste(program, wanted) ** 2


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
