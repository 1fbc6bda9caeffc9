"""`item_reference` on /v1/responses, with which the Vercel AI SDK sends back a reply."""

import json

import pytest

from engine.api import preparer
from engine.api.openai import item_store
from engine.api.openai.item_store import ItemStore, TenantItems
from tests.engine.api.protocols import HELLO, ROUTES, SCRIPTS, RefusedError
from tests.helpers import wait_for


@pytest.fixture
def asker(asker_of):
    return asker_of("responses")


def output_of(asker):
    return asker.events[-1].get("response", asker.events[-1])["output"]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def ask_again(asker, item, **fields):
    body = {"input": [*HELLO, reference(item), *HELLO], "max_output_tokens": 1}
    return asker.http.post(ROUTES["responses"], json=body | fields)


@pytest.mark.parametrize("script", ["paragraphs", "search"])
def test_a_reference_gives_the_prompt_that_its_item_gives(asker, script, monkeypatch):
    tools = [asker.tool("tool_search")]
    asker(script=script, tools=tools, enable_thinking=script == "paragraphs")
    items = output_of(asker)
    assert len(items) == 2
    result = asker.result(items[1].get("call_id", ""), "done")
    asker([*HELLO, *items, result], tools=tools)
    expected = asker.prompt
    asker([*HELLO, *map(reference, items), result], tools=tools)
    assert asker.prompt == expected
    monkeypatch.setattr(preparer, "LARGE_BODY", 0)
    asker([*HELLO, *({"id": item["id"]} for item in items), result], tools=tools)
    assert asker.prompt == expected


def test_items_are_kept_for_their_tenant_alone_and_not_if_it_says_so(asker):
    asker(cache_salt="mine")
    (item,) = output_of(asker)
    assert ask_again(asker, item, cache_salt="mine").status_code == 200
    refusal = ask_again(asker, item, cache_salt="theirs")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (404, "input.1.id")
    asker(store=False)
    assert ask_again(asker, *output_of(asker)).status_code == 404


def test_a_reply_that_its_client_stopped_can_be_referred_to(asker):
    body = {"input": HELLO, "stream": True, "ignore_eos": True, "logit_bias": asker.picks[SCRIPTS["plain"]]}
    with asker.http.stream("POST", ROUTES["responses"], json=body | {"enable_thinking": False}) as response:
        added = next(line for line in response.iter_lines() if line.startswith("data:") and "item.added" in line)
    assert wait_for(lambda: ask_again(asker, json.loads(added[6:])["item"]).status_code == 200)


def test_references_cannot_multiply_an_item_past_the_bound(asker, monkeypatch):
    asker()
    monkeypatch.setattr("engine.api.openai.responses.MOST_BYTES", 1000)
    with pytest.raises(RefusedError, match="the items that it refers to are over"):
        asker([*HELLO, *[reference(*output_of(asker))] * 20])


def test_the_store_is_bounded_and_a_greedy_key_loses_its_own_unused_items(monkeypatch):
    monkeypatch.setattr(item_store, "MOST_BYTES", 5000)
    store = ItemStore()
    modest, greedy = (TenantItems(store, key, salt=None) for key in ("modest", "greedy"))
    modest.remember({"id": "old"})
    for number in range(100):
        greedy.remember({"id": str(number)})
        assert greedy.recall("0")
    assert modest.recall("old") and not greedy.recall("old")
    assert 10 < sum(greedy.recall(str(number)) is not None for number in range(100)) < 25
