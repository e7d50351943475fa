import json
import os
import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.formats.weight_files import open_tensors
from tests.checkpoints.helpers import (
    assert_trees_equal,
    edit_tensors,
    read_params,
    read_tensors,
    save_model,
    transformers_model,
)
from tests.families.table import saved

FILE = "pytorch_model.bin"


@pytest.fixture(params=["zip", "older"])
def save(request, tmp_path):
    import torch

    def write(state, name=FILE, **options):
        is_zip = request.param == "zip"
        torch.save(state, tmp_path / name, _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / name

    return write


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_views_of_shared_storage_are_read_as_torch_has_them(save, tmp_path, dtype):
    import torch

    whole = torch.randn(6, 10, generator=torch.manual_seed(0)).to(getattr(torch, dtype))
    marked, parameter = whole[2:], torch.nn.Parameter(whole[:3])
    marked.note = parameter.note = "an attribute"
    state = {
        "whole": whole,
        "rows": whole[2:5],
        "transposed": whole.T,
        "strided": whole[1::2, 3::3],
        "expanded": whole[4].expand(3, 10),
        "parameter": torch.nn.Parameter(whole * 2),
        "marked": marked,
        "marked_parameter": parameter,
    }
    others = {"position_ids": torch.arange(5), "mask": whole > 0, "scalar": whole[1, 1], "step": 3}
    save(others | state)
    tensors = open_tensors(tmp_path)
    assert tensors.pop("scalar")[...] == whole[1, 1].float().item()
    assert tensors.keys() == state.keys()
    for name, tensor in tensors.items():
        expected = state[name].detach().float().numpy()
        for index in (..., np.s_[1:], np.s_[::2, 1:3]):
            np.testing.assert_array_equal(tensor[index], expected[index], strict=True)
            np.testing.assert_array_equal(
                tensor.transpose().scaled(2)[index], 2 * expected.T[index]
            )


@pytest.mark.parametrize("shards", [1, 3])
def test_a_pickled_model_is_the_same_as_its_safetensors(save, tmp_path, shards):
    import torch

    model = transformers_model()
    expected = open_checkpoint(save_model(model, tmp_path))
    params = read_params(expected)
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()
    state["encoder.position_ids"] = torch.arange(4)
    if shards == 1:
        save(state)
    else:
        files = {name: f"pytorch_model-{n % shards}.bin" for n, name in enumerate(state)}
        for file in set(files.values()):
            save({name: state[name] for name in state if files[name] == file}, file)
        (tmp_path / f"{FILE}.index.json").write_text(json.dumps({"weight_map": files}))
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config == expected.config
    assert_trees_equal(read_params(checkpoint), params)


def test_safetensors_win_over_a_pickle(tmp_path):
    save_model(transformers_model(), tmp_path, max_shard_size="10KB")
    (tmp_path / FILE).write_text("not weights")
    assert open_checkpoint(tmp_path).config.emb_dim == 16


@pytest.mark.parametrize(
    ("old", "new"),
    [("", "_orig_mod."), ("", "module._orig_mod."), (".layer.", "._orig_mod.layer.")],
)
def test_the_names_of_compiled_and_parallel_models_load(tmp_path, old, new):
    expected = read_params(open_checkpoint(save_model(transformers_model(), tmp_path)))
    tensors = read_tensors(tmp_path)
    renamed = {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}
    edit_tensors(tmp_path, dict.fromkeys(tensors) | renamed)
    assert_trees_equal(read_params(open_checkpoint(tmp_path)), expected)


def test_only_the_tensor_that_is_asked_for_is_read(save, tmp_path):
    import torch

    save(dict(zip("abcd", torch.ones(4, 500, 1000), strict=True)))
    tracemalloc.start()
    array = open_tensors(tmp_path)["c"][...]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array.nbytes <= peak < 1.2 * array.nbytes


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_any_other_name_in_a_pickle_is_refused_and_not_called(save, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"weight": MakesFolder()}, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"asks for '\w+\.mkdir'"):
        open_tensors(tmp_path)
    assert not (tmp_path / "made").exists()


def test_what_is_not_a_state_dict_of_floats_is_explained(save, tmp_path):
    import torch

    for state, message in [
        ({"model": {"weight": torch.ones(2)}}, "not a state dict"),
        (torch.ones(2), "not a state dict"),
        (torch.nn.Linear(2, 2), "asks for 'torch.nn.modules.linear.Linear'"),
        ({"q.weight": torch.ones(2, dtype=torch.int8)}, "q.weight .* stored as int8"),
    ]:
        save(state)
        with pytest.raises(CheckpointError, match=message):
            open_tensors(tmp_path)


def test_a_cut_off_or_damaged_file_is_named(save, tmp_path):
    import torch

    path = save({"a": torch.ones(3, 4), "b": torch.ones(2)})
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=f"{FILE} is damaged .*cut off"):
            open_tensors(tmp_path)
    path.write_bytes(whole.replace(b"K\x03K\x04", b"K\x04K\x04"))  # The shape of "a".
    with pytest.raises(CheckpointError, match="a reaches past its storage"):
        open_tensors(tmp_path)
    path.write_bytes(b"\x80\x02}r\xff\xff\xff\x00.")
    with pytest.raises(CheckpointError, match="pickle is malformed"):
        open_tensors(tmp_path)


@pytest.mark.parametrize(
    ("compression", "order", "message"),
    [(zipfile.ZIP_DEFLATED, "little", "compressed"), (zipfile.ZIP_STORED, "big", "big-endian")],
)
def test_an_archive_whose_bytes_are_not_the_numbers_is_refused(
    tmp_path, compression, order, message
):
    with zipfile.ZipFile(tmp_path / FILE, "w", compression) as archive:
        archive.writestr("archive/byteorder", order)
    with pytest.raises(CheckpointError, match=message):
        open_tensors(tmp_path)


@pytest.mark.parametrize("dtype", ["int64", "int8"])
@pytest.mark.parametrize("file", [FILE, "model.safetensors"])
def test_a_bias_of_whole_numbers_keeps_its_values(tmp_path, dtype, file):
    import safetensors.torch
    import torch

    shutil.copytree(saved("bart").folder, tmp_path, dirs_exist_ok=True)
    state = {name: each.clone() for name, each in saved("bart").peer.state_dict().items()}
    bias = torch.arange(state["final_logits_bias"].numel())[None] % 7 - 3
    params = []
    for each in (bias.float(), bias.to(getattr(torch, dtype))):
        (tmp_path / "model.safetensors").unlink(missing_ok=True)
        write = torch.save if file == FILE else safetensors.torch.save_file
        write(state | {"final_logits_bias": each}, tmp_path / file)
        params.append(read_params(open_checkpoint(tmp_path)))
    assert_trees_equal(*params)
