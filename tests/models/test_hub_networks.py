"""Downloads as users meet them: through Xet, behind a portal or a proxy, offline, and from the Hugging Face cache."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from huggingface_hub.utils._xet import abort_xet_session

from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError
from models.hub import client as hub_client
from tests import writers
from tests.helpers import PATIENCE, free_port
from tests.models import test_hub
from tests.models.test_hub import start

hub, served, clock = test_hub.hub, test_hub.served, test_hub.clock
WEIGHTS = "model.safetensors"
CHUNK = 1 << 16


def answer(handler, status, body=b"", headers=(), length=None):
    handler.send_response(status)
    for header in (dict(headers) | {"Content-Length": length or len(body)}).items():
        handler.send_header(*header)
    handler.end_headers()
    if handler.command == "GET":
        handler.wfile.write(body)


class XetHub(test_hub.Hub):
    """As much of Xet's storage as the real `hf_xet` needs, to fetch one file of uncompressed chunks."""

    def do_GET(self):
        if not self.path.startswith(("/xet/", "/v1/", "/v2/")):
            return super().do_GET()
        server, here = self.server, huggingface_hub.constants.ENDPOINT
        if self.path == "/xet/token":
            headers = {"X-Xet-Cas-Url": here, "X-Xet-Access-Token": "none", "X-Xet-Token-Expiration": 2**32}
            return answer(self, 200, headers=headers)
        if isinstance(server.fault, int):
            return answer(self, server.fault)
        data = (server.folder / WEIGHTS).read_bytes()
        chunks = [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]
        stored = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        if self.path == "/xet/chunks":
            return answer(self, 206, stored[: len(stored) // 2] if server.fault else stored, length=len(stored))
        if self.path.startswith("/v2/"):
            return answer(self, 404)
        every, name = {"start": 0, "end": len(chunks)}, "2" * 64
        place = {"range": every, "url": f"{here}/xet/chunks", "url_range": {"start": 0, "end": len(stored) - 1}}
        terms = [{"hash": name, "unpacked_length": len(data), "range": every}]
        plan = {"offset_into_first_range": 0, "terms": terms, "fetch_info": {name: [place]}}
        answer(self, 200, json.dumps(plan).encode())


@pytest.fixture
def xet(hub, served, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    stored = {"X-Xet-Hash": "1" * 64, "X-Xet-Refresh-Route": f"{huggingface_hub.constants.ENDPOINT}/xet/token"}
    hub.headers_for = lambda name, data: stored | {"ETag": hashlib.sha256(data).hexdigest()} if name == WEIGHTS else {}
    hub.RequestHandlerClass, hub.fault = XetHub, None
    abort_xet_session()  # A session reads those variables once, and the process shares it.
    yield served("ranges")
    abort_xet_session()


@pytest.mark.parametrize("fault", [None, 503, 429, "dropped"])
def test_a_whole_file_outlasts_xets_faults_and_counts_once(hub, xet, tmp_path, caplog, fault):
    hub.fault, tensors, shown = fault, writers.tensors_in(xet), []
    store = Checkpoint("example/tiny", tmp_path).tensors
    store.fetch(tensors, lambda activity, done, total: activity == "downloading" and shown.append(done / total))
    assert all(store.values(name).tobytes() == tensor.numpy().tobytes() for name, tensor in tensors.items())
    assert (shown[-1], sorted(shown)) == (1, shown)
    assert ("through Xet" in caplog.text) == bool(fault)
    assert bool(list(tmp_path.glob(f"theirs/*/snapshots/*/{WEIGHTS}"))) != bool(fault)


def test_xets_two_counts_of_a_file_are_one(hub, xet):
    counts = []
    hub_client.HubClient("example/tiny").download(WEIGHTS, hub.commit, counts.append, force=False)
    assert sum(counts) == (xet / WEIGHTS).stat().st_size


def test_a_whole_file_that_starts_again_counts_once(clock, monkeypatch):
    def download(*_, tqdm_class, **__):
        tqdm_class(total=1000).update(1000 if clock.now else 600)
        if not clock.now:
            raise ConnectionResetError
        return "done"

    counts = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    hub_client.HubClient("example/tiny").download("big", "a" * 40, counts.append, force=False)
    assert sum(counts) == 1000


PORTALS = {
    "page": (200, b"<html>Sign in</html>", {"Content-Type": "text/html"}),
    "latin": (200, "<html>Caf\xe9</html>".encode("latin-1"), {"Content-Type": "text/html"}),
    "json": (200, b'{"captive": true}', {"Content-Type": "application/json"}),
    "loop": (302, b"", {"Location": "/sign-in"}),
    "511": (511, b"", {}),
}
PROXIES = {"socks5": "socks5://127.0.0.1:{}", "socks4": "socks4://127.0.0.1:{}", "malformed": "http://127.0.0.1:{}x"}


@pytest.fixture
def cut_off(hub, monkeypatch):
    """Puts a captive portal, or a proxy that does not work, between this process and the hub."""

    class Portal(test_hub.Hub):
        def do_GET(self):
            answer(self, *hub.portal)

        do_HEAD = do_GET

    def cut(obstacle):
        if obstacle in PORTALS:
            hub.RequestHandlerClass, hub.portal = Portal, PORTALS[obstacle]
            return
        for scheme in "http", "https", "no", "all":
            monkeypatch.delenv(f"{scheme}_proxy", raising=False)
            monkeypatch.delenv(f"{scheme.upper()}_PROXY", raising=False)
        monkeypatch.setenv("ALL_PROXY", PROXIES[obstacle].format(free_port()))
        huggingface_hub.close_session()

    yield cut
    huggingface_hub.close_session()


def download_as_other_tools_do(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            huggingface_hub.hf_hub_download("example/tiny", path.relative_to(folder).as_posix())


@pytest.mark.parametrize("obstacle", [*PORTALS, *PROXIES])
def test_behind_a_portal_or_a_bad_proxy_a_cached_model_starts_and_any_other_is_one_line(
    served, cut_off, clock, tmp_path, obstacle
):
    folder = served("ranges")
    expected = start(tmp_path, folder)
    start(tmp_path)
    Checkpoint("example/tiny", tmp_path / "unfinished")
    cut_off(obstacle)
    assert start(tmp_path) == expected
    assert Checkpoint("example/tiny", tmp_path, "a" * 40).fingerprint == expected[0]
    for cache_dir in tmp_path / "empty", tmp_path / "unfinished":
        with pytest.raises(ModelError, match=r"\A(cannot download )?example/tiny.*\Z") as refusal:
            start(cache_dir)
        assert "proxy" in str(refusal.value)


@pytest.mark.parametrize("obstacle", ["page", "511", "socks5", "offline", "down"])
def test_a_gguf_in_a_subfolder_of_hugging_faces_cache_starts_with_no_hub(
    hub, aligned, cut_off, clock, tmp_path, monkeypatch, obstacle
):
    (folder := tmp_path / "repo/Q8_0").mkdir(parents=True)
    path, values = writers.write_gguf(aligned("llama"), folder, "llama", lambda _: "Q8_0", 0)
    shutil.rmtree(values)
    hub.folder = folder.parent
    download_as_other_tools_do(hub.folder)
    if obstacle == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif obstacle == "down":
        hub.trouble = lambda: 503
    else:
        cut_off(obstacle)
    assert start(tmp_path) == start(tmp_path, path)
    assert clock.now == 0


def test_a_file_that_an_older_commit_shares_is_not_downloaded_again(hub, served, tmp_path):
    folder = served("ranges")
    download_as_other_tools_do(folder)
    hub.commit, hub.sent = "b" * 40, []
    assert start(tmp_path) == start(tmp_path, folder)
    assert not [name for name, _ in hub.sent if name]


def test_one_threads_haste_is_not_anothers(hub, served, clock):
    served("ranges")
    client = hub_client.HubClient("example/tiny")
    hub.trouble = lambda: 503 if clock.now < 10 else None
    entered, finished = threading.Event(), threading.Event()

    def read():
        return b"".join(client.read("config.json", hub.commit, range(1)))

    def hasten():
        with client.without_waiting():
            entered.set()
            assert finished.wait(PATIENCE)
            with pytest.raises(ModelError, match="503"):
                read()

    with ThreadPoolExecutor(1) as threads:
        hasty = threads.submit(hasten)
        assert entered.wait(PATIENCE)
        try:
            assert read() == b"{"
            with client.without_waiting():
                assert read() == b"{"
        finally:
            clock.now = 0
            finished.set()
        hasty.result()
    assert clock.now == 0
