"""`bench.run --url` against stand-ins that behave as vLLM and Ollama do."""

import base64
import contextlib
import http.server
import json
import threading
from typing import NamedTuple

from bench.serving.endpoints import endpoints
from tests.helpers import run_module

QUICK = "--workloads=prose", "--prompts=1", "--repeats=1"


class Seen(NamedTuple):
    url: str
    keys: set
    bodies: list


@contextlib.contextmanager
def other_server(models, refused=()):
    keys = set()
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/v1/models":
                self.answer(200, json.dumps({"data": [{"id": model} for model in models] or None}))
            else:
                self.answer(404, "404 page not found")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if body.keys() & set(refused):
                return self.answer(400, json.dumps({"object": "error", "message": "invalid request"}))
            bodies.append(body)
            deltas = {"role": "assistant"}, {"reasoning": "a"}, {"reasoning": "b", "reasoning_content": "b"}
            chunks = [{"choices": [{"delta": delta}]} for delta in (*deltas, {"content": "c"})]
            chunks.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}})
            self.answer(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")

        def answer(self, status, text):
            keys.add(self.headers["authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Seen(f"http://127.0.0.1:{server.server_port}/v1", keys, bodies)
        server.shutdown()


def test_each_server_gets_its_own_key_and_model_and_only_the_fields_that_it_takes(tmp_path):
    with (
        other_server(["one"]) as first,
        other_server(["big"], refused=["top_k", "cache_salt"]) as vllm,
        other_server(["embed:latest", "chat:8b"]) as ollama,
    ):
        urls = "--url", first.url, "--url", f"vllm={vllm.url}", "--url", f"ollama={ollama.url}"
        own = "--url-key", "vllm=hush==", "--url-model", "ollama=chat:8b"
        done = run_module("bench.run", *urls, *own, *QUICK, "--out", tmp_path, environment={"FARSTAGE_API_KEY": "ours"})
    assert done.returncode == 0, done.stderr
    assert (first.keys, vllm.keys, ollama.keys) == ({"Bearer ours"}, {"Bearer hush=="}, {None})
    assert {body["model"] for body in ollama.bodies} == {"chat:8b"}
    assert first.bodies[-1].keys() - vllm.bodies[-1].keys() == {"top_k", "cache_salt"}
    assert "refuses the field top_k" in done.stderr
    text = (tmp_path / "driver-result.json").read_text()
    assert "hush" not in text
    assert json.loads(text)["replies"]["prose"][0]["reply"] == "abc"


def test_a_password_in_a_url_is_sent_and_never_shown(tmp_path):
    with other_server(["one"], refused=["top_k"]) as server:
        done = run_module("bench.run", "--url", server.url.replace("//", "//me:hush@"), *QUICK, "--out", tmp_path)
    assert server.keys == {"Basic " + base64.b64encode(b"me:hush").decode()}
    assert "refuses the field top_k" in done.stderr
    assert "hush" not in done.stdout + done.stderr + (tmp_path / "driver-result.json").read_text()


def test_a_server_behind_the_same_proxy_is_not_sent_the_firsts_key():
    urls = ["http://127.0.0.1:1/a/v1", "http://127.0.0.1:1/b/v1", "again=http://127.0.0.1:1/a"]
    assert [each.key for each in endpoints({"url": urls, "api_key": "ours"})] == ["ours", "", "ours"]


def test_what_cannot_be_measured_is_refused_with_the_cause(tmp_path):
    def error_of(server, *arguments):
        with server as seen:
            return run_module("bench.run", "--url", seen.url, *QUICK, "--out", tmp_path, *arguments).stderr

    assert "serves a, b; choose one with --url-model" in error_of(other_server(["a", "b"]))
    assert "has no model" in error_of(other_server([]))
    assert "answered 400: invalid request" in error_of(other_server(["a"], refused=["messages"]))
    assert "is not Farstage" in error_of(other_server(["a"]), "--speculation=off,ngram")
    unnamed = error_of(other_server(["a"]), "--url-key=hush")
    assert ("takes NAME=VALUE" in unnamed, "hush" in unnamed) == (True, False)
