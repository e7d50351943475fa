import pytest
import seqio
import tensorflow as tf

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.data import SeqioVocabulary
from t5x_lite.data.vocabularies import fitting_vocabulary, own_vocabulary
from t5x_lite.vocabulary import ByteVocabulary


@pytest.fixture(scope="module")
def t5(tiny_folder):
    return open_checkpoint(tiny_folder).vocabulary


def test_ours_encodes_and_decodes_in_a_tensorflow_graph(t5):
    spare = t5.with_spare_characters(32128)
    wrapped, texts = SeqioVocabulary(spare), ['{"a": 1} <extra_id_0> b', "", "Grüße"]
    encoded = tf.data.Dataset.from_tensor_slices(texts).map(wrapped.encode_tf)
    assert [ids.tolist() for ids in encoded.as_numpy_iterator()] == list(map(spare.encode, texts))
    assert [text.decode() for text in encoded.map(wrapped.decode_tf).as_numpy_iterator()] == texts
    batch = wrapped.encode_tf(tf.constant(texts))
    assert batch.to_list() == list(map(spare.encode, texts))
    assert [text.decode() for text in wrapped.decode_tf(batch.to_tensor()).numpy()] == texts


def test_a_stock_vocabulary_reads_the_braces_that_a_constraint_wrote(t5):
    assert SeqioVocabulary(t5).decode(t5.with_spare_characters(32128).encode("{a}")) == "{a}"


def test_seqios_vocabularies_become_ours_with_the_same_ids(t5, tiny_folder):
    theirs = seqio.SentencePieceVocabulary(str(tiny_folder / "spiece.model"), extra_ids=100)
    ours, text = own_vocabulary(theirs), "The <extra_id_0> walks in <extra_id_1> park"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.token_bytes == t5.token_bytes
    assert own_vocabulary(seqio.ByteVocabulary()).encode("é") == seqio.ByteVocabulary().encode("é")


def test_the_model_takes_on_a_tasks_spare_characters(t5, tiny_folder):
    spare = t5.with_spare_characters(32128)
    assert fitting_vocabulary("it", SeqioVocabulary(spare), t5, 32128) == spare
    without_sentinels = seqio.SentencePieceVocabulary(str(tiny_folder / "spiece.model"))
    assert fitting_vocabulary("it", without_sentinels, spare, 32128) == spare


def test_a_vocabulary_that_does_not_fit_is_named(t5, tmp_path):
    with pytest.raises(InputError, match="of task x is not the model's: id 3"):
        fitting_vocabulary("task x", seqio.ByteVocabulary(), t5, 32128)
    with pytest.raises(InputError, match="has 32,100 ids, but the model has only 384"):
        fitting_vocabulary("task x", SeqioVocabulary(t5), ByteVocabulary(), 384)
    with pytest.raises(InputError, match="PassThroughVocabulary"):
        own_vocabulary(seqio.PassThroughVocabulary(10))
    with pytest.raises(FileError, match=r"absent\.model cannot be read"):
        own_vocabulary(seqio.SentencePieceVocabulary(str(tmp_path / "absent.model")))
