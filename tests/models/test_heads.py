"""A mistake in a head only lowers acceptance, so every node of its tree is held against its format's own package."""

import json
import os
import pickle
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy

from engine import Engine, Sampling, Speculation
from engine.cluster.work_frames import WorkCoder
from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.planner.partition import Planner
from engine.stage.hardware.capabilities import Capabilities
from engine.window import LaneSettings, Segment
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.head_formats import parse_head_config
from models.checkpoint.heads import find_head
from models.checkpoint.loader import tensors_of
from models.errors import ModelError
from tests import judges, tiny, writers
from tests.helpers import ROOT, Stages, chain, finish, random_tokens
from tests.in_process import buckets
from tests.judges import SLIDING, SpecForge, SpeculatorsDFlash, SpeculatorsEagle3, ZLab, assert_tree_matches
from tests.scoring_judges import (
    DFLASH2,
    MiniMaxDSpark,
    SpecForgeDSpark,
    SpeculatorsDFlash2,
    SpeculatorsDSpark,
    ZLabDFlash2,
)
from tests.workers import worker_here

TABLE = [9, 3, 7, 1, 5, 2, 8]
TREE = {"draft_depth": 3, "draft_width": 2}
MSCALED_YARN = judges.YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}
# Each head's judge, its options, and how its trunk is cut.
HEADS = {
    "specforge": (SpecForge, {"fc_norm": True}, {"cuts": [1]}),
    "speculators eagle3": (
        SpeculatorsEagle3,
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
        {"cuts": [1, 3]},
    ),
    "speculators eagle3 of two qwen3 layers": (SpeculatorsEagle3, {"layers": {"num_hidden_layers": 2}}, {}),
    "z-lab": (ZLab, SLIDING | {"rope_parameters": judges.YARN}, {"cuts": [2, 3]}),
    "z-lab, not causal": (ZLab, SLIDING | {"is_causal": False, "rope_parameters": MSCALED_YARN}, {"tuned": False}),
    "speculators dflash": (SpeculatorsDFlash, {"layers": SLIDING, "sample_from_anchor": True}, {"cuts": [2]}),
    "z-lab dflash 2": (ZLabDFlash2, SLIDING | {"has_mask": True}, {"cuts": [1, 3]}),
    "speculators dflash 2": (SpeculatorsDFlash2, {"layers": {}}, {"tuned": False}),
    "speculators dspark": (SpeculatorsDSpark, {"layers": {}, "markov_head_type": "rnn"}, {"cuts": [2]}),
    "specforge dspark": (SpecForgeDSpark, {"markov_head_type": "gated"}, {}),
    "minimax dspark": (MiniMaxDSpark, {}, {"cuts": [1, 3]}),
}
TRUNKS = {
    "specforge": "granite",
    "z-lab dflash 2": "glm-5",
    "minimax dspark": "minimax-3",
}  # Granite scales its stream.


@pytest.fixture
def llama(checkpoint):
    return checkpoint("llama")


def continuation(model, text, count):
    text = list(text)
    for _ in range(count):
        text.append(int(tiny.logprobs_of(model, text)[-1].argmax()))
    return text[-count:]


