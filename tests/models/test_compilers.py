"""Which compiler is chosen, and what zig makes of our flags. `.ci/package` serves with the libraries that it builds."""

import logging
import platform
import subprocess
import sys
import time

import pytest

from models.kernels import build, compilers, zig
from models.kernels.compilers import BuildError, name_of, native_compiler


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script on a path that is otherwise empty. It leaves a mark if it is run."""
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, body="exit 0"):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\n: > {path}.ran\n{body}\n")
        path.chmod(0o700)
        return path

    return write


def chosen():
    return name_of(native_compiler())


def test_cxx_comes_before_a_working_system_compiler_and_that_before_zig(install, monkeypatch):
    assert chosen() == "zig"
    install("c++", "exit 1")
    assert chosen() == "zig"
    install("clang++")
    assert chosen() == "clang++"
    install("mine")
    monkeypatch.setenv("CXX", "mine -g")
    assert native_compiler()[:2] == ["mine", "-g"]
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BuildError, match=r"\$CXX is set"):
        native_compiler()


def test_without_zig_either_the_cure_is_named(install, monkeypatch):
    monkeypatch.setattr(zig, "find_zig", lambda: None)
    with pytest.raises(BuildError, match="pip install ziglang"):
        native_compiler()


def test_a_macs_stub_is_run_only_with_the_tools_behind_it(install, monkeypatch, tmp_path):
    install("c++")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(compilers, "MAC_STUBS", str(tmp_path.resolve()))
    for answer in "exit 2", f"echo {tmp_path}/deleted":
        monkeypatch.setattr(compilers, "XCODE_SELECT", str(install("xcode-select", answer)))
        assert chosen() == "zig"
    assert not (tmp_path / "c++.ran").exists()
    install("xcode-select", f"echo {tmp_path}")
    assert chosen() == "c++"


def macros(*compiler):
    return build.run([*compiler, "-dM", "-E", "-x", "c++", "/dev/null"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_zigs_macros_name_this_processor_and_leave_nothing_at_home(tmp_path, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    ours, systems = macros(*compilers.zig_compiler()), macros(*native_compiler())
    assert ours == macros(*compilers.zig_compiler()) != macros(*compilers.ZIG, "-march=x86_64")
    for name in "AVX2", "FMA", "F16C", "AVX512F", "AVX512BW", "AVX512VNNI":
        assert (f"__{name}__" in ours) == (f"__{name}__" in systems)
    assert "__AMX_INT8__" in macros(*compilers.ZIG, "-march=sapphirerapids")
    assert not list(tmp_path.iterdir())


def test_zig_optimises_as_far_as_it_is_asked_to(tmp_path):
    source = tmp_path / "empty.cc"
    source.touch()
    command = [*compilers.zig_compiler(), *build.FLAGS, "-###", "-c", source, "-o", tmp_path / "empty.o"]
    said = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert [word for word in said if word.startswith('"-O')][-1] == '"-O3"'


def test_a_slow_build_says_that_it_goes_on_and_one_ahead_of_need_is_silent(tmp_path, monkeypatch, caplog):
    def compile_slowly(command, library):
        time.sleep(0.2)
        library.write_text("built")
        return library

    monkeypatch.setattr(build, "REPORT_SECONDS", 0.01)
    monkeypatch.setattr(build, "_compile", compile_slowly)
    caplog.set_level(logging.INFO)
    source = tmp_path / "source" / "answer.cc"
    source.parent.mkdir()
    ahead = build.build(["c++"], source, tmp_path, what="it", toolchain="one", ahead=True)
    assert ahead.exists()
    assert (build.build(["c++"], source, tmp_path, what="it", toolchain="one"), caplog.text) == (ahead, "")
    build.build(compilers.ZIG, source, tmp_path, what="it", toolchain="another")
    assert "building it with zig, once" in caplog.text
    assert "still building it, after" in caplog.text
