"""How the page draws a reply: Markdown, tints, copying and hostile text."""

import hashlib

import pytest
from playwright.sync_api import expect

from engine.api.page import FOLDER
from tests.engine.api import browsing
from tests.engine.api.browsing import (
    DONE,
    FAR_HOST,
    FINISH,
    Feed,
    ask,
    button,
    finished,
    opened,
    said,
    streaming,
    submit,
)

pytestmark = browsing.needs_chromium
browser, page, site = browsing.browser, browsing.page, browsing.scripted_site

CODE = 'def f(x):\n\tif x < 1 and "&amp;":\n\n        return `**é**`'
DOCUMENT = f"""# Title

Some **bold**, *slanted*, ~~struck~~ and `inline` text &amp; a \\* with [a link](https://other.test/a).

3. three
   - nested

4. four

> quoted

| name | size |
|---|--:|
| a | 1 |

---

```python
{CODE}
```
The end."""
HOSTILE = """<script>window.ran = true</script>

<img src=x onerror="window.ran = true"> <iframe src="/asked"></iframe> <style>* {display: none}</style>

<link rel="prefetch" href="/asked"> <meta http-equiv="refresh" content="0; url=/asked"> &lt;b&gt;

[a](javascript:window.ran=true) [b](JaVa&#83;cript:window.ran=true) <javascript:window.ran=true> [c](data:text/html,x)
[d](/asked) [e](//other.test/) [f]() me@other.test ![g](data:image/png;base64,AAAA) ![h]()

![pixel](https://other.test/pixel.png) [words](https://other.test/"onclick="window.ran=true "title")

```"><img/src=x>
</code></pre><script>window.ran = true</script>
```"""
# Gives a view its text in pieces of that size, and counts the characters that the library is asked to parse.
DRAW = """async ([text, size]) => {
    const { MarkdownView } = await import("./page/markdown-view.js");
    const { default: MarkdownIt } = await import("./page/markdown-it.esm.min.mjs");
    const parse = MarkdownIt.prototype.parse;
    let parsed = 0;
    MarkdownIt.prototype.parse = function (source, env) {
        parsed += source.length;
        return parse.call(this, source, env);
    };
    const element = document.createElement("div");
    const view = new MarkdownView(element);
    for (let unit = 0; unit < text.length; unit++) {
        view.append(text[unit], unit % 7 < 3 ? "mtp" : null);
        if (unit % size === 0) view.draw();
    }
    view.draw();
    MarkdownIt.prototype.parse = parse;
    return { html: element.innerHTML, parsed };
}"""


def test_the_library_is_the_file_that_its_note_names():
    digest = hashlib.sha256((FOLDER / "vendor" / "markdown-it.esm.min.mjs").read_bytes()).hexdigest()
    assert digest in (FOLDER / "vendor" / "README.md").read_text(encoding="utf-8")


def test_markdown_is_drawn_and_the_history_keeps_its_spelling(page, site):
    site.scripts += [finished(DOCUMENT), finished("ok")]
    ask(page, "**one**")
    drawn = {
        "h1": "Title",
        "strong": "bold",
        "em": "slanted",
        "s": "struck",
        "p code": "inline",
        'a[href="https://other.test/a"]': "a link",
        'ol[start="3"] ul li': "nested",
        "blockquote": "quoted",
        "td.right": "1",
        "hr": "",
        "figcaption span": "python",
        "pre code": CODE,
    }
    reply = page.locator(".assistant")
    assert {selector: reply.locator(selector).text_content() for selector in drawn} == drawn
    expect(reply).to_contain_text("text & a * with")
    ask(page, "two")
    assert site.history() == ["**one**", DOCUMENT, "two"]


def test_exactly_the_guessed_text_is_tinted(page, site):
    pieces = ["a **a", "a", "** [a](https://a.test/a) ", "a", " ", "&lt;", "\n\n```py\n", "py", "py\n```\n|x|", "x"]
    events = [said(piece, "mtp" if index % 2 else None) for index, piece in enumerate([*pieces, "|\n|-|-|"])]
    site.scripts.append(streaming(*events, FINISH, DONE))
    ask(page, "one")
    tinted = page.locator(".assistant [data-source]")
    places = tinted.evaluate_all("all => all.map(each => [each.parentNode.localName, each.textContent])")
    assert places == [["strong", "a"], ["p", "a"], ["p", "<"], ["code", "py"], ["th", "x"]]


