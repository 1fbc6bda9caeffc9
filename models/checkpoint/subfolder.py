"""One folder of a checkpoint, as if it were a checkpoint of its own."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from models.checkpoint.files import Advance, Files, Span
from models.checkpoint.safetensors import INDEX, SINGLE


class Subfolder:
    """It has the methods of `Files`. Where it has one safetensors file and no index, that file has the usual name."""

    def __init__(self, files: Files, folder: str) -> None:
        """An empty `folder` is the top one."""
        self._files = files
        self._prefix = prefix = f"{folder}/" if folder else ""
        self.commit = files.commit
        self._outer = {name.removeprefix(prefix): name for name in files.names() if name.startswith(prefix)}
        weights = [name for name in self._outer if name.endswith(".safetensors") and "/" not in name]
        if len(weights) == 1 and INDEX not in self._outer:
            self._outer[SINGLE] = self._outer.pop(weights[0])

    def origin(self, name: str) -> str:
        return self._files.origin(self._full(name))

    def names(self) -> Collection[str]:
        return self._outer.keys()

    def stamp(self, names: Sequence[str]) -> str:
        return self._files.stamp([self._full(name) for name in names])

    def small(self, name: str) -> bytes | None:
        return self._files.small(self._full(name))

    def head(self, name: str, most: int) -> bytes:
        return self._files.head(self._full(name), most)

    def header(self, name: str, span: Span) -> bytes:
        return self._files.header(self._full(name), span)

    def locate(self, name: str, tensor: Span, part: Span) -> tuple[Path, int]:
        return self._files.locate(self._full(name), tensor, part)

    def missing(self, name: str, spans: Sequence[Span], advance: Advance) -> list[Span]:
        return self._files.missing(self._full(name), spans, advance)

    def without_waiting(self) -> AbstractContextManager[None]:
        return self._files.without_waiting()

    def afresh(self) -> AbstractContextManager[None]:
        return self._files.afresh()

    def check_room(self, in_whole_files: int, in_spans: int) -> None:
        self._files.check_room(in_whole_files, in_spans)

    def fetch(self, name: str, spans: Sequence[Span], whole: bool, advance: Advance) -> None:
        self._files.fetch(self._full(name), spans, whole, advance)

    def cost_to_verify(self, name: str, spans: Collection[Span], end: int) -> int | None:
        return self._files.cost_to_verify(self._full(name), spans, end)

    def verify(self, name: str, spans: Collection[Span], waits: bool, advance: Advance) -> bool:
        return self._files.verify(self._full(name), spans, waits, advance)

    def forget(self, name: str, spans: Collection[Span] = ()) -> None:
        self._files.forget(self._full(name), spans)

    def _full(self, name: str) -> str:
        return self._outer.get(name, self._prefix + name)
