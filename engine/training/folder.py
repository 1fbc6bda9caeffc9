"""Where a run keeps what it needs to resume: `OUT.training`, beside the head's folder.

The prompts can be read back from it. So it is its owner's alone, and outside the folder that is copied to workers.
"""

import logging
import shutil
from pathlib import Path

from filelock import FileLock

from engine.errors import SettingsError

log = logging.getLogger(__name__)

JOURNAL = "journal.json"
LOCK = "lock"
OWNER_ONLY = 0o700


def has_run(out: Path) -> bool:
    return any((folder / JOURNAL).exists() for folder in (_beside(out), _inside(out)))


def open_run_folder(out: Path) -> Path:
    """Makes both folders. Raises filelock's Timeout if a run of an earlier release is using its own."""
    folder = _beside(out)
    if not out.exists() and (folder / JOURNAL).exists():
        cure = f"delete that too to start anew, or make {out} again to resume"
        raise SettingsError(f"{out} is gone, and {folder} still holds its run; {cure}")
    out.mkdir(parents=True, exist_ok=True)
    try:
        earlier = _inside(out)
        if (earlier / JOURNAL).exists() or (earlier / "train" / "tokens").exists():
            _move(earlier, folder)
        folder.mkdir(OWNER_ONLY, exist_ok=True)
        folder.chmod(OWNER_ONLY)
    except PermissionError as error:
        cure = "give an --out inside a folder of your own"
        raise SettingsError(f"the run's private files go in {folder}: {error.strerror}; {cure}") from None
    return folder


def _move(earlier: Path, folder: Path) -> None:
    if folder.exists():
        raise SettingsError(f"both {earlier} and {folder} hold a run; delete the one that you do not want")
    with FileLock(earlier / LOCK, timeout=0):
        earlier.chmod(OWNER_ONLY)
        shutil.move(earlier, folder)
    log.info("moved %s to %s, since it holds the prompts and is not to be copied with the head", earlier, folder)


def _beside(out: Path) -> Path:
    out = out.resolve()
    return out.parent / f"{out.name}.training"


def _inside(out: Path) -> Path:
    """Where release 0.2.0 kept it."""
    return out / "training"
