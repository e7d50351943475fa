"""Reads a Hugging Face folder's tokeniser files as a vocabulary."""

from pathlib import Path

from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.checkpoints.folders import damaged, read_optional_json
from t5x_lite.checkpoints.formats import t5_tokenizer
from t5x_lite.vocabulary import Vocabulary, renumbered
from t5x_lite.vocabulary import files as names
from t5x_lite.vocabulary.files import MODEL_FILE, PIPELINE_FILE, SETTINGS_FILE, TokenizerFiles
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary

# Any one of these sets is a tokeniser.
_LAYOUTS = (
    (PIPELINE_FILE,),
    (MODEL_FILE,),
    (names.FAIRSEQ_FILE,),
    (names.IDS_FILE, names.MERGES_FILE),
    (names.IDS_FILE, names.SOURCE_FILE, names.TARGET_FILE),
)
_EXTRAS = (SETTINGS_FILE, names.SPECIAL_FILE, names.ADDED_FILE, names.TARGET_IDS_FILE)
FILES = tuple(dict.fromkeys(name for layout in (*_LAYOUTS, _EXTRAS) for name in layout))

_CONFIG_FILE = "config.json"
_ANY_PIPELINE = "PreTrainedTokenizerFast"
_CLASS_OF_MODEL = {
    "bart": "BartTokenizer",
    "mbart": "MBartTokenizer",
    "marian": "MarianTokenizer",
    "m2m_100": "M2M100Tokenizer",
    "pegasus": "PegasusTokenizer",
    "whisper": "WhisperTokenizer",
}


def has_tokenizer(folder: Path) -> bool:
    has_files = any(all((folder / name).is_file() for name in layout) for layout in _LAYOUTS)
    return has_files or _class_name(folder) == "ByT5Tokenizer"


def needs_settings(folder: Path) -> bool:
    """Whether the folder's tokeniser is numbered by its settings. A pipeline states its own ids."""
    return has_tokenizer(folder) and not (folder / PIPELINE_FILE).is_file()


def files_to_look_for(folder: Path) -> list[str]:
    """Returns the files that would change the tokeniser if the folder had them too."""
    if not has_tokenizer(folder):
        return list(FILES)
    if "added_tokens_decoder" in read_optional_json(folder / SETTINGS_FILE):
        return [PIPELINE_FILE]
    return [SETTINGS_FILE, PIPELINE_FILE, names.SPECIAL_FILE, names.ADDED_FILE]


def read(folder: Path, model_size: int, *, base: Path | None = None) -> Vocabulary | None:
    """Returns the output vocabulary, or None if the folder has no tokeniser.

    An adapter's folder has no config.json, so its `base` model's is used.
    """
    if not has_tokenizer(folder):
        return None
    try:
        present = [name for name in FILES if (folder / name).is_file()]
        files = TokenizerFiles({name: (folder / name).read_bytes() for name in present})
        # The class goes with the files, as a checkpoint does not keep config.json.
        files = files.with_class(_class_name(folder, base))
        return _read_t5(files, model_size) or from_files(files, model_size)
    except CheckpointError:
        raise
    except (InputError, OSError) as error:
        raise CheckpointError(f"The tokeniser in {folder} cannot be used. {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(f"The tokeniser in {folder}", repr(error)) from None


def from_files(files: TokenizerFiles, model_size: int) -> PretrainedVocabulary:
    """The vocabulary of any tokeniser but T5's own."""
    if files.kind == "Whisper":
        from t5x_lite.vocabulary.whisper import WhisperVocabulary

        return WhisperVocabulary(files, model_size)
    has_pipeline = PIPELINE_FILE in files and files.kind not in ("Marian", "M2M100")
    if has_pipeline or files.kind in ("Bart", "Roberta"):
        from t5x_lite.vocabulary.pipeline import PipelineVocabulary  # T5 starts without it.

        return PipelineVocabulary(files, model_size)
    if files.kind in renumbered.KINDS:
        return renumbered.read(files)
    raise InputError(
        f"A {files.settings['tokenizer_class']} is read only from {PIPELINE_FILE}. Load it in "
        "transformers and call save_pretrained, which writes that file."
    )


def _read_t5(files: TokenizerFiles, model_size: int) -> Vocabulary | None:
    if files.kind == "ByT5":
        return t5_tokenizer.read_bytes(files)
    if files.kind not in ("T5", "MT5"):
        return None
    if PIPELINE_FILE not in files:
        return t5_tokenizer.read_model(files, model_size)
    pipeline = files.json(PIPELINE_FILE)
    if t5_tokenizer.restates_sentencepiece(pipeline, has_model=MODEL_FILE in files):
        return t5_tokenizer.read_pipeline(files, pipeline)
    return None


def _class_name(folder: Path, base: Path | None = None) -> str:
    """Returns the name of the tokeniser class that transformers would load."""
    config = read_optional_json((base or folder) / _CONFIG_FILE)
    model_type = str(config.get("model_type"))
    if model_type == "umt5" and (folder / PIPELINE_FILE).is_file():
        return _ANY_PIPELINE  # Its settings name T5's class, which has no byte fallback.
    named = read_optional_json(folder / SETTINGS_FILE).get("tokenizer_class")
    usual = "RobertaTokenizer" if (folder / names.MERGES_FILE).is_file() else "T5Tokenizer"
    return named or config.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, usual)
