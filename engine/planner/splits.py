"""The last split of each pipeline. Speeds measure differently at each start, and a moved layer is a download."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from models.checkpoint.checksums import read_checked, write_checked
from transport.address import WORKER_ID, parse_address


class LastSplit:
    def __init__(self, cache_dir: Path, model: str, peers: Sequence[str]) -> None:
        # A job's ports change from run to run.
        pipeline = repr((model, [_host(peer) for peer in peers]))
        self._path = cache_dir / "splits-v1" / f"{hashlib.sha256(pipeline.encode()).hexdigest()[:16]}.json"

    def read(self) -> list[int]:
        return read_checked(self._path, _parse_split, cure="planning the split again") or []

    def write(self, split: Sequence[int]) -> None:
        write_checked(self._path, [json.dumps(list(split)).encode()])


def _host(peer: str) -> str:
    """A worker that has joined is known by its id."""
    return peer if WORKER_ID.fullmatch(peer) else parse_address(peer)[0]


def _parse_split(data: bytes) -> list[int]:
    split = [int(count) for count in json.loads(data)]
    if min(split) < 1:
        raise ValueError("a stage has no layers")
    return split
