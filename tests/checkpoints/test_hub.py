import shutil
import subprocess
import sys
import types

import huggingface_hub
import pytest

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from tests.checkpoints.helpers import edit_json, save_model, transformers_model

COMMIT = "0" * 40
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
    """Serves one folder under any name, into an empty cache, and records what is downloaded."""

    def __init__(self, remote, cache):
        self.remote, self.cache, self.downloads, self.calls = remote, cache, [], 0

    def snapshot_download(self, repository, *, revision, allow_patterns):
        self.calls += 1
        root = self.cache / f"models--{repository.replace('/', '--')}"
        self.snapshot = root / "snapshots" / COMMIT
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(COMMIT)
        for name in allow_patterns:
            if (self.remote / name).exists() and not (self.snapshot / name).exists():
                shutil.copy(self.remote / name, self.snapshot)
                self.downloads.append(name)
        return str(self.snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = save_model(transformers_model(), tmp_path / "remote", max_shard_size="10KB")
    (remote / "pytorch_model.bin").touch()
    fake = FakeHub(remote, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


def test_a_cached_model_loads_with_no_request_and_no_heavy_import():
    assert open_checkpoint("google-t5/t5-small").config.logits_via_embedding
    run = subprocess.run([sys.executable, "-c", OFFLINE_SCRIPT], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[37, 629]", "[]"], run.stderr


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    open_checkpoint("someone/model")
    unneeded = {path.name for path in hub.remote.iterdir()} - set(hub.downloads)
    assert unneeded == {"pytorch_model.bin", "generation_config.json"}
    hub.calls = 0
    open_checkpoint("someone/model")
    assert hub.calls == 0


@pytest.mark.parametrize("pattern", ["model-00002*", "spiece.model", "config.json"])
def test_an_interrupted_download_is_completed(hub, pattern):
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


@pytest.mark.parametrize(("status", "message"), [(404, "no such model"), (None, "no route")])
def test_a_failed_download_names_the_model_and_the_cause_in_one_line(
    hub, monkeypatch, status, message
):
    def fail(*arguments, **options):
        error = OSError("no route\nRequest ID: 1")
        error.response = types.SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(CheckpointError, match=f"'someone/typo'.*{message}") as raised:
        open_checkpoint("someone/typo")
    assert "\n" not in str(raised.value)
