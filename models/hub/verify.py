"""Holds byte ranges of a file against its published hash.

The hash covers the whole file. So the ranges are hashed in order, and whatever lies between them is read from the
hub, hashed and dropped.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from models.checkpoint import checksums
from models.checkpoint.checksums import Checksum
from models.checkpoint.files import Advance, Span, read_chunks
from models.hub.file import FileRange, HubFile


class Stretch(NamedTuple):
    """Some of the file's bytes, and the piece on this machine that has them, if any does."""

    extent: range
    piece: FileRange | None


class Verification:
    def __init__(self, file: HubFile, spans: Collection[Span]) -> None:
        self._file = file
        self._wanted = [FileRange.of(span) for span in sorted(spans)]
        self._headers = dict.fromkeys(file.headers, Checksum())  # Of the bytes that have been hashed.

    def is_needed(self) -> bool:
        return not all(map(self._file.is_verified, [*self._wanted, *self._headers]))

    def cost(self, end: int) -> int:
        """The bytes that must come from the hub."""
        if self._lies_in_a_sound_copy():
            return 0
        return sum(len(stretch.extent) for stretch in self._stretches(end) if not stretch.piece)

    def run(self, advance: Advance) -> bool:
        """Marks the pieces as verified, or deletes those that are not. A file with no published hash passes."""
        published = self._file.published()
        if not published:
            return True
        size = published.size or max(piece.start + piece.size for piece in self._wanted)
        stretches = self._stretches(size)
        if not published.matches(self._chunks(stretches, advance), size):
            for piece in {*self._wanted, *self._headers, *self._spares()}:
                if not self._file.is_verified(piece):
                    self._file.forget(piece)
            return False
        for piece in self._wanted:
            if checksum := checksums.recorded(self._file.folder / piece.name):
                self._file.mark_verified(piece, checksum)
        for piece, checksum in self._headers.items():
            self._file.mark_verified(piece, checksum)
        return True

    def _chunks(self, stretches: list[Stretch], advance: Advance) -> Iterator[bytes]:
        whole = self._file.whole() if self._lies_in_a_sound_copy() else None
        for extent, piece in stretches:
            place = self._file.find(piece) if piece else None
            if piece and place:
                chunks = read_chunks(place.path, place.offset + extent.start - piece.start, len(extent))
            elif whole:
                chunks = read_chunks(whole, extent.start, len(extent))
            else:
                chunks = self._file.read(extent, lambda _: advance(0))
            position = extent.start
            for chunk in chunks:
                self._note_headers(position, chunk)
                position += len(chunk)
                advance(len(chunk))
                yield chunk

    def _note_headers(self, position: int, chunk: bytes) -> None:
        for piece, checksum in self._headers.items():
            overlap = chunk[max(piece.start - position, 0) : max(piece.start + piece.size - position, 0)]
            self._headers[piece] = checksum.extended(overlap)

    def _stretches(self, size: int) -> list[Stretch]:
        """They cover the file once. Every byte of a wanted piece comes from that piece."""
        spares = self._spares()
        stretches: list[Stretch] = []
        position = 0
        for piece in self._wanted:
            stretches += _filled(range(position, piece.start), spares)
            stretches.append(Stretch(range(max(position, piece.start), piece.start + piece.size), piece))
            position = max(position, piece.start + piece.size)
        return stretches + _filled(range(position, size), spares)

    def _spares(self) -> list[FileRange]:
        """The other pieces in our cache, in order: headers, and the tensors of an earlier split or another stage."""
        names = (re.fullmatch(r"(\d+)\+(\d+)", path.name) for path in self._file.folder.glob("*+*"))
        pieces = {FileRange.of((int(name[1]), int(name[2]))) for name in names if name} | self._headers.keys()
        return sorted(pieces - set(self._wanted), key=lambda piece: (piece.start, -piece.size))

    def _lies_in_a_sound_copy(self) -> bool:
        whole = self._file.whole()
        if not whole or all(map(self._file.find_own, self._wanted)):
            return False
        return bool(self._file.hash_verdict(whole))


def _filled(gap: range, spares: list[FileRange]) -> list[Stretch]:
    stretches = []
    position = gap.start
    for piece in spares if gap else ():
        start = max(piece.start, position)
        stop = min(piece.start + piece.size, gap.stop)
        if start < stop:
            stretches += [Stretch(range(position, start), None), Stretch(range(start, stop), piece)]
            position = stop
    stretches.append(Stretch(range(position, gap.stop), None))
    return [stretch for stretch in stretches if stretch.extent]
