"""A hub name to a local folder: from the cache if it is all there, or else by download."""

from pathlib import Path

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.formats import huggingface_config, safetensors_files, tokenizer_reader
from t5x_lite.checkpoints.formats.huggingface import CONFIG_FILE

_LEGACY_NAMES = ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b")


def fetch(name: str, *, needs_tokenizer: bool) -> Path:
    """The folder of a hub model. A cached one is used as it is, with no request."""
    repository = f"google-t5/{name}" if name in _LEGACY_NAMES else name
    for candidate in (repository, name):
        folder = _cached_snapshot(candidate)
        if folder is not None and _is_complete(folder, needs_tokenizer):
            return folder
    return _download(repository)


def _cached_snapshot(repository: str) -> Path | None:
    """Follows the cache's documented layout, as importing the hub's client slows every start."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _is_complete(folder: Path, needs_tokenizer: bool) -> bool:
    files = [CONFIG_FILE, *safetensors_files.file_names(folder)]
    return all((folder / name).is_file() for name in files) and (
        not needs_tokenizer or tokenizer_reader.has_tokenizer(folder)
    )


def _download(repository: str) -> Path:
    small_files = [CONFIG_FILE, safetensors_files.INDEX_FILE, *tokenizer_reader.FILES]
    folder = _download_files(repository, small_files, revision=None)
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{repository} has no {CONFIG_FILE}, so it is not a T5 model.")
    # Another architecture is refused here, before its weights are downloaded.
    huggingface_config.read_settings(folder / CONFIG_FILE)
    _download_files(repository, safetensors_files.file_names(folder), revision=folder.name)
    return folder


def _download_files(repository: str, names: list[str], revision: str | None) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=names)
        )
    except Exception as error:  # The client lets through those of its HTTP library too.
        raise CheckpointError(
            f"Cannot load the model {repository!r}: there is no such folder, and {_explain(error)}"
        ) from error


def _explain(error: Exception) -> str:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    status = getattr(response, "status_code", None)
    if status in (401, 403, 404):
        return (
            f"the Hugging Face hub has no such model that you may read (HTTP {status}). "
            "Check the name; for a private or gated model, run `hf auth login`."
        )
    reason = str(error).strip().partition("\n")[0]
    return (
        f"it is not in the cache and could not be downloaded ({type(error).__name__}: {reason}). "
        "Check the name, the network and HF_HUB_OFFLINE."
    )