@pytest.mark.parametrize("name", HEADS)
def test_trees_match_the_formats_own_package(checkpoint, cache_dir, tmp_path, monkeypatch, name):
    if name == "specforge dspark":
        monkeypatch.setattr("engine.stage.drafters.block.MOST_LEVEL_NODES", 3)  # Each lane has a pass of its own.
    model, folder = checkpoint(TRUNKS.get(name, "llama"))
    kind, options, placing = HEADS[name]
    judge = kind.write(model, tmp_path, **options)
    stages = Stages(folder, cache_dir, draft_head=tmp_path, buckets=(24,), **placing)
    prompt = random_tokens(40)
    stages.run(chain(prompt[:22], 0, TABLE, sampled=0))
    (answer,) = stages.run(chain(prompt[22:], 22, TABLE, sampled=1, **TREE))
    text = [*prompt, *answer.tokens]
    assert [len(path) for path in judges.paths_of(answer)] == [0, 1, 1, 2, 2]
    assert_tree_matches(judge, text, answer)

    # A wrong guess takes the home slots, and the right one is on a branch.
    first, second, third = continuation(model, text, 3)
    home = TABLE[2] * 16 + 8
    tokens = [text[-1], first ^ 1, 5, first, second]
    tree = Segment(0, tokens, [40, 41, 42, 41, 42], [-1, 0, 1, 0, 3], [home, home + 1, home + 2, 70, 66], 5, **TREE)
    (answer,) = stages.run(tree)
    text += [first, second, third]
    assert_tree_matches(judge, text, answer)

    # The branch goes home, while another lane starts from the first two pages, as after a prefix hit.
    other = [*prompt[:32], 7, 8]
    hit = chain(other[32:], 32, [*TABLE[:2], 11], lane=2, sampled=1, **TREE)
    moves = {"move_sources": [70, 66], "move_targets": [home + 1, home + 2]}
    answer, after_hit = stages.run(chain([third], 43, TABLE, **TREE), hit, **moves)
    assert_tree_matches(judge, [*text, *answer.tokens], answer)
    assert_tree_matches(judge, [*other, *after_hit.tokens], after_hit)


def test_trees_match_on_stages_over_two_devices(aligned, cache_dir, tmp_path):
    """Each device has half of the head's attention and MLP. Only a new process can have two."""
    folder = aligned("llama")
    heads = {}
    for kind in SpecForge, ZLabDFlash2:
        (tmp_path / kind.__name__).mkdir()
        heads[tmp_path / kind.__name__] = kind.write(writers.oracle_of(folder), tmp_path / kind.__name__)
    prompt = random_tokens(7)
    script = f"""
import pathlib, pickle, sys
from tests.helpers import Stages, chain
for head in sys.argv[3:]:
    stages = Stages(*sys.argv[1:3], cuts=[1], draft_head=head, buckets=(8,), devices=2)
    (answer,) = stages.run(chain({prompt}, 0, [3], sampled=1, **{TREE}))
    pathlib.Path(head, "answer").write_bytes(pickle.dumps(answer))
"""
    command = [sys.executable, "-c", script, folder, cache_dir, *heads]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, cwd=ROOT, check=True)
    for head, judge in heads.items():
        answer = pickle.loads((head / "answer").read_bytes())
        assert_tree_matches(judge, [*prompt, *answer.tokens], answer)


