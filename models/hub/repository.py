"""A checkpoint on Hugging Face, of which a stage downloads only its own tensors.

A small file that a stage needs whole goes to the Hugging Face cache, where other tools find it. From any
other file it fetches byte ranges, and keeps each as `hub-v1/REPO/COMMIT/FILE/START+SIZE` in our cache.
The commit that a name first gave is kept there too, so that a later start needs no network.
"""

import contextlib
import contextvars
import json
import logging
import shutil
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id

from models.checkpoint.checksums import Checksum, read_checked, recorded, write_checked
from models.checkpoint.fetching import CountedOnce
from models.checkpoint.files import Advance, Span, read_chunks, unreported
from models.errors import DownloadError, ModelError
from models.hub.cache import cached_commit, cached_names, remove_copy
from models.hub.client import COMMIT, HubClient
from models.hub.errors import is_unanswered
from models.hub.file import ENTIRE, FileRange, HubFile
from models.hub.spans import SpanDownload
from models.hub.verify import Verification

log = logging.getLogger(__name__)

DEFAULT_MARK = "@default"  # An empty file in the folder of the commit that the name alone stands for.
MENDED_MARK = "@mended"  # Touched when bytes that may have been served fail their hash.


class Repository:
    def __init__(self, repo: str, revision: str | None, cache_dir: Path) -> None:
        self._repo = repo
        self._client = HubClient(repo)
        self._files: dict[str, HubFile] = {}
        self._afresh = contextvars.ContextVar("afresh", default=False)
        self._warned_unverified = False
        folder = cache_dir / "hub-v1" / repo.replace("/", "--")
        with self._client.explained(""):
            validate_repo_id(repo)
            self.commit = self._resolve(revision, folder)
            self._folder = folder / self.commit
            self._names = self._list(revision)
        if revision is None:
            with contextlib.suppress(OSError):
                (self._folder / DEFAULT_MARK).touch()

    def names(self) -> Collection[str]:
        return self._names

    def stamp(self, names: Sequence[str]) -> str:
        mark = self._folder / MENDED_MARK
        return f"{self._repo} {self.commit} {mark.stat().st_mtime_ns if mark.exists() else 0}"

    def origin(self, name: str) -> str:
        return self._client.origin(name)

    def without_waiting(self) -> AbstractContextManager[None]:
        return self._client.without_waiting()

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        before = self._afresh.set(True)
        try:
            yield
        finally:
            self._afresh.reset(before)

    def small(self, name: str) -> bytes | None:
        if name not in self._names:
            return None
        file = self._file(name)
        with self._client.explained(name):
            # A damaged copy in the Hugging Face cache stays, since the damage may be its owner's edit.
            if not file.find(ENTIRE) and not file.whole():
                file.download_whole([ENTIRE], unreported)
            return (file.find(ENTIRE) or file.download_small()).path.read_bytes()

    def head(self, name: str, most: int) -> bytes:
        return self._header(name, FileRange.head(most))

    def header(self, name: str, span: Span) -> bytes:
        return self._header(name, FileRange.of(span))

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        file = self._file(name)
        piece = FileRange.of(part)
        if self._afresh.get() and file.find_own(piece) and not file.is_verified(piece):
            with self._client.explained(name):
                file.keep(piece, file.read(range(part[0], sum(part))))
        if place := file.find(FileRange.of(tensor)):
            return place.path, place.offset + part[0] - tensor[0]
        if not file.find_own(piece):
            self.fetch(name, [part], whole=False, advance=unreported)
        return file.folder / piece.name, 0

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        places = [Path(constants.HF_HUB_CACHE), self._folder]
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
            if not file.find(FileRange.of(span)):
                missing.append(span)
            advance(span[1])
        return missing

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        file = self._file(name)
        counted = CountedOnce(advance)
        with self._client.explained(name):
            if not whole or not file.download_whole(map(FileRange.of, spans), counted):
                counted.restart()
                SpanDownload(file, spans).run(counted)

    def cost_to_verify(self, name: str, spans: Collection[Span], end: int) -> int | None:
        file = self._file(name)
        _check_headers(file)
        verification = Verification(file, spans)
        return verification.cost(end) if verification.is_needed() else None

    def verify(self, name: str, spans: Collection[Span], waits: bool, advance: Advance) -> bool:
        file = self._file(name)
        try:
            with self._client.explained(name), contextlib.nullcontext() if waits else self.without_waiting():
                sound = Verification(file, spans).run(advance)
        except DownloadError as error:
            if waits:
                raise
            if not self._warned_unverified:
                self._warned_unverified = True
                log.warning("%s; what is cached will be verified at a start when Hugging Face answers", error)
            return True
        if not sound:
            log.warning("%s does not match its published hash; deleting what was downloaded of it", file.origin)
            with contextlib.suppress(OSError):
                (self._folder / MENDED_MARK).touch()
        _check_headers(file)
        return sound

    def forget(self, name: str, spans: Collection[Span] = ()) -> None:
        if not (file := self._files.get(name)):
            return
        for piece in [*file.headers, *map(FileRange.of, spans)]:
            if not file.is_verified(piece):
                file.forget(piece)
        file.headers.clear()
        whole = file.whole()
        if spans and whole and not file.hash_verdict(whole):
            remove_copy(whole)

    def _file(self, name: str) -> HubFile:
        if name not in self._files:
            file = HubFile(self._client, self.commit, name, self._folder / name)
            if name not in self._names and not file.whole():
                raise ModelError(f"{self._repo} has no file {name}")
            self._files.setdefault(name, file)
        return self._files[name]

    def _header(self, name: str, piece: FileRange) -> bytes:
        file = self._file(name)
        with self._client.explained(name):
            place = file.find(piece) or file.keep(piece, file.read(range(piece.start, piece.start + piece.size)))
            data = b"".join(read_chunks(place.path, place.offset, piece.size))
        file.headers[piece] = Checksum().extended(data)
        if len(data) < piece.size and not piece.may_be_shorter:
            raise ModelError(f"{file.origin} is truncated on Hugging Face: it ends inside its header")
        return data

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
            known = kept or cached_commit(self._repo, revision)
            if not known or not is_unanswered(error):
                raise
            return known
        if commit != kept:
            _keep(path, commit)
        return commit

    def _list(self, revision: str | None) -> set[str]:
        path = self._folder / "files.json"
        if kept := read_checked(path, _parse_names, cure="listing the files again"):
            return kept
        cached = cached_names(self._repo, self.commit)
        try:
            with self.without_waiting() if cached else contextlib.nullcontext():
                names = self._client.names(revision, self.commit)
        except DownloadError as error:
            if not cached:
                raise
            log.warning("%s; using the files that the Hugging Face cache has", error)
            return cached
        _keep(path, json.dumps(names))
        return set(names)


def _keep(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # A model that the Hugging Face cache holds needs no room in ours.
        write_checked(path, [text.encode()])


def _check_headers(file: HubFile) -> None:
    """The tensors were found by the header as it was first read, so nothing in this process can mend a wrong one."""
    for piece, checksum in list(file.headers.items()):
        if file.is_verified(piece) and recorded(file.folder / piece.name) != checksum:
            raise DownloadError(f"the header of {file.origin} was damaged when it was first read; start again")


def _parse_commit(data: bytes) -> str:
    if not COMMIT.fullmatch(data.decode()):
        raise ValueError("it is not a commit")
    return data.decode()


def _parse_names(data: bytes) -> set[str]:
    names = json.loads(data)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("it is not a list of names")
    return set(names)
