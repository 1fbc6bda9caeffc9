"""Each format gives what transformers gives on the dequantised values, over stages."""

import json

import gguf
import numpy as np
import pytest
import tokenizers

from engine.chat.prompts.template import ChatTemplate
from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Folder
from models.checkpoint.gguf.blocks import TYPES, read_blocks
from models.checkpoint.gguf.header import read_header
from models.checkpoint.gguf.vocabulary import tokenizer_of
from models.errors import ModelError
from models.quant.formats import FORMATS
from models.quant.tensor import Tensor
from tests import tiny, writers
from tests.helpers import SMOL, Stages, assert_matches, chain, random_tokens

TOKENS = random_tokens(50)
CHUNKS = (47, 1, 2)  # The CPU kernels decode weights in one way for a few rows, and in another for many.
LOW_BITS = {"attn_q": "IQ2_XS", "attn_k": "IQ3_XXS", "attn_v": "Q3_K", "attn_output": "IQ2_S"}
LOW_BITS |= {"ffn_gate_exps": "IQ1_S", "ffn_up_exps": "IQ2_XXS", "ffn_down_exps": "MXFP4"}
NVFP4 = dict.fromkeys(["ffn_gate_exps", "ffn_down_exps", "attn_output"], "NVFP4")
MIXES = {
    "llama": lambda name: {"blk.1.attn_v": "Q6_K", "blk.3.attn_v": "Q6_K", "token_embd": "IQ3_S"}.get(name, "Q4_K"),
    "glm": lambda name: {"q": "Q5_K", "k": "Q8_0", "v": "IQ4_NL", "t": "BF16", "s": "IQ4_XS", "p": "Q5_1"}.get(
        name[-1], "F16"
    ),
    "flash": lambda name: "Q4_0" if "up_exps" in name else "Q4_1" if "attn_q" in name else NVFP4.get(name[6:], "Q4_K"),
    "minimax": lambda name: LOW_BITS.get(name.split(".")[-1], "IQ1_M" if name == "output" else "Q2_K"),
}


@pytest.mark.parametrize("name", TYPES)
def test_blocks_hold_exactly_what_the_gguf_package_reads(name):
    blocks = writers.quantised(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), name)
    tensor, expected = read_blocks(blocks.view(np.uint8), name, 512), gguf.dequantize(blocks, writers.Type[name])
    np.testing.assert_array_equal(tensor.values(), expected)
    span = range(192, 192 + 3 * max(tensor.format.unit, 32))
    np.testing.assert_array_equal(tensor.columns(span).values(), expected[:, span])
    assert sum(plane.nbytes for plane in tensor.planes.values()) <= 1.11 * blocks.nbytes


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gguf_matches_transformers(aligned, cache_dir, tmp_path, family):
    path, values = writers.write_gguf(
        aligned(family), tmp_path, family, MIXES[family], shards=1 + 2 * (family == "glm")
    )
    has_head = family == "glm"
    stages = Stages(path, cache_dir, [1] if family != "llama" else [], mtp=has_head)
    assert_matches(writers.oracle_of(values), TOKENS, *stages.top(TOKENS, CHUNKS), 1e-3)
    ours, original = (Checkpoint(str(place), cache_dir) for place in (path, values))
    assert ours.fingerprint == original.fingerprint
    messages = [{"role": "user", "content": "h鬱</s>"}]
    encoded = [Tokenizer(each).encode(ChatTemplate(each).render(messages, {}), False) for each in (ours, original)]
    assert encoded[0] == encoded[1]
    if has_head:
        assert not read_header(Folder(tmp_path), path.name).entries
        segment = chain(TOKENS, 0, range(4), draft_depth=3, sampled=1)
        (answer,), (expected,) = stages.run(segment), Stages(values, cache_dir, mtp=True).run(segment)
        assert answer.drafts == expected.drafts
        np.testing.assert_allclose(answer.draft_confidences, expected.draft_confidences, rtol=1e-3)


