"""The driver of jobs that take several rounds, on an engine that answers at once."""

import asyncio

import pytest

from t5x_lite.base.errors import DeadlineError
from t5x_lite.engine.connections import Deadline
from t5x_lite.engine.request import Failed, Finished
from t5x_lite.text import rounds
from t5x_lite.text.rounds import Done, Pace, Part


class Doubler:
    """A request is a number, and its output is twice that. A negative one fails."""

    def __init__(self):
        self.submitted, self.cancels = [], 0

    def submit(self, listener, requests):
        self.submitted.append(list(requests))
        for each in requests:
            listener(Failed(each, ValueError(each)) if each < 0 else Finished(each, 2 * each))

    def cancel(self, listener):
        self.cancels += 1


def doubling(number, times):
    for _ in range(times):
        number = (yield [number])[number]
    return number


def test_jobs_in_step_submit_their_rounds_together_up_to_the_width():
    engine, jobs = Doubler(), [doubling(1, 3), doubling(3, 1), doubling(5, 1)]
    updates = rounds.run(engine, jobs, Pace(width=2, in_step=True))
    assert list(rounds.in_order(updates)) == [8, 6, 10]
    assert engine.submitted == [[1, 3], [2, 5], [4]]


def test_a_failure_comes_after_the_results_before_it():
    jobs = [doubling(1, 3), doubling(-3, 1), doubling(5, 1)]
    results = rounds.in_order(rounds.run(Doubler(), jobs, Pace()))
    assert next(results) == 8
    with pytest.raises(ValueError, match="-3"):
        next(results)


def test_parts_come_before_the_end_on_a_thread_and_in_an_event_loop():
    def job():
        yield "first"
        return (yield from rounds.together([doubling(1, 2), doubling(3, 0), doubling(5, 1)]))

    async def collect():
        return [each async for each in rounds.arun(Doubler(), [job()], Pace())]

    engine, expected = Doubler(), [Part(0, "first"), Done(0, [4, 3, 10])]
    assert list(rounds.run(engine, [job()], Pace())) == asyncio.run(collect()) == expected
    assert engine.submitted == [[1, 5], [2]]


def test_a_job_that_never_asks_for_anything_still_times_out():
    def idle():
        while True:
            yield []

    engine = Doubler()
    with pytest.raises(DeadlineError):
        list(rounds.run(engine, [idle()], Pace(), Deadline(0.01)))
    assert engine.cancels == 1
