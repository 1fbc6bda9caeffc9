"""Ours equals transformers, and is the same however it is cut."""

import numpy as np
import pytest
import torch
import transformers

from tests import tiny
from tests.helpers import SMOL, Stages, assert_matches, random_tokens

CHUNKS = (64, 1, 7, 20, 58)


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "reference"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_match_transformers(checkpoint, cache_dir, family, tuned):
    model, folder = checkpoint(family)
    tokens = random_tokens(sum(CHUNKS))
    assert_matches(
        model,
        tokens,
        *Stages(folder, cache_dir, tuned=tuned, buckets=(1, 64) if family == "llama" else (64,)).top(tokens, CHUNKS),
        2e-4,
    )


def test_the_oracles_rotate_only_part_of_each_head(checkpoint):
    for family in "glm", "minimax":
        assert len(checkpoint(family)[0].model.rotary_emb.inv_freq) == 4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm", {"use_qk_norm": False, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("smollm3", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "num_key_value_heads": 6}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "rope_theta": 500.0,
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64,
                }
            },
        ),
    ],
)
def test_variants_match_transformers(tmp_path, cache_dir, family, changes):
    model, tokens = tiny.oracle(family, **changes | {"hidden_size": 48}), random_tokens(64)
    assert_matches(model, tokens, *Stages(tiny.save(model, tmp_path), cache_dir).top(tokens, [64]), 2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("bfloat16", 0.25)])
def test_smollm2_matches_transformers(cache_dir, dtype, tolerance):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = "The tide turns twice a day.\n\ndef add(a, b):\n    return a + b\n" * 3
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)[:60]
    assert_matches(model, tokens, *Stages(SMOL, cache_dir, [13], dtype).top(tokens, [40, 1, 19]), tolerance)


@pytest.mark.parametrize(("family", "dtype"), [*zip(tiny.FAMILIES, ["float32", "bfloat16"] * 2, strict=True)])
def test_no_cut_and_no_window_size_changes_a_bit(checkpoint, cache_dir, family, dtype):
    folder, tokens = checkpoint(family)[1], random_tokens(sum(CHUNKS))
    whole = Stages(folder, cache_dir, dtype=dtype, buckets=(1,)).top(tokens, [1] * len(tokens))
    np.testing.assert_array_equal(Stages(folder, cache_dir, [1, 3], dtype, buckets=(8, 64)).top(tokens, CHUNKS), whole)
