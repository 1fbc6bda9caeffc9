"""Downloads, from a Hugging Face on loopback."""

import http.server
import json
import re
import shutil
import threading
import types
import urllib.parse

import huggingface_hub
import jax
import numpy as np
import pytest

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.loader import tensors_of
from models.checkpoint.packing import write_package
from models.errors import ModelError
from models.trunk import Trunk
from tests import writers
from tests.helpers import load_layers, quiet

LAYERS = range(1, 3)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, server = urllib.parse.unquote(self.path.partition("?")[0]), self.server
        files = {
            file.relative_to(server.folder).as_posix(): file for file in server.folder.rglob("*") if file.is_file()
        }
        name, headers = path.partition("/resolve/")[2].partition("/")[2], {"X-Repo-Commit": server.commit}
        if "example/tiny" not in path or "/revision/none" in path:
            status, code = (
                (403, "GatedRepo")
                if "gated" in path
                else (404, "RevisionNotFound" if "tiny" in path else "RepoNotFound")
            )
            data, headers = b"", {"X-Error-Code": code}
        elif "/api/" in path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            status, data = (
                200,
                json.dumps(listing if "/tree/" in path else {"id": "example/tiny", "sha": server.commit}).encode(),
            )
        else:
            span, data = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")), files[name].read_bytes()
            status, data = (206, data[int(span[1]) : int(span[2]) + 1]) if span else (200, data)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data), "ETag": re.sub(r"\W", "", name)}).items():
            self.send_header(*header)
        self.end_headers()
        return name, data

    def do_GET(self):
        name, data = self.do_HEAD()
        self.server.sent.append((name, len(data)))
        self.server.drops -= 1
        self.wfile.write(data[:9] if self.server.drops >= 0 else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.commit, server.folder = [], "a" * 40, tmp_path
        server.drops = 0
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
        )
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_loads_once(hub, name, local, cache_dir):
    """Returns what was sent."""
    expected = jax.tree.leaves(load_layers(local, LAYERS, cache_dir))
    np.testing.assert_equal(
        jax.device_get(jax.tree.leaves(load_layers(name, LAYERS, cache_dir))), jax.device_get(expected)
    )
    sent, hub.sent, hub.commit, hub.folder = hub.sent, [], "b" * 40, None  # Any further request would fail.
    load_layers(name, LAYERS, cache_dir)
    return sent


def own_bytes(place, cache_dir):
    model = Checkpoint(str(place), cache_dir)
    return model.tensors.stored_bytes(tensors_of(lambda weights: Trunk(weights, model.config, LAYERS), model.tensors))


def test_a_stage_downloads_only_its_own_tensors_and_resumes(hub, checkpoint, tmp_path):
    hub.folder = folder = checkpoint("llama")[1]
    model = Checkpoint("example/tiny", tmp_path)
    model.tensors.fetch(["model.layers.1.mlp.up_proj.weight"], quiet)  # As an interrupted start leaves it.
    sent = assert_loads_once(hub, "example/tiny", folder, tmp_path)
    header = 8 + int.from_bytes((folder / "model.safetensors").read_bytes()[:8], "little")
    assert sum(size for name, size in sent if name.endswith("safetensors")) == own_bytes(folder, tmp_path) + header


def test_a_dropped_connection_is_tried_again_and_a_dead_one_is_an_error(hub, checkpoint, tmp_path):
    hub.folder, names = checkpoint("llama")[1], ["model.layers.1.mlp.up_proj.weight"]
    store = Checkpoint("example/tiny", tmp_path).tensors
    store.has(names[0])
    hub.drops = 99
    with pytest.raises(ModelError, match=r"cannot download example/tiny/model\.safetensors"):
        store.fetch(names, quiet)
    hub.sent, hub.drops = [], 2
    store.fetch(names, quiet)
    assert len(hub.sent) == 3


def test_a_name_picks_a_set_of_gguf_files(hub, aligned, tmp_path):
    (folder := tmp_path / "repo/UD-Q4_K_XL").mkdir(parents=True)
    hub.folder, (path, values) = (
        folder.parent,
        writers.write_gguf(aligned("minimax"), folder, "minimax", lambda _: "Q4_K", 8),
    )
    shutil.rmtree(values)
    (hub.folder / "tiny-Q8_0.gguf").write_text("another")
    for name, message in ("example/tiny", "several GGUF models"), ("example/tiny:Q2_K", "no GGUF model Q2_K"):
        with pytest.raises(ModelError, match=f"{message}.*tiny-Q4_K_XL, tiny-Q8_0"):
            Checkpoint(name, tmp_path)
    sent = assert_loads_once(hub, "example/tiny:Q4_K_XL", path, tmp_path)
    assert sum(size for _, size in sent) < sum(file.stat().st_size for file in folder.iterdir())


def test_a_stage_downloads_only_its_parts_of_a_package(hub, checkpoint, tmp_path):
    hub.folder = folder = tmp_path / "package"
    write_package(Checkpoint(str(checkpoint("glm")[1]), tmp_path), folder, "none", quiet)
    sent = assert_loads_once(hub, "example/tiny", folder, tmp_path)
    assert {name.partition("/")[0] for name, _ in sent if "/" in name} == {"layer-1", "layer-2"}


def test_only_a_named_revision_follows_the_hub(hub, checkpoint, tmp_path):
    hub.folder = checkpoint("llama")[1]
    Checkpoint("example/tiny", tmp_path)
    hub.commit = "b" * 40
    assert [Checkpoint("example/tiny", tmp_path, revision).files._commit[0] for revision in (None, "main")] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("example/gated", None, "is gated"),
        ("example/none", None, "neither a folder nor"),
        ("example/tiny", "none", "no such revision"),
    ],
)
def test_a_refusal_is_explained(hub, tmp_path, name, revision, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint(name, tmp_path, revision)


def test_a_full_disk_is_refused_before_the_download(hub, checkpoint, tmp_path, monkeypatch):
    hub.folder = checkpoint("llama")[1]
    model = Checkpoint("example/tiny", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    with pytest.raises(ModelError, match=r"downloading example/tiny needs .* free"):
        model.tensors.fetch(["model.norm.weight"], quiet)