def test_a_tree_takes_the_likeliest_paths_that_clear_its_floors(llama, cache_dir, tmp_path):
    model, folder = llama
    ZLab.write(model, tmp_path)
    stages = Stages(folder, cache_dir, draft_head=tmp_path, buckets=(8,))
    settings = LaneSettings(temperature=0.15, key=3)

    def path_confidences(**limits):
        (answer,) = stages.run(chain([1, 2, 3], 0, TABLE, settings=settings, sampled=1, draft_depth=9, **limits))
        confidences = judges.choices_of(answer)[1]
        paths = [1.0]
        for origin in answer.draft_origins[1:]:
            paths.append(paths[origin // 4] * confidences.ravel()[origin].item())
        return answer, paths

    answer, paths = path_confidences(draft_width=6)
    depths = [len(path) for path in judges.paths_of(answer)]
    assert max(depths) == 3  # A block of five has four guesses.
    rows = [judges.choices_of(answer)[1][depths.index(depth)].numpy() for depth in range(3)]
    every_path = np.einsum("a,b,c->abc", *rows).ravel()
    np.testing.assert_allclose(sorted(paths[-6:]), np.sort(every_path)[-6:], rtol=1e-5)

    floor = 0.99 * sorted(paths)[-5]
    np.testing.assert_allclose(sorted(path_confidences(draft_width=6, draft_floor=floor)[1]), sorted(paths)[-5:])
    assert path_confidences(draft_width=6, draft_level_floor=1.0)[1] == [1.0]


@buckets(24)
@pytest.mark.parametrize("kind", [SpecForge, ZLab])
def test_over_a_link_the_sum_takes_a_byte_a_value_and_the_text_is_unchanged(
    llama, cache_dir, tmp_path, monkeypatch, kind
):
    model, folder = llama
    kind.write(model, tmp_path)
    sizes = set()
    read_work = WorkCoder.read

    def measure(coder, work, *rest):
        window, x = read_work(coder, work, *rest)
        sizes.add(len(work.running_sum) / max(window.count, 1))
        return window, x

    monkeypatch.setattr(WorkCoder, "read", measure)
    monkeypatch.setattr("engine.activations.is_worth_compressing", lambda links: False)  # A busy loopback is slow.
    speculation = Speculation(draft_head=tmp_path, draft_boundaries=(0, 2, 3))
    sampling = Sampling(temperature=5, seed=1, max_tokens=40, ignore_eos=True)  # The noise makes a random head right.
    with (
        worker_here(folder, cache_dir, head=tmp_path) as worker,
        Engine(folder, cache_dir=cache_dir, peers=[worker], dtype="bfloat16", speculation=speculation) as llm,
    ):
        assert "head at boundaries 0,2,3" in llm._service.summary()
        llm._service._supervisor.scheduler.costs.link = 1.0
        plain, _ = finish(llm.complete("Hello " * 9, sampling, speculation="off"))
        for strategy in "mtp", "mtp-ngram", Speculation.mtp(fixed_window=True):
            tokens, timings = finish(llm.complete("Hello " * 9, sampling, speculation=strategy))
            assert tokens == plain
    assert timings.draft_n_accepted > 0
    assert sizes - {0} == {2 * (32 + 2)}  # 54 values make two groups, each with a scale.


GGUF_NAMES = {
    "fc": "fc",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens": "token_embd",
    "hidden_norm": "enc.output_norm",
    "layers.0.hidden_norm": "blk.0.attn_norm_2",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
    "layers.0.attention_conv.base_kernel": "blk.0.attn_conv_base",
    "layers.0.attention_conv.kernel_projection": "blk.0.attn_conv_proj",
    "layers.0.mlp_conv.base_kernel": "blk.0.ffn_conv_base",
    "layers.0.mlp_conv.kernel_projection": "blk.0.ffn_conv_proj",
}


def as_gguf(source, architecture, boundaries, tokens=tiny.VOCAB):
    """With the keys, names and order of rows that llama.cpp's converter gives a head."""
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(source / "head.gguf", architecture)
    numbers = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "context_length": config["max_position_embeddings"],
        "block_size": config.get("block_size", 0),
    }
    nested = config.get("dflash_config", {})
    numbers |= {key: nested[key] for key in ("block_size", *DFLASH2) if key in nested}
    if "markov_rank" in nested:
        writer.add_bool("dflash.sample_from_anchor", True)
    for key, number in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_array(f"{architecture}.target_layers", boundaries)
    writer.add_token_list([str(token) for token in range(tokens)])
    writer.add_mask_token_id(299)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, x in safetensors.numpy.load_file(source / "model.safetensors").items():
        stem = name.replace("midlayer", "layers.0").removesuffix(".weight").removesuffix(".bias")
        suffix = "" if name.endswith("base_kernel") else ".bias" if name.endswith(".bias") else ".weight"
        if architecture == "eagle3" and stem.endswith(("q_proj", "k_proj")):
            x = x.reshape(-1, 2, config["head_dim"] // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        if name == "d2t":
            writer.add_tensor(name, x + np.arange(len(x)))
        elif name != "t2d":
            writer.add_tensor(f"{GGUF_NAMES.get(stem) or names.get_name(f'model.{stem}')}{suffix}", x)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    return source / "head.gguf"


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [(SpecForge, "eagle3"), (ZLab, "dflash"), (ZLabDFlash2, "dflash"), (SpecForgeDSpark, "dflash")],
)
@pytest.mark.parametrize("padding", [0, 9])
def test_a_gguf_reads_as_the_head_that_it_was_made_from(llama, tmp_path, kind, architecture, padding):
    """MiniMax's DFlash lists nine tokens fewer than its model has rows, and borrows that model's matrices."""
    model, folder = llama
    judge = kind.write(model, tmp_path)
    trunk = Checkpoint(str(folder), tmp_path)
    original = find_head(trunk, str(tmp_path), tmp_path)
    converted = find_head(trunk, str(as_gguf(tmp_path, architecture, judge.boundaries, tiny.VOCAB - padding)), tmp_path)
    unused = {"dtype", "model_type"}
    assert converted.config.model_dump(exclude=unused) == original.config.model_dump(exclude=unused)
    names = tensors_of(original.build, original.store)
    assert tensors_of(converted.build, converted.store) == names
    for name in [*names, "fc.weight"]:
        np.testing.assert_array_equal(converted.store.values(name), original.store.values(name))


def test_a_gguf_with_another_vocabulary_is_refused(llama, tmp_path):
    path = as_gguf(tmp_path, "dflash", ZLab.write(llama[0], tmp_path).boundaries, tokens=2000)
    with pytest.raises(ModelError, match="its vocabulary has 2000 tokens, not 300"):
        find_head(Checkpoint(str(llama[1]), tmp_path), str(path), tmp_path)


LAYER = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def parsed(fields, depth=47, family="glm4_moe_lite"):
    return parse_head_config(LAYER | fields, depth, "config.json", family)


@pytest.mark.parametrize(
    ("fields", "boundaries"),
    [
        ({"draft_vocab_size": 4}, (2, 23, 44)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 22, 43]}}, (2, 23, 44)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 31, 40]}}, (2, 31, 40)),
        ({"architectures": ["Qwen3DSparkModel"], "mask_token_id": 1, "target_layer_ids": [3, 46]}, (4, 47)),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 16]}}, (2, 17)),
        ({"dflash_config": {"mask_token_id": 1}, "num_hidden_layers": 3}, (2, 23, 45)),
    ],
)
def test_each_format_counts_layers_in_its_own_way(fields, boundaries):
    assert parsed(fields).boundaries == boundaries


