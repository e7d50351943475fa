"""What is compiled when, counted by XLA's own events."""

import itertools
import random
import threading
import time

import pytest

from t5x_lite import Predictor
from t5x_lite.base import tuning
from t5x_lite.base.errors import InputError
from t5x_lite.base.stats import Stats
from t5x_lite.engine.compiler import Compiler, holds
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Program
from t5x_lite.text.translation.heads import Head
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.compiled import compiled_programs

# No other test has this architecture, so none has compiled its programs.
CONFIG = tiny.make_config(mlp_dim=20, num_decoder_layers=1)


@pytest.fixture
def load(tmp_path):
    folder = tiny.write_folder(tmp_path, CONFIG)
    # The prefix cache has room for 312 entries: less than a row of the longest shape.
    limits = {"max_input_tokens": 300, "max_length": 99, "prefix_cache_bytes": 20_000}
    return lambda: Predictor.from_pretrained(folder, vocabulary=ByteVocabulary(), **limits)


@pytest.fixture
def stop_compiling(monkeypatch):
    """After it is called, no compilation ends until the test has."""
    over = threading.Event()

    def stuck(model, program):
        over.wait(30)
        raise RuntimeError("The test waited for a compilation.")

    yield lambda: monkeypatch.setattr(Model, "compile", stuck)
    over.set()


def test_after_a_warm_up_no_call_waits_and_those_of_its_sizes_compile_nothing(load, stop_compiling):
    predictor, rng = load(), random.Random(0)
    with compiled_programs() as names:
        predictor.warm_up()
    before = predictor.stats
    network = [
        name for name in names if name in ("jit(encode)", "jit(decoder_pass)", "jit(decode)")
    ]
    assert len(network) == before.compilations <= 10
    stop_compiling()

    def call(count, longest_input, longest_prompt):
        sources, prompts = (
            [rng.choices(range(3, 259), k=rng.randint(least, most)) for _ in range(count)]
            for least, most in ((1, longest_input), (0, longest_prompt))
        )
        limit = rng.choice([1, 2, 35])
        results = predictor.generate(sources, prompts=prompts, max_new_tokens=limit)
        row = rng.randrange(count)
        expected = tiny.greedy(CONFIG, sources[row], prompts[row], min(limit, 3), 259)
        assert results[row].tokens[:3] == expected

    with compiled_programs() as names:
        for _ in range(20):
            call(1, 64, 32)
        assert predictor.stats.compilations == before.compilations
        for _ in range(200):
            call(rng.choice([1, 2, 5, 17]), rng.choice([9, 200]), rng.choice([0, 9, 60]))
        reused = predictor.stats.prefix_cache_tokens
        first, again = (
            predictor.generate([5] * 99, prompts=[6] * 9, max_new_tokens=2) for _ in "12"
        )
    assert first.tokens == again.tokens and predictor.stats.prefix_cache_tokens == reused + 9
    assert names == [] and predictor.stats.compilation_waits == 0


GLOSSARY = {"cat": "Katze"} | {letter: letter.upper() for letter in "abcdefghijklmnopqrst"}


@pytest.mark.parametrize("options", [{"glossary": GLOSSARY}, {"placeholders": r"\d+"}])
def test_a_warm_up_covers_inputs_with_any_number_of_terms(load, monkeypatch, options):
    """Nothing is compiled: it is enough that each program was asked for."""
    predictor, options = load(), {"heal_prompt": True, "max_new_tokens": 90, **options}
    asked = []
    monkeypatch.setattr(predictor.calls.aligner, "_heads", (Head(0, 0, reads=True),))
    monkeypatch.setattr(Model, "identity", lambda model, program: object())
    monkeypatch.setattr(Model, "compile", lambda model, program: asked.append(program) or True)
    predictor.warm_up(prompt_tokens=0, **options)
    many = " ".join(f"{letter} {number}" for number, letter in enumerate("abcdefghijklmnopqrst"))
    for source, prompt in itertools.product(["the dog", "a cat of 12", many], ["", "eine Ka"]):
        (request,) = predictor.calls.generate(source, prompt, options).requests
        wanted = Decode(Shape(1, 32, 32), [request], frozenset(request.settings)).program
        assert any(holds(program, wanted) for program in asked)
    with pytest.raises(InputError, match="not a regular expression"):
        predictor.warm_up(placeholders="(")


def test_a_smaller_batch_runs_in_a_larger_ones_programs(load, stop_compiling):
    predictor, options = load(), {"num_beams": 2, "max_new_tokens": 5, "prompts": [4, 5] * 33}
    sources = [[token] * (token * 9) for token in range(3, 11)]
    together = predictor.generate(sources, **options)
    waits = predictor.stats.compilation_waits
    stop_compiling()
    alone = predictor.generate(sources[0], **options), *predictor.generate(sources[2:5], **options)
    assert [r.tokens for r in alone] == [r.tokens for r in (together[0], *together[2:5])]
    assert predictor.stats.compilation_waits == waits > 0


def test_a_program_that_failed_to_compile_is_tried_again(load, monkeypatch):
    predictor = load()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Model, "compile", lambda *_: 1 / 0)
        predictor.score([5], [6])
    assert predictor.score([5], [6]) == pytest.approx(tiny.token_log_probs(CONFIG, [5], [], [6])[0])


class SlowSource:
    """Stands for a model, whose programs take a moment to compile."""

    def __init__(self):
        self.stats, self.compiled = Stats(), []

    def compile(self, program):
        time.sleep(0.05)
        self.compiled.append(program)
        return program

    def forget(self):
        pass

    def identity(self, program):
        return self, program


def compiler_and_programs(source, count):
    limits = Limits(8, 8, tuning.CPU, max_programs=4)
    return Compiler(source, limits), [Program(Decode, Shape(1, 8, 8), kind=n) for n in range(count)]


def use(compiler, program):
    assert compiler.run(program, lambda _, executable: executable) == program


def test_more_waiting_calls_than_max_programs_do_not_evict_each_other():
    compiler, waiting = compiler_and_programs(source := SlowSource(), 7)
    for _ in range(2000):
        for program in list(waiting):
            if compiler.is_ready(program):
                use(compiler, program)
                waiting.remove(program)
        time.sleep(0.005 * bool(waiting))
    assert not waiting and len(source.compiled) <= 10


def test_a_ready_program_outlasts_its_eviction_by_another_model():
    (first, programs), (second, _) = (compiler_and_programs(s, 6) for s in [SlowSource()] * 2)
    first.start(programs[0]).wait()
    assert second.is_ready(programs[0])
    for program in programs:
        first.start(program).wait()
        use(first, program)
    use(second, programs[0])


def test_a_compilation_that_got_no_thread_is_started_again(monkeypatch):
    compiler, (program,) = compiler_and_programs(SlowSource(), 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(threading.Thread, "start", lambda _: 1 / 0)
        compiler.start(program)
    compilation = compiler.start(program)
    assert any(time.sleep(0.01) or compilation.done for _ in range(1000))
    assert compilation.error is None and compilation.result == program


def test_the_short_tail_of_a_job_starts_no_compilation():
    compiler, (small,) = compiler_and_programs(source := SlowSource(), 1)
    large = small._replace(shape=Shape(32, 8, 8))
    compiler.start(large).wait()
    assert compiler.run(small, lambda program, _: program) == large
    assert source.stats.compilations == 1
