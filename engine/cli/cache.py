"""Show what --cache-dir holds, by model, or free it. Keys, invitations and worker ids are never removed."""

import collections
import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from engine.cli import flags
from engine.cli.tables import size_text, table
from engine.config.settings import HostSettings
from engine.errors import SettingsError

BY_MODEL = {"Weights": "hub-v1", "KV": "kv-v1"}  # Each has a folder for each model.
BUILT = "kernels", "compiled"


class Entry(NamedTuple):
    name: str
    column: str
    folder: Path


def main() -> None:
    parser = flags.Parser("engine.cache", __doc__, usage="farstage cache [remove NAME] [--cache-dir DIR]")
    parser.add_argument("action", nargs="?", default="list", choices=["list", "remove"], help="default: list")
    parser.add_argument(
        "name", nargs="?", default=None, metavar="NAME", help="as listed; or kv, for every model's; or all"
    )
    flags.add_fields(parser, "where", "cache_dir")
    given = vars(parser.parse_intermixed_args())
    with flags.command():
        cache_dir = flags.read(HostSettings, given).cache_dir.expanduser()
        if (given["action"] == "remove") != (given["name"] is not None):
            raise SettingsError("give `farstage cache`, or `farstage cache remove NAME`")
        print(_remove(cache_dir, given["name"]) if given["name"] is not None else _listing(cache_dir))


def _entries(cache_dir: Path) -> list[Entry]:
    entries = [
        Entry(folder.name.replace("--", "/", 1), column, folder)
        for column, parent in BY_MODEL.items()
        for folder in sorted((cache_dir / parent).glob("*/"))
        if folder.is_dir()
    ]
    return entries + [Entry(name, "Built", cache_dir / name) for name in BUILT if (cache_dir / name).is_dir()]


def _listing(cache_dir: Path) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    sizes = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    shared = {}
    for name, column, folder in _entries(cache_dir):
        sizes[name][column] += _size(folder)
        if column == "Weights":
            shared[name] = _size(Path(HF_HUB_CACHE, f"models--{folder.name}"))
    if not sizes:
        return f"{cache_dir} holds nothing"
    columns = *BY_MODEL, "Built"
    rows = [
        [name, *(size_text(own[column]) if column in own else "" for column in columns)] for name, own in sizes.items()
    ]
    total = sum(own.total() for own in sizes.values())
    lines = [
        table(["Name", *columns], rows),
        f"{size_text(total)} in {cache_dir}; `farstage cache remove NAME` frees one",
    ]
    lines += [
        f"{name} also has {size_text(size)} in the Hugging Face cache, which `hf cache rm model/{name}` frees"
        for name, size in shared.items()
        if size >= 1e6
    ]
    return "\n".join(lines)


def _remove(cache_dir: Path, name: str) -> str:
    entries = _entries(cache_dir)
    wanted = name.partition(":")[0]  # A model may be named as it was served, with its quantisation.
    chosen = [entry for entry in entries if wanted in (entry.name, entry.folder.name)]
    chosen = chosen or [entry for entry in entries if name == "all" or (name, entry.column) == ("kv", "KV")]
    if not chosen and name not in ("kv", "all"):
        names = ", ".join(dict.fromkeys(entry.name for entry in entries)) or "nothing"
        raise SettingsError(f"{cache_dir} holds no {name}; it has {names}")
    freed = 0
    for entry in chosen:
        if entry.folder.is_symlink():  # What it leads to is not ours.
            entry.folder.unlink()
        else:
            freed += _size(entry.folder)
            shutil.rmtree(entry.folder)
    return f"freed {size_text(freed)}"


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A server may be evicting.
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
