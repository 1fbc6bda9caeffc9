"""The page in Chromium, against a tiny model in two stages."""

import contextlib
import itertools
import json
import re
import shutil
import socket
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from engine.api.errors import error_response
from engine.api.http_server import HttpServer
from engine.api.page.state import serving_state
from engine.api.routes import build_app
from engine.api.starting import starting_app
from engine.config.settings import EndpointSettings, HostSettings, Settings
from engine.config.speculation import Speculation
from engine.core.service import Service
from engine.errors import StageError
from models.kernels.build_lock import FOLDER, build_lock
from tests import tiny
from tests.helpers import PATIENCE

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CHAT = "/v1/chat/completions"
MODEL = "<i>m</i>"
MARKUP = "<b>&x"
NARROW = {"width": 320, "height": 568}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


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


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


class Site:
    """The real endpoint. It notes each chat request and bounds its reply, or gives it to the next of `scripts`."""

    def __init__(self, app, listener):
        self.app = app
        self.requests = []
        self.scripts = []
        self.http = HttpServer(self._answer, listener, EndpointSettings())

    def history(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    async def _answer(self, scope, receive, send):
        if scope["path"] != CHAT:
            return await self.app(scope, receive, send)
        fields = json.loads((await receive())["body"])
        self.requests.append(fields)
        if self.scripts:
            return await self.scripts.pop(0)(scope, receive, send)
        unread = [{"type": "http.request", "body": json.dumps(fields | {"max_tokens": 40}).encode()}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        await self.app(scope, receive_again, send)


@contextlib.contextmanager
def site_of(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site(app, listener)
        with contextlib.closing(site.http):
            yield site


@pytest.fixture
def site(service):
    with site_of(build_app(service, EndpointSettings(served_model_name=MODEL))) as site:
        yield site


@pytest.fixture
def guarded_site(service):
    with site_of(build_app(service, EndpointSettings(served_model_name=MODEL, api_key=["key"]))) as site:
        yield site


@contextlib.contextmanager
def opened(browser, url, **options):
    """No script on the page may fail, and it may ask no other host for anything."""
    faults = []
    fetched = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        yield page
    assert faults == []
    assert all("127.0.0.1:" in address for address in fetched)


@pytest.fixture
def page(browser, site):
    with opened(browser, site.http.url) as page:
        yield page


def chunk(spelled, source=None, **delta):
    return {"choices": [{"delta": delta, "sources": [{"source": source, "bytes": list(spelled.encode())}]}]}


def streaming(*events, then_waits=False):
    """A reply that has no proper end: it breaks off, or waits until its client leaves."""

    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        await send({"type": "http.response.body", "body": body.encode(), "more_body": then_waits})
        if then_waits:
            await receive()

    return answer


async def silent(scope, receive, send):
    while (await receive())["type"] != "http.disconnect":
        pass


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def submit(page, text, name="Send"):
    page.get_by_label("Your message").fill(text)
    button(page, name).click()


def ask(page, text):
    submit(page, text)
    expect(page.locator(".user").last).to_have_text(text)
    expect(page.locator(".note").last).to_contain_text("tok/s")
    expect(button(page, "Send")).to_be_enabled()


def on_screen(page):
    return page.locator(".user, .assistant").all_text_contents()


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
    expect(note).to_have_text("Stage 1 is <b>lost.")

    site.scripts.append(streaming(chunk("broken", content="broken")))
    submit(page, "three")
    expect(note).to_contain_text("The connection broke")

    site.scripts.append(streaming(then_waits=True))
    with page.expect_response(f"**{CHAT}"):
        submit(page, "never answered")
    button(page, "Stop").click()
    expect(page.get_by_label("Your message")).to_have_value("never answered")

    ask(page, "four")
    assert site.history() == ["one", "stopped ", "two", "failed", "three", "broken", "four"]
    assert site.history() == on_screen(page)[:-1]


def test_a_reload_keeps_the_conversation_even_in_the_middle_of_a_reply(page, site):
    ask(page, "one")
    thought = chunk("<think>hm", reasoning_content="hm")
    site.scripts.append(streaming(thought, chunk("</think>so é", "mtp", content="so é"), then_waits=True))
    submit(page, "two")
    expect(page.locator('.content[data-source="mtp"]')).to_have_text("so é")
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


def test_a_double_click_sends_once_and_a_refusal_is_in_view(page, site):
    page.set_viewport_size(NARROW)
    page.get_by_label("Your message").fill("line\n" * 40)
    button(page, "Send").dblclick()
    expect(page.locator(".note")).to_contain_text("tok/s")
    assert len(site.requests) == 1

    site.scripts.append(error_response(CHAT, StageError("the model is loading")))
    page.get_by_label("Your message").fill("two")
    button(page, "Send").dblclick(delay=100)
    expect(page.locator("#notice")).to_have_text("The model is loading.")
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
