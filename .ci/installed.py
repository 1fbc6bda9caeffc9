"""Run by `.ci/package` with an installed copy of Farstage: serves a real model, and chats with it."""

import importlib.metadata
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

source, cache = sys.argv[1:]
farstage = Path(sys.executable).with_name("farstage")
flags = "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--local-stages=2", "--link-rtt-ms=25", "--max-context=256"
# --threads is refused where the tuned kernels are not in use.
command = [farstage, "serve", *flags, "--port=0", f"--cache-dir={cache}", "--threads=1"]
has_compiler = any(map(shutil.which, ("c++", "g++", "clang++")))
log = ""
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr or ():
            if line.startswith("ready at "):
                break
            print(line, end="", file=sys.stderr)
            log += line
        else:
            sys.exit("the server ended before it was ready")
        assert has_compiler or "building the CPU kernels with zig" in log
        url = line.split()[2].removesuffix("/v1:")
        chat = [farstage, "prompt", "--once", f"--url={url}", "--temperature=0", "--max-tokens=12"]
        said = subprocess.check_output(chat, input="What is the capital of France?\n", text=True)
        assert "Paris" in said, said
        repeat = {"prompt": "one two three " * 8, "temperature": 0, "max_tokens": 24}
        timings = httpx.post(f"{url}/v1/completions", json=repeat, trust_env=False, timeout=120).json()["timings"]
        assert timings["draft_n_accepted"], timings
        assert "farstage" in httpx.get(url, trust_env=False).text.lower()
        for file in Path(__file__).parents[1].glob("engine/api/page/*.[jc]s*"):
            assert httpx.get(f"{url}/page/{file.name}", trust_env=False).is_success, file.name
    finally:
        server.terminate()
versions = f"Python {platform.python_version()} with JAX {importlib.metadata.version('jax')}"
print(f"from {source}, {versions} serves a chat{'' if has_compiler else ', with no compiler on the path'}")
