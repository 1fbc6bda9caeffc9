"""AWQ, GPTQ and compressed-tensors checkpoints give what transformers gives on their exact values."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Folder
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init, tensors_of
from models.checkpoint.opening import open_safetensors
from models.checkpoint.packing import write_package
from models.checkpoint.quantization_config import parse_quantisation
from models.checkpoint.weights import bytes_of
from models.errors import ModelError
from models.sharding import Shard
from models.trunk import Trunk
from tests import int4_writers, writers
from tests.helpers import Stages, assert_matches, load_layers, quiet, random_tokens
from tests.int4_writers import Recipe
from tests.models.test_hub import assert_loads_once, hub, own_bytes  # noqa: F401

TOKENS = random_tokens(50)
CHUNKS = (47, 1, 2)
COMPRESSED = "compressed-tensors"


def one_matrix(folder, recipe, inputs=256, change=dict, config=None):
    torch.manual_seed(0)
    matrix = int4_writers.rounded(torch.randn(40, inputs), recipe)
    tensors = {f"m.{name}": x.contiguous() for name, x in change(int4_writers.packed(matrix, recipe)).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    fields = {"quantization_config": recipe.config() | (config or {})}
    return open_safetensors(Folder(folder), fields, "config.json"), matrix


@pytest.mark.parametrize(
    ("recipe", "inputs", "held"),
    [
        (Recipe("awq"), 256, "INT4"),
        (Recipe("awq", 32), 256, "INT4"),
        (Recipe("gptq", 64), 256, "INT4"),
        (Recipe("gptq", -1, symmetric=True), 256, "INT4"),
        (Recipe("gptq_v2", 64, torch.bfloat16), 256, "INT4_BF16"),
        (Recipe("gptq", 128, act_order=True), 320, "INT4"),  # Its last group is short.
        (Recipe("gptq"), 200, "F32"),
        (Recipe(COMPRESSED, 32, torch.bfloat16, symmetric=True), 256, "INT4_BF16"),
        (Recipe(COMPRESSED, 64, act_order=True), 256, "INT4"),
        (Recipe(COMPRESSED, -1, torch.float32), 256, "F32"),
    ],
)
def test_any_part_of_a_matrix_has_its_exact_values(tmp_path, recipe, inputs, held):
    store, matrix = one_matrix(tmp_path, recipe, inputs)
    expected = matrix.values().numpy()
    assert store.has("m.input_order") == recipe.act_order
    if recipe.act_order:
        expected = expected[:, store.values("m.input_order").astype(int)]
    np.testing.assert_array_equal(store.values("m.weight"), expected)
    np.testing.assert_array_equal(store.read("m.weight", range(3, 21), range(96, 192)).values(), expected[3:21, 96:192])
    form = store.format("m.weight", (40, inputs))
    assert form.name == held
    assert held == "F32" or form.bytes_of((40, inputs)) <= 1.15 * store.stored_bytes(["m.weight"])


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3-moe", Recipe("awq")),
        ("qwen2", Recipe("gptq", 64, act_order=True)),
        ("flash", Recipe(COMPRESSED, 32, torch.bfloat16, symmetric=True)),
    ],
)
def test_it_matches_transformers_over_stages_and_packs_as_it_is(aligned, cache_dir, tmp_path, family, recipe):
    path, values = int4_writers.write(aligned(family), tmp_path, recipe)
    assert_matches(writers.oracle_of(values), TOKENS, *Stages(path, cache_dir, [1]).top(TOKENS, CHUNKS), 1e-3)

    source = Checkpoint(str(path), cache_dir)
    assert source.config.dtype == "bfloat16"
    write_package(source, tmp_path / "package", "none", quiet)
    package = Checkpoint(str(tmp_path / "package"), cache_dir)
    assert package.layer_digest(1) == source.layer_digest(1)

    def build(weights):
        return Trunk(weights, source.config, range(1, 2))

    names = tensors_of(build, source.tensors)
    assert tensors_of(build, package.tensors) == names
    for name in names:
        assert package.tensors.describe(name)[:2] == source.tensors.describe(name)[:2]
        np.testing.assert_array_equal(package.tensors.values(name), source.tensors.values(name))
    if family != "flash":  # Its small key matrices are transposed, and so held as floats.
        assert bytes_of(load_layers(path, range(1, 2), cache_dir)) <= 1.15 * source.tensors.stored_bytes(names)


def test_act_order_matches_transformers_on_the_cuda_kernels(aligned, cache_dir, tmp_path):
    path, values = int4_writers.write(aligned("qwen2"), tmp_path, Recipe("gptq", act_order=True))
    stages = Stages(path, cache_dir, buckets=(8,), device="cuda-emulator", dtype="bfloat16")
    assert stages.stages[0].kernels.name == "cuda"
    assert_matches(writers.oracle_of(values), TOKENS[:6], *stages.top(TOKENS[:6], (5, 1)), 0.15)


def test_a_stage_downloads_only_its_own_tensors(hub, aligned, tmp_path):  # noqa: F811
    hub.folder = folder = int4_writers.write(aligned("qwen2"), tmp_path, Recipe("gptq", act_order=True))[0]
    sent = assert_loads_once(hub, "example/tiny", folder, tmp_path)
    header = 8 + int.from_bytes((folder / "model.safetensors").read_bytes()[:8], "little")
    assert sum(size for name, size in sent if name.endswith("safetensors")) == own_bytes(folder, tmp_path) + header


@pytest.mark.parametrize(
    ("family", "devices", "message"),
    [("qwen3-moe", 1, r"experts\.0\.gate_proj\.weight has act-order"), ("qwen2", 2, "give --tensor-parallel 1")],
)
def test_act_order_is_refused_where_inputs_cannot_be_reordered(aligned, tmp_path, family, devices, message):
    path, _ = int4_writers.write(aligned(family), tmp_path, Recipe("gptq", act_order=True))
    model = Checkpoint(str(path), tmp_path)
    config = LoadConfig(shard=Shard(0, devices))
    with pytest.raises(ModelError, match=message):
        abstract_init(lambda weights: Trunk(weights, model.config, range(1)), model.tensors, config)


def compressed_with(**weights):
    config = Recipe(COMPRESSED).config()
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Recipe("awq").config() | {"bits": 8}, "AWQ in 8 bits is not supported"),
        (Recipe("awq").config() | {"version": "gemv"}, "AWQ in the gemv layout"),
        (Recipe("gptq").config() | {"bits": 3}, "GPTQ in 3 bits"),
        (Recipe("gptq").config() | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "GPTQ in 8 bits"),
        (Recipe("gptq").config() | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (Recipe("gptq").config() | {"rotation": "hadamard"}, "GPTQ with a hadamard rotation"),
        (compressed_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (Recipe("gptq", 16).config(), "GPTQ in groups of 16"),
        (Recipe("gptq").config() | {"group_size": "many"}, "malformed"),
        (compressed_with(num_bits=8), "compressed-tensors with int8"),
        (compressed_with(type="float"), "four-bit floats in groups of 128"),
        (compressed_with() | {"format": "marlin-24"}, "in the marlin-24 layout"),
    ],
)
def test_other_quantisations_are_refused_by_name(config, message):
    with pytest.raises(ModelError, match=message):
        parse_quantisation({"quantization_config": json.loads(json.dumps(config))}, "config.json")


def test_what_llm_compressor_writes_beside_the_weights_scheme_changes_nothing():
    expected = parse_quantisation({"quantization_config": compressed_with()}, "config.json")
    config = compressed_with() | {"sparsity_config": {"format": "dense", "sparsity_structure": "unstructured"}}
    config["config_groups"]["group_1"] = {"weights": None, "input_activations": {"num_bits": 8}}
    for key in "quantization_config", "compression_config":
        assert parse_quantisation({key: config}, "config.json") == expected


def test_a_quantised_matrix_that_no_config_explains_is_named_as_that(tmp_path):
    one_matrix(tmp_path, Recipe("gptq"))
    with pytest.raises(ModelError, match="no quantization_config"):
        open_safetensors(Folder(tmp_path), {}, "config.json").describe("m.weight")


def without(suffix):
    return lambda tensors: {name: x for name, x in tensors.items() if name != suffix}


@pytest.mark.parametrize(
    ("recipe", "change", "config", "message"),
    [
        (Recipe("awq"), without("qzeros"), {}, "has no tensor m.qzeros"),
        (Recipe(COMPRESSED), without("weight_zero_point"), {}, "has no tensor m.weight_zero_point"),
        (Recipe("awq"), dict, {"quant_method": "gptq"}, r"m is not a four-bit gptq matrix.* I32 \[256, 5\]"),
        (Recipe("gptq", 16), dict, {"group_size": 128}, "groups of a multiple of 32"),
        (Recipe("gptq", act_order=True), dict, {"desc_act": False}, "g_idx is out of order"),
        (Recipe("gptq", act_order=True), lambda x: x | {"g_idx": x["g_idx"] * 0}, {}, "does not put 128 of the 256"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(tmp_path, recipe, change, config, message):
    store, _ = one_matrix(tmp_path, recipe, change=change, config=config)
    with pytest.raises(ModelError, match=message):
        store.values("m.weight")
