"""What this machine has of one file on Hugging Face, and whether it is still what was downloaded.

A span of the file is in our cache as `START+SIZE`, or inside a copy of the whole file in the Hugging Face cache.
Either way its checksum is `START+SIZE.sum`. So a start checks only the bytes that it needs, and mends only those.
A checksum also says whether its bytes are *verified*: whether they were part of a file that matched its published hash.
"""

import contextlib
import logging
import threading
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub

from models.checkpoint import checksums
from models.checkpoint.checksums import Checksum
from models.checkpoint.fetching import TRIES, CountedOnce, failed_hash
from models.checkpoint.files import Advance, Span, unreported
from models.checkpoint.zeros import SECTOR, spread, zeroed_sectors
from models.errors import DownloadError
from models.hub.cache import blob_of, has_blob, has_other_commit, remove_copy
from models.hub.client import HubClient
from models.hub.hash import Published

log = logging.getLogger(__name__)

MOST_PROBES = 8  # Sectors of zeros in a span that are compared with the hub's.


class FileRange(NamedTuple):
    name: str  # In our cache.
    start: int
    size: int
    may_be_shorter: bool = False  # If the file ends first.

    @staticmethod
    def of(span: Span) -> "FileRange":
        return FileRange(name=f"{span[0]}+{span[1]}", start=span[0], size=span[1])

    @staticmethod
    def head(most: int) -> "FileRange":
        return FileRange(name=f"head+{most}", start=0, size=most, may_be_shorter=True)


ENTIRE = FileRange(name="entire", start=0, size=1 << 40, may_be_shorter=True)


class Place(NamedTuple):
    path: Path
    offset: int


