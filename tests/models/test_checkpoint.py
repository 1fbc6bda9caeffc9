import json
import re
import shutil

import pytest

from engine import Engine
from engine.errors import StageError
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import compare, report_weights
from models.checkpoint.packing import write_package
from models.checkpoint.store import Arrays
from models.errors import ModelError
from tests import writers
from tests.damage import zero
from tests.helpers import SMOL, load_layers, quiet
from tests.workers import fake_stages, worker_here


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("minimax")[1], tmp_path / "model")


def test_a_stage_needs_only_its_own_files(copy, tmp_path):
    files = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    own = {file for name, file in files.items() if name.startswith("model.layers.1.")}
    others = set(files.values()) - own
    assert others
    for file in others:
        (copy / file).unlink()
    assert len(load_layers(copy, range(1, 2), tmp_path).layers.kinds) == 1


def test_a_config_reads_as_windows_saves_it_and_another_encoding_is_named(copy, tmp_path):
    before, text = Checkpoint(str(copy), tmp_path).fingerprint, (copy / "config.json").read_text()
    (copy / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert Checkpoint(str(copy), tmp_path).fingerprint == before
    for encoding in "utf-16", "utf-16-le", "cp1252":
        (copy / "config.json").write_text(text.replace("{", '{"_name_or_path": "é",', 1), encoding)
        with pytest.raises(ModelError, match=r"config\.json .*not UTF-8 text.*save it as UTF-8"):
            Checkpoint(str(copy), tmp_path)


def test_minimax_rotary_dim_is_honoured(copy, tmp_path):
    edit_config(copy, rope_parameters=None, rotary_dim=12, rope_theta=5e6)
    assert len(Checkpoint(str(copy), tmp_path).config.rope_parameters.frequencies(20)) == 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, shard: shard.unlink(), "safetensors: No such file"),
        (lambda folder, shard: shard.write_bytes(shard.read_bytes()[:-9]), "is truncated"),
        (lambda folder, shard: shard.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda folder, shard: shard.write_bytes(b"\xff" * 99), "not a safetensors file"),
        (lambda folder, shard: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder, shard: zero(folder / "config.json"), "config.json is damaged"),
        (lambda folder, shard: zero(shard), "not a safetensors file"),
        (lambda folder, shard: edit_config(folder, model_type="gpt2"), "'gpt2' is not supported"),
        (lambda folder, shard: edit_config(folder, hidden_size=64), "but the config implies"),
        (lambda folder, shard: edit_config(folder, rope_parameters={"rope_type": "linear"}), "rope_type.*'linear'"),
        (
            lambda folder, shard: edit_config(folder, quantization_config={"quant_method": "hqq"}),
            "quantisation hqq is not supported",
        ),
        (lambda folder, shard: edit_config(folder, quantization_config=[1]), "quantization_config is malformed"),
        (lambda folder, shard: edit_config(folder, sliding_window=64), "sliding_window is 64"),
        (lambda folder, shard: edit_config(folder, attention_bias=True), "attention_bias is True"),
        (lambda folder, shard: edit_config(folder, rope_parameters={"attention_factor": 2}), "attention_factor"),
        (lambda folder, shard: (folder / "config.json").write_text("version https://git-lfs"), "Git LFS pointer"),
    ],
)
def test_damage_is_named(copy, tmp_path, damage, message):
    damage(copy, min(copy.glob("*.safetensors")))
    with pytest.raises(ModelError, match=message):
        load_layers(copy, range(4), tmp_path)


