"""What this machine has of one file on Hugging Face, and whether it is still what was downloaded.

A span of the file is in our cache as `START+SIZE`, or inside a copy of the whole file in the Hugging Face cache.
Either way its checksum is `START+SIZE.sum`. So a start checks only the bytes that it needs, and mends only those.
"""

import contextlib
import hashlib
import logging
import os
import re
import threading
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
import numpy as np

from models.checkpoint import checksums
from models.checkpoint.files import Advance, Span, read_chunks, unreported
from models.checkpoint.hub_client import HubClient
from models.errors import ModelError

log = logging.getLogger(__name__)

SECTOR = 512  # A disk loses at least this much.
MOST_PROBES = 8  # Sectors of zeros in a span that are compared with the hub's.


class Piece(NamedTuple):
    name: str  # In our cache.
    start: int
    size: int
    may_be_shorter: bool = False  # If the file ends first.

    @staticmethod
    def of(span: Span) -> "Piece":
        return Piece(name=f"{span[0]}+{span[1]}", start=span[0], size=span[1])

    @staticmethod
    def head(most: int) -> "Piece":
        return Piece(name=f"head+{most}", start=0, size=most, may_be_shorter=True)


ENTIRE = Piece(name="entire", start=0, size=1 << 40, may_be_shorter=True)


class Place(NamedTuple):
    path: Path
    offset: int


