"""The official client against real stage processes. The model says the alphabet after a colon, or 1 to 9 after a 0."""

import json
import socket

import httpx
import openai
import pytest

from tests.helpers import Process, metric, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
ALPHABET = "abcdefghijklmnopqrstuvwxyz"
SPECULATIONS = ["off", {"strategy": "mtp-ngram", "fixed_window": True}]


@pytest.fixture(scope="module")
def url(alphabet_model, cache_dir):
    settings = ["--port=0", "--local-stages=2", "--link-rtt-ms=4", "--max-batch=2", "--served-model-name=abc"]
    settings += ["--cors-origin=http://page.test"]
    with Process("--model", alphabet_model, "--cache-dir", cache_dir, *settings) as server:
        yield server.url()
        assert "Traceback" not in "".join(server.log)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture(params=[(s, stream) for s in SPECULATIONS for stream in (False, True)], ids=str)
def complete(request, client):
    """The text, the finish reason, the tokens used and the tokens with logprobs."""
    speculation, stream = request.param

    def run(prompt, **fields):
        fields |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        extra = {"speculation": speculation}
        reply = client.completions.create(
            model="abc", prompt=prompt, temperature=0, logprobs=0, extra_body=extra, **fields
        )
        chunks = list(reply) if stream else [reply]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        logged = sum(len(choice.logprobs.tokens) for choice in choices if choice.logprobs)
        return "".join(c.text for c in choices), choices[-1].finish_reason, chunks[-1].usage.completion_tokens, logged

    return run


def test_stops_and_limits_inside_a_window(complete):
    assert complete(":", stop="c") == ("ab", "stop", 3, 2)
    assert complete(":", stop=["jklm"]) == ("abcdefghi", "stop", 13, 9)
    assert complete(":", stop=["c"], max_tokens=4) == ("ab", "stop", 3, 2)
    assert complete(":", stop=["c"], max_tokens=2) == ("ab", "length", 2, 2)
    assert complete([ord(":")]) == (ALPHABET[:16], "length", 16, 16)


def test_the_end_token_inside_a_window_and_the_next_request(complete):
    assert complete("0", max_tokens=40) == ("123456789", "stop", 10, 10)
    assert complete("0123456789</s>5", max_tokens=40) == ("6789", "stop", 5, 5)


def test_chat(client):
    extra = {"return_token_ids": True, "cache_salt": "x", "speculation": "off", "unknown": 1}
    reply = client.chat.completions.create(
        model="abc",
        messages=HELLO,
        max_completion_tokens=5,
        temperature=0,
        logprobs=True,
        top_logprobs=2,
        extra_body=extra,
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "abcde", "length")
    assert bytes(choice.token_ids) == b"abcde"
    first = choice.logprobs.content[0]
    assert (first.token, first.bytes, len(first.top_logprobs), first.top_logprobs[0].logprob) == (
        "a",
        [97],
        2,
        first.logprob,
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (14, 19)
    expected = {"prompt_n": 14, "predicted_n": 5, "draft_n": 0, "draft_n_accepted": 0, "round_trips": 4}
    assert reply.timings.items() >= expected.items()
    again = [*HELLO, choice.message.model_dump(), *HELLO]
    assert client.chat.completions.create(model="abc", messages=again, max_tokens=1).choices[0].message.content == "a"


def test_streamed_choices_each_have_a_role_and_an_end(client):
    chunks = list(client.chat.completions.create(model="abc", messages=HELLO, max_tokens=30, n=3, stream=True))
    assert all(chunk.usage is None for chunk in chunks)
    assert chunks[-1].timings["draft_n_accepted"] > 0
    for index in range(3):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
        assert "".join(choice.delta.content for choice in own) == ALPHABET + "abcd"


def test_seeds_repeat_and_choices_differ(client):
    def texts():
        reply = client.completions.create(
            model="abc", prompt=":", temperature=30, seed=1, n=2, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 32
        return [choice.text for choice in reply.choices]

    first = texts()
    assert first == texts()
    assert first[0] != first[1]


def test_a_list_of_prompts_with_echo(client):
    reply = client.completions.create(
        model="abc", prompt=["0", [ord(":")]], n=2, echo=True, max_tokens=3, temperature=0
    )
    assert [(choice.index, choice.text) for choice in reply.choices] == [*enumerate(["0123"] * 2 + [":abc"] * 2)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 12)


def test_tokenize_and_detokenize(url):
    def post(route, **fields):
        return httpx.post(f"{url}/{route}", json=fields).json()

    assert post("tokenize", prompt="é</s>") == {"tokens": [195, 169, 257], "count": 3, "max_model_len": 512}
    assert post("tokenize", content="a")["tokens"] == [97]
    assert post("detokenize", tokens=post("tokenize", messages=HELLO)["tokens"])["prompt"] == "<s>user:Hello</s><s>:"
    assert post("detokenize", tokens=[300])["error"]["param"] == "tokens"


def test_cors_is_for_the_origins_named(url):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(f"{url}/v1/completions", headers=asking).headers.get("Access-Control-Allow-Origin")

    assert (allowed("http://page.test"), allowed("http://other.test")) == ("http://page.test", None)


def test_a_schema_holds_across_a_link_and_its_forced_text_takes_no_trips(client):
    schema = {"properties": {"a_long_name": {"const": "and its one value"}, "n": {"enum": ["abc", "abd"]}}}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema | {"required": ["a_long_name", "n"]}}}
    form["json_schema"]["schema"] |= {"type": "object", "additionalProperties": False}
    plain, guessed = (
        client.chat.completions.create(
            model="abc", messages=HELLO, temperature=0, response_format=form, extra_body={"speculation": speculation}
        )
        for speculation in SPECULATIONS
    )
    assert plain.choices[0].message.content == '{"a_long_name": "and its one value", "n": "abc"}'
    assert guessed.choices[0].message.content == plain.choices[0].message.content
    assert guessed.timings["round_trips"] < 6


