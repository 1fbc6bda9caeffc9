"""Chat with a running server in the terminal. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."""

import collections
import contextlib
import importlib
import io
import logging
import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, get_args

import rich.progress
from rich.console import Console

from engine.cli import flags
from engine.cli.client import Connection, Json
from engine.config.settings import API_KEYS
from engine.config.speculation import Strategy
from engine.errors import SettingsError

log = logging.getLogger(__name__)

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's output must not drive the terminal.
NOTICED_MS = 300


def main() -> None:
    parser = flags.Parser("engine.prompt", __doc__)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: http://127.0.0.1:8000")
    add("--api-key", metavar="KEY", help=f"default: ${API_KEYS}")
    add("--once", action="store_true", help="send all of the input as one message, and print only the reply")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--speculation", choices=get_args(Strategy), help="default: the server's")
    add("--temperature", type=float, help="default: the model's")
    add("--max-tokens", type=flags.positive, metavar="N", help="of each reply")
    given = vars(parser.parse_args())
    start = [{"role": "system", "content": given["system"]}] if "system" in given else []
    fields: Json = {name: given[name] for name in ("speculation", "temperature", "max_tokens") if name in given}
    with flags.command(), contextlib.closing(Connection(given["url"], given.get("api_key"))) as server:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # A terminal may not have every character.
        if "once" in given:
            _answer_once(server, start, fields)
        else:
            _converse(server, start, fields)


def _answer_once(server: Connection, start: list[Json], fields: Json) -> None:
    messages = [*start, {"role": "user", "content": _read_message()}]
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # As the input is, whatever the locale.
    try:
        body = {"messages": messages, "stream_options": {"include_usage": True}, **fields}
        finish_reason, tokens = _print_content(server, body)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    if finish_reason is None:
        raise SettingsError(f"{server.url} hung up before the reply ended")
    if finish_reason == "length" and tokens < fields.get("max_tokens", math.inf):
        raise SettingsError(f"the reply was cut short after {tokens:,} tokens, by the end of the server's context")
    if finish_reason == "length":
        log.warning("warning: the reply was cut short by --max-tokens")


def _read_message() -> str:
    if sys.stdin.isatty():
        log.info("Type the message, and end it with Ctrl-D.")
    try:
        message = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise SettingsError("the input is not UTF-8 text; save it as UTF-8") from None
    if "\0" in message:
        raise SettingsError("the input has zero bytes, so it is not UTF-8 text; save it as UTF-8")
    if not message.strip():
        raise SettingsError("--once takes its message from standard input, which is empty")
    return message


def _print_content(server: Connection, body: Json) -> tuple[str | None, int]:
    """Prints the reply without its reasoning, and ends its last line. Returns why it finished, and its tokens."""
    finish_reason = None
    tokens = 0
    line_is_open = False
    try:
        for chunk in server.chat(body):
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk.get("choices") or ():
                finish_reason = choice.get("finish_reason") or finish_reason
                if text := choice["delta"].get("content"):
                    print(_harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
                    line_is_open = not text.endswith("\n")
    finally:
        if line_is_open:
            print(flush=True)
    return finish_reason, tokens


def _converse(server: Connection, start: list[Json], fields: Json) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing, and earlier lines on the arrow keys.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    messages = list(start)
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    _show(console, f"{server.model}. Ctrl-C stops a reply, /clear starts again, Ctrl-D leaves.\n", "dim")
    while True:
        if messages and sys.stdin.isatty():
            threading.Thread(target=_send_ahead, args=(server, messages), daemon=True).start()
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            print()
            continue
        if line.strip() == "/clear":
            messages = list(start)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _reply(server, {"messages": asked, **fields}, console)]
            except SettingsError as error:
                _show(console, f"\nerror: {error}\n", "red")


def _send_ahead(server: Connection, messages: list[Json]) -> None:
    """While the user types, the server reads the history as the next request will render it."""
    body = {"messages": [*messages, {"role": "user", "content": "."}], "max_tokens": 1}
    with contextlib.suppress(SettingsError, RuntimeError):  # The second, if the chat has ended meanwhile.
        collections.deque(server.chat(body), maxlen=0)


def _with_progress(chunks: Iterator[Json], console: Console) -> Iterator[Json]:
    """Shows a bar for a prompt that takes a while, and removes it before the first word."""
    columns = rich.progress.TextColumn("reading the prompt"), *rich.progress.Progress.get_default_columns()[1:]
    bar = rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("")
    try:
        for chunk in chunks:
            if progress := chunk.get("prompt_progress"):
                bar.update(task, completed=progress["processed"], total=progress["total"])
                if progress["time_ms"] > NOTICED_MS:
                    bar.start()
            elif bar.live.is_started and any(map(_has_text, chunk.get("choices") or ())):
                bar.stop()
            yield chunk
    finally:
        if bar.live.is_started:
            bar.stop()


def _has_text(choice: Json) -> bool:
    return bool(choice["delta"].get("content") or choice["delta"].get("reasoning_content"))


def _reply(server: Connection, body: Json, console: Console) -> Json:
    """A reply that was stopped stays in the conversation, as far as it came."""
    said = {"reasoning_content": "", "content": ""}
    timings = dict[str, Any]()
    try:
        for chunk in _with_progress(server.chat(body | {"return_progress": True}), console):
            timings = chunk.get("timings") or timings
            for choice in chunk.get("choices") or ():
                for field, style in ("reasoning_content", "dim"), ("content", None):
                    if text := choice["delta"].get(field):
                        first_after_thought = field == "content" and said["reasoning_content"] and not said[field]
                        said[field] += text
                        gap = "\n\n" if first_after_thought else ""
                        _show(console, gap + text, style)
        _show(console, f"\n[{_speed(timings)}]\n" if timings else "\n", "dim")
    except KeyboardInterrupt:
        _show(console, "\n[stopped]\n", "dim")
    return {"role": "assistant", "content": said["content"], "reasoning_content": said["reasoning_content"] or None}


def _speed(timings: Json) -> str:
    facts = [f"{timings['predicted_n']} tokens", f"{timings['predicted_per_second']:.1f} tok/s"]
    if trips := timings.get("round_trips"):
        facts.append(f"{(timings['predicted_n'] - 1) / trips:.1f} tokens per trip")
    return ", ".join([*facts, f"first token after {timings['prompt_ms']:.0f} ms"])


def _show(console: Console, text: str, style: str | None) -> None:
    console.out(_harmless(text), style=style, end="")


def _harmless(text: str) -> str:
    return CONTROLS.sub("\ufffd", text.replace("\r", ""))
