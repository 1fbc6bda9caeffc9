"""The lock that is held while a library is built. Any process that shares the cache folder can see it."""

from pathlib import Path

from filelock import FileLock, Timeout

FOLDER = "kernels"  # In the cache folder.


def build_lock(library: Path) -> FileLock:
    return FileLock(library.with_suffix(".lock"))


def is_building(cache_dir: Path) -> bool:
    libraries = [lock.with_suffix(".so") for lock in (cache_dir / FOLDER).glob("*.lock")]
    return any(_is_locked(library) for library in libraries if not library.exists())


def _is_locked(library: Path) -> bool:
    """A build that failed or was killed may leave the lock's file behind."""
    try:
        with build_lock(library).acquire(blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # The file is another user's.
        return False
