"""Keys, HTTPS, limits and malformed requests, against one server."""

import datetime
import ipaddress
import json
import random
import socket
import ssl

import anthropic
import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.engine.api.test_agents import FLAT, FORM, NAMED, STRICT, TOOLS
from tests.engine.chat.formats import TEMPLATES
from tests.helpers import PATIENCE, Process, wait_for

SECRET = "swordfish"
HELLO = [{"role": "user", "content": SECRET}]


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, *(datetime.datetime(y, 1, 1) for y in (2020, 2999))
    )
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem, plain = serialization.Encoding.PEM, (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem))
    path.with_suffix(".key").write_bytes(key.private_bytes(pem, *plain))


@pytest.fixture(scope="module")
def server(tmp_path_factory, alphabet_model, cache_dir):
    folder = tmp_path_factory.mktemp("guards")
    write_certificate(certificate := folder / "site.pem")
    (template := folder / "template.jinja").write_text(TEMPLATES["glm-4.7"].replace("tools | tojson", "tools | length"))
    flags = "--api-key=one", "--ssl-certfile", certificate, "--ssl-keyfile", folder / "site.key", "--max-batch=2"
    model = "--model", alphabet_model, "--cache-dir", cache_dir, "--chat-template", template
    with Process(*model, *flags, "--port=0", environment={"FARSTAGE_API_KEY": "two, three"}) as server:
        server.tls = ssl.create_default_context(cafile=certificate)
        key = {"Authorization": "Bearer one"}
        with httpx.Client(base_url=server.url(), verify=server.tls, headers=key, timeout=PATIENCE) as server.http:
            yield server
            told = "".join(server.log) + server.http.get("/metrics").text
        assert "Traceback" not in told and SECRET not in told and "abcd" not in told


def test_every_route_but_health_and_the_pages_files_wants_a_key_and_keys_share_no_cache(server):
    public = "/", "/page/page.js", "/health"
    guarded = "/login", "/page/pipeline", "/page/state.py", "/metrics", "/v1/models", "/tokenize", "/v1/messages"
    for route in *public, *guarded, "/absent":
        for key in "", "Bearer", "Bearer on", "Basic one", "one":
            status = server.http.get(route, headers={"Authorization": key}).status_code
            assert status == (200 if route in public else 401)
    for origin, status in (str(server.http.base_url), 200), ("https://other.test", 401):
        assert server.http.get("/v1/models", auth=("", "two"), headers={"Origin": origin}).status_code == status
    body = {"prompt": SECRET * 4 + ":", "temperature": 0}
    replies = [
        server.http.post("/v1/completions", json=body, headers={"Authorization": f"bearer {key}"}).json()
        for key in ("one", "two", "one")
    ]
    assert [reply["timings"]["cache_n"] for reply in replies] == [0, 0, 32]
    server.says(r"/v1/completions length in .* 16 tokens, .* prompt 37 \(32 cached\)")
    own = {"base_url": str(server.http.base_url), "http_client": anthropic.DefaultHttpxClient(verify=server.tls)}
    assert anthropic.Anthropic(api_key="three", **own).messages.count_tokens(model="", messages=HELLO).input_tokens
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(api_key="four", **own).messages.count_tokens(model="", messages=HELLO)


