"""NVFP4 and MXFP8 checkpoints give their exact values, and what transformers gives on those."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import compare, report_weights
from models.checkpoint.files import Folder
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import load, tensors_of
from models.checkpoint.opening import open_safetensors
from models.checkpoint.packing import write_package
from models.checkpoint.weights import bytes_of
from models.errors import ModelError
from models.quant.matrix import matrices_in
from models.sharding import Shard
from models.trunk import Trunk
from tests import small_float_writers, writers
from tests.helpers import Stages, assert_matches, load_layers, quiet, random_tokens
from tests.models.test_hub import assert_loads_once, hub, own_bytes  # noqa: F401
from tests.small_float_writers import MINIMAX, fp8, mxfp8, nvfp4

TOKENS = random_tokens(50)
compressed_nvfp4 = functools.partial(nvfp4, compressed=True)


def one_matrix(folder, rounded, inputs=256, change=dict, config=MINIMAX):
    """Its groups differ so much in size that some scales are subnormal."""
    torch.manual_seed(0)
    sizes = 2.0 ** torch.randint(-20, 0, (128, inputs // 16)).repeat_interleave(16, 1)
    own, values = rounded(torch.randn(128, inputs) * sizes)
    safetensors.torch.save_file({f"m.{name}": x for name, x in change(own).items()}, folder / "model.safetensors")
    return open_safetensors(Folder(folder), {"quantization_config": config}, "config.json"), values.numpy()


@pytest.mark.parametrize(
    ("rounded", "inputs", "held"),
    [
        (nvfp4, 1024, "NVFP4"),
        (compressed_nvfp4, 1024, "NVFP4"),
        (nvfp4, 208, "F32"),
        (mxfp8, 256, "MXFP8"),
        (functools.partial(mxfp8, suffix="weight_scale", dtype=torch.float8_e8m0fnu), 256, "MXFP8"),
        (fp8, 1024, "FP8"),
        (functools.partial(fp8, block=128), 256, "FP8"),
    ],
)
def test_any_part_of_a_matrix_has_its_values(tmp_path, rounded, inputs, held):
    store, expected = one_matrix(tmp_path, rounded, inputs)
    tolerance = 3e-7 if rounded is compressed_nvfp4 else 0  # We multiply by the reciprocal of its scale.
    np.testing.assert_allclose(store.values("m.weight"), expected, rtol=tolerance)
    part = store.read("m.weight", range(3, 21), range(96, 192))
    np.testing.assert_allclose(part.values(), expected[3:21, 96:192], rtol=tolerance)
    form = store.format("m.weight", (128, inputs))
    assert (form.name, part.format) == (held, form.cut(96))
    assert held == "F32" or form.bytes_of((128, inputs)) <= 1.04 * store.stored_bytes(["m.weight"])


@pytest.mark.parametrize(
    ("rounded", "changes", "message"),
    [
        (nvfp4, {"weight_scale_2": None}, "m.weight is U8.* NVFP4 that .* has its weight_scale_2"),
        (compressed_nvfp4, {"weight_global_scale": None}, "has no tensor m.weight_global_scale"),
        (compressed_nvfp4, {"weight_global_scale": torch.zeros(1)}, "the scale of m.weight is not finite"),
        (nvfp4, {"weight_scale_2": torch.ones(2)}, r"m.weight is not an NVFP4 matrix.* F32 \[2\]"),
        (nvfp4, {"weight_scale": torch.ones(128, 8, dtype=torch.uint8)}, r"not an NVFP4 matrix.* U8 \[128, 8\]"),
        (nvfp4, {"weight_scale": torch.full((128, 16), torch.nan).to(torch.float8_e4m3fn)}, "m.weight is NaN"),
        (mxfp8, {"weight_scale_inv": torch.full((128, 8), 255, dtype=torch.uint8)}, "a scale of m.weight is NaN"),
        (mxfp8, {"weight_scale_inv": torch.ones(128, 4, dtype=torch.uint8)}, r"shape \[128, 4\] do not fit"),
    ],
)
def test_faulty_tensors_are_named(tmp_path, rounded, changes, message):
    store, _ = one_matrix(
        tmp_path, rounded, change=lambda own: {k: x for k, x in (own | changes).items() if x is not None}
    )
    with pytest.raises(ModelError, match=message):
        store.values("m.weight")


@pytest.fixture(scope="module")
def mixed(aligned, tmp_path_factory):
    """As MiniMax-M3.1 is: NVFP4 in the experts, each matrix with a scale of its own, and MXFP8 elsewhere."""
    return small_float_writers.write(
        aligned("minimax"),
        tmp_path_factory.mktemp("mixed"),
        lambda name: compressed_nvfp4 if ".experts." in name else mxfp8,
        quantization_config=MINIMAX,
    )


def test_a_mix_matches_transformers_in_its_own_size(mixed, cache_dir):
    path, values = mixed
    assert_matches(writers.oracle_of(values), TOKENS, *Stages(path, cache_dir).top(TOKENS, (47, 1, 2)), 1e-3)
    model = Checkpoint(str(path), cache_dir)
    names = tensors_of(lambda weights: Trunk(weights, model.config, range(1, 2)), model.tensors)
    assert bytes_of(load_layers(path, range(1, 2), cache_dir)) <= 1.03 * model.tensors.stored_bytes(names)


def test_a_package_keeps_the_weights_and_another_host_finds_a_changed_scale(mixed, cache_dir, tmp_path):
    source = Checkpoint(str(mixed[0]), cache_dir)
    write_package(source, tmp_path / "package", "none", quiet)
    layers = range(1, 2)
    ours, theirs = (jax.tree.leaves(load_layers(path, layers, cache_dir)) for path in (tmp_path / "package", mixed[0]))
    np.testing.assert_equal(jax.device_get(ours), jax.device_get(theirs))
    report = report_weights(Checkpoint(str(tmp_path / "package"), cache_dir), layers)
    assert compare(source, report) == (None, {})

    tensors = writers.tensors_in(mixed[0])
    module = "model.layers.1.block_sparse_moe.experts.3.w3"
    tensors[f"{module}.weight_global_scale"] *= 2
    changed = Checkpoint(str(writers.rewritten(mixed[0], tmp_path / "changed", tensors)), cache_dir)
    assert compare(changed, report).difference == f"{module}.weight"


def test_a_device_gets_its_own_columns_and_quantize_rounds_only_the_wider_format(mixed, cache_dir):
    model = Checkpoint(str(mixed[0]), cache_dir)
    places = [(LoadConfig(shard=Shard(1, 2), quantize="int4"), jax.devices()[0])]
    (layer,) = load(lambda weights: Trunk(weights, model.config, range(1, 2)), model.tensors, places, quiet)
    matrices = {(matrix.format.name, matrix.inputs): matrix for matrix in matrices_in(layer)}
    assert matrices.keys() == {("Q4_1", 256), ("Q4_1", 128), ("F32", 256), ("NVFP4", 256), ("NVFP4", 128)}
    down = model.tensors.values("model.layers.1.block_sparse_moe.experts.0.w2.weight")
    np.testing.assert_array_equal(jax.jit(lambda m: m.lookup(np.arange(256)))(matrices["NVFP4", 128]), down[:, 128:])


def test_a_stage_downloads_only_its_own_tensors_where_modelopts_file_declares_them(hub, aligned, tmp_path):  # noqa: F811
    hub.folder = folder = small_float_writers.write(aligned("qwen2"), tmp_path, lambda _: nvfp4)[0]
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    sent = assert_loads_once(hub, "example/tiny", folder, tmp_path)
    header = 8 + int.from_bytes((folder / "model.safetensors").read_bytes()[:8], "little")
    assert sum(size for name, size in sent if name.endswith("safetensors")) == own_bytes(folder, tmp_path) + header
