"""Runs the notebooks at their small size, on a tiny model, and tries their install cell."""

import importlib.metadata
import subprocess
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NAMES = ("prompting", "constraints", "fine-tuning", "translating", "speech")


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def install_cell(notebook):
    (cell,) = [cell for cell in notebook.cells if "install" in cell.metadata.get("tags", ())]
    return cell


@pytest.fixture
def execute(tiny_folder, tmp_path, monkeypatch):
    """Runs a notebook and then `check` in its kernel. Returns the types of what it showed."""
    monkeypatch.setenv("T5X_LITE_NOTEBOOK_MODEL", str(tiny_folder))
    monkeypatch.setenv("T5X_LITE_NOTEBOOK_SIZE", "small")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(name, check):
        notebook = read(name)
        notebook.cells.append(nbformat.v4.new_code_cell(check))
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return {kind for output in outputs for kind in output.get("data", ())}

    return run


def test_the_prompting_notebook_plots_and_follows_the_typing(execute):
    check = """
typed.value = "Haus & Ga"
assert "Haus &amp; Ga" in suggestion.value, suggestion.value
assert predictor.stats.prefix_cache_tokens > 0
"""
    shown = execute("prompting", check)
    assert shown >= {"text/html", "image/png", "application/vnd.jupyter.widget-view+json"}


def test_the_translating_notebook_offers_words_and_holds_the_glossary_and_tags(execute):
    check = """
assert "Gebäude" in completion.value and "&lt;b&gt;" in completion.value, completion.value
word = words.children[0].description
words.children[0].click()
assert typed.value == f"Das {word} ", typed.value
"""
    assert "application/vnd.jupyter.widget-view+json" in execute("translating", check)


def test_the_constraints_notebook_gives_labels_and_whole_queries(execute):
    check = """
assert {each.text for each in results} <= {"positive", "negative"}
assert result.finish_reason == "eos" and "WHERE age " in result.text
"""
    assert "text/html" in execute("constraints", check)


def test_the_speech_notebook_hears_corrects_and_ranks(execute, monkeypatch):
    monkeypatch.setenv("T5X_LITE_NOTEBOOK_MODEL", "openai/whisper-tiny")
    check = """
assert "morning" in subtitles.read_text() and "Kubernetes" in hinted.text, hinted.text
assert corrected.text.startswith(typed) and "Friday" in corrected.text, corrected.text
assert ranking[0].text == "Play some music.", ranking
"""
    assert "text/html" in execute("speech", check)


@pytest.mark.slow
def test_the_fine_tuning_notebook_lowers_the_loss_and_exports(execute):
    check = """
assert losses[20] < losses[4], losses
assert (FOLDER / "exported" / "config.json").exists()
assert (FOLDER / "adapter" / "adapter_config.json").exists()
"""
    assert execute("fine-tuning", check) >= {"text/html", "image/png"}


def test_every_notebook_is_tested_valid_and_stored_without_outputs():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == set(NAMES)
    for notebook in map(read, NAMES):
        nbformat.validate(notebook)
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


def test_the_install_cells_differ_only_in_what_they_ask_for():
    assert len({install_cell(read(name)).source.rpartition("\ninstall(")[0] for name in NAMES}) == 1


@pytest.fixture
def runtime(monkeypatch):
    """The install cell's function, with made-up packages and a pip that only takes notes."""
    state = types.SimpleNamespace(packages={"jax": "1"}, upgrades={}, requirements=None)

    def distributions():
        return [types.SimpleNamespace(name=n, version=v) for n, v in state.packages.items()]

    def pip(command, **options):
        state.requirements = command[command.index("--quiet") + 1 :]
        state.packages |= {"t5x_lite": "1", **state.upgrades}
        return subprocess.CompletedProcess(command, 0)

    namespace = {}
    exec(install_cell(read(NAMES[0])).source.rpartition("\ninstall(")[0], namespace)
    state.install = namespace["install"]
    monkeypatch.setattr(importlib.metadata, "distributions", distributions)
    monkeypatch.setattr(subprocess, "run", pip)
    return state


@pytest.mark.parametrize(
    ("source", "url"),
    [
        (str(ROOT), ROOT.resolve().as_uri()),
        ("file:///repository", "git+file:///repository"),
        ("git+file:///repository@main", "git+file:///repository@main"),
    ],
)
def test_the_install_cell_takes_a_path_or_a_git_url(runtime, source, url):
    runtime.install(source, "[seqio]", [])
    assert runtime.requirements == [f"t5x-lite[seqio] @ {url}"]


def test_the_install_cell_takes_an_upload_in_colab(runtime, monkeypatch, tmp_path):
    def upload():
        Path("project.zip").touch()
        return {"project.zip": b""}

    monkeypatch.chdir(tmp_path)
    colab = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    runtime.install("", "", [])
    assert runtime.requirements == [f"t5x-lite @ {(tmp_path / 'project.zip').resolve().as_uri()}"]


@pytest.mark.parametrize("plugin", ["jax_cuda12_plugin", "libtpu"])
def test_the_install_cell_keeps_the_jax_that_a_devices_plugin_fits(runtime, plugin):
    runtime.packages[plugin] = "1"
    runtime.install(str(ROOT), "", [])
    assert runtime.requirements[1:] == ["jax==1"]


def test_the_install_cell_asks_for_one_restart_after_an_upgrade(runtime):
    runtime.upgrades = {"jax": "2"}
    with pytest.raises(RuntimeError, match=r"new jax\. Restart"):
        runtime.install(str(ROOT), "", [])
    runtime.requirements = None
    runtime.install(str(ROOT), "", [])
    assert runtime.requirements is None


def test_the_install_cell_names_a_wrong_folder(runtime, tmp_path):
    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        runtime.install(str(tmp_path), "", [])