class HubFile:
    def __init__(self, client: HubClient, commit: str, name: str, folder: Path) -> None:
        self.origin = client.origin(name)
        self.folder = folder
        self.headers: dict[FileRange, Checksum] = {}  # As this process read them, perhaps before they were verified.
        self._client = client
        self._commit = commit
        self._name = name
        self._verdicts: dict[tuple[FileRange, Path], tuple[tuple[int, ...], bool]] = {}
        self._hash_verdicts: dict[tuple[int, ...], bool | None] = {}  # By the version of the whole file.
        self._hashing = threading.Lock()
        self._linking = threading.Lock()
        self._may_be_in_another_commit = True
        self._warned: set[str] = set()

    def whole(self) -> Path | None:
        """Its copy in the Hugging Face cache, which may be damaged."""
        found = hub.try_to_load_from_cache(self._client.repo, self._name, revision=self._commit)
        return Path(found) if isinstance(found, str) else None

    def find(self, piece: FileRange) -> Place | None:
        """A sound copy."""
        if own := self.find_own(piece):
            return own
        whole = self.whole() or self._link_from_another_commit()
        if whole and self._is_sound(piece, Place(whole, piece.start)):
            return Place(whole, piece.start)
        return None

    def find_own(self, piece: FileRange) -> Place | None:
        own = Place(self.folder / piece.name, 0)
        return own if self._is_sound(piece, own) else None

    def read(self, wanted: range, advance: Advance = unreported) -> Generator[bytes, None, None]:
        """From the hub."""
        return self._client.read(self._name, self._commit, wanted, advance)

    def keep(self, piece: FileRange, chunks: Iterable[bytes]) -> Place:
        path = self.folder / piece.name
        checksums.write_checked(path, chunks)
        with contextlib.suppress(FileNotFoundError):  # Another process may have joined this block to its others.
            self._verdicts[piece, path] = (_version_of(path), True)
        return Place(path, 0)

    def is_verified(self, piece: FileRange) -> bool:
        return checksums.is_verified(self.folder / piece.name)

    def mark_verified(self, piece: FileRange, checksum: Checksum) -> None:
        """`checksum` is of the published bytes, so a copy that has others will be found damaged."""
        if checksums.recorded(self.folder / piece.name) != checksum:
            self._forget_verdicts(piece)
        with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
            checksums.record(self.folder / piece.name, checksum, verified=True)

    def forget(self, piece: FileRange) -> None:
        with contextlib.suppress(OSError):
            checksums.remove(self.folder / piece.name)
        self._forget_verdicts(piece)

    def published(self) -> Published | None:
        return self._client.published(self._name, self._commit)

    def download_whole(self, pieces: Iterable[FileRange], advance: Advance) -> bool:
        """Into the Hugging Face cache, in place of any copy there. False if it must come as byte ranges instead."""
        counted = CountedOnce(advance)
        for attempt in range(TRIES):
            counted.restart()
            # The first try may only link a file that the library already has.
            path = self._client.download(self._name, self._commit, counted, force=bool(attempt or self.whole()))
            if not path:
                return False
            matches = self._matches_hash(path)
            if matches is not False:
                self._record_whole(path, pieces, verified=bool(matches))
                return True
            remove_copy(path)
            self._warn("%s does not match its published hash; downloading it again", self.origin)
        raise failed_hash(self.origin)

    def download_small(self) -> Place:
        """All of it, into our cache."""
        for _ in range(TRIES):
            data = b"".join(self.read(range(ENTIRE.size)))
            published = self.published()
            if not published or published.matches([data], len(data)):
                place = self.keep(ENTIRE, [data])
                if published:
                    self.mark_verified(ENTIRE, Checksum().extended(data))
                return place
        raise failed_hash(self.origin)

    def hash_verdict(self, path: Path) -> bool | None:
        """Of a copy of all of it. None if it has no published hash, or the hub does not say at once what that is."""
        try:
            with self._client.without_waiting():
                return self._matches_hash(path)
        except DownloadError:
            return None

    def _matches_hash(self, path: Path) -> bool | None:
        """A file is hashed once for all its spans."""
        version = _version_of(path)
        with self._hashing:
            if version not in self._hash_verdicts:
                blob = blob_of(path)
                published = Published.of(blob.name) if blob else self.published()
                self._hash_verdicts[version] = published.matches_file(path) if published else None
            return self._hash_verdicts[version]

    def _forget_verdicts(self, piece: FileRange) -> None:
        for path in filter(None, [self.folder / piece.name, self.whole()]):
            self._verdicts.pop((piece, path), None)

    def _record_whole(self, path: Path, pieces: Iterable[FileRange], verified: bool) -> None:
        for piece in {*pieces, *self.headers}:
            checksum = checksums.checksum_of(path, piece.start, piece.size)
            with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
                checksums.remove(self.folder / piece.name)
                checksums.record(self.folder / piece.name, checksum, verified)
            self._verdicts[piece, path] = (_version_of(path), True)

    def _link_from_another_commit(self) -> Path | None:
        """Most commits change only a model's card, and the Hugging Face cache keeps a file once for all of them."""
        with self._linking:
            if self._may_be_in_another_commit and has_other_commit(self._client.repo, self._commit):
                with contextlib.suppress(DownloadError), self._client.without_waiting():
                    published = self.published()
                    self._may_be_in_another_commit = False
                    if published and has_blob(self._client.repo, published.digest):
                        self._client.download(self._name, self._commit, unreported, force=False)
            else:
                self._may_be_in_another_commit = False
        return self.whole()

    def _is_sound(self, piece: FileRange, place: Place) -> bool:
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

    def _check(self, piece: FileRange, place: Place) -> bool:
        found = checksums.checksum_of(place.path, place.offset, piece.size)
        path = self.folder / piece.name
        expected = checksums.recorded(path)
        if expected and self.is_verified(piece):
            return found == expected
        is_cut_short = found.size < piece.size and not piece.may_be_shorter
        holds_all = place.path != path or piece == ENTIRE
        if holds_all and (matches := self.hash_verdict(place.path)) is not None:
            if matches and not is_cut_short:
                self.mark_verified(piece, found)
            return matches and not is_cut_short
        if expected:
            return found == expected
        try:
            sound = not is_cut_short and self._can_adopt(piece, place, found.size)
        except DownloadError:  # It is in doubt, and the hub does not answer. The next start asks again.
            return self._is_plausible(place, found.size)
        if sound:
            with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
                checksums.record(path, found)
        return sound

    def _can_adopt(self, piece: FileRange, place: Place, size: int) -> bool:
        """Bytes with no checksum are taken as they are, unless they look cut short or zeroed and the hub's differ."""
        if size < piece.size and self._probe(range(size, size + 1)):
            return False
        for offset in spread(zeroed_sectors(place.path, (place.offset, size)), MOST_PROBES):
            start = piece.start + offset
            if any(self._probe(range(start, start + min(SECTOR, size - offset)))):
                return False
        return True

    def _is_plausible(self, place: Place, size: int) -> bool:
        """Real tensors have runs of zeros, such as an embedding's padding, but few have nothing else."""
        zeroed = len(zeroed_sectors(place.path, (place.offset, size)))
        if zeroed >= max(size // SECTOR, 1) or not size:
            return False
        if zeroed:
            self._warn("%s has runs of zeros, and Hugging Face cannot be asked whether they belong there", place.path)
        return True

    def _probe(self, wanted: range) -> bytes:
        with self._client.without_waiting():
            return b"".join(self.read(wanted))

    def _warn(self, message: str, *arguments: object) -> None:
        """Once for each file on the hub, which may have thousands of spans."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *arguments)


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
