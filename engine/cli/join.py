"""Lend this machine to a friend's Farstage. Paste the line that they sent; later, `farstage join` alone rejoins."""

import logging
import os
import select
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import NoReturn

from engine.cli import flags
from engine.cli.stopping import stoppable
from engine.config.settings import HostSettings, claim_platform, flag
from engine.errors import SettingsError
from engine.private_files import write_private
from transport.tokens import Token

log = logging.getLogger(__name__)

KEPT = Path("joined-v1", "token")
MOST_PASTED = 8192  # Bytes.
INPUT_SECONDS = 2.0  # For which a pipe is waited on, where there is a kept token to go on with.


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
        settings = flags.read(HostSettings, given)
        kept = settings.cache_dir.expanduser() / KEPT
        if words and words != ["-"]:
            _run_without_token_in_arguments(_parse(" ".join(words)), [f"{flag(n)}={given[n]}" for n in given])
        token = _parse(_from_input(kept, must_read=bool(words)))
        claim_platform(settings)
        _lend(token, settings, given.get("model"), given.get("draft_head"), kept)


def _parse(pasted: str) -> Token:
    try:
        return Token.parse(pasted)
    except ValueError as error:
        raise SettingsError(str(error)) from None


def _run_without_token_in_arguments(token: Token, arguments: list[str]) -> NoReturn:
    """Any user's `ps` shows a process's arguments for as long as it runs."""
    reading, writing = os.pipe()
    os.write(writing, token.text.encode())
    os.close(writing)
    os.dup2(reading, 0)
    os.execv(sys.executable, [sys.executable, "-m", "engine.join", "-", *arguments])


def _from_input(kept: Path, must_read: bool) -> str:
    """What was piped in, or else the kept token, or else what the user now pastes."""
    has_kept = kept.exists() and not must_read
    if sys.stdin and sys.stdin.isatty():
        if not has_kept:
            return input("Paste the line that your friend sent: ")
    elif sys.stdin and (not has_kept or select.select([0], [], [], INPUT_SECONDS)[0]):
        with open(0, "rb", closefd=False) as piped:
            if text := piped.read(MOST_PASTED).decode(errors="replace").strip():
                return text
    if not has_kept:
        raise SettingsError("this machine has joined no one yet; run the line that your friend sent")
    return kept.read_text(encoding="utf-8", errors="replace")


def _lend(token: Token, settings: HostSettings, model: str | None, draft_head: str | None, kept: Path) -> None:
    log.info("joining %s", token.address)
    from engine.cluster.friend import Friend, OwnCopies
    from engine.cluster.worker_id import kept_worker_id

    def on_welcome() -> None:
        write_private(kept, f"{token.text}\n")  # Only now, so that a wrong token does not replace a good one.
        log.info(
            "You are in. This machine will download part of the model that your friend serves, and run it.\n"
            "It can read their prompts and replies, and they have been told so. Ctrl-C leaves; `farstage join` rejoins."
        )

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, stop_at_once)
        friend.stop()

    with kept_worker_id(settings.cache_dir.expanduser()) as worker_id:
        friend = Friend(token, settings, OwnCopies(model, draft_head), worker_id, on_welcome)
        stop_at_once = signal.signal(signal.SIGTERM, on_sigterm)
        friend.run()
