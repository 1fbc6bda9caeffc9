"""Stage 0's side of `--invite`: prints each friend's line, lets them in, and names the model to them."""

import contextlib
import dataclasses
import logging
import math
import sys
import threading
import time

from engine.cluster.invitations import Book, Invitation, Invitations
from engine.config.settings import Settings
from engine.errors import SettingsError, printable
from engine.stage.host import Host
from models.checkpoint.checkpoint import is_on_hub
from transport import stage_pb2 as pb
from transport.address import how_far_it_reaches, parse_address
from transport.guest_keys import GuestKey, identity_in
from transport.joining import GONE_SECONDS, LINGER_SECONDS
from transport.stream import LinkError, Stream

log = logging.getLogger(__name__)

SPARE_INVITATIONS = 32  # That can be made before the server must be started again.
LOOK_SECONDS = 1.0
LONELY_SECONDS = 120.0  # After which stage 0 says why a friend may not be getting through.
WITHDRAWN = "this invitation has been withdrawn"


class InvitedGuests:
    """The `Guests` of a `JoinServer`. Any thread may call it."""

    def __init__(self, host: Host, settings: Settings) -> None:
        assert settings.invite
        self._settings = settings
        self._address = settings.invite
        self._invitations = Invitations(host.cache_dir)
        own_key = self._invitations.open(settings.invite, settings.joining_workers, host.key)
        self._book = self._invitations.read()
        keys = [
            GuestKey(self._book.secret(number)) for number in range(len(self._book.invitations) + SPARE_INVITATIONS)
        ]
        self._numbers = {key.identity: number for number, key in enumerate(keys)}
        self._own_identity = identity_in(own_key.certificate)
        self.key = dataclasses.replace(own_key, others=b"".join([own_key.certificate, *map(GuestKey.authority, keys)]))
        self._offer = _offer(host, settings)
        self._streams: dict[Stream, int] = {}  # Each with its invitation's number.
        self._complaints: dict[int, str] = {}
        self._has_had_a_guest = False
        self._closed = threading.Event()

    def announce(self) -> None:
        """Once the port is open. The lines are secrets, so they go to standard output and not to the log."""
        log.info("Send each friend one of these lines, privately. Their machines will be able to read your prompts.")
        for invitation in self._book.standing:
            if sys.stdout.isatty() or not invitation.is_used:
                print(self._book.line(invitation), flush=True)
            else:
                log.info("%s has its line already; `farstage invite` shows it again", invitation.name)
        if reach := how_far_it_reaches(parse_address(self._address)[0]):
            log.warning("%s; for a friend elsewhere, give --invite your router's public address", reach)
        if not self._offer.model:
            log.warning("%s is not on Hugging Face, so each friend needs a copy, and --model", self._settings.model)
        if self._offer.has_draft_head and not self._offer.draft_head:
            log.warning("the draft head is not on Hugging Face, so each friend needs a copy, and --draft-head")
        threading.Thread(target=self._watch, name="invitations", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def admit(self, stream: Stream) -> None:
        identity = identity_in(stream.certificate)
        if identity == self._own_identity:
            return
        number = self._numbers.get(identity, -1)
        invitation = _at(self._current_book(), number)
        if not invitation or invitation.is_withdrawn:
            raise LinkError(WITHDRAWN if invitation else "it does not know this invitation", permanent=True)
        self._streams[stream] = number
        self._has_had_a_guest = True
        if not invitation.is_used:
            with contextlib.suppress(SettingsError, OSError), self._invitations.changing() as book:
                book.invitations[number].is_used = True

    def make_offer(self, stream: Stream) -> None:
        number = self._streams.get(stream, -1)
        invitation = _at(self._book, number)
        name = invitation.name if invitation else "a host with our key"
        stream.send(pb.Frame(welcome=pb.Welcome()))
        stream.send(pb.Frame(offer=self._offer))
        if number not in self._complaints:
            log.info("%s has connected from %s", name, stream.caller)
        stream.beat(GONE_SECONDS)
        try:
            stream.receive()
        except LinkError as error:
            if error.permanent and self._complaints.get(number) != str(error):
                self._complaints[number] = str(error)
                log.warning("%s cannot serve the model: %s", name, printable(str(error)))

    def _current_book(self) -> Book:
        """A file that has been damaged or deleted changes nothing until the next start."""
        with contextlib.suppress(SettingsError, OSError):
            book = self._invitations.read()
            if book.seed == self._book.seed:
                self._book = book
        return self._book

    def _watch(self) -> None:
        lonely_at = time.monotonic() + LONELY_SECONDS
        while not self._closed.wait(LOOK_SECONDS):
            book = self._current_book()
            for stream, number in self._streams.copy().items():
                if stream.closed:
                    del self._streams[stream]
                elif book.invitations[number].is_withdrawn:
                    _turn_out(stream)
            if time.monotonic() > lonely_at and not self._has_had_a_guest:
                lonely_at = math.inf
                log.warning(
                    "no friend has reached us yet; if one is trying, check that %s leads to %s on this host: "
                    "forward that TCP port on your router, and open it in the firewall",
                    self._address,
                    self._settings.join_address,
                )


def _at(book: Book, number: int) -> Invitation | None:
    return book.invitations[number] if 0 <= number < len(book.invitations) else None


def _turn_out(stream: Stream) -> None:
    """The reason gets a moment to leave."""
    stream.fail(LinkError(WITHDRAWN, permanent=True))
    timer = threading.Timer(LINGER_SECONDS, stream.abort)
    timer.daemon = True
    timer.start()


def _offer(host: Host, settings: Settings) -> pb.Offer:
    """A path on this host is not named to anyone."""
    head = settings.speculation.draft_head
    commit = host.checkpoint.files.commit
    return pb.Offer(
        fingerprint=host.checkpoint.fingerprint,
        model=settings.model if commit else "",
        commit=commit,
        has_draft_head=head is not None,
        draft_head=head if head and is_on_hub(head) else "",
    )
