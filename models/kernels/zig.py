"""A program that takes a C++ compiler's arguments, and builds with the clang in the `ziglang` package.

It imports nothing of ours, so that it starts at once.
"""

import hashlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

RUNTIME = Path(__file__).parent / "csrc" / "zig_runtime.cc"
GLIBC = "2.27"  # The oldest that jaxlib runs on.


def find_zig() -> Path | None:
    package = importlib.util.find_spec("ziglang")
    return Path(package.origin).with_name("zig") if package and package.origin else None


def target() -> list[str]:
    """With a named target zig uses its own headers, and looks for no compiler or SDK of the system's."""
    processor = platform.machine().replace("arm64", "aarch64")
    return ["-target", f"{processor}-macos" if sys.platform == "darwin" else f"{processor}-linux-gnu.{GLIBC}"]


def code_flags(arguments: Sequence[str]) -> list[str]:
    """Undoes zig's own choices: -O2 for any level, frame pointers, debugging information and generic tuning."""
    levels = [argument for argument in arguments if argument.startswith("-O")]
    flags = ["-g0", "-fomit-frame-pointer", *(["-Xclang", levels[-1]] if levels else [])]
    if platform.machine() == "x86_64":
        # With no name, it tunes for the target. On Intel, clang would otherwise cut some 512-bit vectors in two.
        flags += "-Xclang", "-tune-cpu", "-Xclang", "", "-mprefer-vector-width=512"
    return flags


def steps(zig: Path, arguments: Sequence[str], folder: Path) -> list[list[list[str]]]:
    """The commands of one step run at the same time."""
    compiler = [str(zig), "c++", *target()]
    if "-dM" in arguments:  # The macros name a build in the cache, so a change to this file must show in them.
        return [[[*compiler, *arguments, f"-DFARSTAGE_ZIG={hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"]]]
    if "-shared" not in arguments or sys.platform == "darwin":
        return [[[*compiler, *arguments, *code_flags(arguments)]]]
    # Left to itself, zig would first build all of libc++, which takes several times as long as our sources do.
    at = arguments.index("-o")
    inputs = [argument for argument in (*arguments[:at], *arguments[at + 2 :]) if argument != "-shared"]
    ours, runtime = str(folder / "ours.o"), str(folder / "runtime.o")
    sources = zig.parent / "lib"
    runtime_flags = [f"-I{sources / name}" for name in ("", "libcxx/src", "libcxx/libc")]
    runtime_flags += "-std=c++23", "-O1", "-Xclang", "-O0", "-g0", "-w", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"
    # Bound to itself, the library cannot take half of an exception's machinery from jaxlib's libstdc++.
    link_flags = "-shared", "-O2", "-s", "-rtlib=none", "-Wl,--gc-sections,-z,defs,-Bsymbolic"
    return [
        [
            [*compiler, *inputs, *code_flags(arguments), "-c", "-o", ours],
            [*compiler, *runtime_flags, "-ffunction-sections", "-fdata-sections", str(RUNTIME), "-c", "-o", runtime],
        ],
        [[str(zig), "cc", *target(), *link_flags, ours, runtime, "-lunwind", "-o", arguments[at + 1]]],
    ]


def main(arguments: Sequence[str]) -> int:
    zig = find_zig()
    if not zig:
        sys.exit("error: the ziglang package is not installed")
    # Beside the output, whose owner clears up even if this process is killed.
    beside = Path(arguments[arguments.index("-o") + 1]).parent if "-shared" in arguments else None
    with tempfile.TemporaryDirectory(prefix="farstage-zig-", dir=beside) as folder:
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        for commands in steps(zig, arguments, Path(folder)):
            try:
                processes = [subprocess.Popen(command, env=environment) for command in commands]
            except OSError as error:
                sys.exit(f"error: {zig} cannot be run: {error.strerror}")
            statuses = [process.wait() for process in processes]
            if any(statuses):
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
