"""The `farstage` command, and the tools that talk to a server."""

import contextlib
import io
import itertools
import subprocess
import sys

import httpx
import pytest

from engine.cli import prompt
from engine.cli.client import Connection
from engine.cli.command import COMMANDS
from tests import tiny
from tests.helpers import ROOT, served
from tests.in_process import run_main

SAYING = ":<b>\x1b&x"


@pytest.fixture(scope="module")
def url(tmp_path_factory, cache_dir):
    """The model says some markup, and then goes round a few digits until the context is full."""
    chain = f"{SAYING}01230".encode()
    folder = tiny.save(tiny.successor_model(dict(itertools.pairwise(chain))), tmp_path_factory.mktemp("model"))
    endpoint = {"api_key": ["key"]}
    with served(folder, cache_dir, endpoint, max_context=200) as url:
        yield url


def test_every_commands_help_comes_without_loading_jax():
    script = f"""
import sys
from engine.cli.command import main
for name in {[*COMMANDS]}:
    sys.argv[1:] = name, "--help"
    try:
        main()
    except SystemExit as end:
        assert not end.code and "jax" not in sys.modules, name
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("usage: ")) == (0, len(COMMANDS)), done.stderr


def test_events_end_only_at_line_feeds(url):
    events = 'data: {"text": "a\u2028b\x85"}\r\n\r\ndata: [DONE]\n\n'.encode()
    connection = Connection(url, "key")
    reply = httpx.Response(200, content=(events[n : n + 1] for n in range(len(events))))
    connection.http = httpx.Client(transport=httpx.MockTransport(lambda request: reply))
    assert list(connection.chat({})) == [{"text": "a\u2028b\x85"}]


def test_the_terminal_chat_keeps_its_history_and_outlives_ctrl_c(url, monkeypatch, capsys):
    def watched(connection, body):
        asked.append([message["content"] for message in body["messages"]])
        for number, chunk in enumerate(chat(connection, body)):
            if len(asked) == 2 and number == 2:
                raise KeyboardInterrupt
            yield chunk

    asked, chat = [], Connection.chat
    monkeypatch.setattr(Connection, "chat", watched)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"one\ntwo\n{'long' * 99}\nthree\n/clear\nfour\n"))
    monkeypatch.setattr(sys, "argv", ["", "--url", url, "--api-key=key", "--max-tokens=6", "--speculation=off"])
    monkeypatch.setattr("engine.cli.flags.command", contextlib.nullcontext)
    prompt.main()
    shown = capsys.readouterr().out
    assert asked[3:] == [["one", SAYING[1:], "two", "<b", "three"], ["four"]]
    assert "<b>\ufffd&x\n[6 tokens, " in shown and "<b\n[stopped]" in shown and "maximum context length" in shown


@pytest.fixture
def once(url, monkeypatch, capsys):
    """Pipes bytes into `prompt --once`. The result also has the messages of each request, as `sent`."""
    chat = Connection.chat

    def run(data, limit=("--max-tokens=6",)):
        def watched(connection, body):
            sent.append(body["messages"])
            return chat(connection, body)

        sent = []
        monkeypatch.setattr(Connection, "chat", watched)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii", newline="\n"))
        done = run_main(prompt.main, "--once", "--url", url, "--api-key=key", *limit)
        done.stdout = capsys.readouterr().out
        done.sent = sent
        return done

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_once_sends_a_file_as_one_message_and_prints_only_the_reply(once, encoding, line_end):
    text = "  café\n\n/clear\nend\n"
    done = once(text.replace("\n", line_end).encode(encoding))
    assert done.sent == [[{"role": "user", "content": text}]]
    assert (done.returncode, done.stdout) == (0, f"{SAYING[1:]}\n")
    assert "cut short" in done.stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        ("one\ncafé".encode("cp1252"), "the input is not UTF-8 text; save it as UTF-8"),
        (b"Read:\n" + "one".encode("utf-16"), "the input is not UTF-8 text; save it as UTF-8"),
        (b"PK\x03\x04\0\0", "the input has zero bytes"),
        (b"long" * 99, "maximum context length"),
    ],
    ids=["empty", "blank", "cp1252", "mixed", "binary", "long"],
)
def test_once_says_why_it_fails_and_prints_nothing(once, data, words):
    done = once(data)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr.partition("error: ")[2]


@pytest.mark.parametrize("limit", [(), ("--max-tokens=100000",)])
def test_once_fails_if_the_context_ends_its_reply(once, limit):
    done = once(b"one", limit)
    assert (done.returncode, done.stdout.startswith(SAYING[1:])) == (1, True)
    assert "by the end of the server's context" in done.stderr


def test_once_writes_a_file_in_utf_8_whatever_the_locale(once, monkeypatch):
    events = ['data: {"choices": [{"delta": {"content": "café\\n"}, "finish_reason": "stop"}]}']
    monkeypatch.setattr("engine.cli.client._lines", lambda response: events)
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as file:
        assert once(b"one").returncode == 0
    assert file.buffer.getvalue() == "café\n".encode()


def test_once_leaves_out_reasoning_and_fails_if_the_reply_never_ends(once, monkeypatch):
    events = ['data: {"choices": [{"delta": {"reasoning_content": "Hm", "content": "Half"}}]}']
    monkeypatch.setattr("engine.cli.client._lines", lambda response: events)
    done = once(b"one")
    assert (done.returncode, done.stdout) == (1, "Half\n")
    assert "hung up before the reply ended" in done.stderr
