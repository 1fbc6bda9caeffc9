"""What can be shown of a Mac without one."""

import subprocess
import sys

import jax
import pytest

from engine.errors import SettingsError
from engine.speculation.build import BINDINGS
from engine.stage.hardware import machine, topology
from models.kernels import build
from models.kernels.cpu import setup
from models.kernels.cuda import library
from models.kernels.cuda.formats import macros
from models.quant.formats import FORMATS

SOURCES = {
    "the CPU kernels": ("apple_m2", setup.SOURCES / "bindings.cc"),  # The first to have i8mm.
    "the draft trees": ("apple_m1", BINDINGS),
    "the emulator": ("apple_m1", *library.EMULATOR_FLAGS, library.BINDINGS),
    "its products": ("apple_m1", *library.EMULATOR_FLAGS, *macros(FORMATS["Q4_K"]), library.PRODUCTS),
}


@pytest.mark.parametrize("name", SOURCES)
def test_our_cpp_compiles_for_apple_silicon(tmp_path, name):
    chip, *source = SOURCES[name]
    compiler = sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", f"-mcpu={chip}"
    flags = *build.FLAGS, f"-I{jax.ffi.include_dir()}", *source, "-O0", "-g0", "-fno-sanitize=all"
    done = subprocess.run([*compiler, *flags, "-c", "-o", tmp_path / "built.o"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_mac_gets_its_own_advice_on_devices_and_counts_its_performance_cores(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SettingsError, match="a Mac computes on its CPU"):
        machine.find_devices("gpu")
    monkeypatch.setattr(topology, "_sysctl", {"hw.perflevel0.physicalcpu": 10, "hw.physicalcpu": 14}.get)
    assert topology.fast_cores() == 10
