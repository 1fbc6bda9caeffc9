"""Rules for MiniMax-M3's arguments, which are elements that nest as their values do.

No grammar can make a closing tag repeat a name that the model chose. So where a schema does not list the keys, or has
a keyword that elements cannot keep, the value is written as JSON, which the parser reads too.
"""

import json
import re
from collections.abc import Collection, Mapping

from engine.chat.dialects import ITEM, M3_KEY, M3_PREFIX
from engine.chat.grammars.schemas import IDLE_VALUES, SchemaError, check_size
from engine.chat.grammars.values import ANYTHING, UNSPELLED, bare, bare_limits, bare_values, json_part, literal, without
from engine.chat.tools import ANY, Schema, Shape, Tool, types_of

_BEYOND_ELEMENTS = {*UNSPELLED, *IDLE_VALUES, "contains", "maxProperties", "dependentSchemas", "dependencies"}
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_EMPTY_ALIKE = {"string", "array", "object"}  # With nothing in it, an element of each of these types looks the same.


class ElementRules:
    """One tool's. The rule of a value ends with its closing tag."""

    def __init__(self, number: int, tool: Tool) -> None:
        self.rules = list[str]()
        self._number = number
        self._tool = tool
        self._size = 0
        self._values: dict[tuple[str, str, frozenset[str]], str] = {}  # So that a recursive schema has an end.

    def any_arguments(self, end: str) -> str:
        """Nothing, or whatever begins with a tag, up to the call's `end`."""
        elements = self._terminal(bare([f"({literal(M3_PREFIX)} {ANYTHING})"], end))
        return f"({elements} | {literal(end)})"

    def members(self, properties: Mapping[str, object], required: Collection[object], shape: Shape) -> str:
        elements = []
        for key, schema in properties.items():
            if not re.fullmatch(M3_KEY, key):
                raise SchemaError(f"the key {key[:40]!r} cannot be the name of a tag")
            is_needed = key in required and not self._may_be_omitted_null(key, schema, shape)
            elements.append(self._element(key, schema, shape.member(key)) + ("" if is_needed else "?"))
        return " ".join(elements)

    def _may_be_omitted_null(self, key: str, schema: object, shape: Shape) -> bool:
        return key in shape.required_nulls and any("null" in types_of(each) for each in self._tool.branches(schema))

    def _element(self, key: str, schema: object, shape: Shape) -> str:
        identity = key, json.dumps(schema, default=str), shape.types
        if identity not in self._values:
            self._values[identity] = name = f"element_{self._number}_{len(self._values)}"
            choices = [self._value(key, branch, shape) for branch in self._tool.branches(schema)]
            self._add(name, f"{literal(f'{M3_PREFIX}<{key}>')} ({' | '.join(choices)})")
        return self._values[identity]

    def _value(self, key: str, branch: Schema, shape: Shape) -> str:
        closer = f"{M3_PREFIX}</{key}>"
        types = types_of(branch)
        values = bare_values(branch)
        if values is not None and "string" in types:
            return " | ".join(literal(value + closer) for value in values)
        if types == ANY and not branch.keys() & {*_OF_STRINGS, *_BEYOND_ELEMENTS, "properties", "items"}:
            return self._anything(key)
        if "string" in types and (types != ANY or not branch.keys() & {"properties", "items"}):
            limits = [*bare_limits(self._tool, branch, shape.types), without(M3_PREFIX)]
            return self._terminal(f"({' & '.join(limits)}) {literal(closer)}")
        inner = None
        if values is None and not (self._tool.strict and _is_beyond_elements(branch)):
            may_be_empty = len(shape.types & _EMPTY_ALIKE) == 1
            if "array" in types and "properties" not in branch:
                inner = self._array(branch, shape, may_be_empty)
            elif "object" in types and not branch.get("properties") and not self._tool.strict:
                return self._anything(key)
            elif "object" in types:
                inner = self._object(branch, shape, may_be_empty)
        return f"{inner or self._rule(json_part(self._tool, branch))} {literal(closer)}"

    def _array(self, branch: Schema, shape: Shape, may_be_empty: bool) -> str | None:
        items = branch.get("items", {})
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        has_bounds = type(least) is int and (most is None or (type(most) is int and most >= max(least, 1)))
        if "prefixItems" in branch or not isinstance(items, Mapping) or not has_bounds:
            return None
        some = f"{self._element(ITEM, items, shape.item(0))}{{{max(least, 1)},{most or ''}}}"
        if least > 0:
            return some
        return f"({some})?" if may_be_empty else f'({some} | "[]")'

    def _object(self, branch: Schema, shape: Shape, may_be_empty: bool) -> str | None:
        properties = branch.get("properties")
        required = branch.get("required", [])
        if not properties or not isinstance(properties, Mapping) or not isinstance(required, list):
            return None
        is_listed = all(isinstance(key, str) and key in properties for key in required)
        if not is_listed or not all(re.fullmatch(M3_KEY, key) for key in properties):
            return None
        is_never_empty = any(key not in shape.required_nulls for key in required)
        return self.members(properties, required, shape) if may_be_empty or is_never_empty else None

    def _anything(self, key: str) -> str:
        """Any text in which the tags of this name pair up."""
        tags = f"{M3_PREFIX}<{key}>", f"{M3_PREFIX}</{key}>"
        text = " & ".join([ANYTHING, *map(without, tags)])
        opening, closing = (self._terminal(f"({text}) {literal(tag)}") for tag in tags)
        name = f"any_{self._number}_{len(self.rules)}"
        return self._add(name, f"({opening} {name})* {closing}")

    def _rule(self, text: str) -> str:
        return self._add(f"value_{self._number}_{len(self.rules)}", text)

    def _terminal(self, text: str) -> str:
        return self._add(f"VALUE_{self._number}_{len(self.rules)}", text)

    def _add(self, name: str, text: str) -> str:
        self._size += len(text)
        check_size(self._size)
        self.rules.append(f"{name}: {text}")
        return name


def _is_beyond_elements(branch: Schema) -> bool:
    return any(branch[name] not in IDLE_VALUES.get(name, ()) for name in branch.keys() & _BEYOND_ELEMENTS)
