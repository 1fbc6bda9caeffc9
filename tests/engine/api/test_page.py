"""The page in Chromium, against a tiny model in two stages."""

import contextlib
import itertools
import json
import re
from unittest import mock

import pytest
from playwright.sync_api import expect

from engine.api.errors import error_response
from engine.api.page.state import serving_state
from engine.api.routes import build_app
from engine.api.starting import starting_app
from engine.config.settings import EndpointSettings, HostSettings, Settings
from engine.config.speculation import Speculation
from engine.core.service import Service
from engine.errors import StageError
from models.kernels.build_lock import FOLDER, build_lock
from tests import tiny
from tests.engine.api import browsing
from tests.engine.api.browsing import CHAT, ask, button, chunk, on_screen, opened, silent, site_of, streaming, submit
from tests.helpers import PATIENCE

MODEL = "<i>m</i>"
MARKUP = "<b>&x"
NARROW = {"width": 320, "height": 568}

pytestmark = browsing.needs_chromium
browser, page = browsing.browser, browsing.page


@pytest.fixture(scope="module")
def service(tmp_path_factory, cache_dir):
    """The model says some markup, and then goes round a few digits."""
    successors = dict(itertools.pairwise(f":{MARKUP}01230".encode()))
    folder = tiny.save(tiny.successor_model(successors), tmp_path_factory.mktemp("model"))
    guessing = Speculation.ngram(fixed_window=True)  # So that no measured cost decides whether tokens are tinted.
    settings = Settings(model=folder, cache_dir=cache_dir, local_stages=2, max_context=512, speculation=guessing)
    with contextlib.closing(Service(settings)) as service:
        service.wait_until_ready(PATIENCE)
        yield service


@pytest.fixture
def site(service):
    with site_of(build_app(service, EndpointSettings(served_model_name=MODEL))) as site:
        yield site


@pytest.fixture
def guarded_site(service):
    with site_of(build_app(service, EndpointSettings(served_model_name=MODEL, api_key=["key"]))) as site:
        yield site


def test_a_chat_stays_text_and_is_tinted_only_when_speculating(page, site):
    expect(page.locator("#model")).to_have_text(MODEL)
    expect(page.locator(".stage")).to_contain_text(["Stage 0: layers 0", "Stage 1"])
    expect(page.locator(".link").first).to_contain_text(re.compile(r"\d ms round trip"))
    for speculating in True, False:
        button(page, "Clear").click()
        page.get_by_role("switch").set_checked(speculating)
        page.get_by_label("Your message").fill("<img src=x>")
        page.keyboard.press("Enter")
        expect(page.locator(".note")).to_contain_text("40 tokens")
        expect(page.locator(".assistant")).to_contain_text(f"{MARKUP}01230123")
        assert bool(page.locator(".assistant [data-source]").count()) == speculating
        assert page.locator("main b, main img, h1 i").count() == 0
    first, second = site.requests
    assert (first["messages"], first["seed"]) == (second["messages"], second["seed"])
    assert first["cache_salt"] != second["cache_salt"]


def test_a_comparison_is_one_request_off_and_on_side_by_side(page, site):
    ask(page, "one")
    button(page, "Compare").click()
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"The same text, .* in \d+ trips? against 39"))
    off, on = page.locator(".comparison section").all()
    expect(off).to_contain_text(re.compile(r"Speculation off.* tok/s, 39 trips"))
    expect(on).to_contain_text(re.compile(r"Speculation on.* tok/s, \d+ trip"))
    assert off.bounding_box()["y"] == on.bounding_box()["y"]
    assert [request["speculation"] for request in site.requests[1:]] == ["ngram", "off"]
    assert len({request["cache_salt"] for request in site.requests}) == 3
    assert len({json.dumps([request["messages"], request["seed"]]) for request in site.requests}) == 1

    question, _, answer = on_screen(page)
    ask(page, "two")
    assert site.history() == [question, answer, "two"]


def test_the_history_is_what_is_on_the_screen_however_replies_end(page, site):
    note = page.locator(".note").last
    site.scripts.append(streaming(chunk("stopped <he", content="stopped "), then_waits=True))
    submit(page, "one")
    expect(page.locator(".assistant")).to_have_text("stopped")
    button(page, "Stop").click()
    expect(note).to_have_text("Stopped.")

    site.scripts.append(streaming(chunk("failed", content="failed"), {"error": {"message": "stage 1 is <b>lost"}}))
    submit(page, "two")
    expect(note).to_have_text("This reply was cut short: stage 1 is <b>lost.")

    site.scripts.append(streaming(chunk("broken", content="broken")))
    submit(page, "three")
    expect(note).to_contain_text("the connection broke")

    site.scripts.append(streaming(then_waits=True))
    with page.expect_response(f"**{CHAT}"):
        submit(page, "never answered")
    button(page, "Stop").click()
    expect(page.get_by_label("Your message")).to_have_value("never answered")

    ask(page, "four")
    assert site.history() == ["one", "stopped ", "two", "failed", "three", "broken", "four"]
    assert [text.strip() for text in site.history()] == on_screen(page)[:-1]


