import json
import shutil
import types

import numpy as np
import pytest
import torch

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.packing import write_package
from models.errors import ModelError
from tests import writers
from tests.helpers import Stages, assert_matches, chain, load_layers, quiet, random_tokens, run_module


@pytest.fixture(scope="module")
def package(aligned, cache_dir, tmp_path_factory):
    out = tmp_path_factory.mktemp("package")
    done = run_module("engine.pack", "--model", aligned("flash"), "--out", out, "--quantize", "int4")
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture
def copy(package, tmp_path):
    return shutil.copytree(package, tmp_path / "copy")


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(path):
    data = np.fromfile(path, np.uint8)
    data[len(data) // 2] ^= 1
    data.tofile(path)


def test_a_package_equals_quantising_at_load_and_transformers_on_its_values(aligned, package, cache_dir, tmp_path):
    source, tokens, store = aligned("flash"), random_tokens(40), Checkpoint(str(package), cache_dir).tensors
    packed, at_load = (
        Stages(package, cache_dir, [2], mtp=True),
        Stages(source, cache_dir, [2], mtp=True, quantize="int4"),
    )
    segment = chain(tokens, 0, range(3), draft_depth=2)
    assert packed.run(segment) == at_load.run(segment)
    values = {name: torch.tensor(store.values(name)) for name in writers.tensors_in(source)}
    oracle = writers.oracle_of(writers.rewritten(source, tmp_path / "values", values))
    assert_matches(oracle, tokens, *packed.top(tokens, [40]), 1e-3)
    kinds = [store.describe(f"{name}.weight")[0].name for name in ("lm_head", "model.layers.1.mlp.experts.0.up_proj")]
    assert kinds == ["Q8_0", "Q4_1"]


def test_a_stage_needs_only_its_own_parts(copy, tmp_path):
    for part in "embedding", "head", "layer-0", "layer-3":
        shutil.rmtree(copy / part)
    load_layers(copy, range(1, 3), tmp_path)
    assert Checkpoint(str(copy), tmp_path).layer_digest(3)


def test_packing_resumes_and_mends(aligned, tmp_path):
    source, out, calls = Checkpoint(str(aligned("llama")), tmp_path), tmp_path / "out", []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_package(source, out, "none", interrupt)
    with pytest.raises(ModelError, match="unfinished; run the same"):
        Checkpoint(str(out), tmp_path)
    with pytest.raises(ModelError, match="with --quantize none; choose another"):
        write_package(source, out, "int8", quiet)
    with pytest.raises(ModelError, match="holds other files"):
        write_package(source, tmp_path, "none", quiet)
    kept = largest(out / "layer-0")
    flip(largest(out / "layer-1"))
    write_package(source, out, "none", quiet)
    assert largest(out / "layer-0") == kept
    packed = Checkpoint(str(out), tmp_path)
    for name, tensor in writers.tensors_in(aligned("llama")).items():
        np.testing.assert_array_equal(packed.tensors.values(name), tensor)
    assert (packed.fingerprint, packed.layer_digest(2)) == (source.fingerprint, source.layer_digest(2))


def test_a_fine_tune_does_not_finish_the_package_of_its_base(aligned, tmp_path):
    write_package(Checkpoint(str(aligned("llama")), tmp_path), tmp_path / "out", "int8", quiet)
    tensors = {
        name: -value if "q_proj" in name else value for name, value in writers.tensors_in(aligned("llama")).items()
    }
    tuned = Checkpoint(str(writers.rewritten(aligned("llama"), tmp_path / "tuned", tensors)), tmp_path)
    with pytest.raises(ModelError, match=r"q_proj\.weight differs; choose another"):
        write_package(tuned, tmp_path / "out", "int8", quiet)


def test_chunks_waste_no_room(aligned, tmp_path, monkeypatch):
    monkeypatch.setattr("models.checkpoint.loader.CHUNK", 50_000)
    source = Checkpoint(str(aligned("llama")), tmp_path)
    layer = write_package(source, tmp_path / "out", "none", quiet).parts["layer-1"]
    assert sum(file.size for file in layer.files.values()) < 1.02 * source.tensors.stored_bytes(layer.tensors)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: flip(largest(out / "layer-1")), r"layer-1/d/\w+ does not match its checksum"),
        (lambda out: largest(out / "layer-1").write_bytes(b"x"), "is truncated"),
        (lambda out: largest(out / "layer-1").unlink(), "No such file"),
        (lambda out: edit(out / "farstage.json", format=2), "needs a newer Farstage"),
        (lambda out: edit(out / "farstage.json", parts={"../x": {"tensors": {}, "files": {}}}), "cannot be here"),
        (lambda out: edit(out / "config.json", rms_norm_eps=1), "not the config that the package was made with"),
    ],
)
def test_a_damaged_package_is_named(copy, tmp_path, damage, message):
    damage(copy)
    with pytest.raises(ModelError, match=message):
        load_layers(copy, range(1, 2), tmp_path)


def test_a_full_disk_is_refused_first(aligned, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    with pytest.raises(ModelError, match=r"the disk has 0\.0 GB free"):
        write_package(Checkpoint(str(aligned("llama")), tmp_path), tmp_path / "out", "none", quiet)
