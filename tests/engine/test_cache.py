"""What the cache folder holds beside downloads, which `tests/models/test_hub.py` covers."""

import ctypes
import errno
import os
import subprocess
import sys
import types

import pytest

from engine.planner.splits import LastSplit
from engine.speculation.build import speculation_library
from engine.stage.compile_cache import CompileCache
from models.kernels.build import build_for_host
from models.kernels.compilers import BuildError, native_compiler
from models.kernels.cpu.setup import native_library
from tests.damage import DAMAGES, delete, zero
from tests.helpers import ROOT

COMPILES = """
import logging, pathlib, sys, jax
from engine.stage.compile_cache import use_compile_cache

logging.basicConfig(stream=sys.stdout)
folder = pathlib.Path(sys.argv[1])
use_compile_cache(folder)
jax.monitoring.register_event_listener(lambda event: event.endswith("cache_hits") and print("found"))
for damaged in False, False, True, False:
    if damaged:
        (entry,) = folder.iterdir()
        entry.write_bytes(entry.read_bytes()[:-1])
    jax.clear_caches()
    print(jax.jit(lambda x: 6 * x)(7))
"""


@pytest.fixture
def build(tmp_path):
    source = tmp_path / "source" / "answer.cc"
    source.parent.mkdir()
    source.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 42; }')
    return lambda: build_for_host(native_compiler(), source, tmp_path, what="the answer")


def test_a_damaged_library_is_built_and_checked_again(build, caplog):
    library = build()
    sound = library.read_bytes()
    passed = library.with_suffix(".0123abcd.checked")
    for path in library, library.with_suffix(".so.sum"):
        for damage in DAMAGES:
            caplog.clear()
            passed.touch()
            damage(path)
            assert build().read_bytes() == sound
            assert not passed.exists()
            assert (f"{library} fails its checksum" in caplog.text) == ((path, damage) != (library, delete))
    passed.touch()
    zero(library.with_suffix(".lock"))
    assert ctypes.CDLL(str(build())).answer() == 42
    assert passed.exists()


def test_a_cache_that_cannot_hold_libraries_is_named(build, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(BuildError, match="is mounted noexec"):
        build()


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_program_is_not_given_to_xla(tmp_path, damage):
    cache = CompileCache(tmp_path)
    cache.put("step", b"a program" * 20)
    assert cache.get("step") == b"a program" * 20
    damage(*tmp_path.iterdir())
    assert cache.get("step") is None


def test_jax_compiles_a_damaged_program_again_and_keeps_it(tmp_path):
    done = subprocess.run([sys.executable, "-c", COMPILES, tmp_path], capture_output=True, text=True, cwd=ROOT)
    lines = [line.rpartition(".v1 ")[2] for line in done.stdout.splitlines()]
    assert lines == ["42", "found", "42", "is damaged; compiling it again", "42", "found", "42"], done.stderr


@pytest.mark.parametrize("damage", [*DAMAGES, lambda path: path.write_text("[2, 2]")])
def test_a_damaged_split_is_planned_again(tmp_path, damage):
    last = LastSplit(tmp_path, "example/tiny", ["melbourne:9000"])
    last.write([1, 3])
    assert last.read() == [1, 3]
    damage(*tmp_path.glob("splits-v1/*.json"))
    assert last.read() == []


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_named_and_the_kernels_still_run(build, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr("models.kernels.build.build_lock" if number == errno.EROFS else "os.replace", refuse)
        assert ctypes.CDLL(str(build())).answer() == 42
    assert f"cannot hold the answer: {os.strerror(number)}" in caplog.text
    kept = build()
    caplog.clear()
    monkeypatch.setattr("models.kernels.build.build_lock", refuse)
    assert (build(), caplog.text) == (kept, "")


def test_libraries_that_cannot_be_had_are_a_warning_each(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    assert (native_library(tmp_path), speculation_library(tmp_path)) == (None, None)
    assert caplog.text.count("noexec;") == 2
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert (native_library(tmp_path), speculation_library(tmp_path)) == (None, None)
    assert caplog.text.count("$CXX is set") == 2


def test_programs_that_cannot_be_kept_are_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = CompileCache(tmp_path / "file" / "compiled")
    for key in "one", "two":
        cache.put(key, b"a program")
    assert caplog.text.count("Not a directory; each start will compile again") == 1
