"""Chooses the C++ compiler: `$CXX`, or else the system's if it works, or else the one that pip installs with us."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from models.kernels import zig

SYSTEM_NAMES = "c++", "g++", "clang++"
ZIG = sys.executable, "-P", zig.__file__  # Without -P, our `select.py` would hide Python's.
MAC_STUBS = "/usr/bin/"
XCODE_SELECT = "/usr/bin/xcode-select"


class BuildError(Exception):
    """The kernels cannot be built or used here."""


def native_compiler() -> list[str]:
    """The command that compiles for this processor."""
    return system_compiler() or zig_compiler()


def system_compiler() -> list[str] | None:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise BuildError(f"$CXX is set, and its compiler {named[0]} was not found")
        return [*named, _native_flag()]
    return next(([name, _native_flag()] for name in SYSTEM_NAMES if _works(name)), None)


def zig_compiler() -> list[str]:
    if not zig.find_zig():
        raise BuildError("no C++ compiler was found, and `pip install ziglang` brings one")
    return [*ZIG, _native_flag()]


def name_of(command: Sequence[str]) -> str:
    return "zig" if tuple(command[: len(ZIG)]) == ZIG else command[0]


def _native_flag() -> str:
    return "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def _works(name: str) -> bool:
    """One may lack its headers, C++17, or knowledge of this processor."""
    path = shutil.which(name)
    if not path or _is_mac_stub(path):
        return False
    headers = "-include", "optional", "-include", "cstdint"
    return _output_of([path, _native_flag(), "-std=c++17", *headers, "-E", "-x", "c++", os.devnull]) is not None


def _is_mac_stub(path: str) -> bool:
    """Without Xcode's tools a Mac still has a `c++`, and running it opens a dialog."""
    if sys.platform != "darwin" or not os.path.realpath(path).startswith(MAC_STUBS):
        return False
    return not os.path.isdir((_output_of([XCODE_SELECT, "--print-path"]) or "").strip())


def _output_of(command: Sequence[str]) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError:
        return None
    return None if done.returncode else done.stdout
