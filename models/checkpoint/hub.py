"""A checkpoint on Hugging Face, of which a stage downloads only its own tensors.

A file that a stage needs whole goes to the Hugging Face cache, where other tools find it. From any
other file it fetches byte ranges, and keeps each as `hub-v1/REPO/COMMIT/FILE/START+SIZE` in our cache.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx, tqdm

from models.checkpoint.files import Span, read_span
from models.errors import ModelError


class Repository:
    def __init__(self, repo: str, revision: str | None, cache_dir: Path) -> None:
        self._repo = repo
        with self._explained("config.json"):
            # Everything else is read at this commit, and so from the cache with no further request.
            snapshot = Path(self._download("config.json", revision)).parent
            self._commit = snapshot.name
            self._spans = cache_dir / "hub-v1" / repo.replace("/", "--") / self._commit
            self._names = self._list(snapshot)

    def origin(self, name: str) -> str:
        return f"{self._repo}/{name}"

    def small(self, name: str) -> bytes | None:
        if name not in self._names:
            return None
        with self._explained(name):
            return Path(self._download(name, self._commit)).read_bytes()

    def read(self, name: str, start: int, size: int) -> np.ndarray:
        if whole := self._whole(name):
            return read_span(whole, start, size)
        if name not in self._names:
            raise ModelError(f"{self._repo} has no file {name}")
        self.fetch(name, self.missing(name, [(start, size)]), False, lambda _: None)
        return read_span(self._path(name, (start, size)), 0, size)

    def missing(self, name: str, spans: Sequence[Span]) -> list[Span]:
        return [] if self._whole(name) else [span for span in spans if not self._path(name, span).exists()]

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Callable[[int], None]) -> None:
        with self._explained(name):
            if whole:
                self._download(name, self._commit, advance)
                return
            runs: list[list[Span]] = []
            for span in sorted(spans):
                if runs and sum(runs[-1][-1]) == span[0]:
                    runs[-1].append(span)
                else:
                    runs.append([span])
            for run in runs:
                self._fetch_run(name, run, advance)

    def _list(self, snapshot: Path) -> set[str]:
        """The commit's files. The list is kept, so that a later start needs no network."""
        kept = self._spans / "files.json"
        if not kept.exists():
            if hub.is_offline_mode():
                return {path.name for path in snapshot.iterdir()}
            names = hub.list_repo_files(self._repo, revision=self._commit)
            with _atomic(kept) as write:
                write(json.dumps(names).encode())
        return set(json.loads(kept.read_bytes()))

    def _fetch_run(self, name: str, run: list[Span], advance: Callable[[int], None]) -> None:
        """One request for adjacent spans. Each is kept as it completes, so a restart resumes."""
        url = hub.hf_hub_url(self._repo, name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={run[0][0]}-{sum(run[-1]) - 1}", "Accept-Encoding": "identity"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise ModelError(f"{self.origin(name)}: the server does not serve byte ranges")
            chunks, chunk = response.iter_bytes(1 << 20), b""
            for span in run:
                left = span[1]
                with _atomic(self._path(name, span)) as write:
                    while left:
                        if not (chunk := chunk or next(chunks, b"")):
                            raise ModelError(f"{self.origin(name)}: the download ended early; start again to resume")
                        written = write(chunk[:left])
                        chunk, left = chunk[written:], left - written
                        advance(written)

    def _download(self, name: str, revision: str | None, advance: Callable[[int], None] = lambda _: None) -> str:
        class Reporter(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                advance(int(n or 0))

        return hub.hf_hub_download(self._repo, name, revision=revision, tqdm_class=Reporter)

    def _whole(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self._repo, name, revision=self._commit)
        return Path(found) if isinstance(found, str) else None

    def _path(self, name: str, span: Span) -> Path:
        return self._spans / name / f"{span[0]}+{span[1]}"

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self._repo} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(f"{self._repo} is neither a folder nor a model on Hugging Face") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self._repo} has no such revision") from None
        except (OSError, httpx.HTTPError) as error:
            cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
            raise ModelError(f"cannot download {self.origin(name)}: {cause}") from None


@contextlib.contextmanager
def _atomic(path: Path) -> Iterator[Callable[[bytes], int]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            yield file.write
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
