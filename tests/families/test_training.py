"""Every family is fine-tuned by gin, predicted from, sharded, and exported to transformers."""

import json
import os
import subprocess
import sys

import pytest

import t5x_lite
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.export import export
from t5x_lite.jobs import launch
from tests import tokenisers
from tests.families.table import FAMILIES, saved, slow_except
from tests.jobs.running import read_lines, scalars, write_rows

INPUT, TARGET = "good weather", "gutes Wetter"
# The other rows differ from one of these only in their tokeniser.
TRAINED = [name for name in FAMILIES if name not in ("mbart50", "marian", "m2m_100", "codet5")]


def flags(run, model, **bindings):
    bindings |= {f"FileTask.{name}": code for name, code in model.languages.items()}
    bindings |= {"BATCH_SIZE": 2, "TASK_FEATURE_LENGTHS": {"inputs": 24, "targets": 24}}
    given = (f"--gin.{name}={value}" for name, value in bindings.items())
    return [f"--gin_file=t5x_lite/configs/runs/{run}.gin", *given]


def peer_loss(model):
    """For each token that is not forced."""
    import torch

    target = model.tokenizer(text_target=TARGET, add_special_tokens=False).input_ids
    inputs = model.tokenizer(INPUT, return_tensors="pt")
    logits = model.peer(**inputs, decoder_input_ids=torch.tensor([model.first_ids + target])).logits
    labels = torch.tensor([*target, model.tokenizer.eos_token_id])
    return torch.nn.functional.cross_entropy(logits[0, -len(labels) :], labels).item()


@pytest.mark.parametrize("name", slow_except(TRAINED[0], among=TRAINED))
def test_a_model_is_fine_tuned_and_goes_back_to_transformers(name, tmp_path):
    import transformers

    model = saved(name)
    data = write_rows(tmp_path / "rows.jsonl", [{"input": INPUT, "target": TARGET}])
    trained, exported = tmp_path / "trained", tmp_path / "exported"
    settings = {
        "TRAIN_STEPS": 100,
        "OPTIMIZER": "@optax.adamw",
        "DROPOUT_RATE": 0.0,
        "train.stats_period": 1,
    }
    settings |= {"create_learning_rate_scheduler.base_learning_rate": 0.02}
    settings |= {"INITIAL_CHECKPOINT_PATH": model.folder, "MODEL_DIR": trained}
    launch.run("train", flags("finetune", model, TRAIN_FILE=data, **settings))
    first_loss = scalars(trained / "train", "cross_entropy")[1]
    assert first_loss == pytest.approx(peer_loss(model), rel=1e-4)

    settings = {"CHECKPOINT_PATH": trained, "TEST_FILE": data, "INFER_OUTPUT_DIR": tmp_path}
    (path,) = launch.run("infer", flags("infer", model, **settings))
    assert [line["prediction"] for line in read_lines(path)] == [TARGET]

    export(trained, exported)
    assert open_checkpoint(exported).generation["num_beams"] == 3
    peer, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        exported, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokenizer = tokenisers.load(exported)
    if model.languages:
        tokenizer.src_lang = model.languages["source_language"]
    (row,) = peer.generate(**tokenizer(INPUT, return_tensors="pt"), max_new_tokens=20).tolist()
    ids = model.tokenizer(text_target=TARGET, add_special_tokens=False).input_ids
    assert row == [*model.first_ids, *ids, tokenizer.eos_token_id]


SHARDED = """
import json, sys, t5x_lite

for folder, languages in json.loads(sys.argv[1]):
    predictor = t5x_lite.Predictor.from_pretrained(folder, num_partitions=2)
    print(predictor.score(["good weather", "yes"], "gutes Wetter", **languages))
"""


def test_sharded_models_score_as_whole_ones_do():
    """One of each layout of parameters; an odd vocabulary cannot be split."""
    models = [saved(name) for name in ("marian", "nllb", "umt5")]
    cases = json.dumps([(str(model.folder), model.options) for model in models])
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", SHARDED, cases], env=environment)
    for model, line in zip(models, output.splitlines(), strict=True):
        whole = t5x_lite.Predictor.from_pretrained(model.folder)
        expected = whole.score(["good weather", "yes"], "gutes Wetter", **model.options)
        assert json.loads(line) == pytest.approx(expected, rel=1e-4)