class HubFile:
    def __init__(self, client: HubClient, commit: str, name: str, folder: Path) -> None:
        self.origin = client.origin(name)
        self.folder = folder
        self._client = client
        self._commit = commit
        self._name = name
        self._verdicts: dict[tuple[Piece, Path], tuple[tuple[int, ...], bool]] = {}
        self._hash_verdicts: dict[tuple[int, ...], bool | None] = {}  # By the version of the whole file.
        self._hashing = threading.Lock()
        self._warned: set[str] = set()

    def whole(self) -> Path | None:
        """Its copy in the Hugging Face cache, which may be damaged."""
        found = hub.try_to_load_from_cache(self._client.repo, self._name, revision=self._commit)
        return Path(found) if isinstance(found, str) else None

    def find(self, piece: Piece) -> Place | None:
        """A sound copy."""
        if own := self.find_own(piece):
            return own
        whole = self.whole()
        if whole and self._is_sound(piece, Place(whole, piece.start)):
            return Place(whole, piece.start)
        return None

    def find_own(self, piece: Piece) -> Place | None:
        own = Place(self.folder / piece.name, 0)
        return own if self._is_sound(piece, own) else None

    def read(self, wanted: range, advance: Advance = unreported) -> Generator[bytes, None, None]:
        """From the hub."""
        return self._client.read(self._name, self._commit, wanted, advance)

    def keep(self, piece: Piece, chunks: Iterable[bytes]) -> Place:
        path = self.folder / piece.name
        checksums.write_checked(path, chunks)
        with contextlib.suppress(FileNotFoundError):  # Another process may have joined this block to its others.
            self._verdicts[piece, path] = (_version_of(path), True)
        return Place(path, 0)

    def download_whole(self, pieces: Iterable[Piece], advance: Advance) -> Path:
        """Into the Hugging Face cache, in place of any copy there. Records the checksums of these pieces."""
        replaces = self.whole() is not None
        path = self._client.download(self._name, self._commit, advance, force=replaces)
        if not replaces and _matches_its_hash(path) is False:  # The library may have linked a damaged file that it had.
            self._warn("%s is damaged; downloading it again", path)
            path = self._client.download(self._name, self._commit, advance, force=True)
        for piece in pieces:
            checksums.remove(self.folder / piece.name)
            checksums.record(self.folder / piece.name, checksums.checksum_of(path, piece.start, piece.size))
            self._verdicts[piece, path] = (_version_of(path), True)
        return path

    def _is_sound(self, piece: Piece, place: Place) -> bool:
        """The bytes are read again only if their file has been written since."""
        try:
            version = _version_of(place.path)
            checked_version, sound = self._verdicts.get((piece, place.path), (None, False))
            if checked_version == version:
                return sound
            sound = self._check(piece, place)
            self._verdicts[piece, place.path] = (version, sound)
        except FileNotFoundError:
            return False
        except OSError:  # A bad sector, for one.
            sound = False
        if not sound:
            self._warn("%s is damaged; downloading again what is lost of %s", place.path, self.origin)
        return sound

    def _check(self, piece: Piece, place: Place) -> bool:
        found = checksums.checksum_of(place.path, place.offset, piece.size)
        if expected := checksums.recorded(self.folder / piece.name):
            return found == expected
        try:
            sound = self._can_adopt(piece, place, found.size)
        except ModelError:  # It is in doubt, and the hub does not answer. The next start asks again.
            return self._is_plausible(place, found.size)
        if sound:
            with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
                checksums.record(self.folder / piece.name, found)
        return sound

    def _can_adopt(self, piece: Piece, place: Place, size: int) -> bool:
        """Bytes with no checksum are as sound as their file, if its hash is known.

        Others are taken as they are, unless they look cut short or zeroed and the hub's differ.
        """
        if size < piece.size and not piece.may_be_shorter:
            return False
        if (matches := self._hash_verdict(place.path)) is not None:
            return matches
        if size < piece.size and self._probe(range(size, size + 1)):
            return False
        zeroed = _zeroed_sectors(place, size)
        chosen = np.linspace(0, len(zeroed) - 1, min(len(zeroed), MOST_PROBES), dtype=int)
        for offset in zeroed[chosen].tolist():
            start = piece.start + offset
            if any(self._probe(range(start, start + min(SECTOR, size - offset)))):
                return False
        return True

    def _hash_verdict(self, path: Path) -> bool | None:
        """A file is hashed once for all its spans."""
        if not path.is_symlink():
            return None
        version = _version_of(path)
        with self._hashing:
            if version not in self._hash_verdicts:
                self._hash_verdicts[version] = _matches_its_hash(path)
            return self._hash_verdicts[version]

    def _is_plausible(self, place: Place, size: int) -> bool:
        """Real tensors have runs of zeros, such as an embedding's padding, but few have nothing else."""
        zeroed = len(_zeroed_sectors(place, size))
        if zeroed >= max(size // SECTOR, 1) or not size:
            return False
        if zeroed:
            self._warn("%s has runs of zeros, and Hugging Face cannot be asked whether they belong there", place.path)
        return True

    def _probe(self, wanted: range) -> bytes:
        return b"".join(self._client.read(self._name, self._commit, wanted, waits=False))

    def _warn(self, message: str, *arguments: object) -> None:
        """Once for each file on the hub, which may have thousands of spans."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _zeroed_sectors(place: Place, size: int) -> np.ndarray:
    """Where they start, from the place. A last, shorter sector counts only if it is the only one."""
    if size < SECTOR:
        has_data = any(b"".join(read_chunks(place.path, place.offset, size)))
        return np.array([] if has_data or not size else [0], int)
    zeroed = []
    for chunk in read_chunks(place.path, place.offset, size - size % SECTOR):
        zeroed.append(~np.frombuffer(chunk, np.uint64).reshape(-1, SECTOR // 8).any(axis=1))
    return np.flatnonzero(np.concatenate(zeroed)) * SECTOR


def _matches_its_hash(path: Path) -> bool | None:
    """The Hugging Face cache links each file to a blob that is named by its SHA-256, or by Git's SHA-1. Else None."""
    name = Path(os.readlink(path)).name if path.is_symlink() else ""
    if re.fullmatch("[0-9a-f]{64}", name):
        digest = hashlib.sha256()
    elif re.fullmatch("[0-9a-f]{40}", name):
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    else:
        return None
    for chunk in read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest() == name
