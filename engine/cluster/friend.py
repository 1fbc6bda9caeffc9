"""The invited host's side: finds stage 0, serves whichever model that offers, and follows when the model changes."""

import gc
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.cluster.worker import Worker
from engine.config.settings import HostSettings
from engine.errors import SettingsError, printable
from engine.progress import Bars
from engine.stage.host import Host
from models.checkpoint.checkpoint import is_on_hub
from models.errors import ModelError
from transport import stage_pb2 as pb
from transport.address import how_far_it_reaches, parse_address
from transport.credentials import ClusterKey
from transport.diagnosis import certificate_at
from transport.guest_keys import GuestKey
from transport.stream import LinkError, Stream
from transport.streams import OPEN_SECONDS, PROTOCOL, SILENCE_SECONDS, dial, why_no_handshake
from transport.tokens import Token, pin_of

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
MODEL_RETRY_SECONDS = 10.0
MOST_FAILED_HANDSHAKES = 3  # In a row, with a stage 0 that has the token's certificate.
ASK_AGAIN = "ask its owner for a new line"


class OwnCopies(NamedTuple):
    """What the friend has named with flags, in place of stage 0's names."""

    model: str | None = None
    draft_head: str | None = None


class Friend:
    """`run` is for one thread, and `stop` for a signal's handler."""

    def __init__(
        self, token: Token, settings: HostSettings, own: OwnCopies, worker_id: str, on_welcome: Callable[[], None]
    ) -> None:
        self._token = token
        self._settings = settings
        self._own = own
        self._worker_id = worker_id
        self._on_welcome = on_welcome
        self._key: ClusterKey | None = None
        self._offer: pb.Offer | None = None  # That the worker is for.
        self._host: Host | None = None
        self._worker: Worker | None = None
        self._stream: Stream | None = None
        self._is_stopping = False
        self._was_welcomed = False
        self._failed_handshakes = 0
        self._trouble = ""

    def run(self) -> None:
        """Returns after `stop`, once stage 0 has finished its replies. Raises SettingsError if it can never join."""
        try:
            while not self._is_stopping:
                self._pause(self._visit())
            if self._worker:
                log.info("shutting down once stage 0 has finished its replies")
                self._worker.drain(self._settings.drain_timeout)
        finally:
            self._retire_worker()

    def stop(self) -> None:
        self._is_stopping = True
        if self._stream:
            threading.Thread(target=self._stream.close, daemon=True).start()

    def _visit(self) -> float:
        """Lasts as long as one connection to stage 0. Returns how long to wait before the next."""
        try:
            self._stream = stream = self._connect()
            try:
                stream.beat(SILENCE_SECONDS)
                self._follow(stream.receive(OPEN_SECONDS).offer)
                self._trouble = ""
                if not self._is_stopping:
                    stream.receive()
            except ModelError as error:
                self._complain(f"cannot serve stage 0's model: {error}")
                stream.send(pb.Frame(failure=pb.Failure(reason=_for_stage_0(error), permanent=True)))
                self._pause(RETRY_SECONDS)  # For that to leave.
                return MODEL_RETRY_SECONDS
            finally:
                stream.close()
        except LinkError as error:
            said = f"stage 0 ({self._token.address}): {printable(str(error))}"
            if error.permanent:
                raise SettingsError(said) from None
            self._complain(said)
        return RETRY_SECONDS

    def _connect(self) -> Stream:
        self._key = GuestKey(self._token.secret).credentials(self._certificate())
        opening = pb.Open(protocol=PROTOCOL, purpose=pb.Open.OFFER)
        try:
            stream, _ = dial(self._token.address, opening, None, self._key)
        except LinkError as error:
            self._failed_handshakes += 1
            if not error.permanent and self._failed_handshakes >= MOST_FAILED_HANDSHAKES:
                raise LinkError(f"it does not take this invitation; {ASK_AGAIN}", not self._was_welcomed) from None
            raise
        self._failed_handshakes = 0
        if not self._was_welcomed:
            self._was_welcomed = True
            self._on_welcome()
        return stream

    def _certificate(self) -> bytes:
        """Stage 0's, which is trusted only if it has the token's hash."""
        address = self._token.address
        target = parse_address(address)
        try:
            shown = certificate_at(target, OPEN_SECONDS, is_expected=True)
        except OSError as error:
            raise LinkError(self._why_unreachable(error)) from None
        if not shown or not ClusterKey.is_certificate_of_one(shown):
            raise LinkError(why_no_handshake(address, key=None))
        certificate = ssl.DER_cert_to_PEM_cert(shown).encode()
        if pin_of(certificate) != self._token.pin:
            why_no_handshake(address, key=None)  # It looks as a stranger would, so that stage 0 tells its owner too.
            raise LinkError(f"the token is for another stage 0, or for a key that this one has lost; {ASK_AGAIN}", True)
        return certificate

    def _why_unreachable(self, error: OSError) -> str:
        host, port = parse_address(self._token.address)
        if isinstance(error, socket.gaierror):
            return "its name does not resolve; check this machine's connection, and that the name is still theirs"
        cause = (error.strerror or "no answer").lower()
        if self._was_welcomed:
            return f"{cause}; it may be restarting"
        if reach := how_far_it_reaches(host):
            return f"{cause}; either it is not running, or you cannot reach it: {reach}"
        return f"{cause}; either it is not running, or its owner must forward TCP port {port} on their router"

    def _follow(self, offer: pb.Offer) -> None:
        if offer == self._offer:
            return
        self._retire_worker()
        model = self._own.model or _hub_name(offer.model, "--model")
        head = (self._own.draft_head or _hub_name(offer.draft_head, "--draft-head")) if offer.has_draft_head else None
        if not self._own.model and not re.fullmatch("[0-9a-f]{40}", offer.commit):
            raise OfferError("stage 0 names no commit of its model")
        log.info("stage 0 serves %s%s", model, f", with the draft head {head}" if head else "")
        revision = None if self._own.model else offer.commit
        self._host = host = Host(self._settings.model_copy(update={"model": model, "revision": revision}), head)
        if host.checkpoint.fingerprint != offer.fingerprint:
            raise OfferError("this host's copy is another model than stage 0's")
        host.key = self._key
        self._worker = Worker(host, self._token.address, Bars(), join_as=self._worker_id, is_guest=True)
        self._offer = offer

    def _retire_worker(self) -> None:
        if self._worker:
            self._worker.close()
        if self._host:
            self._host.close()
        self._offer = self._worker = self._host = None
        gc.collect()  # The next model may need this one's memory.

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble and not self._is_stopping:
            log.warning("%s; trying again", trouble)
        self._trouble = trouble

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._is_stopping:
            time.sleep(0.05)


class OfferError(ModelError):
    """Its message names nothing of this host's, and so may be told to stage 0."""


def _hub_name(offered: str, flag: str) -> str:
    if not is_on_hub(offered):
        raise OfferError(f"it is not a Hugging Face id, and stage 0 may name nothing else; give {flag} your own copy")
    return offered


def _for_stage_0(error: ModelError) -> str:
    return str(error) if isinstance(error, OfferError) else "it could not be fetched or opened; their terminal says why"
