"""The callable for Ray Data. Only the slow test needs Ray, which the `ray` extra brings."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from t5x_lite import Predictor
from t5x_lite.backends.cpu import processor
from t5x_lite.base.errors import InputError
from t5x_lite.ray import BatchPredictor, _keep_to
from t5x_lite.vocabulary import ByteVocabulary

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def make(byte_folder):
    model_options = {"vocabulary": ByteVocabulary(), "max_input_tokens": 16}
    return lambda **options: BatchPredictor(
        byte_folder, model_options=model_options, **{"max_new_tokens": 6} | options
    )


def test_a_bad_row_is_reported_in_its_own_row(make):
    add_results = make(option_columns={"prompts": "start"})
    inputs, starts = ["x" * 40, "one", None, "two", "y" * 20, "six"], ["", "a", "", None, "", "b"]
    table = add_results(pa.table({"id": range(6), "input": inputs, "start": starts}))
    rows = table.to_pylist()
    expected = add_results.predictor.generate(inputs[1::2], prompts=starts[1::2], max_new_tokens=6)
    assert [(row["id"], row["output"], row["output_error"]) for row in rows[1::2]] == [
        (index, each.text, None) for index, each in zip((1, 3, 5), expected, strict=True)
    ]
    assert [row["output_log_prob"] for row in rows[1::2]] == pytest.approx(
        [each.log_prob for each in expected]
    )
    assert [row["output"] for row in rows[::2]] == [None] * 3
    messages = ["input has 41 tokens; the limit is 16", "input is missing", "input has 21 tokens"]
    assert all(part in row["output_error"] for part, row in zip(messages, rows[::2], strict=True))
    for part in (table.slice(0, 0), table.slice(2, 1), table.slice(1, 1)):
        assert add_results(part.select(["id", "input", "start"])).schema == table.schema


def test_a_number_is_not_read_as_an_id(make):
    assert make()({"input": [5, 6]})["output_error"].to_pylist() == ["The input is not text."] * 2


def test_samples_with_a_seed_column_do_not_depend_on_the_batch(make):
    add_results = make(temperature=1.0, option_columns={"seed": "id"})
    batch = {"id": np.arange(4), "input": np.array(["one"] * 4, object)}
    whole = add_results(batch)["output_log_prob"].to_pylist()
    last_two = add_results({name: values[2:] for name, values in batch.items()})
    assert last_two["output_log_prob"].to_pylist() == pytest.approx(whole[2:])
    assert len(set(whole)) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_column": "text"}, "No column is named 'text'; found 'input'"),
        ({"output_column": "input"}, "has a column 'input' already"),
        ({"option_columns": {"stop": "input"}}, "option_columns is 'stop'"),
        ({"num_beams": 0}, "num_beams"),
        ({"max_new_tokens": 10**6}, "max_length"),
    ],
)
def test_a_mistake_that_concerns_every_row_stops_the_job(make, options, message):
    with pytest.raises(InputError, match=message):
        make(**options)({"input": ["one", "two"]})


@pytest.mark.parametrize(
    ("resources", "fraction", "platforms"),
    [({"CPU": 1.5}, None, ["cpu"]), ({"GPU": 0.5}, "0.375", [])],
)
def test_an_actor_keeps_to_its_share(monkeypatch, resources, fraction, platforms):
    chosen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", lambda name, value: chosen.append(value))
    _keep_to(resources)
    assert processor.usable_cores() == 1
    assert (os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"), chosen) == (fraction, platforms)


ON_RAY = """
import os, pathlib, signal, sys
import ray
import t5x_lite.ray

class Dying(t5x_lite.ray.BatchPredictor):
    def __call__(self, batch):
        from t5x_lite.backends.cpu.processor import usable_cores

        results = super().__call__(batch)
        with open(NOTES, "a+") as notes:
            print(os.getpid(), usable_cores(), file=notes, flush=True)
            notes.seek(0)
            if len(notes.readlines()) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
        return results

NOTES, t5x_lite.ray.BatchPredictor = os.path.abspath("batches.txt"), Dying
ray.init(
    "local", num_cpus=3, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
    object_store_memory=200 * 2**20,
)
assert ray.util.get_node_ip_address() == "127.0.0.1"
exec(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_the_manuals_job_gives_one_calls_results_though_an_actor_is_killed(tiny_folder, tmp_path):
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    example = example.replace("google-t5/t5-small", str(tiny_folder)).replace("=512", "=4")
    example = example.replace('"num_beams": 4', '"num_beams": 4, "max_new_tokens": 6')
    texts = [None if n == 5 else f"The house has {n} rooms." for n in range(32)]
    table = pa.table({"id": range(32), "text": texts})
    (tmp_path / "sentences").mkdir()
    for n in range(8):
        pyarrow.parquet.write_table(table.slice(4 * n, 4), tmp_path / f"sentences/{n}.parquet")
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is running,
    # even with usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    local_only = {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on any system.
    }
    command = [sys.executable, "-c", ON_RAY, example]
    subprocess.run(command, cwd=tmp_path, env=os.environ | local_only, check=True, timeout=600)

    rows = pyarrow.parquet.read_table(tmp_path / "translated").sort_by("id").to_pylist()
    assert rows.pop(5)["output_error"] == "The input is missing."
    expected = Predictor.from_pretrained(tiny_folder, precision="int8").generate(
        list(filter(None, texts)),
        prefix="translate English to German: ",
        num_beams=4,
        max_new_tokens=6,
    )
    assert [row["output"] for row in rows] == [each.text for each in expected]
    log_probs = [row["output_log_prob"] for row in rows]
    assert log_probs == pytest.approx([each.log_prob for each in expected], abs=1e-4)
    batches = [line.split() for line in (tmp_path / "batches.txt").read_text().splitlines()]
    assert len(batches) > 8 and len({pid for pid, _ in batches}) >= 2
    assert {threads for _, threads in batches} == {"1"}
