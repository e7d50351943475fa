"""A hub name to a local folder: from the cache if it is all there, or else by download."""

import contextlib
import dataclasses
import glob
import logging
import posixpath
import re
from pathlib import Path

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.options import named
from t5x_lite.checkpoints.folders import read_json
from t5x_lite.checkpoints.formats import (
    generation_config,
    huggingface_config,
    lora_config,
    tokenizer_reader,
    weight_files,
)
from t5x_lite.checkpoints.formats.huggingface import CONFIG_FILE

logger = logging.getLogger(__name__)

_LEGACY_NAMES = ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# By default these decode as T5X does, so that file is not worth a request.
_T5X_MODEL_TYPES = ("t5", "mt5")
_TIMEOUT_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class _Remote:
    """A folder of a repository, at a branch, a tag or a commit."""

    repository: str
    revision: str | None
    subfolder: str

    def path(self, name: str) -> str:
        return posixpath.join(self.subfolder, name)

    def at(self, snapshot: Path) -> "_Remote":
        """At a snapshot's commit, so that all files are of one version."""
        return dataclasses.replace(self, revision=snapshot.name)


def fetch(
    name: str, *, needs_tokenizer: bool, revision: str | None = None, subfolder: str = ""
) -> Path:
    """The folder of a hub model or adapter. A cached one is never updated."""
    remote = _Remote(f"google-t5/{name}" if name in _LEGACY_NAMES else name, revision, subfolder)
    for candidate in (remote.repository, name):
        snapshot = _cached_snapshot(candidate, revision or "main")
        if snapshot is not None and _is_complete(snapshot / subfolder, needs_tokenizer):
            remote = dataclasses.replace(remote, repository=candidate)
            break
    else:
        snapshot = _download(remote)
    _add_optional_files(remote.at(snapshot), snapshot)
    return snapshot / subfolder


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    """Follows the cache's documented layout, as importing the hub's client slows every start."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    if _COMMIT.fullmatch(revision):
        return root / "snapshots" / revision
    try:
        return root / "snapshots" / (root / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None


def _is_complete(folder: Path, needs_tokenizer: bool) -> bool:
    if lora_config.is_adapter(folder):
        return _has_weights(folder, weight_files.ADAPTER)
    return (
        (folder / CONFIG_FILE).is_file()
        and _has_weights(folder, weight_files.MODEL)
        and (not needs_tokenizer or tokenizer_reader.has_tokenizer(folder))
    )


def _has_weights(folder: Path, kinds: tuple[str, ...]) -> bool:
    names = weight_files.file_names(folder, kinds)
    return bool(names) and all((folder / name).is_file() for name in names)


def _download(remote: _Remote) -> Path:
    snapshot = _download_small_files(remote)
    folder, pinned = snapshot / remote.subfolder, remote.at(snapshot)
    # What cannot run is refused here, before its weights are downloaded.
    if lora_config.is_adapter(folder):
        lora_config.read(folder)
        config, kinds = lora_config.CONFIG_FILE, weight_files.ADAPTER
    elif (folder / CONFIG_FILE).is_file():
        huggingface_config.read_settings(folder / CONFIG_FILE)
        config, kinds = CONFIG_FILE, weight_files.MODEL
    else:
        raise CheckpointError(
            f"{remote.repository} has no {remote.path(CONFIG_FILE)}, so there is no model to "
            f"load. If the repository keeps it in another folder, set {named('subfolder')}."
        )
    for kind in kinds:
        # The client warns if no name matches, and the config always does.
        _download_files(pinned, [config, kind, weight_files.index_name(kind)])
        if names := weight_files.file_names(folder, [kind]):
            if names != [kind]:
                _download_files(pinned, names)
            break
    return snapshot


def _add_optional_files(remote: _Remote, snapshot: Path) -> None:
    """Asks once about a file that changes the output, and that a cached snapshot may lack."""
    folder = snapshot / remote.subfolder
    if lora_config.is_adapter(folder):
        name = tokenizer_reader.SETTINGS_FILE  # PEFT itself downloads no tokeniser.
    elif read_json(folder / CONFIG_FILE).get("model_type") in _T5X_MODEL_TYPES:
        return
    else:
        name = generation_config.FILE
    # The cache's documented record of a file that a commit does not have.
    absence = snapshot.parents[1] / ".no_exist" / snapshot.name / remote.path(name)
    if (folder / name).is_file() or absence.exists():
        return

    import huggingface_hub

    try:
        info = huggingface_hub.model_info(
            remote.repository, revision=remote.revision, timeout=_TIMEOUT_SECONDS
        )
        if any(file.rfilename == remote.path(name) for file in info.siblings or ()):
            _download_small_files(remote)
            (folder / name).stat()  # The client returns quietly if it loses the network.
            return
    except Exception as error:  # The client lets through those of its HTTP library too.
        logger.warning(
            "%s is cached without %s, and the hub could not supply it (%s). If the model has "
            "that file, the output may differ. Load it once with the network.",
            *(remote.repository, name, _first_line(error)),
        )
        return
    with contextlib.suppress(OSError):  # The cache may be read-only.
        absence.parent.mkdir(parents=True, exist_ok=True)
        absence.touch()


def _download_small_files(remote: _Remote) -> Path:
    configs = [CONFIG_FILE, generation_config.FILE, lora_config.CONFIG_FILE]
    return _download_files(remote, [*configs, *tokenizer_reader.FILES])


def _download_files(remote: _Remote, names: list[str]) -> Path:
    """Downloads those that exist, and returns the snapshot."""
    import huggingface_hub

    patterns = [glob.escape(remote.path(name)) for name in names]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                remote.repository, revision=remote.revision, allow_patterns=patterns
            )
        )
    except Exception as error:  # The client lets through those of its HTTP library too.
        at = "" if remote.revision is None else f" at revision {remote.revision!r}"
        raise CheckpointError(
            f"Cannot load the model {remote.repository!r}{at}: there is no such folder, and "
            f"{_explain(error)}"
        ) from error


def _explain(error: Exception) -> str:
    from huggingface_hub.errors import RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return "the Hugging Face hub has no such branch, tag or commit of it."
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    if status in (401, 403, 404):
        return (
            f"the Hugging Face hub has no such model that you may read (HTTP {status}). "
            "Check the name; for a private or gated model, run `hf auth login`."
        )
    return (
        f"it is not in the cache and could not be downloaded ({_first_line(error)}). "
        "Check the name, the network and HF_HUB_OFFLINE."
    )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
