"""A hub name to a local folder: from the cache if it is all there, or else by download."""

import contextlib
import dataclasses
import logging
import posixpath
import re
from collections.abc import Iterable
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
_CONFIGS = (lora_config.CONFIG_FILE, CONFIG_FILE)
_SMALL_FILES = (*_CONFIGS, generation_config.FILE, *tokenizer_reader.FILES)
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

    def listing(self) -> set[str]:
        """The paths of all files in the repository."""
        import huggingface_hub

        info = huggingface_hub.model_info(
            self.repository, revision=self.revision, timeout=_TIMEOUT_SECONDS
        )
        return {file.rfilename for file in info.siblings or ()}

    def download(self, names: Iterable[str], listing: set[str]) -> list[Path]:
        """Those that exist, one by one: a mirror of the hub may not serve whole snapshots."""
        import huggingface_hub

        return [
            Path(huggingface_hub.hf_hub_download(self.repository, path, revision=self.revision))
            for path in map(self.path, names)
            if path in listing
        ]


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
        try:
            snapshot = _download(remote)
        except CheckpointError:
            raise
        except Exception as error:  # The client lets through those of its HTTP library too.
            at = "" if revision is None else f" at revision {revision!r}"
            raise CheckpointError(
                f"Cannot load the model {remote.repository!r}{at}: there is no such folder, and "
                f"{_explain(error)}"
            ) from error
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
    """Returns the snapshot."""
    listing = remote.listing()
    if not (configs := remote.download(_CONFIGS, listing)):
        raise CheckpointError(
            f"{remote.repository} has no {remote.path(CONFIG_FILE)}, so there is no model to "
            f"load. If the repository keeps it in another folder, set {named('subfolder')}."
        )
    folder, snapshot = configs[0].parent, configs[0].parents[len(Path(remote.subfolder).parts)]
    pinned = remote.at(snapshot)
    pinned.download(_SMALL_FILES, listing)
    # What cannot run is refused here, before its weights are downloaded.
    if lora_config.is_adapter(folder):
        lora_config.read(folder)
        kinds = weight_files.ADAPTER
    else:
        huggingface_config.read_settings(folder / CONFIG_FILE)
        kinds = weight_files.MODEL
    for kind in kinds:
        if pinned.download([kind, weight_files.index_name(kind)], listing):
            pinned.download(weight_files.file_names(folder, [kind]), listing)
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
    try:
        if remote.path(name) in (listing := remote.listing()):
            remote.download(_SMALL_FILES, listing)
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
