"""Whisper's network, files and tokeniser against transformers, on small random models."""

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.export import export
from tests.speech.random_whisper import KINDS, saved


def batch_for(model):
    config = model.peer.config
    features = np.random.default_rng(0).normal(size=(2, config.num_mel_bins, 3000))
    tokens = np.array([[config.decoder_start_token_id, *range(n, n + 7)] for n in (20, 40)])
    return features.astype("float32"), tokens


def peer_logits(peer, features, tokens):
    import torch

    with torch.no_grad():
        inputs = {"input_features": features, "decoder_input_ids": tokens}
        return peer(**{name: torch.tensor(each) for name, each in inputs.items()}).logits.numpy()


def logits(folder, features, tokens, **options):
    model, params = t5x_lite.load(folder, **options)
    return jax.jit(model.module.apply)({"params": params}, features, tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_those_of_transformers(kind):
    model = saved(kind)
    batch = batch_for(model)
    expected = peer_logits(model.peer, *batch)
    np.testing.assert_allclose(logits(model.folder, *batch), expected, atol=1e-4)
    ours, params = t5x_lite.load(model.folder)
    shapes = jax.eval_shape(ours.init_params, jax.random.key(0))
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, params)


@pytest.mark.parametrize("precision, error", [("float32", 1e-4), ("bfloat16", 0.1), ("int8", 0.3)])
def test_every_precision_stays_near_transformers(precision, error):
    model = saved("multilingual")
    batch = batch_for(model)
    found = logits(model.folder, *batch, precision=precision)
    np.testing.assert_allclose(found, peer_logits(model.peer, *batch), atol=error)


def test_prediction_on_features_goes_on_from_the_prompts_under_jit():
    model = saved("multilingual")
    features, tokens = batch_for(model)
    ours, params = t5x_lite.load(model.folder, decode_fn=t5x_lite.decoding.temperature_sample)
    prompts = np.where(np.arange(8) < [[3], [5]], tokens, ours.output_vocabulary.pad_id)

    @jax.jit
    def predict(params, features, prompts):
        batch = {"encoder_input_tokens": features, "decoder_input_tokens": prompts}
        greedy = {"temperature": 0.0}
        return ours.predict_batch_with_aux(params, batch, None, greedy, prompt_with_targets=True)[0]

    found = np.asarray(predict(params, features, prompts))
    best = peer_logits(model.peer, features, np.c_[tokens[:, :1], found[:, :-1]]).argmax(-1)
    for row, given in enumerate([2, 4]):
        assert found[row].tolist() == [*tokens[row, 1 : given + 1], *best[row, given:]]
    with pytest.raises(t5x_lite.Error, match=r"\[batch, 80, 3000\]"):
        ours.predict_batch(params, {"encoder_input_tokens": tokens, "decoder_input_tokens": tokens})


def test_an_adapter_is_merged_and_its_export_opens_in_transformers(tmp_path):
    import peft
    import torch
    import transformers

    model, kind = saved("multilingual"), transformers.WhisperForConditionalGeneration
    targets = ["q_proj", "k_proj", "fc1", "proj_out"]
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(kind.from_pretrained(model.folder), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    batch = batch_for(model)
    expected = peer_logits(adapted, *batch)
    assert np.abs(expected - peer_logits(model.peer, *batch)).max() > 0.1

    export(tmp_path / "adapter", tmp_path / "merged")
    merged, report = kind.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(peer_logits(merged, *batch), expected, atol=1e-4)
    processor = transformers.WhisperProcessor.from_pretrained(tmp_path / "merged")
    assert processor.feature_extractor.feature_size == 80
    assert merged.generation_config.lang_to_id == model.peer.generation_config.lang_to_id


def test_the_jobs_refuse_it_by_name():
    from t5x_lite.jobs.setup import check_model

    with pytest.raises(t5x_lite.Error, match="Whisper"):
        check_model(t5x_lite.load(saved("multilingual").folder)[0])


def test_a_text_starts_with_a_space_and_cannot_spell_a_control_token():
    model = saved("multilingual")
    vocabulary = open_checkpoint(model.folder).vocabulary
    expected = model.tokenizer(" Grüße, small house", add_special_tokens=False).input_ids
    assert vocabulary.encode("Grüße, small house") == expected
    text = "<|endoftext|> and <|0.00|>"
    assert max(vocabulary.encode(text)) < vocabulary.eos_id
    assert vocabulary.decode(vocabulary.encode(text)) == text
    timestamp = vocabulary.plain.controls.first_timestamp
    assert vocabulary.decode([timestamp, *expected, timestamp + 1500]) == "Grüße, small house"
