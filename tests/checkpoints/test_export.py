import dataclasses
import errno
from pathlib import Path

import pytest
import safetensors.numpy
import transformers

from t5x_lite.base.errors import CheckpointError, FileError
from t5x_lite.checkpoints import export as export_module
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.export import export
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests.checkpoints.helpers import (
    DATA,
    assert_matches_transformers,
    assert_trees_equal,
    read_params,
    save_model,
    transformers_model,
)

T5X = DATA / "t5x" / "orbax"
OURS = DATA / "format_1"


def assert_round_trip(checkpoint, folder):
    assert_matches_transformers(checkpoint, folder)
    loaded = open_checkpoint(folder)
    assert (loaded.config, loaded.vocabulary) == (checkpoint.config, checkpoint.vocabulary)
    assert_trees_equal(read_params(loaded), read_params(checkpoint))


def test_a_t5x_checkpoint_loads_in_transformers_from_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "_MAX_FILE_BYTES", 100_000)
    export(T5X, tmp_path, vocabulary=ByteVocabulary())
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_round_trip(open_checkpoint(T5X, vocabulary=ByteVocabulary()), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode("naïve {}") == [*ByteVocabulary().encode("naïve {}"), 1]


def test_our_checkpoint_loads_in_transformers(tmp_path):
    export(OURS, tmp_path / "new" / "model")
    assert_round_trip(open_checkpoint(OURS), tmp_path / "new" / "model")
    assert len({file.stat().st_mode for file in (tmp_path / "new" / "model").iterdir()}) == 1


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_tied_model_loads_in_transformers(tmp_path, activation):
    source = save_model(transformers_model(feed_forward_proj=activation), tmp_path / "source")
    export(source, tmp_path / "model")
    assert_round_trip(open_checkpoint(source), tmp_path / "model")


def test_spare_characters_and_added_tokens_survive_transformers(tmp_path):
    stock = open_checkpoint("google/flan-t5-small").vocabulary
    added = [AddedToken("<sep>", 32100, special=True)]
    vocabulary = SentencePieceVocabulary(stock.sp_model, 100, added_tokens=added)
    vocabulary = vocabulary.with_spare_characters(32128)
    source = save_model(transformers_model(vocab_size=32128), tmp_path / "source")
    folder = tmp_path / "model"
    export(source, folder, vocabulary=vocabulary)
    assert open_checkpoint(folder).vocabulary == vocabulary

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = '{"a": {"b": "x\\y"}} WHERE a<b AND `c` ^ ~d <extra_id_0> e<sep>'
    assert tokenizer.encode(text) == [*vocabulary.encode(text), 1]
    lines = '{\n\t"a": 1\n}'
    assert tokenizer.decode(vocabulary.encode(lines), skip_special_tokens=True) == lines
    tokenizer.save_pretrained(folder)
    assert open_checkpoint(folder).vocabulary == vocabulary

    tokenizer.add_tokens(["<later>"])
    tokenizer.save_pretrained(folder)
    assert open_checkpoint(folder).vocabulary.encode("{<later>") == [3, 32101, 32110]


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileError, match="not an empty folder"):
            export(OURS, target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    config = dataclasses.replace(open_checkpoint(OURS).config, mlp_activations=("relu", "gelu"))
    with pytest.raises(CheckpointError, match="transformers has no T5 with mlp_activations"):
        export(OURS, tmp_path / "model", config=config)

    def fill_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_disk)
    with pytest.raises(FileError, match="No space left"):
        export(OURS, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_exists_is_filled_and_not_replaced(tmp_path, monkeypatch):
    """A shell's current folder must stay the same one, and a mount point cannot be renamed."""
    target = tmp_path / "mount"
    (target / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(target)
    rename, moves = Path.rename, []

    def rename_within_mount(source, destination):
        moves.append(destination.name)
        if target not in source.parents or len(moves) == 2:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_within_mount)
    with pytest.raises(FileError, match="cross-device"):
        export(OURS, ".")
    assert [path.name for path in Path().iterdir()] == ["lost+found"]
    export(OURS, ".")
    assert moves[-1] == "config.json"
    assert {path.name for path in Path().iterdir()} == {"lost+found", *moves}
    assert open_checkpoint(".").config.emb_dim == open_checkpoint(OURS).config.emb_dim