def test_specforges_ids_are_layers_outputs_for_minimax():
    fields = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 30, 58]}}
    assert parsed(fields, depth=62, family="minimax_m2").boundaries == (3, 31, 59)


@pytest.mark.parametrize(
    ("fields", "from_anchor"),
    [({}, True), ({"dspark_bonus_anchor": True}, False), ({"dflash_config": {"sample_from_anchor": False}}, False)],
)
def test_a_dspark_head_drafts_from_its_anchor_unless_it_says_not(fields, from_anchor):
    config = parsed({"architectures": ["Qwen3DSparkModel"], "markov_rank": 4, "mask_token_id": 1} | fields)
    assert (config.kind, config.sample_from_anchor) == ("DSpark", from_anchor)


def test_a_window_may_be_given_among_the_dflash_settings():
    config = parsed({"dflash_config": {"mask_token_id": 1, "use_swa": True, "swa_window_size": 99, "causal": False}})
    assert (config.sliding_windows, config.causal_layers) == ((99,), (False,))


def test_newer_settings_leave_an_older_heads_identity_alone():
    older = json.loads(parsed({"dflash_config": {"mask_token_id": 1}}).settings())
    newer = json.loads(
        parsed({"dflash_config": {"mask_token_id": 1, "selector_rank": 4, "selector_top_k": 5}}).settings()
    )
    assert newer.keys() - older.keys() == {"selector_rank", "selector_top_k"}
    assert list(older)[-1] == "final_logit_softcapping"


@pytest.mark.parametrize("name", ["causal", "is_causal"])
def test_a_causal_dflash_head_says_so_by_either_name(name):
    assert parsed({"dflash_config": {"mask_token_id": 1, name: True}}).causal_layers == (True,)


