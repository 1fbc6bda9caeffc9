"""Downloads, from a Hugging Face on loopback."""

import hashlib
import http.server
import json
import re
import shutil
import threading
import types
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import jax
import numpy as np
import pytest

from engine import Engine, Sampling, Speculation
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import compare, report_weights
from models.checkpoint.loader import tensors_of
from models.checkpoint.packing import write_package
from models.errors import ModelError
from models.hub import client as hub_client
from models.hub import spans as hub_spans
from models.trunk import Trunk
from tests import writers
from tests.damage import DAMAGES, zero
from tests.helpers import PATIENCE, finish, load_layers, quiet
from tests.in_process import buckets

LAYERS = range(1, 3)
EMBEDDING = "model.embed_tokens.weight"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, server = urllib.parse.unquote(self.path.partition("?")[0]), self.server
        files = {
            file.relative_to(server.folder).as_posix(): file for file in server.folder.rglob("*") if file.is_file()
        }
        name, headers = path.partition("/resolve/")[2].partition("/")[2], {"X-Repo-Commit": server.commit}
        if "example/tiny" not in path or "/revision/none" in path or ("/tree/" in path and vars(server).get("mirror")):
            status, code = (
                (403, "GatedRepo")
                if "gated" in path
                else (404, "RevisionNotFound" if "tiny" in path else "RepoNotFound")
            )
            data, headers = b"", {"X-Error-Code": code}
        elif "/api/" in path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            info = {"id": "example/tiny", "sha": server.commit}
            if vars(server).get("mirror"):
                info["siblings"] = [{"rfilename": name} for name in files]
            status, data = 200, json.dumps(listing if "/tree/" in path else info).encode()
        else:
            data = files[name].read_bytes()
            headers["ETag"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            headers |= server.headers_for(name, data)
            data = server.spoil(name, data)
            status = 200
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start, end = int(span[1]), min(int(span[2]) + 1, len(data))
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
                status, data = 206 if start < end else 416, data[start:end]
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        return name, data

    def do_GET(self):
        if status := getattr(self.server, "trouble", lambda: None)():
            return self.send_error(status)
        name, data = self.do_HEAD()
        self.server.drops -= 1
        data = data[:1000] if self.server.drops >= 0 else data
        self.server.sent.append((name, len(data)))
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.commit, server.folder = [], "a" * 40, tmp_path
        server.drops, server.spoil, server.headers_for = 0, lambda name, data: data, lambda name, data: {}
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
        )
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("models.checkpoint.fetching.HUB", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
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


@pytest.fixture
def clock(monkeypatch):
    """The downloader's pauses take no time."""
    clock = types.SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(hub_client, "time", clock)
    return clock


@pytest.fixture
def embedding(hub, checkpoint, tmp_path):
    """`fetch()` downloads one tensor as a new start would, and checks its values."""
    hub.folder = checkpoint("llama")[1]
    expected = writers.tensors_in(hub.folder)[EMBEDDING].numpy()
    Checkpoint("example/tiny", tmp_path).tensors.has(EMBEDDING)
    hub.sent = []

    def fetch():
        store = Checkpoint("example/tiny", tmp_path).tensors
        store.fetch([EMBEDDING], quiet)
        np.testing.assert_array_equal(store.values(EMBEDDING), expected)

    return types.SimpleNamespace(fetch=fetch, size=expected.nbytes)


def bytes_sent(hub):
    return sum(size for _, size in hub.sent)


def test_a_dropped_connection_goes_on_from_its_last_byte(hub, embedding):
    hub.drops = 7
    embedding.fetch()
    assert (len(hub.sent), bytes_sent(hub)) == (8, embedding.size)


def test_one_tensor_comes_over_several_connections(hub, embedding, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_spans, "BLOCK", -(-embedding.size // 4))
    monkeypatch.setattr(hub_spans, "SHORTEST_RUN", 1)
    all_open = threading.Barrier(4, timeout=PATIENCE)
    hub.trouble = lambda: quiet(all_open.wait())
    embedding.fetch()
    assert (len(hub.sent), bytes_sent(hub)) == (4, embedding.size)
    assert not list(tmp_path.glob(f"hub-v1/**/*+{hub_spans.BLOCK}*"))


def test_a_restart_resumes_inside_a_tensor(hub, embedding, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_spans, "BLOCK", 900)
    hub.drops = 5
    hub.trouble = lambda: 404 if len(hub.sent) == 5 else None
    with pytest.raises(ModelError, match=r"cannot download example/tiny/model\.safetensors"):
        embedding.fetch()
    blocks = list(tmp_path.glob("hub-v1/**/*+900"))
    assert len(blocks) == 5
    zero(blocks[0])
    hub.sent, hub.trouble = [], quiet
    embedding.fetch()
    assert bytes_sent(hub) == embedding.size - 4 * 900


def test_stages_that_share_a_cache_download_one_tensor_together(embedding, monkeypatch):
    monkeypatch.setattr(hub_spans, "BLOCK", 4000)
    with ThreadPoolExecutor(4) as threads:
        for started in [threads.submit(embedding.fetch) for _ in range(4)]:
            started.result()


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_of_minutes_is_waited_out(hub, embedding, clock, caplog, status):
    hub.trouble = lambda: status if clock.now < 600 else None
    embedding.fetch()
    assert 600 <= clock.now <= 600 + hub_client.LONGEST_PAUSE_SECONDS
    assert 1 <= caplog.text.count("trying again for up to 30 minutes") <= 10


def test_an_outage_with_no_end_is_an_error(hub, embedding, clock):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=r"cannot download example/tiny/model\.safetensors: .*refused"):
        embedding.fetch()
    assert clock.now == pytest.approx(hub_client.OUTAGE_SECONDS, abs=hub_client.LONGEST_PAUSE_SECONDS)


def test_an_hour_in_which_a_whole_file_kept_coming_is_no_outage(clock, monkeypatch):
    def download(*_, tqdm_class, **__):
        if clock.now > 4 * 3600:
            return "done"
        clock.sleep(3600)
        tqdm_class().update(1000)
        raise ConnectionResetError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub_client.HubClient("example/tiny").download("big", "a" * 40, quiet, force=False).name == "done"


def start(cache_dir, model="example/tiny"):
    """All that a start reads of a checkpoint, for one of its layers."""
    checkpoint = Checkpoint(str(model), cache_dir)
    names = sorted(tensors_of(lambda weights: Trunk(weights, checkpoint.config, range(1, 2)), checkpoint.tensors))
    checkpoint.tensors.fetch(names, quiet)
    values = [checkpoint.tensors.values(name).tobytes() for name in names]
    return checkpoint.fingerprint, checkpoint.text("tokenizer.json"), values


def cached_files(cache_dir):
    """With the Hugging Face cache, which the systemd unit keeps in ours."""
    paths = [*cache_dir.glob("hub-v1/**/*"), *cache_dir.glob("theirs/*/blobs/*")]
    return sorted(path for path in paths if path.is_file())


def forget_checksums(cache_dir):
    """As release 0.2.0 leaves a cache."""
    for path in [*cache_dir.glob("hub-v1/**/*.sum"), *cache_dir.glob("hub-v1/*/*/@default")]:
        path.unlink()


@pytest.fixture
def served(hub, checkpoint, aligned, tmp_path_factory, cache_dir):
    """Puts a tiny model on the hub in some form, and returns a path to it."""

    def serve(form):
        hub.folder = tmp_path_factory.mktemp("served")
        if form == "package":
            write_package(Checkpoint(str(checkpoint("llama")[1]), cache_dir), hub.folder, "none", quiet)
        elif form == "gguf":
            shutil.rmtree(writers.write_gguf(aligned("llama"), hub.folder, "llama", lambda _: "Q8_0", 0)[1])
        elif form == "shards":
            hub.folder = checkpoint("minimax")[1]
        else:
            hub.folder = checkpoint("llama")[1]
        return hub.folder

    return serve


@pytest.mark.parametrize("form", ["ranges", "shards", "gguf", "package"])
def test_whichever_downloaded_file_is_damaged_the_next_start_reads_the_same(served, tmp_path, caplog, form):
    expected = start(tmp_path, served(form))
    start(tmp_path)
    paths = cached_files(tmp_path)
    # Spans differ only in their numbers, so two of each sort of file stand for the rest.
    sorts = {}
    for path in paths:
        sorts.setdefault((re.sub(r"[0-9a-f]{32,}|\d+", "N", str(path))), []).append(path)
    chosen = {path for members in sorts.values() for path in (members[0], members[-1])}
    saved = {path: path.read_bytes() for path in paths}
    for path in sorted(chosen):
        for damage in DAMAGES:
            caplog.clear()
            damage(path)
            hurt = path.exists() and path.read_bytes() != saved[path] and path.suffix != ".sum"
            assert start(tmp_path) == expected, (path, damage)
            assert ("is damaged" in caplog.text) == hurt, (path, damage)
            for added in set(cached_files(tmp_path)) - saved.keys():
                added.unlink()
            path.write_bytes(saved[path])


def test_a_start_on_damaged_downloads_gives_the_same_text(served, tmp_path, cache_dir):
    served("ranges")
    (tmp_path / "kernels").symlink_to(cache_dir / "kernels")

    def text():
        with buckets(), Engine("example/tiny", cache_dir=tmp_path, speculation=Speculation.off(), max_batch=1) as llm:
            return finish(llm.complete("Hello", Sampling(temperature=0, max_tokens=8)))[0]

    expected = text()
    for path in cached_files(tmp_path):
        if path.suffix != ".sum":
            zero(path)
    assert text() == expected


def test_only_what_is_damaged_is_downloaded_again_and_only_once(hub, served, tmp_path, caplog):
    served("shards")
    expected = start(tmp_path)
    snapshot = max(tmp_path.glob("theirs/*/snapshots/*/*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(snapshot.read_bytes())
    data[-1] ^= 1
    snapshot.write_bytes(data)
    hub.sent = []
    assert start(tmp_path) == expected
    assert 0 < bytes_sent(hub) < len(data) / 2
    assert f"{snapshot} is damaged" in caplog.text
    caplog.clear()
    hub.sent = []
    assert start(tmp_path) == expected
    assert (hub.sent, caplog.text) == ([], "")


def test_damage_in_hugging_faces_cache_is_found_again_once_our_checksums_are_gone(served, tmp_path):
    served("shards")
    expected = start(tmp_path)
    for snapshot in tmp_path.glob("theirs/*/snapshots/*/*.safetensors"):
        data = bytearray(snapshot.read_bytes())
        data[-1] ^= 1
        snapshot.write_bytes(data)
    assert start(tmp_path) == expected
    shutil.rmtree(tmp_path / "hub-v1")
    assert start(tmp_path) == expected


def test_a_lost_commit_is_not_traded_for_a_newer_one(hub, served, tmp_path):
    served("ranges")
    start(tmp_path)
    hub.commit = "b" * 40
    for damage in DAMAGES:
        damage(tmp_path / "hub-v1/example--tiny/revisions/@")
        assert Checkpoint("example/tiny", tmp_path).files.commit == "a" * 40


@pytest.mark.parametrize("form", ["ranges", "shards", "package"])
def test_a_cache_with_no_checksums_is_adopted_with_no_request(hub, served, tmp_path, monkeypatch, form):
    monkeypatch.setattr("models.checkpoint.fetching.EXTRA_SHARE", 0)  # Verifying a shard would read its other tensors.
    served(form)
    expected = start(tmp_path)
    files = cached_files(tmp_path)
    forget_checksums(tmp_path)
    hub.sent = []
    assert start(tmp_path) == expected
    assert (hub.sent, cached_files(tmp_path)) == ([], files)


@pytest.mark.parametrize("form", ["ranges", "shards", "gguf"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_with_no_checksums_is_not_adopted(served, tmp_path, form, damage):
    served(form)
    expected = start(tmp_path)
    forget_checksums(tmp_path)
    for path in cached_files(tmp_path):
        damage(path)
    assert start(tmp_path) == expected


def test_zeros_that_belong_are_adopted(hub, checkpoint, tmp_path, clock, caplog):
    tensors = writers.tensors_in(checkpoint("llama")[1])
    tensors["model.layers.1.mlp.up_proj.weight"][8:] = 0
    hub.folder = writers.rewritten(checkpoint("llama")[1], tmp_path / "padded", tensors)
    expected = start(tmp_path)
    forget_checksums(tmp_path)
    hub.trouble = lambda: 503
    assert start(tmp_path) == expected
    assert "has runs of zeros" in caplog.text
    assert clock.now == 0
    hub.sent, hub.trouble = [], quiet
    assert start(tmp_path) == expected
    assert 0 < bytes_sent(hub) <= 8 * 512


def test_comparing_weights_downloads_only_samples_and_never_waits(hub, aligned, tmp_path, clock):
    hub.folder = aligned("llama")
    theirs = Checkpoint(str(hub.folder), tmp_path)
    report = report_weights(theirs, LAYERS)
    ours = Checkpoint("example/tiny", tmp_path)
    ours.layer_digest(LAYERS[0])
    hub.trouble = lambda: 503
    difference, unread = compare(ours, report)
    assert (difference, bool(unread)) == (None, True)
    assert clock.now == 0
    hub.sent, hub.trouble = [], quiet
    assert compare(Checkpoint("example/tiny", tmp_path), report) == (None, {})
    assert 0 < max(size for _, size in hub.sent) <= 2 * 1024 * 4
    assert bytes_sent(hub) < own_bytes(hub.folder, tmp_path) / 20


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


def test_a_mirror_that_lists_no_commit_serves(hub, checkpoint, tmp_path):
    hub.folder, hub.mirror = checkpoint("llama")[1], True
    assert "model.safetensors" in Checkpoint("example/tiny", tmp_path).files.names()


def test_only_a_named_revision_follows_the_hub(hub, checkpoint, tmp_path):
    hub.folder = checkpoint("llama")[1]
    Checkpoint("example/tiny", tmp_path)
    hub.commit = "b" * 40
    assert [Checkpoint("example/tiny", tmp_path, revision).files.commit[0] for revision in (None, "main")] == [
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
