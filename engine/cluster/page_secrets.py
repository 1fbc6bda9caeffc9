"""Stage 0's keys to the pages on every host's disk.

A page's secret is an HMAC, under a key that only stage 0 keeps, of the pipeline's arithmetic and of the page's key in
the prefix cache, which covers its tenant and its tokens. Whatever could change a page's bits so changes its name.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from engine.stage.assignment import Assignment
from engine.stage.disk.disk_pages import DiskPages
from engine.stage.disk.page_file import SECRET_BYTES
from engine.stage.disk.page_folder import FOLDER
from engine.stage.host import Host
from engine.stage.interface import Provenance
from engine.window import PageTransfer

LOCK_SECONDS = 30.0


class PageSecrets:
    def __init__(self, host: Host, stages: Sequence[tuple[Assignment, Provenance]], lossy_link: str = "") -> None:
        """`lossy_link` names the way in which the links round activations, if they do."""
        self._key = hmac.digest(key_of(host), _identity(stages, lossy_link), "sha256")

    def of(self, page_key: bytes) -> bytes:
        return hmac.digest(self._key, page_key, "sha256")

    def for_stages(self, transfer: PageTransfer) -> PageTransfer:
        return dataclasses.replace(transfer, keys=[self.of(key) for key in transfer.keys])


class OwnDisk(NamedTuple):
    """Stage 0's pages, or a draft model's, with their keys."""

    pages: DiskPages
    secrets: PageSecrets


def key_of(host: Host) -> bytes:
    """A key that is damaged, or cannot be kept, costs only the pages that were saved under it."""
    path = host.cache_dir / FOLDER / "key"
    key = _read(path) or secrets.token_bytes(SECRET_BYTES)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with filelock.FileLock(path.with_name("key.lock"), timeout=LOCK_SECONDS, mode=0o600):
            if kept := _read(path):
                return kept
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(key)
    return key


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        if len(key := path.read_bytes()) == SECRET_BYTES:
            return key
    return None


def _identity(stages: Sequence[tuple[Assignment, Provenance]], lossy_link: str) -> bytes:
    """A layer's KV depends on every layer before it. A cut matters only if it rounds, or parts unlike hosts."""
    layers = [
        (provenance.arithmetic, own.dtype, own.quantize, own.pool_dtype, own.residual_dtype)
        for own, provenance in stages
        for _ in own.layers
    ]
    weights = sorted({provenance.weights for _, provenance in stages})
    cuts = [(own.layers.start, lossy_link) for own, _ in stages[1:] if lossy_link]
    return hashlib.sha256(ascii((layers, weights, cuts)).encode()).digest()