@pytest.mark.parametrize(("family", "by_channel"), [("minimax", False), ("flash", True)])
def test_fp8_matches_transformers(aligned, cache_dir, tmp_path, family, by_channel):
    path, values = writers.write_fp8(aligned(family), tmp_path, by_channel)
    assert_matches(writers.oracle_of(values), TOKENS, *Stages(path, cache_dir, [3]).top(TOKENS, CHUNKS), 1e-3)


def test_fp8_blocks_may_be_ragged(cache_dir, tmp_path):
    odd = tiny.save(tiny.oracle("llama", hidden_size=192, intermediate_size=200), tmp_path / "odd")
    ours, values = (Checkpoint(str(path), cache_dir).tensors for path in writers.write_fp8(odd, tmp_path, False))
    for name in "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight":
        np.testing.assert_array_equal(ours.values(name), values.values(name))


@pytest.mark.parametrize(("name", "theirs"), [("Q8_0", 1.001), ("Q4_1", 0.97)])
def test_our_rounding_is_no_worse_than_the_gguf_packages(name, theirs):
    values = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    values[0], values[1] = 0, 3
    reference = gguf.dequantize(gguf.quantize(values, writers.Type[name]), writers.Type[name])
    ours = Tensor.of(values).convert(FORMATS[name]).values()
    assert np.linalg.norm(ours - values) < theirs * np.linalg.norm(reference - values)


def test_an_int8_cache_is_close_and_the_same_in_any_window(checkpoint, cache_dir):
    model, folder = checkpoint("llama")
    stages = Stages(folder, cache_dir, kv_dtype="int8")
    assert_matches(model, TOKENS, *stages.top(TOKENS, CHUNKS), 0.1)
    np.testing.assert_array_equal(stages.top(TOKENS, [1] * 50), stages.top(TOKENS, CHUNKS))
    assert stages.stages[0].cache["kv"].arrays[0].dtype == np.int8


def test_smollm2s_tokenizer_is_rebuilt_from_gguf_metadata(cache_dir, tmp_path):
    source, writer = Checkpoint(SMOL, cache_dir), gguf.GGUFWriter(tmp_path / "words.gguf", "llama")
    writers.add_tokenizer(writer, source.json("tokenizer.json"), source.config.vocab_size, "smollm")
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.close:
        write()
    rebuilt = tokenizers.Tokenizer.from_str(tokenizer_of(read_header(Folder(tmp_path), "words.gguf").metadata))
    text = "<|im_start|>user\nIt's 2026:  12345 naïve 鬱🦩\r\n\t x  <|im_end|>" + json.dumps(source.fields, indent=4)
    assert rebuilt.encode(text).ids == Tokenizer(source).encode(text, False)


def renamed(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def last(action):
    return lambda path: action(max(path.parent.glob("*.gguf")))


@pytest.fixture(scope="module")
def shards(aligned, tmp_path_factory):
    return writers.write_gguf(aligned("llama"), tmp_path_factory.mktemp("shards"), "llama", lambda _: "Q8_0", 2)[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (last(lambda path: path.unlink()), r"00003-of-00003.gguf: No such file"),
        (last(lambda path: path.write_bytes(path.read_bytes()[:-99])), r"00003.gguf is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:300]), "ends inside its header"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.write_bytes(b"PK" * 99), "not a GGUF file"),
        (renamed(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0gemma"), "architecture 'gemma' is not supported"),
        (renamed(b"smollm", b"tekken"), r"its tokenizer is gpt2 \(tekken\)"),
        (last(renamed(b"ffn_up.weight", b"ffn_xx.weight")), "ffn_xx.weight is not part of any model"),
        (last(renamed(b"\1\0\0\0\0\0\0\x08\0\0\0", b"\1\0\0\0\0\0\0\x23\0\0\0")), r"weight is TQ2_0; only F32"),
    ],
)
def test_a_damaged_gguf_is_named(shards, tmp_path, damage, message):
    for file in shards.parent.glob("*.gguf"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    damage(tmp_path / shards.name)
    with pytest.raises(ModelError, match=message):
        model = Checkpoint(f"{tmp_path}:q4_k_xl", tmp_path)
        Tokenizer(model)
        model.tensors.fetch(model.tensors._entries, print)