def test_a_damaged_or_missing_mask_embedding_does_not_go_unnoticed(llama, tmp_path):
    ZLabDFlash2.write(llama[0], tmp_path, has_mask=True)
    trunk = Checkpoint(str(llama[1]), tmp_path)
    whole = find_head(trunk, str(tmp_path), tmp_path).identity
    (tmp_path / "mask_embedding.pt").write_bytes(b"")
    with pytest.raises(ModelError, match=r"mask_embedding\.pt is damaged"):
        find_head(trunk, str(tmp_path), tmp_path)
    (tmp_path / "mask_embedding.pt").unlink()
    assert find_head(trunk, str(tmp_path), tmp_path).identity != whole


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 96}, "another model than .*states of width 96, not 54"),
        ({"vocab_size": 301}, "another model than .*has 301 tokens, not 300"),
        ({"speculators_model_type": "peagle"}, "a P-EAGLE head, which is not supported"),
        ({"architectures": ["PEagleDraftModel"]}, "a P-EAGLE head, which is not supported"),
        ({"architectures": ["DominoDraftModel"], "dflash_config": {}}, "a Domino head, which is not supported"),
        ({"dflash_config": {"mask_token_id": 1, "projector_type": "domino"}}, "a Domino head"),
        ({"dflash_config": {"mask_token_id": 1, "projector_type": "new"}}, "projector_type 'new' is not supported"),
        ({"speculators_model_type": "mlp"}, "'mlp' is not supported"),
        ({"dflash_config": {"mask_token_id": 1, "attention_sink_bias": True}}, "attention_sink_bias is not supported"),
        ({"dflash_config": {"mask_token_id": 1, "conv_kernel_size": 2}}, "conv_group_size does not divide"),
        ({"architectures": ["DSparkMiniMaxDraftModel"]}, "has no dspark_ffn_hidden_size"),
        ({"dflash_config": {}}, "mask_token_id: Field required"),
        ({"num_hidden_layers": "one"}, "num_hidden_layers: Input should be a valid integer"),
        ({"eagle_config": [1]}, "config.json: "),
    ],
)
def test_a_wrong_head_is_refused_from_its_config_alone(llama, tmp_path, changes, message):
    fields = judges.layer_fields(llama[0], draft_vocab_size=4) | changes
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match=message):
        find_head(Checkpoint(str(llama[1]), tmp_path), str(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("has_head", "boundaries", "message"),
    [(True, (1, 2), "reads 3 states"), (True, (1, 3, 5), "at most 4"), (False, (1, 2, 3), "names none")],
)
def test_wrong_boundaries_are_refused(llama, cache_dir, tmp_path, has_head, boundaries, message):
    SpecForge.write(llama[0], tmp_path)
    speculation = Speculation(draft_head=tmp_path if has_head else None, draft_boundaries=boundaries)
    with pytest.raises(SettingsError, match=f"--draft-boundaries.*{message}"):
        Engine(llama[1], cache_dir=cache_dir, speculation=speculation)


def test_the_plan_counts_the_head_its_columns_and_its_kv(llama, cache_dir, tmp_path):
    model, folder = llama
    ZLab.write(model, tmp_path)
    trunk = Checkpoint(str(folder), cache_dir)
    settings = Settings(model=folder, peers=["far:1"], split=[2, 2])
    offers = [Capabilities("cpu", 2**30, 1)] * 2
    loads = Planner(trunk, settings, find_head(trunk, str(tmp_path), cache_dir)).plan(offers).loads
    without = Planner(trunk, settings, None).plan(offers).loads
    head_kv = 2 * 2 * (16 + 1) * 4  # Two layers, a key and a value, and float32s: 16 features and a scale.
    assert [load.slot - plain.slot for load, plain in zip(loads, without, strict=True)] == [0, head_kv]
    first, last = (load.weights - plain.weights for load, plain in zip(loads, without, strict=True))
    columns = 54 * 54 * 4  # Of one boundary. The first stage has one of the three, and a back end pads a little.
    assert columns <= first < 1.25 * columns
    rest = (tmp_path / "model.safetensors").stat().st_size - columns
    assert 0.95 * rest < last < 1.25 * rest
