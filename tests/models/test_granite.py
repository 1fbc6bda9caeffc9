"""Granite equals transformers, though its multipliers are applied in other places."""

import json

import numpy as np
import pytest

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init
from models.checkpoint.packing import write_package
from models.errors import ModelError
from models.families import parse_config
from models.sharding import Shard
from models.trunk import Trunk
from tests import family_gguf, writers
from tests.helpers import Stages, assert_matches, assert_same_model, quiet, random_tokens

TOKENS = random_tokens(70)
CHUNKS = (60, 1, 9)


@pytest.fixture
def fields(checkpoint):
    return json.loads((checkpoint("granite")[1] / "config.json").read_text())


def test_it_matches_transformers_whole_and_as_a_split_package(checkpoint, cache_dir, tmp_path, caplog):
    model, folder = checkpoint("granite")
    whole = Stages(folder, cache_dir).top(TOKENS, CHUNKS)
    assert_matches(model, TOKENS, *whole, 2e-4)
    assert "unknown" not in caplog.text
    write_package(Checkpoint(str(folder), cache_dir), tmp_path, "none", quiet)
    np.testing.assert_array_equal(Stages(tmp_path, cache_dir, [1]).top(TOKENS, CHUNKS), whole)


def test_a_dense_gguf_matches_transformers_on_the_reference_kernels(checkpoint, cache_dir, tmp_path):
    model, folder = checkpoint("granite-3")
    path, _ = writers.write_gguf(folder, tmp_path, "granite-3", lambda _: "F32")
    assert_matches(model, TOKENS, *Stages(path, cache_dir, tuned=False).top(TOKENS, CHUNKS), 2e-4)


def test_the_mixture_matches_transformers_whole_and_as_a_split_package(checkpoint, cache_dir, tmp_path, caplog):
    model, folder = checkpoint("granite-moe")
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in writers.tensors_in(folder)
    whole = Stages(folder, cache_dir).top(TOKENS, CHUNKS)
    assert_matches(model, TOKENS, *whole, 2e-4)
    assert "unknown" not in caplog.text
    write_package(Checkpoint(str(folder), cache_dir), tmp_path, "none", quiet)
    np.testing.assert_array_equal(Stages(tmp_path, cache_dir, [1]).top(TOKENS, CHUNKS), whole)


@pytest.mark.parametrize("form", ["gguf", "fused gguf", "transformers 5"])
def test_every_form_of_the_mixture_has_the_same_maths_and_tensors(checkpoint, cache_dir, tmp_path, form, caplog):
    model, folder = checkpoint("granite-moe")
    path = tmp_path
    if "gguf" in form:
        path = family_gguf.write(model, folder, tmp_path / "tiny.gguf", fused="fused" in form)
    else:
        model.save_pretrained(path, save_original_format=False, max_shard_size="100KB")
    ours, original = (Checkpoint(str(place), cache_dir) for place in (path, folder))
    assert_same_model(ours, original)
    assert "unknown" not in caplog.text


def test_a_device_takes_its_share_of_each_half_of_the_fused_matrix(checkpoint, cache_dir):
    source = Checkpoint(str(checkpoint("granite")[1]), cache_dir)
    config = LoadConfig(shard=Shard(index=1, count=2))
    _, noted = abstract_init(lambda weights: Trunk(weights, source.config, range(1)), source.tensors, config)
    assert [part.rows for part in noted.asked if "input_linear" in part.name] == [range(18, 36), range(54, 72)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["attention", "mamba"] * 2}, "layer_types: .*layer 1 is mamba, and recurrent layers"),
        ({"layer_types": None}, "recurrent layers"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"position_embedding_type": "nope"}, "position_embedding_type"),
    ],
)
def test_other_hybrids_are_refused_by_name(fields, changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config(fields | changes, "config.json")


def test_the_cuda_kernels_match_transformers_in_the_emulator(aligned, cache_dir):
    folder = aligned("granite")
    stages = Stages(folder, cache_dir, [1], buckets=(24,), device="cuda-emulator", dtype="bfloat16")
    assert stages.stages[0].kernels.name == "cuda"
    tokens = TOKENS[:20]
    assert_matches(writers.oracle_of(folder), tokens, *stages.top(tokens, (19, 1)), 0.1)
