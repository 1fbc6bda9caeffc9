"""The Hugging Face cache, by its documented layout: `refs/BRANCH`, `snapshots/COMMIT/FILE` and `blobs/HASH`."""

import contextlib
import os
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name


def cached_commit(repo: str, revision: str | None) -> str | None:
    """The commit that a branch, a tag or a commit last stood for, if any of its files are there."""
    commit = revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (_folder(repo) / "refs" / commit).read_text().strip()
    return commit if commit in _commits(repo) else None


def cached_names(repo: str, commit: str) -> set[str]:
    snapshot = _folder(repo) / "snapshots" / commit
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def has_other_commit(repo: str, commit: str) -> bool:
    return bool(_commits(repo) - {commit})


def has_blob(repo: str, digest: str) -> bool:
    return (_folder(repo) / "blobs" / digest).is_file()


def blob_of(path: Path) -> Path | None:
    """What a snapshot's file links to. On a disk with no links, it is a plain file."""
    return path.parent / os.readlink(path) if path.is_symlink() else None


def remove_copy(path: Path) -> None:
    """A snapshot's file and its blob, so that no other tool takes them for sound either."""
    for each in filter(None, [blob_of(path), path]):
        each.unlink(missing_ok=True)


def _commits(repo: str) -> set[str]:
    return {path.name for path in _folder(repo).glob("snapshots/*")}


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
