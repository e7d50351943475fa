import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import t5x_lite
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.hub import fetch
from t5x_lite.cli import main
from tests.checkpoints.helpers import edit_json, save_model, transformers_model

OFFLINE_SCRIPT = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        sys.exit(f"Used the network: {event}")

sys.addaudithook(refuse)
from t5x_lite.checkpoints import open_checkpoint

print(open_checkpoint("t5-small").vocabulary.encode("The house"))
heavy = ("torch", "transformers", "orbax.checkpoint", "huggingface_hub.file_download")
print([name for name in heavy if name in sys.modules])
"""


class FakeHub:
    """Serves folders by repository and revision, into an empty cache, and records the downloads."""

    def __init__(self, remote, cache):
        self.remote, self.cache, self.downloads, self.calls = remote, cache, [], 0
        self.others = {}
        self._commits = {}

    def _find(self, repository, revision):
        self.calls += 1
        if revision in self._commits:
            return revision, self._commits[revision]
        folder = self.others.get((repository, revision), self.remote)
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self._commits[commit] = folder
        return commit, folder

    def model_info(self, repository, *, revision, timeout):
        _, folder = self._find(repository, revision)
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return huggingface_hub.ModelInfo(id=repository, siblings=[{"rfilename": n} for n in names])

    def hf_hub_download(self, repository, name, *, revision):
        commit, folder = self._find(repository, revision)
        root = self.cache / f"models--{repository.replace('/', '--')}"
        self.snapshot = root / "snapshots" / commit
        if revision != commit:
            (root / "refs").mkdir(parents=True, exist_ok=True)
            (root / "refs" / (revision or "main")).write_text(commit)
        if not (self.snapshot / name).exists():
            (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, self.snapshot / name)
            self.downloads.append(name)
        return str(self.snapshot / name)

    def fill_cache(self, repository, *patterns):
        folder = self.others.get((repository, None), self.remote)
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            self.hf_hub_download(repository, path.name, revision=None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = save_model(transformers_model(), tmp_path / "remote", max_shard_size="10KB")
    (remote / "pytorch_model.bin").touch()
    fake = FakeHub(remote, tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)  # Some mirrors fail at it.
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    return fake


def test_a_cached_model_loads_with_no_request_and_no_heavy_import():
    assert open_checkpoint("google-t5/t5-small").config.logits_via_embedding
    run = subprocess.run([sys.executable, "-c", OFFLINE_SCRIPT], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[37, 629]", "[]"], run.stderr


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    open_checkpoint("someone/model")
    unneeded = {path.name for path in hub.remote.iterdir()} - set(hub.downloads)
    assert unneeded == {"pytorch_model.bin"}
    hub.calls = 0
    open_checkpoint("someone/model")
    assert hub.calls == 0


@pytest.mark.parametrize(
    "pattern",
    ["model-00002*", "spiece.model", "config.json", "tokenizer_*", "added_*", "generation_*"],
)
def test_an_interrupted_download_is_completed(hub, pattern):
    for name in ("tokenizer_config.json", "added_tokens.json"):
        (hub.remote / name).write_text("{}")
    open_checkpoint("someone/model")
    (lost,) = hub.snapshot.glob(pattern)
    lost.unlink()
    hub.downloads.clear()
    open_checkpoint("someone/model")
    assert hub.downloads == [lost.name]


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub):
    edit_json(hub.remote / "config.json", model_type="gpt2")
    with pytest.raises(CheckpointError, match="'gpt2'"):
        open_checkpoint("someone/model")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize("call", ["model_info", "hf_hub_download"])
@pytest.mark.parametrize(("status", "message"), [(404, "no such model"), (None, "no route")])
def test_a_failed_download_names_the_model_and_the_cause_in_one_line(
    hub, monkeypatch, call, status, message
):
    def fail(*arguments, **options):
        error = OSError("no route\nRequest ID: 1")
        error.response = types.SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, call, fail)
    with pytest.raises(CheckpointError, match=f"'someone/typo'.*{message}") as raised:
        open_checkpoint("someone/typo")
    assert "\n" not in str(raised.value)


def test_a_pickle_is_downloaded_if_there_are_no_safetensors(hub):
    import torch

    for path in hub.remote.glob("model*"):
        path.unlink()
    torch.save(transformers_model().state_dict(), hub.remote / "pytorch_model.bin")
    assert open_checkpoint("someone/model").config.emb_dim == 16
    hub.calls = 0
    open_checkpoint("someone/model")
    assert hub.calls == 0


def test_a_revision_and_a_subfolder_are_fetched_alone_and_then_cached(hub, tmp_path):
    save_model(transformers_model(d_model=8), tmp_path / "v2" / "runs" / "[best]")
    save_model(transformers_model(), tmp_path / "v2")
    hub.others["someone/model", "v2"] = tmp_path / "v2"
    assert open_checkpoint("someone/model").config.emb_dim == 16
    hub.downloads.clear()
    where = {"revision": "v2", "subfolder": "runs/[best]/"}
    assert open_checkpoint("someone/model", **where).config.emb_dim == 8
    assert all(name.startswith("runs/[best]/") for name in hub.downloads)
    hub.calls = 0
    by_commit = where | {"revision": hub.snapshot.name}
    assert t5x_lite.load("someone/model", **by_commit)[0].module.config.emb_dim == 8
    flags = [f"--{name}={value}" for name, value in where.items()]
    assert main(["export", "someone/model", str(tmp_path / "out" / "exported"), *flags]) == 0
    assert open_checkpoint(tmp_path / "out", subfolder="exported").config.emb_dim == 8
    assert hub.calls == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"revision": ""}, "revision is ''"),
        ({"revision": 2}, "revision is 2"),
        ({"subfolder": "../other"}, "relative path"),
        ({"subfolder": 1}, "subfolder is 1"),
        ({"subfolder": "absent"}, "has no .*absent"),
    ],
)
def test_a_wrong_revision_or_subfolder_is_named(hub, keywords, message):
    for source in ("someone/model", hub.remote):
        with pytest.raises((CheckpointError, InputError), match=message):
            t5x_lite.Predictor.from_pretrained(source, **keywords)


def test_an_adapter_brings_its_base_at_its_revision_and_its_own_tokeniser(hub, tmp_path):
    base = save_model(transformers_model(d_model=8), tmp_path / "base")
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": "a/base", "revision": "v2"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    factors = {"lm_head.lora_A.weight": np.ones((8, 8)), "lm_head.lora_B.weight": np.ones((192, 8))}
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 3}))
    shutil.copy(base / "spiece.model", adapter)
    hub.others = {("a/adapter", None): adapter, ("a/base", "v2"): base}
    # As PEFT leaves the cache.
    hub.fill_cache("a/adapter", "adapter_*")
    for _ in range(2):
        hub.calls = 0
        checkpoint = open_checkpoint("a/adapter")
        assert (checkpoint.config.emb_dim, checkpoint.config.logits_via_embedding) == (8, False)
        assert checkpoint.vocabulary.vocab_size == open_checkpoint(base).vocabulary.vocab_size - 97
    assert hub.calls == 0
    shutil.rmtree(hub.cache)
    assert open_checkpoint("a/adapter").vocabulary == checkpoint.vocabulary


def cache_without_generation_config(hub, model_type):
    edit_json(hub.remote / "config.json", model_type=model_type)
    hub.fill_cache("a/model", "config*", "model*", "spiece*")
    hub.calls = 0


@pytest.mark.parametrize("model_type", ["t5", "bart"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_cached_snapshot_is_asked_about_its_generation_config_once(hub, model_type, exists):
    cache_without_generation_config(hub, model_type)
    if not exists:
        (hub.remote / "generation_config.json").unlink()
    folder = fetch("a/model", needs_tokenizer=True)
    assert hub.calls
    assert (folder / "generation_config.json").exists() == exists
    assert {path.name for path in folder.parents[1].iterdir()} == {"refs", "snapshots"}
    hub.calls = 0
    assert fetch("a/model", needs_tokenizer=True) == folder
    assert hub.calls == 0


def test_with_no_network_a_snapshot_loads_with_a_warning_and_is_completed_later(hub, caplog):
    def fail(*arguments, **options):
        raise OSError("no route")

    (hub.remote / "tokenizer_config.json").write_text("{}")
    hub.fill_cache("a/model", "tokenizer_config.json")
    cache_without_generation_config(hub, "bart")
    with pytest.MonkeyPatch.context() as offline:
        offline.setattr(huggingface_hub, "model_info", fail)
        file = fetch("a/model", needs_tokenizer=True) / "generation_config.json"
    assert "cached without generation_config.json" in caplog.text
    assert not file.exists()
    fetch("a/model", needs_tokenizer=True)
    assert file.exists()


def test_with_no_network_token_ids_are_not_guessed(hub, monkeypatch):
    (hub.remote / "tokenizer_config.json").write_text('{"extra_ids": 3}')
    hub.fill_cache("a/model", "config*", "model*", "spiece*", "generation*")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"without tokenizer_config\.json") as refusal:
        open_checkpoint("a/model")
    assert open_checkpoint(str(refusal.value).rpartition(": ")[2]).vocabulary.extra_ids == 100
    assert fetch("a/model", needs_tokenizer=False) == hub.snapshot
    # As bart-large-cnn is: it has no settings, and its pipeline states every id.
    (hub.snapshot / "tokenizer.json").write_text("{}")
    assert fetch("a/model", needs_tokenizer=True) == hub.snapshot


def test_a_tokeniser_file_that_cannot_be_fetched_is_never_skipped(hub):
    def fail(repository, name, *, revision):
        raise OSError("no route")

    (hub.remote / "tokenizer_config.json").write_text('{"extra_ids": 3}')
    hub.fill_cache("a/model", "config*", "model*", "spiece*", "generation*")
    with pytest.MonkeyPatch.context() as broken:
        broken.setattr(huggingface_hub, "hf_hub_download", fail)
        for _ in range(2):
            with pytest.raises(CheckpointError, match="no route"):
                open_checkpoint("a/model")
    assert open_checkpoint("a/model").vocabulary.extra_ids == 3


class BusyHub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder`, after the status that `server.refusals` has for a request."""

    def do_GET(self):
        name = "listing" if self.path.startswith("/api/") else self.path.rpartition("/")[2]
        status, body = self.server.refusals.pop((self.command, name), 200), b"{}"
        if status == 200 and name == "listing":
            siblings = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
            body = json.dumps({"id": "a/model", "siblings": siblings}).encode()
        elif status == 200:
            body = (self.server.folder / name).read_bytes()
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


def test_a_hub_that_is_busy_once_is_asked_again(tmp_path):
    script = "import t5x_lite.checkpoints as c; print(c.open_checkpoint('a/model').config.emb_dim)"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.folder = save_model(transformers_model(), tmp_path / "remote")
        server.refusals = {
            ("GET", "listing"): 429,
            ("HEAD", "config.json"): 503,
            ("GET", "model.safetensors"): 503,
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "XDG_CACHE_HOME": str(tmp_path / "ours"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script]
        run = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        server.shutdown()
    assert run.stdout.split() == ["16"], run.stderr
    assert not server.refusals
