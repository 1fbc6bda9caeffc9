"""The lists by which a quantisation's config names modules, such as `model.layers.3.mlp.gate`."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable

WRAPPER = "language_model."  # Around the text model, in a checkpoint that also has a vision tower.


@dataclasses.dataclass(frozen=True)
class Modules:
    """An entry is some whole, neighbouring parts of a name; a pattern with `*`; or `re:` and a regular expression."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @staticmethod
    def of(entries: Iterable[str]) -> "Modules":
        """Raises ValueError for a faulty expression."""
        names = set()
        expressions = []
        for entry in entries:
            if entry.startswith("re:"):
                expressions.append(entry.removeprefix("re:"))
            elif "*" in entry:
                expressions.append(fnmatch.translate(entry.replace(WRAPPER, "")))
            else:
                names.add(entry.replace(WRAPPER, "").strip("."))
        try:
            return Modules(frozenset(names), tuple(map(re.compile, expressions)))
        except re.error as error:
            raise ValueError(str(error)) from None

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        spellings = module, re.sub(r"^model\.", f"model.{WRAPPER}", module)  # An expression may spell out the wrapper.
        return not self.names.isdisjoint(runs) or any(each.match(name) for each in self.patterns for name in spellings)


EVERY = Modules.of(["*"])
