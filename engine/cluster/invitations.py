"""Stage 0's invitations, in `invitations-v1` of its `--cache-dir`. A running server sees any change to them.

Invitation n's secret is made from one seed, so a server can trust those that have yet to be made.
"""

import contextlib
import hmac
import itertools
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
from pydantic import BaseModel, ValidationError

from engine.errors import SettingsError
from engine.private_files import write_private
from transport.credentials import ClusterKey
from transport.tokens import SECRET_BYTES, Token, pin_of

FOLDER = "invitations-v1"


class Invitation(BaseModel):
    name: str
    is_used: bool = False
    is_withdrawn: bool = False


class Book(BaseModel):
    """All of them, in the order made. One that is withdrawn keeps its place."""

    format: Literal[1] = 1
    seed: str
    address: str
    pin: str
    invitations: list[Invitation] = []

    def secret(self, number: int) -> bytes:
        return hmac.digest(self.seed.encode(), b"%d" % number, "sha256")[:SECRET_BYTES]

    def line(self, invitation: Invitation) -> str:
        token = Token(self.address, bytes.fromhex(self.pin), self.secret(self.invitations.index(invitation)))
        return f"farstage join {token.text}"

    @property
    def standing(self) -> list[Invitation]:
        return [invitation for invitation in self.invitations if not invitation.is_withdrawn]

    def add(self, name: str | None = None) -> Invitation:
        taken = {invitation.name for invitation in self.standing}
        if name in taken:
            raise SettingsError(f"there is already an invitation named {name}")
        numbered = (f"friend-{number}" for number in itertools.count(len(self.invitations) + 1))
        self.invitations.append(Invitation(name=name or next(each for each in numbered if each not in taken)))
        return self.invitations[-1]


class Invitations:
    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / FOLDER
        self._path = self._folder / "invitations.json"

    def read(self) -> Book:
        try:
            return Book.model_validate_json(self._path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise SettingsError(
                f"{self._folder.parent} has no invitations; `farstage serve --invite` makes one"
            ) from None
        except (ValidationError, UnicodeDecodeError):
            raise SettingsError(f"{self._path} is damaged, or from a later release; delete it to invite anew") from None

    @contextlib.contextmanager
    def changing(self) -> Iterator[Book]:
        self.read()
        with self._lock():
            book = self.read()
            yield book
            write_private(self._path, book.model_dump_json(indent=1))

    def open(self, address: str, count: int, own_key: ClusterKey | None) -> ClusterKey:
        """Sees that so many stand, for this address. Returns stage 0's key: its own, or else one kept here."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock():
            key = own_key or self._kept_key()
            book = self.read() if self._path.exists() else Book(seed=secrets.token_hex(32), address="", pin="")
            pin = pin_of(key.certificate).hex()
            if (book.address, book.pin) != (address, pin):  # Every friend needs a new line.
                book.address, book.pin = address, pin
                for invitation in book.invitations:
                    invitation.is_used = False
            while len(book.standing) < count:
                book.add()
            write_private(self._path, book.model_dump_json(indent=1))
        return key

    def _kept_key(self) -> ClusterKey:
        path = self._folder / "stage-0.key"
        if not path.exists():
            write_private(path, ClusterKey.generate().text)
        try:
            return ClusterKey.read(path)
        except ValueError:
            raise SettingsError(f"{path} is damaged; delete it, and send your friends their new lines") from None

    def _lock(self) -> filelock.FileLock:
        return filelock.FileLock(self._folder / "lock", mode=0o600)
