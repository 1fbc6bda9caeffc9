"""What the page's tests share: Chromium, a site whose replies can be scripted, and a user's actions."""

import asyncio
import contextlib
import json
import queue
import shutil
import socket
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from engine.api.http_server import HttpServer
from engine.api.page import page_routes
from engine.config.settings import EndpointSettings

CHROMIUM = shutil.which("chromium")
FAR_HOST = "far.test"  # The site under a name that a browser does not take for a secure context.
OFFLINE = ["--disable-quic", f"--host-resolver-rules=MAP {FAR_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CHAT = "/v1/chat/completions"
TIMINGS = {"predicted_n": 9, "predicted_per_second": 10.0, "round_trips": 4, "prompt_ms": 5.0}
FINISH = {"choices": [{"delta": {}, "sources": [], "finish_reason": "stop"}], "timings": TIMINGS}
DONE = "[DONE]"

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


class Site:
    """Notes each chat request and bounds its reply, or gives it to the next of `scripts`.

    A history that is sent ahead of its question is noted in `ahead`, and takes no script.
    """

    def __init__(self, app, listener):
        self.app = app
        self.requests = []
        self.ahead = []
        self.scripts = []
        self.http = HttpServer(self._answer, listener, EndpointSettings())

    def history(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    async def _answer(self, scope, receive, send):
        if scope["path"] != CHAT:
            return await self.app(scope, receive, send)
        message = await receive()
        if not message.get("body"):
            return None  # The page has withdrawn the request.
        fields = json.loads(message["body"])
        is_ahead = fields.get("max_tokens") == 1
        (self.ahead if is_ahead else self.requests).append(fields)
        if self.scripts and not is_ahead:
            return await self.scripts.pop(0)(scope, receive, send)
        unread = [{"type": "http.request", "body": json.dumps({"max_tokens": 40} | fields).encode()}]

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
def scripted_site():
    """The page with no model behind it. A test may change the site's `state`."""
    gauges = {"tokens": 0, "windows_in_flight": 0, "requests": 0}
    app = FastAPI()
    app.include_router(page_routes(lambda: site.state))
    with site_of(app) as site:
        site.state = {"model": "m", "trouble": None, "progress": [], "speculation": "ngram", "stages": []} | gauges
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
        context.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        yield page
    assert faults == []
    assert {urlsplit(address).hostname for address in fetched} == {urlsplit(url).hostname}


@pytest.fixture
def page(browser, site):
    with opened(browser, site.http.url) as page:
        yield page


def chunk(spelled, source=None, **delta):
    return {"choices": [{"delta": delta, "sources": [{"source": source, "bytes": list(spelled.encode())}]}]}


def said(text, source=None):
    return chunk(text, source, content=text)


def streaming(*events, then_waits=False):
    """A reply of these events. After them it breaks off, or waits until its client leaves."""

    async def answer(scope, receive, send):
        await send(_stream_start())
        await send(_stream_body(events, more=then_waits))
        if then_waits:
            await receive()

    return answer


def finished(text):
    return streaming(said(text), FINISH, DONE)


class Feed:
    """A reply that a test writes as it goes. It lasts until its client leaves."""

    def __init__(self):
        self._events = queue.SimpleQueue()

    def put(self, *events):
        self._events.put(events)

    async def __call__(self, scope, receive, send):
        await send(_stream_start())
        left = asyncio.ensure_future(receive())
        while not left.done():
            while not self._events.empty():
                await send(_stream_body(self._events.get(), more=True))
            await asyncio.wait([left], timeout=0.005)


def _stream_start():
    return {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}


def _stream_body(events, more):
    body = "".join(f"data: {event if event is DONE else json.dumps(event)}\n\n" for event in events)
    return {"type": "http.response.body", "body": body.encode(), "more_body": more}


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