def test_with_a_key_any_name_will_do(server):
    assert (
        server.http.get("/v1/models", headers={"Host": "llm.test", "Origin": "https://other.test"}).status_code == 200
    )


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"x": " " * (32 << 20)}, 413, "32 MiB"),
        ({"x": json.loads("[" * 70 + "]" * 70)}, 400, "nested over 64"),
        ({"prompt": "long " * (1 << 22)}, 400, "maximum context length"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**20}}}}, 400, "1 MiB"),
        ({"stop": ["a"] * 65}, 400, "stop"),
        ({"prompt": ["a"] * 129}, 400, "at most 128"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_limits(server, fields, status, words):
    response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert (response.status_code, words in response.text) == (status, True)


def test_a_full_queue_says_when_to_retry_and_clients_that_do_not_read_hold_back_no_one(server):
    def unread(count, tokens):
        fields = {"prompt": ["a"] * count, "max_tokens": tokens, "logprobs": 20, "stream": True, "temperature": 0}
        (raw := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        raw.connect(("127.0.0.1", server.http.base_url.port))
        connection, body = server.tls.wrap_socket(raw, server_hostname="127.0.0.1"), json.dumps(fields)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: one\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        assert b" 200 " in connection.recv(16)
        return connection

    with unread(128, 500), unread(128, 500):
        refusal = server.http.post("/v1/completions", json={"prompt": ["a"] * 100})
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
    wait_for(lambda: "farstage_pages_used 0.0" in server.http.get("/metrics").text)
    with unread(4, 500):
        assert server.http.post("/v1/completions", json={"prompt": "0"}).json()["choices"][0]["text"] == "123456789"


CALL = {"id": "1", "function": {"name": "read", "arguments": '{"path": "a"}'}}
TURNS = [
    *HELLO,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": [{"type": "text", "text": ""}]},
]
BLOCKS = [{"type": "tool_use", "id": "1", "name": "f", "input": {}}, {"type": "tool_result", "tool_use_id": "1"}]
ITEMS = [
    {"type": "reasoning", "encrypted_content": "farstage-1:YQ=="},
    {"type": "function_call", "call_id": "", "name": "f"},
]
NUMBERS = {"temperature": 1, "top_p": 1, "top_k": 2, "seed": 1, "logit_bias": {"1": 1}, "speculation": {"window": 2}}
SOUND = [
    ("/v1/chat/completions", {"messages": TURNS, "tools": [*TOOLS, STRICT], "tool_choice": "required", **NUMBERS}),
    ("/v1/chat/completions", {"messages": HELLO, "response_format": FORM, "chat_template_kwargs": {"a": 1}, "n": 2}),
    ("/v1/chat/completions", {"messages": HELLO, "tools": [STRICT], "tool_choice": {"function": {"name": "plan"}}}),
    ("/v1/completions", {"prompt": [[1], "a"], "echo": True, "stop": ["x"], "cache_salt": "a", **NUMBERS}),
    (
        "/v1/messages",
        {"messages": [{"role": "user", "content": BLOCKS}], "tools": NAMED, "tool_choice": {"type": "any"}},
    ),
    (
        "/v1/responses",
        {"input": [*HELLO, *ITEMS], "tools": FLAT, "tool_choice": {"name": "read"}, "text": {"format": {}}},
    ),
    ("/tokenize", {"messages": TURNS, "tools": TOOLS}),
    ("/detokenize", {"tokens": [1, 2]}),
]
ODDITIES = [None, True, -1, 2**70, 1e-50, float("nan"), "", "\ud800", "\0(", "#", [], [[]], [None], {}, {"$ref": "#"}]


def spoiled(value, choose):
    if not value or not isinstance(value, dict | list) or choose.random() < 0.12:
        return choose.choice(ODDITIES)
    copy, key = value.copy(), choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], choose)
    if isinstance(copy, dict) and choose.random() < 0.1:
        copy[choose.choice(["\ud800", "{}", "anyOf", "enum", "$ref"])] = copy.pop(key)
    return copy


def test_no_malformed_request_is_a_500_or_hangs(server):
    choose, statuses = random.Random(0), []
    for _ in range(700):
        route, sound = choose.choice(SOUND)
        if isinstance(body := spoiled(sound, choose), dict):
            body |= {"max_tokens": 2, "max_output_tokens": 2, "stream": choose.random() < 0.5}
        statuses.append(server.http.post(route, content=json.dumps(body)).status_code)
        assert statuses[-1] in (200, 400), (route, body)
    assert 100 < statuses.count(200) < 600
