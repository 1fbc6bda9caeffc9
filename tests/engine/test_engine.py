"""The Python API over real stage processes: speculation changes the trips, and never the tokens."""

import concurrent.futures
import contextlib
import functools
import json
import shutil

import httpx
import jax
import pytest
import safetensors.torch
import torch

from engine import Engine, ModelError, RequestError, Sampling, SettingsError, Speculation, StageError
from engine.scheduler.scheduler import Scheduler
from engine.speculation.cost_model import KNOTS, CostModel
from tests import tiny
from tests.helpers import PATIENCE, SMOL, finish, metric, random_tokens, served, wait_for
from tests.in_process import buckets
from tests.workers import worker_here
from transport.emulator import Emulator, Link

PROMPT = random_tokens(35) * 2
GREEDY = Sampling(temperature=0, max_tokens=60, ignore_eos=True)
SEEDED = Sampling(
    temperature=0.4,
    top_k=4,
    top_p=0.9,
    repetition_penalty=1.05,
    frequency_penalty=0.02,
    seed=3,
    max_tokens=60,
    ignore_eos=True,
)
SAMPLINGS = {"greedy": GREEDY, "seeded": SEEDED}
FIXED_WINDOWS = {1: 6, 5: 1, 63: 3}  # With the most that may be in flight.
STRATEGIES = ["ngram", "mtp", "mtp-ngram", "draft"]


@pytest.fixture(scope="module", params=[1, 3], ids=lambda stages: f"{stages}-stages")
def glm(request, checkpoint, cache_dir):
    """Its draft model is itself, in a copy with one layer fewer, so that it is right only some of the time."""
    folder = checkpoint("glm")[1]
    shallow = shutil.copytree(folder, folder.with_name(f"shallow-{request.param}"))
    (shallow / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 3})
    )
    link = {"link_rtt_ms": 2, "link_jitter_ms": 1} if request.param > 1 else {}
    with Engine(
        folder,
        cache_dir=cache_dir,
        local_stages=request.param,
        speculation=Speculation.auto(draft_model=shallow),
        **link,
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def plain(glm):
    """The tokens of a reply with no speculation."""
    return {name: finish(glm.complete(PROMPT, sampling, Speculation.off()))[0] for name, sampling in SAMPLINGS.items()}


@pytest.fixture(scope="module")
def branching_reply(glm):
    """A strategy's tokens with their logprobs, and its timings. Only three tokens are likely, so guesses often hit."""
    changes = {"temperature": 1.0, "logit_bias": dict.fromkeys(range(3), 30), "logprobs": 1, "max_tokens": 150}

    @functools.cache
    def reply(strategy):
        pieces = list(glm.complete(PROMPT, SEEDED.model_copy(update=changes), strategy, cache_salt=strategy))
        return [(entry.token_id, entry.logprob) for piece in pieces for entry in piece.logprobs], pieces[-1].timings

    return reply


@pytest.fixture
def windows_at_no_cost(glm, monkeypatch):
    """The windows that are answered. Rows seem free, so that trees grow wide whatever this machine's speed."""
    windows = []
    monkeypatch.setattr(glm._service._supervisor.scheduler, "costs", CostModel([0.001] * KNOTS, 64, link=1.0))
    monkeypatch.setattr(CostModel, "observe_host", lambda *_: None)
    monkeypatch.setattr(Scheduler, "_observe", lambda _, flight, *rest: windows.append(flight.window))
    return windows


@contextlib.contextmanager
def worker_behind(link, model, cache_dir):
    with worker_here(model, cache_dir) as address, contextlib.closing(Emulator(address, link)) as emulator:
        yield emulator


def test_greedy_text_is_what_transformers_generates(plain, checkpoint):
    expected = checkpoint("glm")[0].generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=60, eos_token_id=None
    )
    assert plain["greedy"] == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fixed_windows_equal_plain(glm, plain, strategy, sampling):
    for window, in_flight in FIXED_WINDOWS.items():
        most = None if strategy == "mtp" else in_flight
        speculation = Speculation(strategy=strategy, window=window, fixed_window=True, max_in_flight=most)
        tokens, timings = finish(glm.complete(PROMPT, SAMPLINGS[sampling], speculation, cache_salt=str(speculation)))
        assert tokens == plain[sampling]
        assert timings.draft_n > 0


