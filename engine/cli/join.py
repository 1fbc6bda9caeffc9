"""Lend this machine to a friend's Farstage. Paste the line that they sent; later, `farstage join` alone rejoins."""

import contextlib
import logging
import os
import select
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NoReturn

from pydantic import BaseModel

from engine.cli import flags
from engine.cli.stopping import stoppable
from engine.config.settings import HostSettings, claim_platform, flag
from engine.errors import SettingsError
from engine.private_files import write_private
from transport.tokens import MOST_PASTED, Token

log = logging.getLogger(__name__)

KEPT = Path("joined-v1", "joined.json")
INPUT_SECONDS = 2.0  # For which a pipe is waited on, where there is a kept token to go on with.
PASTE_SECONDS = 0.3  # For which another line of a paste is waited for.
RESTART = "import sys; sys.path.insert(0, sys.argv.pop(1)); from engine.cli.join import main; main()"


class Joined(BaseModel):
    """What `farstage join` alone goes on with."""

    format: Literal[1] = 1
    token: str
    flags: dict[str, Any] = {}


def main() -> None:
    parser = flags.Parser("engine.join", __doc__, usage="farstage join [TOKEN] [FLAGS]")
    parser.add_argument("token", nargs="*", default=[], metavar="TOKEN", help="or - to read it from standard input")
    flags.add_fields(parser, "this host", *flags.THIS_HOST, "cache_dir", "drain_timeout")
    add = parser.add_argument_group("only where stage 0's is not on Hugging Face").add_argument
    add("--model", help="your own copy of the model")
    add("--draft-head", metavar="HEAD", help="your own copy of its draft head")
    given = vars(parser.parse_intermixed_args())
    with flags.command(), stoppable():
        words = given.pop("token")
        path = flags.read(HostSettings, given).cache_dir.expanduser() / KEPT
        if words and words != ["-"]:
            _restart_without_token_in_arguments(_parse(" ".join(words)), [f"{flag(n)}={given[n]}" for n in given])
        for name in given.keys() & {"model", "draft_head"}:
            if os.path.exists(given[name]):
                given[name] = os.path.abspath(given[name])
        pasted = _from_input(may_rejoin=path.exists() and not words)
        joined = Joined(token=pasted) if pasted else _read(path)
        joined.flags |= {name: value for name, value in given.items() if name != "cache_dir"}
        settings = flags.read(HostSettings, joined.flags | given)
        claim_platform(settings)
        _lend(joined, settings, path)


def _parse(pasted: str) -> Token:
    try:
        return Token.parse(pasted)
    except ValueError as error:
        raise SettingsError(str(error)) from None


def _restart_without_token_in_arguments(token: Token, arguments: list[str]) -> NoReturn:
    """Any user's `ps` shows a process's arguments for as long as it runs. -P keeps the current folder off the path."""
    reading, writing = os.pipe()
    os.write(writing, token.text.encode())
    os.close(writing)
    os.dup2(reading, 0)
    os.execv(sys.executable, [sys.executable, "-P", "-c", RESTART, str(Path(__file__).parents[2]), "-", *arguments])


def _from_input(may_rejoin: bool) -> str:
    """What was piped in, or what the user now pastes. Empty if there is nothing, or no need to ask."""
    if not sys.stdin:
        return ""
    if not sys.stdin.isatty():
        if may_rejoin and not select.select([0], [], [], INPUT_SECONDS)[0]:
            return ""
        with open(0, "rb", closefd=False) as piped:
            return piped.read(MOST_PASTED).decode(errors="replace").strip()
    if may_rejoin:
        return ""
    print("Paste the line that your friend sent, and press Enter: ", end="", flush=True)
    pasted = b""
    while len(pasted) < MOST_PASTED and (line := os.read(0, MOST_PASTED)):
        pasted += line
        with contextlib.suppress(ValueError):
            return Token.parse(pasted.decode(errors="replace")).text
        if not select.select([0], [], [], PASTE_SECONDS)[0]:
            if not line.strip():
                break
            print("That is not a whole token yet. Paste the rest, or press Enter: ", end="", flush=True)
    return pasted.decode(errors="replace").strip()


def _read(path: Path) -> Joined:
    try:
        return Joined.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise SettingsError("this machine has joined no one yet; run the line that your friend sent") from None
    except ValueError:
        raise SettingsError(f"{path} is damaged, or from a later release; run your friend's line again") from None


def _lend(joined: Joined, settings: HostSettings, path: Path) -> None:
    token = _parse(joined.token)
    log.info("joining %s", token.address)
    from engine.cluster.friend import Friend, OwnCopies
    from engine.cluster.worker_id import kept_worker_id

    def on_welcome() -> None:
        # Only now, so that a wrong token does not replace a good one.
        write_private(path, Joined(token=token.text, flags=joined.flags).model_dump_json(indent=1))
        log.info(
            "You are in. This machine will download part of the model that your friend serves, and run it.\n"
            "It can read their prompts and replies, and they have been told so. Ctrl-C leaves; `farstage join` rejoins."
        )

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, stop_at_once)
        friend.stop()

    with kept_worker_id(settings.cache_dir.expanduser()) as worker_id:
        friend = Friend(token, settings, OwnCopies(*map(joined.flags.get, OwnCopies._fields)), worker_id, on_welcome)
        stop_at_once = signal.signal(signal.SIGTERM, on_sigterm)
        friend.run()