def test_a_reload_keeps_the_conversation_even_in_the_middle_of_a_reply(page, site):
    ask(page, "one")
    thought = chunk("<think>hm", reasoning_content="hm")
    site.scripts.append(streaming(thought, chunk("</think>so é", "mtp", content="so é"), then_waits=True))
    submit(page, "two")
    expect(page.locator('.content [data-source="mtp"]')).to_have_text("so é")
    page.get_by_label("Your message").fill("a draft")
    before = page.locator(".user, .assistant").evaluate_all("all => all.map(each => each.innerHTML)")
    page.reload()
    expect(page.get_by_label("Your message")).to_have_value("a draft")
    assert page.locator(".user, .assistant").evaluate_all("all => all.map(each => each.innerHTML)") == before
    ask(page, "three")
    assert site.history() == [*on_screen(page)[:3], "so é", "three"]
    assert site.requests[-1]["messages"][3]["reasoning_content"] == "hm"

    button(page, "Clear").click()
    page.reload()
    assert on_screen(page) == []


def test_typing_sends_the_history_ahead_once_and_never_the_draft(page, site):
    ask(page, "one " * 40)
    assert site.ahead == []
    with page.expect_response(f"**{CHAT}") as sent_ahead:
        page.get_by_label("Your message").press_sequentially("secret")
    assert sent_ahead.value.ok
    assert len(on_screen(page)) == 2
    ask(page, "two")
    (ahead,) = site.ahead
    assert "secret" not in json.dumps(ahead)
    assert ahead["messages"][:-1] == site.requests[-1]["messages"][:-1]
    assert ahead["cache_salt"] == site.requests[-1]["cache_salt"]

    with page.expect_response(f"**{CHAT}"):
        page.get_by_label("Your message").press("x")
    assert [len(request["messages"]) for request in site.ahead] == [3, 5]


def test_a_double_click_sends_once_and_a_refusal_is_in_view(page, site):
    page.set_viewport_size(NARROW)
    page.get_by_label("Your message").fill("line\n" * 40)
    button(page, "Send").dblclick()
    expect(page.locator(".note")).to_contain_text("tok/s")
    assert len(site.requests) == 1

    site.scripts.append(error_response(CHAT, StageError("the model is loading")))
    page.get_by_label("Your message").fill("two")
    button(page, "Send").dblclick(delay=100)
    expect(page.locator("#notice")).to_have_text("The last request failed: the model is loading.")
    expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Your message")).to_have_value("two")
    assert (len(site.requests), len(on_screen(page))) == (2, 2)


def test_six_stages_and_a_comparison_fit_a_narrow_screen(browser, site, monkeypatch):
    stage = {"layers": [10, 19], "platform": "GPU", "address": f"{'far' * 12}.example:9000", "onward_ms": 125.0}
    state = {"model": "long" * 30, "trouble": None, "progress": [], "speculation": "ngram", "stages": [stage] * 6}
    gauges = {"tokens": 0, "windows_in_flight": 12, "requests": 3}
    monkeypatch.setattr("engine.api.routes.serving_state", lambda service, model: state | gauges)
    with opened(browser, site.http.url, viewport=NARROW) as page:
        page.get_by_text("6 stages").click()
        submit(page, "wide" * 30, "Compare")
        expect(page.locator(".verdict")).to_be_in_viewport()
        page.set_viewport_size(NARROW | {"height": 500})
        expect(page.locator(".verdict")).to_be_in_viewport(ratio=0.9)
        for name in "Clear", "Stop", "Compare", "Send":
            expect(button(page, name)).to_be_in_viewport(ratio=0.99)
        page.locator(".stage").last.scroll_into_view_if_needed()
        expect(page.locator(".stage").last).to_be_in_viewport(ratio=0.9)
        overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
        assert page.locator("html, main, #stages, .assistant").evaluate_all(overflowing) == 0


def test_the_page_asks_for_the_key_and_keeps_it(browser, guarded_site):
    with opened(browser, guarded_site.http.url) as page:
        for key, trouble in ("wrong", "needs an API key"), (" key ", "does not accept that API key"):
            expect(page.locator("#trouble")).to_contain_text(trouble)
            expect(page.locator("#model")).to_be_empty()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.reload()
        ask(page, "one")


@pytest.mark.parametrize("in_address", [False, True])
def test_a_browsers_own_password_is_a_key(browser, guarded_site, in_address):
    url = guarded_site.http.url.replace("//", "//me:key@") if in_address else guarded_site.http.url
    credentials = None if in_address else {"username": "", "password": "key"}
    with opened(browser, url, http_credentials=credentials) as page:
        if not in_address:
            button(page, "Use the browser's password box").click()
        expect(page.locator("#model")).to_have_text(MODEL)
        ask(page, "one")


def test_a_server_that_is_starting_building_loading_silent_or_gone_is_said_to_be(browser, service, tmp_path):
    def loading(_, model):
        progress = [{"who": "stage 1", "activity": "downloading", "done": 1, "total": 4}]
        return serving_state(service, model) | {"trouble": "the model is loading", "progress": progress}

    (tmp_path / FOLDER).mkdir()
    starting = starting_app(HostSettings(cache_dir=tmp_path), EndpointSettings())
    serving = build_app(service, EndpointSettings())
    with site_of(starting) as site, opened(browser, site.http.url) as page:
        trouble = page.locator("#trouble")
        expect(trouble).to_have_text("The server is starting.")
        with build_lock(tmp_path / FOLDER / "kernels.so"):
            expect(trouble).to_contain_text("building kernels")
        with mock.patch("engine.api.routes.serving_state", loading):
            site.app = serving
            expect(trouble).to_have_text("The model is loading.")
            expect(page.locator("#progress")).to_have_text("stage 1: downloading, 25%")
        site.app = silent
        expect(trouble).to_contain_text("The server is silent")
        site.app = serving
        expect(trouble).to_be_hidden()
        site.http.close()
        expect(trouble).to_contain_text("The server is gone")
        expect(page.locator("#gauges")).to_be_hidden()