@pytest.mark.usefixtures("windows_at_no_cost")
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_adaptive_windows_equal_plain(glm, plain, strategy, sampling):
    tokens, timings = finish(glm.complete(PROMPT, SAMPLINGS[sampling], strategy, cache_salt=strategy + sampling))
    assert tokens == plain[sampling]
    assert timings.draft_n > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_adaptive_trees_are_accepted_and_equal_plain(branching_reply, strategy, windows_at_no_cost):
    ours, timings = branching_reply(strategy)
    assert ours == branching_reply("off")[0]
    assert 0 < timings.draft_n_accepted < timings.draft_n
    assert any(window.move_sources for window in windows_at_no_cost), "a branch was accepted"


def test_batched_equals_alone_and_nothing_compiles(glm):
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiles.append(event))

    def reply(salt, number):
        sampling = SEEDED.model_copy(update={"seed": number, "logprobs": 2, "logit_bias": {number: 1.0}})
        prompt = random_tokens(5 + 9 * number, number)
        pieces = list(glm.complete(prompt, sampling, STRATEGIES[number % 4], cache_salt=salt))
        assert pieces[-1].timings.cache_n == 0
        return [(entry.token_id, entry.logprob, entry.top) for piece in pieces for entry in piece.logprobs]

    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        batched = list(threads.map(functools.partial(reply, "batched"), range(20)))
    assert batched == [reply("alone", number) for number in range(20)]
    assert not compiles
    jax.jit(lambda x: x + 1)(1)
    assert compiles, "the listener would have heard a compile"


def test_seeds_differ_and_a_reply_stops_at_the_end_of_the_context(glm):
    replies = [finish(glm.complete([1] * 490, Sampling(seed=seed, ignore_eos=True)))[0] for seed in (1, 2, None, None)]
    assert {len(reply) for reply in replies} == {22}
    assert len(set(map(tuple, replies))) == 4
    with pytest.raises(RequestError, match="maximum context length is 512 tokens, and the prompt has 512"):
        next(glm.complete([1] * 512))
    with pytest.raises(RequestError, match="None is not a token id"):
        next(glm.complete([None]))
    assert finish(glm.complete([1], GREEDY, "off"))[1].draft_n == 0


@pytest.mark.parametrize("family", ["llama", "minimax", "minimax-3"])
@buckets(8)
def test_other_families_split_speculate_and_are_pre_empted(checkpoint, cache_dir, family):
    folder, prompts = checkpoint(family)[1], [random_tokens(20, seed) * 2 for seed in range(4)]
    with Engine(folder, cache_dir=cache_dir, dtype="bfloat16", speculation="off") as whole:
        expected = [finish(whole.complete(prompt, SEEDED))[0] for prompt in prompts]
    cramped = {"split": [1, 3], "kv_cache_gib": 1e-4, "speculation": Speculation.ngram(fixed_window=True)}

    def reply(prompt):
        body = SEEDED.model_dump(exclude_unset=True) | {"prompt": prompt, "return_token_ids": True}
        return httpx.post(f"{url}/v1/completions", json=body, timeout=PATIENCE).json()["choices"][0]["token_ids"]

    with (
        concurrent.futures.ThreadPoolExecutor(len(prompts)) as threads,
        worker_behind(Link(), folder, cache_dir) as link,
        served(folder, cache_dir, dtype="bfloat16", peers=[link.address], **cramped) as url,
    ):
        link.flowing.clear()  # So that no reply ends before the others compete for its pages.
        replies = threads.map(reply, prompts)
        wait_for(lambda: metric(url, ("farstage_requests_running", "farstage_requests_waiting")) == len(prompts))
        link.flowing.set()
        assert list(replies) == expected
        assert metric(url, "farstage_preemptions_total") > 0
        assert metric(url, "farstage_drafts_proposed_total") > 0


