"""Checksums of what the cache folder holds. Each is in a small file of its own, `NAME.sum`, beside `NAME`.

They tell damage, not tampering, so they are CRC-32s: a start reads all its weights through them.
"""

import contextlib
import json
import logging
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from models.checkpoint.files import read_chunks, replacing

log = logging.getLogger(__name__)

FORMAT = 1
Value = TypeVar("Value")


class Checksum(NamedTuple):
    size: int = 0
    crc32: int = 0

    def extended(self, chunk: bytes) -> "Checksum":
        return Checksum(size=self.size + len(chunk), crc32=zlib.crc32(chunk, self.crc32))


def checksum_of(path: Path, start: int = 0, most: int = sys.maxsize) -> Checksum:
    checksum = Checksum()
    for chunk in read_chunks(path, start, most):
        checksum = checksum.extended(chunk)
    return checksum


def recorded(path: Path) -> Checksum | None:
    """None if there is no record, or if the record is itself damaged."""
    fields = _read_record(path)
    return Checksum(size=fields["size"], crc32=fields["crc32"]) if fields else None


def is_verified(path: Path) -> bool:
    """Whether the recorded checksum is of bytes that matched their file's published hash."""
    return _read_record(path).get("verified") is True


def record(path: Path, checksum: Checksum, verified: bool = False) -> None:
    fields = {"format": FORMAT, **checksum._asdict()} | ({"verified": True} if verified else {})
    with replacing(_record_path(path)) as write:
        write(json.dumps(fields).encode())


def is_intact(path: Path) -> bool:
    try:
        return checksum_of(path) == recorded(path)
    except OSError:
        return False


def write_checked(path: Path, chunks: Iterable[bytes]) -> None:
    checksum = Checksum()
    with replacing(path) as write:
        for chunk in chunks:
            write(chunk)
            checksum = checksum.extended(chunk)
        if recorded(path) != checksum:  # Bytes that were verified, lost and written again are still verified.
            record(path, checksum)


def read_checked(path: Path, parse: Callable[[bytes], Value], cure: str) -> Value | None:
    """A small file's value, or None if it is absent or damaged. A file with no record needs only to parse."""
    try:
        data = path.read_bytes()
        checksum = Checksum().extended(data)
        expected = recorded(path)
        if expected not in (None, checksum):
            raise ValueError("it does not match its checksum")
        value = parse(data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError):
        log.warning("%s is damaged; %s", path, cure)
        return None
    if expected is None:
        with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
            record(path, checksum)
    return value


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _record_path(path).unlink(missing_ok=True)


def _read_record(path: Path) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields: dict[str, int] = json.loads(_record_path(path).read_bytes())
        if fields["format"] == FORMAT and fields.keys() >= set(Checksum._fields):
            return fields
    return {}


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sum")
