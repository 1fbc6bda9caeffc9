"""The Qwens equal transformers, split over stages, from safetensors and from GGUF."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import transformers

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Folder
from models.checkpoint.gguf import names
from models.checkpoint.gguf.header import read_header
from models.checkpoint.gguf.vocabulary import tokenizer_of
from models.errors import ModelError
from models.families import parse_config
from tests import family_gguf, tiny, writers
from tests.helpers import Stages, assert_matches, assert_same_model, random_tokens

TOKENS = random_tokens(100)
CHUNKS = (64, 1, 35)
QWENS = "qwen2", "qwen3", "qwen3-moe"


@pytest.mark.parametrize("family", QWENS)
def test_it_matches_transformers_over_stages(checkpoint, cache_dir, family, caplog):
    model, folder = checkpoint(family)
    assert_matches(model, TOKENS, *Stages(folder, cache_dir, [1]).top(TOKENS, CHUNKS), 2e-4)
    assert "unknown" not in caplog.text


@pytest.mark.parametrize(("family", "fused"), [*((family, False) for family in QWENS), ("qwen3-moe", True)])
def test_a_gguf_has_the_same_maths_and_tensors(checkpoint, cache_dir, tmp_path, family, fused, caplog):
    model, folder = checkpoint(family)
    path = family_gguf.write(model, folder, tmp_path / "tiny.gguf", fused)
    ours, original = (Checkpoint(str(place), cache_dir) for place in (path, folder))
    assert_same_model(ours, original)
    assert "unknown" not in caplog.text


def test_dense_layers_among_stacked_experts_whose_scores_are_not_normalised(cache_dir, tmp_path):
    changes = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False}
    model = tiny.oracle("qwen3-moe", **changes, attention_bias=True)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in writers.tensors_in(tmp_path)
    assert_matches(model, TOKENS, *Stages(tmp_path, cache_dir).top(TOKENS, CHUNKS), 2e-4)


@pytest.fixture
def fields(checkpoint):
    return json.loads((checkpoint("qwen3")[1] / "config.json").read_text())


def test_yarn_as_the_model_cards_spell_it_lengthens_the_context(fields):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    older = fields | {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": scaling}
    config = parse_config(older, "config.json")
    assert config.max_position_embeddings == 1024
    theirs = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(transformers.Qwen3Config(**older))
    np.testing.assert_allclose(config.rope_parameters.frequencies(config.head_dim), theirs.inv_freq, rtol=1e-6)
    assert config.rope_parameters.score_factor == pytest.approx(theirs.attention_scaling**2)


def test_an_attn_factor_multiplies_yarns_scale_in_a_config_and_in_a_gguf(fields):
    """DeepSeek-R1-0528-Qwen3-8B's is there to cancel it."""
    cancelling = 0.8782488562869419
    in_config = {"rope_type": "yarn", "factor": 4.0, "attn_factor": cancelling}
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.yarn_attn_factor": cancelling}
    absolute = names.rope_scaling(keys | {"rope.scaling.yarn_attn_factor": 1.5})
    for scaling, expected in (in_config, 1), (names.rope_scaling(keys), 1), (absolute, 2.25):
        config = parse_config(fields | {"rope_parameters": scaling}, "config.json")
        assert config.rope_parameters.score_factor == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64}, "sliding_window is 64"),
        ("qwen3", {"rope_parameters": tiny.YARN | {"mscale": 0.7}}, "mscale"),
        ("qwen3", {"rope_parameters": tiny.YARN | {"factor": "4x"}}, "factor"),
        ("qwen3-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok exceeds the 6 experts"),
        ("qwen3-moe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("minimax", {"rope_parameters": tiny.YARN | {"partial_rotary_factor": 0.5}}, "only over the whole head"),
        ("flash", {"rope_parameters": tiny.YARN}, "YaRN is not supported with latent attention"),
    ],
)
def test_what_would_change_the_maths_is_refused(family, changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config(json.loads(tiny.config_of(family).to_json_string()) | changes, "config.json")


@pytest.mark.parametrize(("splitter", "theirs"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwens_tokenizer_is_rebuilt_from_gguf_metadata(tmp_path, splitter, theirs):
    """The merges are learnt from unsplit text, so that a wrong rule for splitting gives other tokens."""
    text = "IT'S 2012:  12345 nai\u0308ve हिन्दी!\u0301 鬱🦩\r\n\t x.y(z)\n\n  it'll end "
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=learner.pre_tokenizer.alphabet(), show_progress=False)
    learner.train_from_iterator([text[start : start + 3] for start in range(len(text))], trainer)
    words = json.loads(learner.to_str())
    vocabulary = words["model"]["vocab"]
    merges = [tuple(merge) for merge in words["model"]["merges"]]
    writer = gguf.GGUFWriter(tmp_path / "words.gguf", "qwen2")
    writers.add_tokenizer(writer, words, len(vocabulary), splitter)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.close:
        write()
    rebuilt = tokenizers.Tokenizer.from_str(tokenizer_of(read_header(Folder(tmp_path), "words.gguf").metadata))
    assert rebuilt.encode(text).ids == getattr(transformers, theirs)(vocab=vocabulary, merges=merges).encode(text)
