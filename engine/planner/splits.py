"""The last split of each pipeline. Speeds measure differently at each start, and a moved layer is a download."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from models.checkpoint.files import replacing
from transport.address import WORKER_ID, parse_address


class LastSplit:
    def __init__(self, cache_dir: Path, model: str, peers: Sequence[str]) -> None:
        # A job's ports change from run to run.
        pipeline = repr((model, [_host(peer) for peer in peers]))
        self._path = cache_dir / "splits-v1" / f"{hashlib.sha256(pipeline.encode()).hexdigest()[:16]}.json"

    def read(self) -> list[int]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            split = [int(count) for count in json.loads(self._path.read_bytes())]
            if min(split) > 0:
                return split
        return []

    def write(self, split: Sequence[int]) -> None:
        with replacing(self._path) as write:
            write(json.dumps(list(split)).encode())


def _host(peer: str) -> str:
    """A worker that has joined is known by its id."""
    return peer if WORKER_ID.fullmatch(peer) else parse_address(peer)[0]
