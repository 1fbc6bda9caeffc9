"""The file of one page. A 32-byte secret from stage 0 gives both its name and its key, and is never stored.

Version 1 is `MAGIC`, and then records in any order. A record is a label, a length, a nonce, and AES-256-GCM's
ciphertext and tag. Records are only appended, so that stages which share a folder share the file, and a host that
gets other layers adds only those. Nothing is synced: the tag of a record that a crash has torn is wrong.
"""

import contextlib
import fcntl
import functools
import hashlib
import hmac
import os
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from engine.stage.interface import Records

SECRET_BYTES = 32
MAGIC = b"Farstage KV 1\n"
HEADER = struct.Struct("<12sI")  # A record's label, and the length of the rest.
NONCE_BYTES = 12
SEAL_BYTES = NONCE_BYTES + 16  # With the tag.


class Contents(NamedTuple):
    spans: dict[bytes, tuple[int, int]]  # By label, where the rest of each record starts, and its length.
    end: int  # Of the last whole record.


class PageFile:
    def __init__(self, folder: Path, secret: bytes) -> None:
        name = hmac.digest(secret, b"name", "sha256")[:16].hex()
        self.path = folder / name[:2] / name
        self._secret = secret

    def missing(self, names: Collection[str]) -> list[str]:
        """Those of these records that it lacks."""
        try:
            with self.path.open("rb", buffering=0) as file:
                spans = _contents(file).spans
        except OSError:
            return list(names)
        return [name for name in names if _label(name) not in spans]

    def read(self, sizes: Mapping[str, int]) -> Records | None:
        """None unless it has every one of these records, whole. A damaged file is deleted, to be written anew."""
        cipher = self._cipher()
        records = {}
        try:
            with self.path.open("rb", buffering=0) as file:
                spans = _contents(file).spans
                for name, size in sizes.items():
                    if _label(name) not in spans:  # The others are still checked, or a damaged one would be kept.
                        continue
                    start, length = spans[_label(name)]
                    sealed = memoryview(os.pread(file.fileno(), SEAL_BYTES + size, start))
                    if not len(sealed) == length == SEAL_BYTES + size:
                        raise InvalidTag
                    records[name] = cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], name.encode())
        except InvalidTag:
            self.delete()
            return None
        except OSError:
            return None
        return records if len(records) == len(sizes) else None

    def append(self, records: Records) -> None:
        """Raises OSError."""
        cipher = self._cipher()
        pieces = []
        for name, record in records.items():
            nonce = os.urandom(NONCE_BYTES)
            sealed = cipher.encrypt(nonce, record, name.encode())
            pieces += [HEADER.pack(_label(name), NONCE_BYTES + len(sealed)), nonce, sealed]
        for folder in self.path.parents[1], self.path.parent:
            folder.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            end = _contents(file).end
            file.truncate(end)
            file.seek(end)
            file.write(b"".join(pieces if end else [MAGIC, *pieces]))

    def touch(self) -> None:
        """Marks it as just used."""
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def _cipher(self) -> AESGCM:
        return AESGCM(hmac.digest(self._secret, b"key", "sha256"))


def stored_bytes(records: Records) -> int:
    """The most by which appending these makes a file grow."""
    return len(MAGIC) + sum(HEADER.size + SEAL_BYTES + len(record) for record in records.values())


@functools.cache
def _label(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:12]


def _contents(file: BinaryIO) -> Contents:
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    if os.pread(descriptor, len(MAGIC), 0) != MAGIC:
        return Contents({}, 0)
    spans = {}
    end = len(MAGIC)
    while len(header := os.pread(descriptor, HEADER.size, end)) == HEADER.size:
        label, length = HEADER.unpack(header)
        if length < SEAL_BYTES or end + HEADER.size + length > size:
            break
        spans[label] = end + HEADER.size, length
        end += HEADER.size + length
    return Contents(spans, end)
