import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.loader import load, tensors_of
from models.errors import ModelError
from models.trunk import Trunk
from tests.helpers import ROOT


def load_layers(folder, layers, cache_dir):
    checkpoint = Checkpoint(str(folder), cache_dir)
    return load(lambda weights: Trunk(weights, checkpoint.config, layers), checkpoint, "float32", None, lambda *_: None)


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
    assert len(load_layers(copy, range(1, 2), tmp_path).layers) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(copy, tmp_path, encoding):
    before = Checkpoint(str(copy), tmp_path).fingerprint
    (copy / "config.json").write_text((copy / "config.json").read_text(), encoding, newline="\r\n")
    assert Checkpoint(str(copy), tmp_path).fingerprint == before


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
        (lambda folder, shard: edit_config(folder, model_type="gpt2"), "'gpt2' is not supported"),
        (lambda folder, shard: edit_config(folder, hidden_size=64), "but the config implies"),
        (lambda folder, shard: edit_config(folder, rope_parameters={"rope_type": "yarn"}), "rope_type.*'yarn'"),
        (lambda folder, shard: edit_config(folder, quantization_config={"quant_method": "fp8"}), "quantised"),
    ],
)
def test_damage_is_named(copy, tmp_path, damage, message):
    damage(copy, min(copy.glob("*.safetensors")))
    with pytest.raises(ModelError, match=message):
        load_layers(copy, range(4), tmp_path)


def test_a_stage_downloads_only_its_own_tensors_and_only_once(checkpoint, tmp_path):
    folder, sent = checkpoint("llama")[1], []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if "example/tiny" not in self.path:
                self.send_error(404)
                return name, b""
            listing = [{"type": "file", "path": file.name, "size": 1, "oid": "0"} for file in folder.iterdir()]
            data = json.dumps(listing).encode() if "/api/" in self.path else (folder / name).read_bytes()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            data = data[int(span[1]) : int(span[2]) + 1] if span else data
            self.send_response(206 if span else 200)
            for header in ("Content-Length", len(data)), ("ETag", name.replace(".", "")), ("X-Repo-Commit", "a" * 40):
                self.send_header(*header)
            self.end_headers()
            return name, data

        def do_GET(self):
            name, data = self.do_HEAD()
            sent.extend([len(data)] * name.endswith("safetensors"))
            self.wfile.write(data)

    script = (
        "import sys, pathlib, jax; from tests.models.test_checkpoint import load_layers\n"
        "trunk = load_layers(sys.argv[1], range(1, 3), pathlib.Path(sys.argv[2]))\n"
        "print([float(leaf.sum()) for leaf in jax.tree.leaves(trunk)])"
    )

    def sums(model):
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
        }
        command = [sys.executable, "-c", script, str(model), str(tmp_path)]
        return subprocess.run(command, env=os.environ | hub, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert sums("example/tiny") == sums(folder) == sums("example/tiny")
        server.shutdown()
    local = Checkpoint(str(folder), tmp_path)
    own = sum(local.tensor(name).size for name in tensors_of(lambda weights: Trunk(weights, local.config, range(1, 3))))
    header = 8 + int.from_bytes((folder / "model.safetensors").read_bytes()[:8], "little")
    assert sum(sent) == own + header
