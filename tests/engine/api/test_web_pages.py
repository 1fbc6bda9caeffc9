"""A server with no API key answers its user's programs and its own page, and no other web page."""

import contextlib
import socket

import httpx
import pytest

from engine import Engine, SettingsError
from engine.api.http_server import HttpServer
from engine.api.server import in_background
from engine.api.starting import starting_app
from engine.config.settings import EndpointSettings, HostSettings
from tests.engine.api.protocols import HELLO
from tests.workers import fake_stages

BODY = {"prompt": "a", "messages": HELLO, "input": "a", "tokens": [1], "max_tokens": 1}
POSTS = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"
GETS = "/", "/page/page.js", "/page/pipeline", "/health", "/metrics", "/v1/models"


@pytest.fixture(scope="module")
def service(checkpoint, cache_dir):
    with fake_stages(), Engine(checkpoint("llama")[1], cache_dir=cache_dir, speculation="off") as llm:
        yield llm._service


@contextlib.contextmanager
def client(service, **endpoint):
    with in_background(service, EndpointSettings(**endpoint)) as url, httpx.Client(base_url=url) as http:
        yield http


def everywhere(http, headers):
    """The statuses of all routes. A page may send `text/plain` without asking first."""
    headers = headers | {"Content-Type": "text/plain"}
    responses = [http.get(route, headers=headers) for route in GETS]
    for route in *POSTS, "/tokenize", "/detokenize":
        responses.append(
            http.post(
                route, json=BODY | {"prompt": None} if "mess" in route or "resp" in route else BODY, headers=headers
            )
        )
    return {response.status_code for response in responses}


def test_another_sites_origin_is_refused_unless_it_is_named(service):
    with client(service, cors_origin=["https://friend.test"]) as http:
        for origin in "https://other.test", "http://127.0.0.1:1", "http://localhost", "null", "", "http://[":
            assert everywhere(http, {"Origin": origin}) == {403}
        for origin in "https://friend.test", str(http.base_url):
            assert everywhere(http, {"Origin": origin}) == {200}
        refusal = http.post("/v1/messages", headers={"Origin": "https://other.test"}).json()["error"]
        assert refusal["type"] == "permission_error"
        assert refusal["message"].endswith("--cors-origin https://other.test")
        for kind, status in ("image", 403), ("iframe", 403), ("document", 200):
            assert http.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": kind}).status_code == status
    with client(service, cors_origin=["*"]) as http:
        assert everywhere(http, {"Origin": "https://other.test"}) == {200}
        assert everywhere(http, {"Host": "other.test"}) == {403}


def test_another_host_is_refused_with_the_flag_that_allows_it(service):
    with client(service, allowed_host=["LLM.test"]) as http:
        for host in "other.test:8000", "localhost.other.test", "127.0.0.1.other.test", "a.llm.test", "192.0.2.1", "[":
            assert everywhere(http, {"Host": host, "Origin": f"http://{host}"}) == {403}
        for host in "localhost:1", "LOCALHOST.", "app.localhost", "[::1]:8000", "127.0.0.2", "llm.test:443":
            assert everywhere(http, {"Host": host, "Origin": f"http://{host}"}) == {200}
        assert everywhere(http, {"Origin": "https://llm.test"}) == {200}, "a proxy may replace Host"
        assert "--allowed-host other.test" in http.get("/health", headers={"Host": "other.test:8000"}).text


def test_a_server_that_is_meant_for_the_network_answers_at_its_addresses_and_its_own_name(service):
    with client(service, host="0.0.0.0") as http:  # Only the guard reads this: the test's listener is on loopback.
        statuses = [http.get("/", headers={"Host": host}).status_code for host in ("192.0.2.1", socket.gethostname())]
        assert statuses == [200, 200]
        assert everywhere(http, {"Host": "other.test"}) == {403}


def test_a_server_that_is_starting_is_guarded_too(tmp_path):
    app = starting_app(HostSettings(cache_dir=tmp_path), EndpointSettings())
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(HttpServer(app, listener, EndpointSettings())) as server,
        httpx.Client(base_url=server.url) as http,
    ):
        assert everywhere(http, {"Host": "other.test"}) == everywhere(http, {"Origin": "https://other.test"}) == {403}


def test_an_allowed_host_that_cannot_apply_is_refused():
    assert EndpointSettings.parse(allowed_host=["[FD00::1]", "a_b.test."]).allowed_host == ("fd00::1", "a_b.test")
    for name in "https://llm.test", "llm.test:443", "*", "":
        with pytest.raises(SettingsError, match=r"--allowed-host: .* is not a host's name"):
            EndpointSettings.parse(allowed_host=[name])
    with pytest.raises(SettingsError, match="--allowed-host is for a server with no API key"):
        EndpointSettings.parse(allowed_host=["llm.test"], api_key=["key"])


def test_health_gives_its_reason_only_to_a_caller_with_the_key(service, monkeypatch):
    monkeypatch.setattr(service._supervisor, "trouble", "stage 1 at worker.test:9000 is silent")
    with client(service, api_key=["key"]) as http:
        stranger, owner = (http.get("/health", headers={"x-api-key": key}) for key in ("other", "key"))
    assert (stranger.status_code, owner.status_code) == (503, 503)
    assert ("worker.test" in stranger.text, "worker.test" in owner.text) == (False, True)
