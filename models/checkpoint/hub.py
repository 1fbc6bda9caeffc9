"""A checkpoint on Hugging Face, of which a stage downloads only its own tensors.

A small file that a stage needs whole goes to the Hugging Face cache, where other tools find it. From any
other file it fetches byte ranges, and keeps each as `hub-v1/REPO/COMMIT/FILE/START+SIZE` in our cache.
The commit that a name first gave is kept there too, so that a later start needs no network.
"""

import contextlib
import json
import re
import shutil
import urllib.parse
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from models.checkpoint.checksums import read_checked, write_checked
from models.checkpoint.files import Advance, Span, read_chunks, unreported
from models.checkpoint.hub_client import HubClient, is_passing
from models.checkpoint.hub_file import ENTIRE, HubFile, Piece
from models.checkpoint.hub_spans import SpanDownload
from models.errors import ModelError

DEFAULT_MARK = "@default"  # An empty file in the folder of the commit that the name alone stands for.


class Repository:
    def __init__(self, repo: str, revision: str | None, cache_dir: Path) -> None:
        self._repo = repo
        self._client = HubClient(repo)
        self._files: dict[str, HubFile] = {}
        folder = cache_dir / "hub-v1" / repo.replace("/", "--")
        with self._client.explained(""):
            validate_repo_id(repo)
            self._commit = self._resolve(revision, folder)
            self._folder = folder / self._commit
            self._names = self._list(revision)
        if revision is None:
            with contextlib.suppress(OSError):
                (self._folder / DEFAULT_MARK).touch()

    def names(self) -> Collection[str]:
        return self._names

    def origin(self, name: str) -> str:
        return self._client.origin(name)

    def without_waiting(self) -> AbstractContextManager[None]:
        return self._client.without_waiting()

    def small(self, name: str) -> bytes | None:
        if name not in self._names:
            return None
        file = self._file(name)
        with self._client.explained(name):
            if not file.whole() and not file.find_own(ENTIRE):
                file.download_whole([ENTIRE], unreported)
        return self._first_bytes(name, ENTIRE)

    def head(self, name: str, most: int) -> bytes:
        return self._first_bytes(name, Piece.head(most))

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        file = self._file(name)
        if place := file.find(Piece.of(tensor)):
            return place.path, place.offset + part[0] - tensor[0]
        if not file.find_own(Piece.of(part)):
            self.fetch(name, [part], whole=False, advance=unreported)
        return file.folder / Piece.of(part).name, 0

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        places = [Path(hub.constants.HF_HUB_CACHE), self._folder]
        first, second = (next(path for path in (place, *place.absolute().parents) if path.exists()) for place in places)
        shared = first.stat().st_dev == second.stat().st_dev
        for place, needed in (first, in_whole_files + (in_spans if shared else 0)), (second, in_spans):
            if needed > (free := shutil.disk_usage(place).free):
                room = f"needs {needed / 1e9:.1f} GB, and the disk of {place} has {free / 1e9:.1f} GB free"
                raise ModelError(f"downloading {self._repo} {room}")

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        file = self._file(name)
        missing = []
        for span in spans:
            if not file.find(Piece.of(span)):
                missing.append(span)
            advance(span[1])
        return missing

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        with self._client.explained(name):
            if whole:
                self._file(name).download_whole(map(Piece.of, spans), advance)
            else:
                SpanDownload(self._file(name), spans).run(advance)

    def _file(self, name: str) -> HubFile:
        if name not in self._files:
            file = HubFile(self._client, self._commit, name, self._folder / name)
            if name not in self._names and not file.whole():
                raise ModelError(f"{self._repo} has no file {name}")
            self._files.setdefault(name, file)
        return self._files[name]

    def _first_bytes(self, name: str, piece: Piece) -> bytes:
        file = self._file(name)
        with self._client.explained(name):
            place = file.find(piece) or file.keep(piece, file.read(range(piece.size)))
            return b"".join(read_chunks(place.path, 0, piece.size))

    def _resolve(self, revision: str | None, folder: Path) -> str:
        """Without --revision the first commit stays: an edit to a model's card must not cost a hundred gigabytes."""
        path = folder / "revisions" / urllib.parse.quote(f"@{revision or ''}", "@")
        kept = read_checked(path, _parse_commit, cure="finding the commit again")
        if kept and revision in (None, kept):
            return kept
        marks = sorted(folder.glob(f"*/{DEFAULT_MARK}")) if revision is None else []
        try:
            commit = marks[0].parent.name if marks else str(self._client.describe(revision).sha)
        except Exception as error:
            if not is_passing(error) and not isinstance(error, errors.OfflineModeIsEnabled):
                raise
            if kept:
                return kept
            if not isinstance(config := hub.try_to_load_from_cache(self._repo, "config.json", revision=revision), str):
                raise
            return Path(config).parent.name
        if commit != kept:
            write_checked(path, [commit.encode()])
        return commit

    def _list(self, revision: str | None) -> set[str]:
        path = self._folder / "files.json"
        if kept := read_checked(path, _parse_names, cure="listing the files again"):
            return kept
        if hub.is_offline_mode():
            config = hub.try_to_load_from_cache(self._repo, "config.json", revision=self._commit)
            if isinstance(config, str):
                return {file.name for file in Path(config).parent.iterdir()}
        names = self._client.names(revision, self._commit)
        write_checked(path, [json.dumps(names).encode()])
        return set(names)


def _parse_commit(data: bytes) -> str:
    if not re.fullmatch(b"[0-9a-f]{40}", data):
        raise ValueError("it is not a commit")
    return data.decode()


def _parse_names(data: bytes) -> set[str]:
    names = json.loads(data)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it is not a list of names")
    return set(names)