def test_models_health_and_metrics(client, url):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("abc").id] == ["abc"]
    assert httpx.get(f"{url}/health").status_code == 200
    names = 'farstage_drafts_accepted_total{depth="2",source="mtp"}', "farstage_anchors_verified_total"
    before = [metric(url, name) for name in names]
    client.completions.create(model="abc", prompt=":", max_tokens=10, extra_body={"speculation": SPECULATIONS[1]})
    assert [metric(url, name) for name in names] == [count + 1 for count in before]
    with pytest.raises(openai.NotFoundError, match="the model is"):
        client.completions.create(model="other", prompt=":")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 99}, "n"),
        ({"stop": [1]}, "stop.0"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "bard", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ({"speculation": "guess"}, "speculation.strategy"),
        ({"speculation": "draft"}, "speculation"),
        ({"speculation": {"window": 64}}, "speculation.window"),
        ({"speculation": {"strategy": "off", "window": 4}}, "speculation"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_request_names_its_field(url, fields, named):
    response = httpx.post(f"{url}/v1/chat/completions", content=json.dumps({"messages": HELLO} | fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, named)


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b'{"prompt": [-1]}', b'{"prompt": ""}'], ids=len
)
def test_a_bad_body_is_a_400(url, body):
    assert httpx.post(f"{url}/v1/completions", content=body).status_code == 400


def test_a_prompt_past_the_context_is_refused_before_any_event(client):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 512 tokens.*600") as refusal:
        client.completions.create(model="abc", prompt="a" * 600, stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_pages(client, url, stream):
    body = json.dumps({"prompt": "a" * 70, "max_tokens": 440, "stream": stream, "speculation": "off", "temperature": 0})
    before = metric(url, "farstage_windows_total")
    sockets = [socket.create_connection(("127.0.0.1", httpx.URL(url).port)) for _ in range(20)]
    for connection in sockets:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
    wait_for(lambda: metric(url, "farstage_requests_waiting") >= 14)
    for connection in sockets:
        connection.close()
    reply = client.completions.create(model="abc", prompt="0", temperature=0)
    assert reply.choices[0].text == "123456789"
    wait_for(lambda: metric(url, "farstage_pages_used") == 0)
    assert metric(url, "farstage_windows_total") - before < 20 * 440 / 4, "they were served to the end"


def test_a_prediction_and_a_salts_own_history_save_trips_and_change_nothing(client):
    def trips(salt, **fields):
        extra = {"speculation": {"strategy": "ngram", "fixed_window": True}, "cache_salt": salt}
        reply = client.chat.completions.create(
            model="abc", messages=HELLO, temperature=0, max_tokens=26, extra_body=extra, **fields
        )
        assert reply.choices[0].message.content == ALPHABET
        return reply.timings["round_trips"]

    predicted = trips(
        "first", prediction={"type": "content", "content": [{"type": "text", "text": "abcdefghij-lmnopqrstuvwxyz"}]}
    )
    assert max(predicted, trips("first")) < 10 < trips("second")
