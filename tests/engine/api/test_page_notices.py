"""What the page says is true while it shows, and no action loses a finished answer."""

import pytest
from playwright.sync_api import expect

from engine.api.errors import error_response
from engine.errors import StageError
from tests.engine.api import browsing
from tests.engine.api.browsing import CHAT, FINISH, Feed, ask, button, finished, on_screen, said, streaming, submit

pytestmark = browsing.needs_chromium
browser, page, site = browsing.browser, browsing.page, browsing.scripted_site


def progress(processed, time_ms):
    counts = {"total": 9000, "cache": 1000, "processed": processed, "time_ms": time_ms}
    return {"choices": [{"delta": {}, "sources": []}], "prompt_progress": counts}


def test_a_prompts_progress_shows_until_the_first_word(page, site):
    feed = Feed()
    site.scripts.append(feed)
    submit(page, "one")
    note = page.locator(".note")
    expect(note).to_have_text("Waiting for the first token…")
    for event, words in [
        (progress(1000, 0), "Reading the prompt: 1,000 of 9,000 tokens."),
        (progress(3000, 4000), "Reading the prompt: 3,000 of 9,000 tokens, about 12 s to go."),
        (progress(9000, 16000), "Waiting for the first token…"),
        (said("word"), ""),
    ]:
        feed.put(event)
        expect(note).to_have_text(words)


@pytest.mark.parametrize("ending", ["stop", "reload", "failure"])
def test_a_comparison_that_is_cut_short_gives_back_the_answer_that_it_replaced(page, site, ending):
    feed = Feed()
    site.scripts += [finished("whole"), feed]
    ask(page, "one")
    button(page, "Compare").click()
    feed.put(said("half"))
    expect(page.locator(".assistant").last).to_have_text("half")
    if ending == "stop":
        button(page, "Stop").click()
    elif ending == "reload":
        page.reload()
    else:
        feed.put({"error": {"message": "stage 1 is lost"}})
        expect(page.locator("#notice")).to_have_text("The last request failed: stage 1 is lost.")
    expect(page.locator(".user, .assistant")).to_have_text(["one", "whole"])
    expect(page.locator(".note")).to_contain_text("tok/s")


def test_a_comparison_keeps_its_finished_half_and_an_earlier_answer_that_differs(page, site):
    site.scripts += [finished("first"), finished("second"), streaming(said("half"), then_waits=True)]
    ask(page, "one")
    button(page, "Compare").click()
    expect(page.locator(".assistant")).to_have_text(["half", "second"])
    button(page, "Stop").click()
    page.get_by_text("An earlier answer").click()
    expect(page.get_by_text("first", exact=True)).to_be_visible()
    page.reload()
    expect(page.locator(".assistant")).to_have_text(["half", "second", "first"])


def test_a_half_that_never_ran_is_not_said_to_be_stopped(page, site):
    site.scripts.append(streaming(said("half"), then_waits=True))
    submit(page, "one", "Compare")
    expect(page.locator(".assistant").last).to_have_text("half")
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text(["Not run.", "Stopped."])


def test_clear_can_be_undone_until_the_next_question(page, site):
    site.scripts += [finished("whole"), finished("more"), finished("new")]
    ask(page, "one")
    button(page, "Clear").click()
    button(page, "Undo Clear").click()
    assert on_screen(page) == ["one", "whole"]
    ask(page, "two")
    assert site.requests[0]["cache_salt"] == site.requests[1]["cache_salt"]
    button(page, "Clear").click()
    ask(page, "three")
    expect(button(page, "Undo Clear")).to_be_hidden()


def test_a_reload_is_not_called_a_broken_connection(page, site):
    site.scripts.append(streaming(said("half"), then_waits=True))
    submit(page, "one")
    expect(page.locator(".assistant")).to_have_text("half")
    page.reload()
    expect(page.locator(".note")).to_have_text("Stopped when the page was reloaded or left.")
    expect(page.locator(".error:visible, .failed")).to_have_count(0)


def test_a_broken_connection_is_a_record_unless_the_reply_had_ended(page, site):
    site.scripts += [streaming(said("half")), streaming(said("whole"), FINISH)]
    submit(page, "one")
    expect(page.locator(".note")).to_have_text("This reply was cut short: the connection broke before the reply ended.")
    expect(page.locator(".error:visible")).to_have_count(0)
    ask(page, "two")


def test_a_refusals_notice_ends_with_the_servers_trouble_or_the_next_edit(page, site):
    notice = page.locator("#notice")
    site.scripts += [error_response(CHAT, StageError("the model is loading"))] * 2
    site.state["trouble"] = "the model is loading"
    expect(page.locator("#trouble")).to_be_visible()
    submit(page, "one")
    expect(notice).to_have_text("The last request failed: the model is loading.")
    site.state["trouble"] = None
    expect(notice).to_be_hidden()

    button(page, "Send").click()
    expect(notice).to_be_visible()
    page.get_by_label("Your message").press("x")
    expect(notice).to_be_hidden()


def test_the_notice_of_an_empty_box_ends_with_typing(page):
    button(page, "Compare").click()
    expect(page.locator("#notice")).to_contain_text("Type a message first")
    page.get_by_label("Your message").press("x")
    expect(page.locator("#notice")).to_be_hidden()


def test_the_notice_of_full_storage_ends_when_there_is_room(page, site):
    feed = Feed()
    site.scripts.append(feed)
    page.evaluate("() => { window.setItem = Storage.prototype.setItem; Storage.prototype.setItem = null }")
    submit(page, "one")
    expect(page.locator("#notice")).to_contain_text("cannot store the conversation")
    page.evaluate("() => { Storage.prototype.setItem = window.setItem }")
    feed.put(said("whole"), FINISH, browsing.DONE)
    expect(page.locator("#notice")).to_be_hidden()