def test_weights_that_end_in_zeros_are_named_once(copy, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("models.checkpoint.store.LEAST_SUSPECT", 1000)
    load_layers(copy, range(4), tmp_path)
    assert not caplog.text
    shard = min(copy.glob("*.safetensors"))
    data = shard.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    shard.write_bytes(data[:header].ljust(len(data), b"\0"))
    load_layers(copy, range(4), tmp_path)
    assert caplog.text.count(f"{shard} may be damaged") == 1


def test_a_gguf_is_known_by_its_first_bytes(aligned, tmp_path):
    path, _ = writers.write_gguf(aligned("llama"), tmp_path, "llama", lambda _: "Q8_0", 0)
    expected = report_weights(Checkpoint(str(path), tmp_path), range(4))
    blob = shutil.copy(path, tmp_path / f"sha256-{'0' * 64}")  # As Ollama names it.
    assert report_weights(Checkpoint(str(blob), tmp_path), range(4)) == expected
    blob.write_text("{}")
    with pytest.raises(ModelError, match=f"{blob} is not a GGUF file"):
        Checkpoint(str(blob), tmp_path)


@pytest.mark.parametrize("family", ["llama", "flash"])
def test_a_change_to_any_kind_of_tensor_in_a_middle_layer_is_told_from_the_base(checkpoint, tmp_path, family):
    folder = checkpoint(family)[1]
    base = Checkpoint(str(folder), tmp_path)
    tensors = writers.tensors_in(folder)
    kinds = {name: re.sub(r"\.\d+\.", ".N.", name) for name in tensors if ".layers.4." not in name}
    for kind in sorted(set(kinds.values())):
        names = [name for name in kinds if kinds[name] == kind]
        changed = {name: tensors[name] + 0.5 for name in [name for name in names if ".layers.2." in name] or names}
        tuned = Checkpoint(str(folder), tmp_path)
        tuned.tensors = Arrays({name: tensor.numpy() for name, tensor in (tensors | changed).items()}, "tuned")
        assert compare(base, report_weights(tuned, range(4))).difference in changed, kind


def test_a_worker_with_a_merged_lora_is_refused(checkpoint, cache_dir, tmp_path):
    folder = checkpoint("llama")[1]
    tensors = {name: value + 0.01 if "v_proj" in name else value for name, value in writers.tensors_in(folder).items()}
    merged = writers.rewritten(folder, tmp_path / "merged", tensors)
    refusal = pytest.raises(StageError, match=r"its weights are not ours, in \S+v_proj\.weight")
    with fake_stages(), worker_here(merged, cache_dir) as worker, refusal:
        Engine(folder, cache_dir=cache_dir, peers=[worker])


def test_a_package_is_compared_without_its_parts_and_an_older_one_by_those_here(checkpoint, tmp_path):
    folder, out, layers = checkpoint("llama")[1], tmp_path / "package", range(1, 3)
    name = "model.layers.2.self_attn.v_proj.weight"
    tensors = writers.tensors_in(folder)
    base = Checkpoint(str(folder), tmp_path)
    tuned = Checkpoint(str(writers.rewritten(folder, tmp_path / "tuned", tensors | {name: -tensors[name]})), tmp_path)
    manifest = write_package(base, out, "none", quiet)
    shutil.rmtree(out / "layer-1")
    for samples in manifest.samples, {}:
        (out / "farstage.json").write_text(manifest.model_copy(update={"samples": samples}).model_dump_json())
        package = Checkpoint(str(out), tmp_path)
        difference, unread = compare(package, report_weights(base, layers))
        assert (difference, bool(unread)) == (None, not samples)
        assert compare(package, report_weights(tuned, layers)).difference == name


def test_only_an_unknown_field_is_warned_of(checkpoint, copy, tmp_path, caplog):
    for model in SMOL, *(checkpoint(family)[1] for family in ("llama", "glm", "flash", "minimax")):
        Checkpoint(str(model), tmp_path)
    assert "unknown" not in caplog.text
    edit_config(copy, wobble=2)
    Checkpoint(str(copy), tmp_path)
    assert "assumed not to change the maths: wobble" in caplog.text


def test_what_a_trained_head_stores_of_its_model_never_changes(checkpoint, cache_dir):
    smol = Checkpoint(SMOL, cache_dir)
    assert (smol.fingerprint, smol.layer_digest(29)) == ("llama-30x576-b373a0483269", "3dde6e443d203f45")
    assert [Checkpoint(str(checkpoint(family)[1]), cache_dir).fingerprint for family in ("glm", "minimax")] == [
        "glm4_moe-4x54-5f732b95234f",
        "minimax_m2-4x54-93942dcb152a",
    ]
