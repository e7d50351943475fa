"""Finds a hub model in the cache that transformers uses, and downloads what is missing."""

import dataclasses
import logging
import posixpath
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.options import named
from t5x_lite.checkpoints import hub_listings
from t5x_lite.checkpoints.formats import (
    generation_config,
    huggingface_config,
    lora_config,
    prefix_file,
    tokenizer_reader,
    weight_files,
)
from t5x_lite.checkpoints.formats.huggingface import CONFIG_FILE

logger = logging.getLogger(__name__)

_LEGACY_NAMES = ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONFIGS = (lora_config.CONFIG_FILE, CONFIG_FILE)
_SMALL_FILES = (*_CONFIGS, generation_config.FILE, prefix_file.FILE, *tokenizer_reader.FILES)
_USUAL_FILES = (generation_config.FILE, tokenizer_reader.SETTINGS_FILE)
_TIMEOUT_SECONDS = 10
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4)
_MAX_RETRY_SECONDS = 60

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class _Remote:
    """A folder of a repository, at a branch, a tag or a commit."""

    repository: str
    revision: str | None
    subfolder: str

    def path(self, name: str) -> str:
        return posixpath.join(self.subfolder, name)

    def at(self, snapshot: Path) -> "_Remote":
        """Pins this folder to a snapshot's commit, so that all files are of one version."""
        return dataclasses.replace(self, revision=snapshot.name)

    def listing(self) -> set[str]:
        """Asks the hub for the paths of all files in the repository."""
        import huggingface_hub
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:  # The client would say so too, after its slow import.
            raise ConnectionError("HF_HUB_OFFLINE is set")
        info = _with_retries(
            lambda: huggingface_hub.model_info(
                self.repository, revision=self.revision, timeout=_TIMEOUT_SECONDS
            )
        )
        return {file.rfilename for file in info.siblings or ()}

    def download(self, names: Iterable[str], listing: set[str]) -> list[Path]:
        """Downloads the files that exist, one by one: a mirror may not serve whole snapshots."""
        return [self._download_file(path) for path in map(self.path, names) if path in listing]

    def _download_file(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(
            _with_retries(lambda: hf_hub_download(self.repository, path, revision=self.revision))
        )


def fetch(
    name: str, *, needs_tokenizer: bool, revision: str | None = None, subfolder: str = ""
) -> Path:
    """Returns the folder of a hub model or adapter. A cached one is completed, never updated."""
    remote = _Remote(f"google-t5/{name}" if name in _LEGACY_NAMES else name, revision, subfolder)
    try:
        for repository in (remote.repository, name):
            snapshot = _cached_snapshot(repository, revision or "main")
            if snapshot is not None and _has_model(snapshot / subfolder):
                remote = dataclasses.replace(remote, repository=repository)
                _complete(remote.at(snapshot), snapshot, needs_tokenizer=needs_tokenizer)
                return snapshot / subfolder
        return _download(remote) / subfolder
    except CheckpointError:
        raise
    except Exception as error:  # The client lets through those of its HTTP library too.
        at = "" if revision is None else f" at revision {revision!r}"
        raise CheckpointError(
            f"Cannot load the model {remote.repository!r}{at}: there is no such folder, and "
            f"{_explain(error)}"
        ) from error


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


def _has_model(folder: Path) -> bool:
    if lora_config.is_adapter(folder):
        return _has_weights(folder, weight_files.ADAPTER)
    return (folder / CONFIG_FILE).is_file() and _has_weights(folder, weight_files.MODEL)


def _has_weights(folder: Path, kinds: tuple[str, ...]) -> bool:
    names = weight_files.file_names(folder, kinds)
    return bool(names) and all((folder / name).is_file() for name in names)


def _download(remote: _Remote) -> Path:
    """Downloads the configs, the tokeniser and one set of weights. Returns the snapshot."""
    listing = remote.listing()
    if not (configs := remote.download(_CONFIGS, listing)):
        raise CheckpointError(
            f"{remote.repository} has no {remote.path(CONFIG_FILE)}, so there is no model to "
            f"load. If the repository keeps it in another folder, set {named('subfolder')}."
        )
    folder, snapshot = configs[0].parent, configs[0].parents[len(Path(remote.subfolder).parts)]
    pinned = remote.at(snapshot)
    hub_listings.write(remote.repository, snapshot.name, listing)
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


def _complete(remote: _Remote, snapshot: Path, *, needs_tokenizer: bool) -> None:
    """Downloads the small files that a cached model lacks, as each can change its output."""
    folder = snapshot / remote.subfolder
    listing = hub_listings.read(remote.repository, snapshot.name)
    if listing is None:
        if not (unknown := _unknown_files(remote, snapshot, needs_tokenizer=needs_tokenizer)):
            return
        try:
            listing = remote.listing()
        except Exception as error:  # The client lets through those of its HTTP library too.
            needs_own = needs_tokenizer and not lora_config.is_adapter(folder)
            if needs_own and not tokenizer_reader.has_tokenizer(folder):
                raise
            # Another program filled the cache, and only the hub knows what else the model has.
            if tokenizer_reader.SETTINGS_FILE in unknown and tokenizer_reader.needs_settings(
                folder
            ):
                raise CheckpointError(
                    f"{remote.repository} is cached without {tokenizer_reader.SETTINGS_FILE}, "
                    "which can change its token ids, and the hub cannot be asked for it "
                    f"({_first_line(error)}). Load it once with the network. If the model has no "
                    f"such file, load its folder instead: {folder}"
                ) from error
            if usual := [name for name in unknown if name in _USUAL_FILES]:
                logger.warning(
                    "%s is cached without %s, and the hub cannot be asked whether the model has "
                    "such a file (%s). Load it once with the network to make sure.",
                    *(remote.repository, " or ".join(usual), _first_line(error)),
                )
            return
        hub_listings.write(remote.repository, snapshot.name, listing)
    wanted = _SMALL_FILES if needs_tokenizer else (generation_config.FILE,)
    remote.download([name for name in wanted if not (folder / name).is_file()], listing)
    if not _has_model(folder):  # It has turned out to be an adapter.
        _download(remote)


def _unknown_files(remote: _Remote, snapshot: Path, *, needs_tokenizer: bool) -> list[str]:
    """Returns the files that could matter, and are neither cached nor known not to exist."""
    folder = snapshot / remote.subfolder
    names = [] if lora_config.is_adapter(folder) else [generation_config.FILE]
    if needs_tokenizer:
        names += tokenizer_reader.files_to_look_for(folder)
    # The hub's library records here the files that it asked for and a commit does not have.
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name / remote.subfolder
    return [name for name in names if not ((folder / name).is_file() or (absent / name).exists())]


def _with_retries(request: Callable[[], Result]) -> Result:
    """Repeats a request that the hub answers with "too many requests" or a server error."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:  # The client lets through those of its HTTP library too.
            if (status := _status(error)) not in _PASSING_STATUSES:
                raise
            asked = str(_response(error).headers.get("Retry-After", ""))
            wait = min(int(asked), _MAX_RETRY_SECONDS) if asked.isdecimal() else seconds
            logger.warning("The hub answered HTTP %d. Trying again in %g s.", status, wait)
            time.sleep(wait)
    return request()


def _response(error: Exception) -> Any:
    own = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if own is None else own


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def _explain(error: Exception) -> str:
    from huggingface_hub.errors import RevisionNotFoundError

    if isinstance(error, RevisionNotFoundError):
        return "the Hugging Face hub has no such branch, tag or commit of it."
    if (status := _status(error)) in (401, 403, 404):
        return (
            f"the Hugging Face hub has no such model that you may read (HTTP {status}). "
            "Check the name; for a private or gated model, run `hf auth login`."
        )
    return (
        f"it is not all in the cache and could not be downloaded ({_first_line(error)}). "
        "Check the name, the network and HF_HUB_OFFLINE."
    )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
