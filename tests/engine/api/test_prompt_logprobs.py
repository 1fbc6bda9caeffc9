"""A prompt's own logprobs, across a link and with a draft head, against transformers'."""

import json

import httpx
import numpy as np
import pytest

from engine import Sampling
from engine.api.server import in_background
from engine.config.settings import EndpointSettings
from engine.core.llm import Engine
from engine.scheduler.scheduler import Scheduler
from tests import tiny
from tests.engine.api.protocols import HELLO
from tests.helpers import PATIENCE, random_tokens
from tests.in_process import buckets
from tests.workers import worker_here

PROMPT = random_tokens(150)  # Three windows.
CLOSE = {"atol": 1e-3}


@pytest.fixture(scope="module")
def llm(checkpoint, cache_dir):
    folder = checkpoint("glm")[1]
    with (
        buckets(),
        worker_here(folder, cache_dir) as address,
        Engine(folder, cache_dir=cache_dir, peers=[address], dtype="float32") as llm,
    ):
        yield llm


@pytest.fixture(scope="module")
def post(llm):
    def post(route="/v1/completions", **body):
        response = http.post(route, json={"temperature": 0} | body)
        if not body.get("stream"):
            return response.json()
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    with in_background(llm._service, EndpointSettings()) as url, httpx.Client(base_url=url, timeout=PATIENCE) as http:
        yield post


@pytest.fixture(scope="module")
def expected(checkpoint):
    """transformers' logprobs of every token in each place after the first, and those of the tokens that are there."""

    def of(tokens):
        every = tiny.logprobs_of(checkpoint("glm")[0], tokens)[:-1]
        return every, every[np.arange(len(every)), tokens[1:]]

    return of


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_prompts_as_lm_eval_asks_whether_or_not_they_are_cached(post, expected, max_tokens):
    prompts = [PROMPT, PROMPT[:65], PROMPT[:2]]
    body = {"prompt": prompts, "max_tokens": max_tokens, "cache_salt": str(max_tokens)}
    cold, cached = (post(**body, echo=True, logprobs=1, seed=1234) for _ in range(2))
    assert post(**body)["timings"]["cache_n"] == 144
    assert cold["choices"] == cached["choices"]
    assert cold["usage"]["completion_tokens"] == 3 * max_tokens
    for prompt, choice in zip(prompts, cold["choices"], strict=True):
        every, own = expected(prompt)
        logprobs = choice["logprobs"]
        assert {len(column) for column in logprobs.values()} == {len(prompt) + max_tokens}
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0], choice["finish_reason"]) == (
            None,
            None,
            "length",
        )
        np.testing.assert_allclose(logprobs["token_logprobs"][1 : len(prompt)], own, **CLOSE)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1 : len(prompt)]]
        np.testing.assert_allclose(best, every.max(axis=1), **CLOSE)


def test_a_greedy_reply_scores_as_greedy_and_exactly_as_it_was_generated(post):
    body = {"prompt": PROMPT[:9], "max_tokens": 20, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    (reply,) = post(**body)["choices"]
    (scored,) = post(prompt=PROMPT[:9] + reply["token_ids"], max_tokens=0, echo=True, logprobs=1)["choices"]
    logprobs = scored["logprobs"]
    assert logprobs["token_logprobs"][9:] == reply["logprobs"]["token_logprobs"]
    assert logprobs["token_logprobs"][9:] == [max(top.values()) for top in logprobs["top_logprobs"][9:]]


def test_prompt_logprobs_have_vllms_shape_and_ranks_and_leave_the_reply_alone(post, expected):
    body = {"prompt": PROMPT, "max_tokens": 30, "temperature": 1, "top_k": 3, "seed": 1, "repetition_penalty": 1.5}
    body |= {"logit_bias": {PROMPT[5]: -100}, "regex": "[a-c]+", "speculation": {"fixed_window": True}}
    every, own = expected(PROMPT)
    for top in 0, 20:  # The second is too long for one write.
        (choice,) = post(**body, prompt_logprobs=top)["choices"]
        assert (choice["text"], choice["logprobs"]) == (post(**body)["choices"][0]["text"], None)
        first, *places = choice["prompt_logprobs"]
        entries = [place[str(token)] for place, token in zip(places, PROMPT[1:], strict=True)]
        assert first is None
        np.testing.assert_allclose([entry["logprob"] for entry in entries], own, **CLOSE)
        np.testing.assert_allclose([entry["rank"] for entry in entries], 1 + (every > own[:, None]).sum(axis=1), atol=1)
        for place, token, logprobs in zip(places, PROMPT[1:], every, strict=True):
            assert {*map(int, place)} == {token, *np.argsort(-logprobs)[:top].tolist()}


def test_a_stream_echoes_what_the_whole_reply_does_and_offsets_point_into_the_text(post):
    body = {"prompt": "né<s>e", "max_tokens": 3, "echo": True, "logprobs": 2, "allowed_token_ids": [97]}
    (whole,) = post(**body)["choices"]
    assert whole["text"] == "né<s>eaaa"
    assert whole["logprobs"]["text_offset"] == [0, 1, 1, 2, 5, 6, 7, 8]
    chunks = [chunk["choices"][0] for chunk in post(**body, stream=True)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [entry for chunk in chunks for entry in chunk["logprobs"][name]] == column
    assert post(prompt="a", max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"] == [None]


def test_a_chat_has_them_too_and_the_other_protocols_refuse_them(post):
    body = {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1}
    whole = post("/v1/chat/completions", **body, n=2)
    assert len(whole["prompt_logprobs"]) == whole["usage"]["prompt_tokens"]
    assert post("/v1/chat/completions", **body, stream=True)[0]["prompt_logprobs"] == whole["prompt_logprobs"]
    for route in "/v1/messages", "/v1/responses":
        assert post(route, **body, input="a")["error"]["message"].startswith("prompt_logprobs")


@pytest.mark.parametrize("window", [1, 2, 3])
def test_a_prompt_that_is_pre_empted_is_scored_once(llm, monkeypatch, window):
    def scores(salt):
        (piece,) = llm.complete(PROMPT, Sampling(max_tokens=0, prompt_logprobs=2), cache_salt=f"{salt}{window}")
        return piece.prompt_logprobs

    def preempting(scheduler, *rest):
        if len(sent) == window and scheduler.queues.running:
            sent.append(None)
            scheduler.queues.preempt(scheduler.queues.running[0])
        if built := next_window(scheduler, *rest):
            sent.append(built)
        return built

    undisturbed, sent, next_window = scores("undisturbed"), [], Scheduler.next_window
    monkeypatch.setattr(Scheduler, "next_window", preempting)
    assert scores("disturbed") == undisturbed
    assert [score.token_id for score in undisturbed] == PROMPT[1:]
    assert None in sent
