"""The hash that Hugging Face publishes for a file. It is the file's ETag, and the name of its blob in their cache."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from models.checkpoint.files import read_chunks

LARGEST_IN_GIT = 64 << 20  # With room to spare: the hub keeps any file over 10 MB outside Git, under its SHA-256.


class Published(NamedTuple):
    digest: str
    size: int | None = None

    @staticmethod
    def of(etag: str | None, size: int | None = None) -> "Published | None":
        """None for a mirror's ETag that is no hash."""
        return Published(etag, size) if etag and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", etag) else None

    def matches(self, chunks: Iterable[bytes], size: int) -> bool:
        """The digest does not say whether it is of the bytes alone or of Git's object, so either will do."""
        algorithm = "sha256" if len(self.digest) == 64 else "sha1"
        prefixes = [b""]
        if algorithm == "sha1" or size <= LARGEST_IN_GIT:
            prefixes.append(b"blob %d\0" % size)
        digests = [hashlib.new(algorithm, prefix, usedforsecurity=False) for prefix in prefixes]
        for chunk in chunks:
            for digest in digests:
                digest.update(chunk)
        return any(digest.hexdigest() == self.digest for digest in digests)

    def matches_file(self, path: Path) -> bool:
        return self.matches(read_chunks(path), path.stat().st_size)
