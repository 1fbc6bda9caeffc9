"""The CUDA kernels through the whole engine, in the emulator."""

import gc
import json
import os
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

from engine import Engine, Sampling, Speculation
from engine.stage.packer import Packer
from engine.window import LaneSettings
from models.errors import ModelError
from models.kernels.select import KernelSelector
from tests import judges, tiny, writers
from tests.helpers import ROOT, Stages, chain, finish, oracle_chain, random_tokens
from tests.scoring_judges import SpecForgeDSpark, ZLabDFlash2

TOKENS = random_tokens(20)
CHUNKS = (17, 1, 2)
EMULATED = {"device": "cuda-emulator", "dtype": "bfloat16"}


def q4_k_m(name):
    return "Q6_K" if name == "output" or name.startswith(("blk.1.attn_v", "blk.1.ffn_down")) else "Q4_K"


def write(source, folder, family, form):
    """The checkpoint, and one of its values."""
    if form == "FP8":
        return writers.write_fp8(source, folder, by_channel=False)
    if form == "Q4_K_M":
        return writers.write_gguf(source, folder, family, q4_k_m)
    tensors = {name: x.bfloat16() for name, x in writers.tensors_in(source).items()}
    return writers.rewritten(source, folder / "bf16", tensors, dtype="bfloat16"), source


def assert_close_to_transformers(values, ids, logprobs):
    """Except in a row whose experts nearly tie, since rounding to bfloat16 may then choose another."""
    model = writers.oracle_of(values)
    margins = [np.ones(len(TOKENS))]

    def note_margins(block, arguments):
        bias = getattr(block, "e_score_correction_bias", None)
        bias = block.gate.e_score_correction_bias if bias is None else bias
        scores = np.sort(((arguments[0][0] @ block.gate.weight.T).sigmoid() + bias).numpy())
        margins.append(scores[:, -2] - scores[:, -3])

    for layer in model.model.layers:
        if hasattr(layer.mlp, "gate"):
            layer.mlp.register_forward_pre_hook(note_margins)
    errors = np.abs(logprobs - np.take_along_axis(tiny.logprobs_of(model, TOKENS), ids, axis=1)).max(axis=1)
    is_clear = np.min(margins, axis=0) > 0.004
    assert is_clear.mean() > 0.7
    assert errors[is_clear].max() < 0.1
    assert np.median(errors) < 0.05


@pytest.fixture(autouse=True)
def briefly_timed_drafter(monkeypatch):
    """An emulated step takes seconds, and no test here depends on a time."""
    monkeypatch.setattr("engine.stage.head_timing.REPEATS", 1)


