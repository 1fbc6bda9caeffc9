import subprocess
import sys

from tests.helpers import ROOT


def test_the_roofline_runs_with_no_web_stack_and_no_download(cache_dir):
    absent = "fastapi", "uvicorn", "grpc", "google.protobuf", "huggingface_hub", "gguf", "torch", "cryptography"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from bench.roofline import main; main()"
    flags = "--model glm-4.7-flash --format Q4_K --layers 1 --experts 4 --contexts 9 --repeats 1 --no-transformers"
    command = [sys.executable, "-c", script, *flags.split(), "--cache-dir", cache_dir]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    table = {name: cells for name, *cells in (line.split(" | ") for line in done.stdout.splitlines())}
    assert {"| 1 row", "| 64 rows", "| 20 sequences of 3 rows", "| prefill of 64"} < table.keys()
    assert 39 < float(table["| 1 row"][2]) < 45, "megabytes: 69 million weights in attention and five experts"