@buckets(8)
def test_every_strategy_saves_trips(alphabet_model, cache_dir):
    """The first 26 letters are new text, which only a model can guess; the rest repeat them."""
    speculation = Speculation.auto(draft_model=alphabet_model)
    with (
        worker_behind(Link(rtt_ms=40), alphabet_model, cache_dir) as link,
        Engine(alphabet_model, cache_dir=cache_dir, peers=[link.address], speculation=speculation) as llm,
    ):

        def trips(strategy, count):
            tokens, timings = finish(
                llm.complete(
                    ":",
                    Sampling(temperature=0, max_tokens=count),
                    Speculation(strategy=strategy),
                    cache_salt=f"{strategy}{count}",
                )
            )
            assert bytes(tokens) == (b"abcdefghijklmnopqrstuvwxyz" * 5)[:count]
            return timings.round_trips

        assert trips("off", 26) == trips("ngram", 26) == 25
        assert max(trips(strategy, 26) for strategy in ("mtp", "mtp-ngram", "draft")) < 13
        assert trips("ngram", 130) < 45
        assert trips("ngram", 26) < 13, "the same salt has its first reply to copy"
        predicted = llm.complete(
            ":",
            Sampling(temperature=0, max_tokens=26),
            "ngram",
            prediction="abcdefghijklmnopqrstuvwxyz",
            cache_salt="new",
        )
        assert finish(predicted)[1].round_trips < 13


def test_a_real_model_copies_in_few_trips(cache_dir):
    text = "The ferry leaves at nine, calls at both islands, and is back before the evening tide turns."
    messages, sampling = (
        [{"role": "user", "content": f"Repeat this exactly: {text}"}],
        Sampling(temperature=0, max_tokens=40),
    )
    with Engine(SMOL, cache_dir=cache_dir, local_stages=2, link_rtt_ms=25) as llm:
        plain, fast = (
            list(llm.chat(messages, sampling, how)) for how in (Speculation.off(), Speculation.ngram(fixed_window=True))
        )
    assert "".join(piece.text for piece in plain) == "".join(piece.text for piece in fast)
    assert fast[-1].timings.round_trips < plain[-1].timings.round_trips / 2


@buckets(8)
def test_a_copy_without_its_mtp_layer_can_borrow_the_originals(alphabet_model, checkpoint, cache_dir, tmp_path):
    copy = shutil.copytree(alphabet_model, tmp_path / "copy")
    index = json.loads((copy / "model.safetensors.index.json").read_text())
    index["weight_map"] = {name: file for name, file in index["weight_map"].items() if file != "mtp.safetensors"}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    (copy / "mtp.safetensors").unlink()
    with pytest.raises(SettingsError, match="ships no MTP weights; give --draft-head"):
        Engine(copy, cache_dir=cache_dir, speculation=Speculation.mtp())
    with pytest.raises(ModelError, match="was made for that model"):
        Engine(copy, cache_dir=cache_dir, speculation=Speculation.mtp(checkpoint("glm")[1]))
    with Engine(copy, cache_dir=cache_dir, speculation=Speculation.mtp(alphabet_model, fixed_window=True)) as llm:
        assert finish(llm.complete(":", Sampling(temperature=0, max_tokens=19)))[1].round_trips == 2


def test_a_draft_model_with_another_vocabulary_is_refused(checkpoint, cache_dir, tmp_path):
    other = shutil.copytree(checkpoint("llama")[1], tmp_path / "other")
    tiny.write_tokenizer(other, extra=["<new>"])
    with pytest.raises(SettingsError, match="has another vocabulary"):
        Engine(checkpoint("glm")[1], cache_dir=cache_dir, speculation=Speculation.draft(other))


@buckets()
def test_damaged_weights_give_an_error_and_no_text(checkpoint, cache_dir, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[1], tmp_path / "damaged")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with Engine(folder, cache_dir=cache_dir) as llm, pytest.raises(StageError, match="non-finite"):
        next(llm.complete("Hello"))