@pytest.mark.parametrize("form", ["BF16", "FP8", "Q4_K_M"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_matches_transformers_and_has_the_same_bits_when_split(aligned, cache_dir, tmp_path, family, form):
    path, values = write(aligned(family), tmp_path, family, form)
    whole = Stages(path, cache_dir, mtp=family == "glm", buckets=(24,), **EMULATED)
    assert whole.stages[0].kernels.name == "cuda"
    results = whole.top(TOKENS, [len(TOKENS)])
    assert_close_to_transformers(values, *results)
    split = Stages(path, cache_dir, [1], buckets=(1, 24), **EMULATED)
    np.testing.assert_array_equal(split.top(TOKENS, CHUNKS), results)


@pytest.mark.parametrize("family", ["glm", "flash"])
def test_mtp_drafts_match_transformers(aligned, cache_dir, family):
    stages = Stages(aligned(family), cache_dir, mtp=True, buckets=(24,), **EMULATED)
    (answer,) = stages.run(chain(TOKENS, 0, range(4), settings=LaneSettings(), sampled=1, draft_depth=3))
    logits = oracle_chain(writers.oracle_of(aligned(family)), [*TOKENS, *answer.tokens], answer.drafts)
    probabilities = logits.softmax(-1)
    np.testing.assert_allclose(answer.draft_confidences, probabilities[range(3), answer.drafts], rtol=0.1)
    np.testing.assert_allclose(answer.draft_confidences, probabilities.max(-1).values, rtol=0.1)


@pytest.mark.parametrize(("family", "form"), [("glm", "Q4_K_M"), ("flash", "BF16"), ("minimax", "FP8")])
def test_experts_in_ram_match_transformers_on_the_cpu_and_have_the_cards_bits_when_streamed(
    aligned, cache_dir, tmp_path, family, form
):
    path, values = write(aligned(family), tmp_path, family, form)
    common = {"kv_dtype": "int8" if family == "glm" else "auto", "rows": 24, "decode_rows": 20, **EMULATED}
    stages = Stages(path, cache_dir, buckets=(1, 20, 24), cpu_experts=2, streamed_prompt=8, **common)
    on_cpu = stages.top(TOKENS, CHUNKS)
    assert_close_to_transformers(values, *on_cpu)
    streamed = stages.top(TOKENS, CHUNKS, streamed=len(TOKENS))
    assert_close_to_transformers(values, *streamed)
    assert not np.array_equal(streamed[1], on_cpu[1])
    np.testing.assert_array_equal(streamed, Stages(path, cache_dir, buckets=(24,), **common).top(TOKENS, [20]))
    # Each row goes its own way, whatever shares its window.
    np.testing.assert_array_equal(stages.top(TOKENS, [20], streamed=7), stages.top(TOKENS, [7, 12, 1], streamed=7))

    layers = stages.stages[0].model.trunk.layers
    offload = weakref.ref(layers.kinds[0 if family == "minimax" else 1].mlp.experts.offload)
    del layers
    del stages
    gc.collect()
    assert offload() is None, "the RAM is free for the next plan"


@pytest.mark.parametrize(("family", "form"), [("minimax", "Q4_K_M"), ("flash", "BF16")])
def test_a_stage_over_two_devices_matches_transformers(aligned, cache_dir, tmp_path, family, form):
    """Each device has half of MiniMax's experts, and half the width of each of Flash's."""
    path, values = write(aligned(family), tmp_path, family, form)
    script = (
        "import json, sys; from tests.helpers import Stages;"
        f"stages = Stages(*sys.argv[1:], buckets=(24,), devices=2, **{EMULATED});"
        f"print(json.dumps([each.tolist() for each in stages.top({TOKENS}, {CHUNKS})]))"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script, path, cache_dir], env=environment, cwd=ROOT)
    assert_close_to_transformers(values, *map(np.array, json.loads(printed)))


@pytest.mark.parametrize(
    ("family", "stages", "in_ram"), [("glm", 2, 0), ("glm", 1, 1), ("flash", 1, 1), ("minimax", 1, 1), ("llama", 1, 0)]
)
def test_speculative_equals_plain(tmp_path, cache_dir, monkeypatch, family, stages, in_ram):
    """With experts in RAM, a short prompt goes to the CPU and a long one is streamed."""
    monkeypatch.setattr("engine.planner.streaming.pays", lambda loads, rows, routing: rows >= 16)
    monkeypatch.setattr("engine.stage.input_batch.BUCKETS", (1, 24))
    monkeypatch.setattr("engine.stage.input_batch.ACCELERATOR_DECODE_BUCKETS", (64,))
    monkeypatch.setattr("engine.stage.input_batch.PREFILL_BUCKETS", (260,))
    monkeypatch.setattr("engine.stage.input_batch.STREAMING_BUCKET", 260)
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    small |= {"moe_intermediate_size": 32} if family in ("glm", "flash") else {}
    latent = {"q_lora_rank": 16, "qk_nope_head_dim": 12, "v_head_dim": 12} if family == "flash" else {}
    model = tiny.oracle(family, **small | latent)
    folder = tiny.save(model, tmp_path)
    has_head = family in ("glm", "flash")
    if has_head:
        tiny.add_tensors(folder, tiny.mtp_tensors(tiny.mtp_oracle(model)))
    letters = dict.fromkeys(range(64, 124), 50.0)  # Other bytes might not survive as text.
    sampling = Sampling(max_tokens=12, temperature=0.8, top_p=0.9, seed=3, presence_penalty=0.5, logit_bias=letters)
    speculation = (Speculation.mtp_ngram if has_head else Speculation.ngram)(fixed_window=True)
    own = {"local_stages": stages, "cpu_experts": in_ram, "max_context": 40, "max_batch": 1}
    with Engine(folder, cache_dir=cache_dir, **own, **EMULATED) as llm:
        for prompt in (TOKENS, TOKENS[:9])[: 1 + in_ram]:
            with mock.patch.object(Packer, "pack", autospec=True, side_effect=Packer.pack) as pack:
                plain, _ = finish(llm.complete(prompt, sampling, Speculation.off(), cache_salt="plain"))
            streamed = sum(segment.streamed for call in pack.call_args_list for segment in call.args[1].segments)
            assert streamed == (16 if in_ram and len(prompt) >= 16 else 0)
            # The first guesses are right, and then one is wrong.
            prediction = llm.decode([*plain[:7], plain[7] ^ 1, *plain[8:]])
            guessed, timings = finish(llm.complete(prompt, sampling, speculation, prediction=prediction))
            assert guessed == plain
            assert 0 < timings.draft_n_accepted < timings.draft_n


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "float32"}, "compute in bfloat16, and this stage in float32; give --dtype bfloat16"),
        ({}, "need sizes that are multiples of 4, and this model has one of 54"),
    ],
)
def test_the_emulator_refuses_what_the_kernels_cannot_run(checkpoint, cache_dir, changes, message):
    with pytest.raises(ModelError, match=f"--device cuda-emulator: the CUDA kernels {message}"):
        Stages(checkpoint("llama")[1], cache_dir, **EMULATED | changes)


def test_a_stage_says_that_it_is_building_kernels_before_it_does(aligned, cache_dir, monkeypatch):
    def select(*_):
        raise ModelError(f"after {said}")

    said = []
    monkeypatch.setattr("tests.helpers.quiet", lambda activity, done, total: said.append(activity))
    monkeypatch.setattr(KernelSelector, "select", select)
    with pytest.raises(ModelError, match="building and checking kernels"):
        Stages(aligned("llama"), cache_dir, **EMULATED)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (judges.SpecForge, {}),
        (judges.ZLab, judges.SLIDING),
        (ZLabDFlash2, {"selector_top_k": 300}),
        (SpecForgeDSpark, {}),
    ],
)
def test_a_published_heads_tree_matches_its_own_package(aligned, cache_dir, tmp_path, kind, options):
    judge = kind.write(writers.oracle_of(aligned("llama")), tmp_path, **options | {"head_dim": 32})
    stages = Stages(aligned("llama"), cache_dir, draft_head=tmp_path, buckets=(24,), **EMULATED)
    prompt = random_tokens(23)
    (answer,) = stages.run(chain(prompt, 0, [3, 1], sampled=1, draft_depth=3, draft_width=2))
    assert stages.stages[0].kernels.name.startswith("cuda")
    judges.assert_tree_matches(judge, [*prompt, *answer.tokens], answer, tolerance=0.08)