def test_streamed_equals_whole_and_twice_the_text_is_twice_the_parsing(page):
    for text in DOCUMENT, HOSTILE, DOCUMENT.replace("\n", "\r\n"), "a\n\nb\n|c|\n|-|x\n\nd\n===\n\n    e\n\n    f":
        assert page.evaluate(DRAW, [text, 1])["html"] == page.evaluate(DRAW, [text, len(text)])["html"]
    short, long = (page.evaluate(DRAW, [f"{DOCUMENT}\n\n" * copies, 10])["parsed"] for copies in (5, 10))
    assert 0 < long < 2.2 * short


def test_a_growing_reply_leaves_the_selection_and_the_scrolling_alone(page, site):
    feed = Feed()
    site.scripts.append(feed)
    submit(page, "one")
    feed.put(said("```\nchosen " + "wide " * 100 + "\nline" * 100))
    code = page.locator("pre")
    expect(code).to_contain_text("line")
    assert page.locator("main").evaluate("main => main.scrollTop") > 0
    code.evaluate("""pre => {
        const text = pre.querySelector("span").firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 6);
        pre.scrollLeft = pre.closest("main").scrollTop = 30;
    }""")
    feed.put(said(" more"), said("\n```\n\na\n\nb\n\nc", "mtp"), FINISH, DONE)
    expect(page.locator(".note")).to_contain_text("tok/s")
    kept = code.evaluate("pre => [String(getSelection()), pre.scrollLeft, pre.closest('main').scrollTop]")
    assert kept == ["chosen", 30, 30]


@pytest.mark.parametrize("host", ["127.0.0.1", FAR_HOST])
def test_copy_gives_a_blocks_exact_code(browser, site, host):
    site.scripts.append(finished(f"```\nanother\n```\n```python\n{CODE} # {host}\n```"))
    with opened(browser, site.http.url.replace("127.0.0.1", host)) as page:
        assert page.evaluate("isSecureContext") == (host != FAR_HOST)
        ask(page, "one")
        button(page, "Copy").last.click()
        expect(button(page, "Copied")).to_be_visible()
        page.get_by_label("Your message").press("ControlOrMeta+v")
        expect(page.get_by_label("Your message")).to_have_value(f"{CODE} # {host}")


def test_a_refused_copy_says_so_and_selects_the_code(page, site):
    site.scripts.append(finished("```\ncode\n```"))
    ask(page, "one")
    page.evaluate(
        "() => { navigator.clipboard.writeText = () => Promise.reject(); document.execCommand = () => false }"
    )
    button(page, "Copy").click()
    expect(button(page, "Not copied")).to_be_visible()
    assert page.evaluate("String(getSelection())") == "code"


def test_hostile_text_is_no_markup_no_script_and_no_request(page, site):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    site.scripts.append(finished(HOSTILE))
    ask(page, "one")
    reply = page.locator(".assistant")
    expect(reply).to_contain_text("<script>window.ran = true</script>")
    tags = reply.locator("*").evaluate_all("all => all.map(each => each.localName)")
    assert set(tags) == {"div", "p", "span", "a", "figure", "figcaption", "button", "pre", "code"}
    names = reply.locator("*").evaluate_all("all => all.flatMap(each => each.getAttributeNames())")
    assert set(names) == {"class", "href", "target", "rel", "type", "aria-live"}
    links = reply.locator("a").evaluate_all("all => all.map(each => [each.textContent, each.origin, each.rel])")
    assert links == [[words, "https://other.test", "noopener noreferrer"] for words in ("Image: pixel", "words")]
    assert page.evaluate("window.ran") is None
    assert [address for address in fetched if "/page/" not in address and browsing.CHAT not in address] == []
