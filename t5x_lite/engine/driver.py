"""Lets any number of threads share the engine. It has no thread of its own: a caller who is
waiting for a result does the next piece of everyone's work."""

import threading
from collections.abc import Callable, Hashable, Sequence

from t5x_lite.base.stats import Stats
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.prefix_cache import PrefixCache
from t5x_lite.engine.request import Kind, Request
from t5x_lite.engine.scheduler import Device, Scheduler

Submission = tuple[Hashable, list[Request]]


class Engine:
    def __init__(
        self,
        limits: Limits,
        make_device: Callable[[Kind], Device],
        prefix_cache_bytes: int,
        stats: Stats,
    ) -> None:
        self._limits = limits
        self._make_device = make_device
        self._stats = stats
        self._prefixes = PrefixCache(prefix_cache_bytes)
        self._changed = threading.Condition()
        self._driver: int | None = None
        self._submissions: list[Submission] = []
        self._scheduled = 0
        self._pools: dict[Kind, tuple[Scheduler, Device]] = {}
        self._torn = False

    def submit(self, caller: Hashable, requests: Sequence[Request]) -> None:
        """To cancel a request, set its `cancelled`; that needs no lock."""
        with self._changed:
            self._submissions.append((caller, list(requests)))

    def work_until(self, ready: Callable[[], bool]) -> None:
        me = threading.get_ident()
        while True:
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self._driver is None or ready())
                    if ready():
                        return
                    self._driver = me
                self._tick()
            finally:
                with self._changed:
                    if self._driver == me:
                        self._driver = None
                        self._changed.notify_all()

    def _tick(self) -> None:
        if self._torn:
            self._start_over()
        # Stays set if Ctrl-C or a device error cuts this tick short, at whatever line.
        self._torn = True
        self._schedule_submissions()
        for kind, (scheduler, _) in list(self._pools.items()):
            try:
                scheduler.tick()
            except Exception as error:
                if not (lost := [request for request in scheduler.in_flight if not request.over]):
                    raise
                for request in lost:
                    request.error = error
                return
            if scheduler.idle:
                del self._pools[kind]
        with self._changed:
            self._forget_what_is_over()
        self._torn = False

    def _schedule_submissions(self) -> None:
        with self._changed:
            fresh = self._submissions[self._scheduled :]
            self._scheduled = len(self._submissions)
        for caller, requests in fresh:
            for kind in dict.fromkeys(request.kind for request in requests):
                if kind not in self._pools:
                    device = self._make_device(kind)
                    scheduler = Scheduler(kind, self._limits, device, self._prefixes, self._stats)
                    self._pools[kind] = scheduler, device
                self._pools[kind][0].add(caller, (r for r in requests if r.kind == kind))

    def _forget_what_is_over(self) -> None:
        scheduled = self._submissions[: self._scheduled]
        for _, requests in scheduled:
            while requests and requests[-1].over:
                requests.pop()
        unfinished = [submission for submission in scheduled if submission[1]]
        self._submissions = unfinished + self._submissions[self._scheduled :]
        self._scheduled = len(unfinished)

    def _start_over(self) -> None:
        """Donated arrays may be gone. Requests are deterministic, so they simply run again."""
        for _, device in self._pools.values():
            device.clear()
        self._pools = {}
        self._prefixes = PrefixCache(self._prefixes.max_bytes)
        self._scheduled = 0
