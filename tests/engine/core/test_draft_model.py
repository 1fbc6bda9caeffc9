"""A draft model whose vocabulary is padded to another size than the target's, or whose window is malformed."""

import dataclasses

import pytest

from engine import Engine, Sampling, Speculation, StageError
from engine.scheduler import drafting
from tests import tiny
from tests.helpers import finish
from tests.in_process import buckets

DIGITS = b"0123456789"
COUNTING = dict(zip(DIGITS, DIGITS[1:] + b"0", strict=True))
SMALL, LARGE = 260, 300
PADDING = 290  # Only the larger model has this id, and it says it after an x.
DRAFTING = Speculation(strategy="draft", fixed_window=True, window=4)
GREEDY = Sampling(temperature=0, max_tokens=9, ignore_eos=True)


@pytest.fixture(scope="module", params=[(LARGE, SMALL), (SMALL, LARGE)], ids=["less padding", "more padding"])
def llm(request, tmp_path_factory, cache_dir):
    def model(size):
        detour = {ord("x"): PADDING, PADDING: ord("0")} if size == LARGE else {ord("x"): ord("0")}
        oracle = tiny.successor_model(COUNTING | detour | {ord("w"): ord("x")}, vocab=size, num_hidden_layers=1)
        return tiny.save(oracle, tmp_path_factory.mktemp("padded"))

    target, draft = map(model, request.param)
    with buckets(), Engine(target, cache_dir=cache_dir, speculation=Speculation.draft(draft)) as llm:
        yield llm


def test_a_draft_model_with_other_padding_drafts(llm):
    last = llm._service.checkpoint.config.vocab_size - 1
    sampling = GREEDY.model_copy(update={"logit_bias": {last: -1.0}})
    for prompt in [last, ord("0")], "w":
        tokens, timings = finish(llm.complete(prompt, sampling, DRAFTING, cache_salt=str(prompt)))
        assert tokens == finish(llm.complete(prompt, sampling, "off", cache_salt="plain"))[0]
        assert timings.draft_n_accepted > 2


def test_a_malformed_window_of_the_draft_models_ends_only_the_request_to_blame(llm, monkeypatch):
    def spoiling(kv, cursor, committed, nodes, settings, *more, **fields):
        segment = next_segment(kv, cursor, committed, nodes, settings, *more, **fields)
        return dataclasses.replace(segment, parents=[]) if settings.prompt_length == 3 else segment

    next_segment = drafting.next_segment
    monkeypatch.setattr(drafting, "next_segment", spoiling)
    other = llm.complete("0", GREEDY.model_copy(update={"max_tokens": 200}), DRAFTING)
    first = next(other)
    with pytest.raises(StageError, match="the draft model: malformed window"):
        list(llm.complete("012", GREEDY, DRAFTING))
    assert bytes(finish([first, *other])[0]) == (DIGITS * 21)[1:201]
