"""Copies that were broken off: they have their full length, and holes of zeros that the usual samples miss."""

import contextlib
import shutil

import pytest

from engine import Engine
from engine.cluster.multihost.tensor_parallel_group import Follower, TensorParallelGroup
from engine.config.settings import HostSettings
from engine.errors import StageError
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import compare, report_weights, zeros_in
from models.checkpoint.packing import write_package
from models.checkpoint.zeros import PAGE, STRIDE, zero_runs
from models.errors import ModelError
from tests import int4_writers, writers
from tests.helpers import quiet
from tests.workers import fake_stages, worker_here

LAYERS = range(1, 4)


def up_proj(layer):
    return f"model.layers.{layer}.mlp.up_proj.weight"


def with_hole(model, copy, stored_name, start=0.05, stop=0.4):
    """A copy of a folder or a GGUF, with zeros between these shares of a tensor's bytes."""
    shutil.copytree(model if model.is_dir() else model.parent, copy)
    copy = copy if model.is_dir() else copy / model.name
    store = Checkpoint(str(copy), copy).tensors
    entry = store._entry(stored_name) if model.is_dir() else store._entries[stored_name]
    with open((copy if model.is_dir() else copy.parent) / entry.file, "r+b") as file:
        file.seek(entry.start + int(start * entry.size))
        file.write(bytes(int(stop * entry.size) - int(start * entry.size)))
    return copy


def difference(ours, theirs):
    return compare(Checkpoint(str(ours), ours), report_weights(Checkpoint(str(theirs), theirs), LAYERS)).difference


@pytest.mark.parametrize("start", [0, 1, STRIDE - 1, 5 * STRIDE // 2, 7 * STRIDE - PAGE])
def test_a_run_of_a_megabyte_and_a_page_is_found_wherever_it_lies(tmp_path, start):
    data = bytearray(b"\1" * (8 * STRIDE + 10))
    data[10 + start : 10 + start + STRIDE + PAGE] = bytes(STRIDE + PAGE)
    (tmp_path / "file").write_bytes(data)
    (run,) = zero_runs(tmp_path / "file", (10, 8 * STRIDE))
    assert all(start <= offset < start + STRIDE + PAGE for offset in run)


@pytest.mark.parametrize("form", ["floats", "fp8", "gguf", "awq", "package"])
def test_a_hole_is_told_from_a_whole_copy_and_not_from_its_like(aligned, tmp_path, form):
    model, name = aligned("llama"), "model.layers.2.self_attn.q_proj.weight"
    stored = name
    if form == "fp8":
        model = writers.write_fp8(model, tmp_path, by_channel=False)[0]
    elif form == "gguf":
        (tmp_path / "gguf").mkdir()
        model = writers.write_gguf(model, tmp_path / "gguf", "llama", lambda _: "Q8_0", 0)[0]
    elif form == "awq":
        model, stored = (
            int4_writers.write(model, tmp_path, int4_writers.Recipe("awq"))[0],
            name.replace(".weight", ".qweight"),
        )
    holed = with_hole(model, tmp_path / "holed", stored, start=0.6, stop=0.9)
    if form == "package":
        write_package(Checkpoint(str(holed), tmp_path), holed := tmp_path / "package", "none", quiet)
    assert not zeros_in(report_weights(Checkpoint(str(model), tmp_path), LAYERS))
    assert difference(model, holed).startswith(f"{name}@")
    assert difference(holed, holed) is None


def test_zeros_that_belong_agree_across_formats_and_do_not_hide_a_hole_beside_them(aligned, tmp_path):
    padded = with_hole(aligned("llama"), tmp_path / "padded", up_proj(2), start=0.9, stop=1)
    write_package(Checkpoint(str(padded), tmp_path), tmp_path / "package", "none", quiet)
    shutil.rmtree(tmp_path / "package/layer-2")
    report = report_weights(Checkpoint(str(padded), tmp_path), LAYERS)
    assert zeros_in(report)
    assert compare(Checkpoint(str(tmp_path / "package"), tmp_path), report) == (None, {})
    assert difference(padded, with_hole(padded, tmp_path / "holed", up_proj(2), start=0.7, stop=1))


@pytest.fixture
def serve(cache_dir, monkeypatch):
    monkeypatch.setattr("engine.stage.hardware.speed.ram_bandwidth", lambda _: 1e10)

    def start(first, second, third):
        with (
            fake_stages(),
            worker_here(second, cache_dir) as middle,
            worker_here(third, cache_dir) as last,
            Engine(first, cache_dir=cache_dir, peers=[middle, last], split=[1, 1, 2], speculation="off") as llm,
        ):
            return llm._service.trouble

    return start


@pytest.mark.parametrize(("stage", "layer"), [(0, 0), (2, 2)])
def test_a_host_with_a_hole_is_refused_with_the_tensors_name(aligned, serve, tmp_path, stage, layer):
    copies = [aligned("llama")] * 3
    copies[stage] = with_hole(copies[stage], tmp_path / "holed", up_proj(layer))
    with pytest.raises(StageError, match=rf"^stage {stage}\b.*{up_proj(layer)}.* a long run of zeros"):
        serve(*copies)
    assert serve(*[copies[stage]] * 3) is None


def test_another_worker_judges_a_hole_in_a_file_that_stage_0_lacks(aligned, serve, tmp_path):
    whole = aligned("llama")
    partial = shutil.copytree(whole, tmp_path / "partial")
    (partial / Checkpoint(str(whole), tmp_path).tensors._entry(up_proj(2)).file).write_bytes(b"")
    with pytest.raises(StageError, match=rf"^stage 2 .*{up_proj(2)} has a long run of zeros, and stage 1's copy"):
        serve(partial, whole, with_hole(whole, tmp_path / "holed", up_proj(2)))


@pytest.mark.parametrize("damaged", ["the leader's", "host 1: "])
def test_the_hosts_of_one_stage_compare_their_holes(aligned, cache_dir, tmp_path, damaged):
    copies = [with_hole(aligned("llama"), tmp_path / "holed", up_proj(2)), aligned("llama")]
    ordered = copies if "leader" in damaged else copies[::-1]
    with contextlib.ExitStack() as stack:
        leader, other = (
            stack.enter_context(contextlib.closing(Host(HostSettings(model=copy, cache_dir=cache_dir), None)))
            for copy in ordered
        )
        follower = Follower(other, "127.0.0.1:0", quiet)
        stack.callback(follower._listener.close)
        group = TensorParallelGroup({1: follower.address}, leader, quiet)
        refusal = pytest.raises(ModelError, match=rf"^{damaged}.*{up_proj(2)}.* a long run of zeros")
        with refusal, group.loading(Assignment(LAYERS, "float32", 4, 1, 64), download_only=True):
            pass


def test_a_lone_host_is_warned_of_a_hole_and_not_of_padding(aligned, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("models.checkpoint.store.LEAST_SUSPECT", 2 * PAGE)
    for name, is_suspect in ("model.embed_tokens.weight", False), (up_proj(2), True):
        Checkpoint(str(with_hole(aligned("llama"), tmp_path / name, name, 0.4, 1)), tmp_path).tensors.fetch(
            [name], quiet
        )
        assert (f"may be damaged: {name} has a long run of zeros" in caplog.text) == is_suspect
