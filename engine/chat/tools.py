"""A request's tools, and the types that their schemas give to arguments."""

import dataclasses
import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.errors import RequestError

Schema = Mapping[str, Any]
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
TYPES |= {type(None): "null"}
ANY = frozenset(TYPES.values())
_SYNONYMS = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_SYNONYMS |= {"dict": "object", "list": "array", "tuple": "array"}
MOST_BRANCHES = 256  # Of one argument's schema that are looked at. References may go round in circles.


@dataclasses.dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool

    @functools.cached_property
    def shape(self) -> "Shape":
        """Of its arguments, which are an object whatever the schema says."""
        return Shape(self, [{**self.parameters, "type": "object"}], frozenset(["object"]))

    def branches(self, schema: object) -> Iterator[Schema]:
        """The alternatives that a schema allows, with references followed."""
        stack = [schema]
        for _ in range(MOST_BRANCHES):
            if not stack:
                return
            schema = stack.pop()
            if not isinstance(schema, Mapping):
                yield {}
                continue
            simpler = self._expand(schema)
            if simpler is None:
                yield schema
            else:
                stack += reversed(simpler)

    def _expand(self, schema: Schema) -> list[Schema] | None:
        """Its alternatives once one reference, combination or list of types is taken apart. None if it has none."""
        target = follow(self.parameters, schema.get("$ref"))
        if target is not None:
            return [_both(target, _less(schema, "$ref"))]
        if isinstance(schema.get("allOf"), list):
            parts = (part for each in schema["allOf"] for part in self._with_target(each))
            return [functools.reduce(_both, parts, _less(schema, "allOf"))]
        for keyword in "anyOf", "oneOf":
            if isinstance(schema.get(keyword), list):
                return [_both(_less(schema, keyword), option) for option in schema[keyword]]
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": kind} for kind in schema["type"]]
        return None

    def _with_target(self, part: object) -> list[object]:
        """Of several parts that each have a `$ref`, merging would keep only the last one's."""
        if not isinstance(part, Mapping) or (target := follow(self.parameters, part.get("$ref"))) is None:
            return [part]
        return [target, _less(part, "$ref")]


def follow(root: Schema, reference: object) -> Schema | None:
    """The part of a schema that a `$ref` points to, if it is a JSON pointer into that schema."""
    if not isinstance(reference, str):
        return None
    document, _, fragment = reference.partition("#")
    first, *steps = urllib.parse.unquote(fragment).split("/")
    if first or document not in ("", str(root.get("$id", "")).removesuffix("#")):
        return None
    found: Any = root
    for step in steps:
        if isinstance(found, Mapping):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(found, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(found):
            found = found[int(step)]
        else:
            return None
    return found if isinstance(found, Mapping) else {} if found is True else None


class Shape:
    """What a tool's schema allows at one place in its arguments: any of these schemas, or with none, anything."""

    def __init__(self, tool: Tool, schemas: Sequence[object], types: frozenset[str] | None = None) -> None:
        self._tool = tool
        branches = (branch for schema in schemas for branch in tool.branches(schema))
        self._branches = list(itertools.islice(branches, MOST_BRANCHES))
        self._inner: dict[tuple[int, ...], Shape] = {}
        self.types = types or frozenset[str]().union(*map(types_of, self._branches)) or ANY
        numeric = [branch for branch in self._branches if "number" in types_of(branch)]
        self.whole_numbers = bool(numeric) and all(branch.get("type") in ("integer", "int") for branch in numeric)

    def member(self, key: str) -> "Shape":
        schemas = []
        for branch in self._branches:
            properties = branch.get("properties")
            if isinstance(properties, Mapping) and key in properties:
                schemas.append(properties[key])
            elif "patternProperties" in branch:
                return UNKNOWN
            elif branch.get("additionalProperties"):
                schemas.append(branch["additionalProperties"])
        return self._shape_of(schemas)

    @functools.cached_property
    def declared(self) -> frozenset[str]:
        """The members that the schema names."""
        named = (branch["properties"] for branch in self._branches if isinstance(branch.get("properties"), Mapping))
        return frozenset[str]().union(*named)

    def allows(self, key: str) -> bool:
        """Whether the schema describes this member, or describes none."""
        is_open = any(branch.get("additionalProperties") or "patternProperties" in branch for branch in self._branches)
        return is_open or not self.declared or key in self.declared

    def lists(self, text: str) -> bool:
        """Whether an `enum` or a `const` names this string."""
        return any(text in (listed_values(branch) or ()) for branch in self._branches if "string" in types_of(branch))

    def requires(self, key: str) -> bool:
        lists = [branch.get("required") for branch in self._branches]
        return bool(lists) and all(isinstance(keys, list) and key in keys for keys in lists)

    @functools.cached_property
    def required_nulls(self) -> list[str]:
        """The members that must be there, and that the schema says may be null."""
        types = {key: self.member(key).types for key in sorted(self.declared) if self.requires(key)}
        return [key for key, own in types.items() if "null" in own and own != ANY]

    def item(self, index: int) -> "Shape":
        schemas = []
        for branch in self._branches:
            items = branch.get("items", True)
            leading = branch.get("prefixItems", items)
            if isinstance(leading, list) and index < len(leading):
                schemas.append(leading[index])
            elif "array" in types_of(branch):
                schemas.append(items)
        return self._shape_of(schemas)

    def _shape_of(self, schemas: Sequence[object]) -> "Shape":
        """Worked out once for all the items of an array."""
        if not schemas:
            return UNKNOWN
        identity = tuple(map(id, schemas))
        if identity not in self._inner:
            self._inner[identity] = Shape(self._tool, schemas)
        return self._inner[identity]


def _less(schema: Schema, keyword: str) -> Schema:
    return {name: value for name, value in schema.items() if name != keyword}


def _both(first: Schema, second: object) -> Schema:
    """Where both have a keyword, the second's stands; but a property that both describe keeps both descriptions."""
    if not isinstance(second, Mapping):
        return first
    ours = first.get("properties")
    theirs = second.get("properties")
    if not isinstance(ours, Mapping) or not isinstance(theirs, Mapping):
        return {**first, **second}
    shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
    required = []
    for schema in first, second:
        if isinstance(schema.get("required"), list):
            required += schema["required"]
    return {**first, **second, "properties": {**ours, **theirs, **shared}, "required": required}


def types_of(branch: Schema) -> frozenset[str]:
    kind = branch.get("type")
    if isinstance(kind, str):
        kind = _SYNONYMS.get(kind.lower(), kind.lower())
        if kind in ANY:
            return frozenset([kind, "null"] if branch.get("nullable") else [kind])
    values = listed_values(branch)
    return ANY if values is None else frozenset(TYPES.get(type(value), "object") for value in values)


def listed_values(branch: Schema) -> list[object] | None:
    """Those of its `enum` or `const`, if it has one."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


UNKNOWN = Shape(Tool("", {}, strict=False), [])


def shape_of(tools: Mapping[str, Tool], name: str) -> Shape:
    """Of the arguments of a call, which may name no tool that there is."""
    return tools[name].shape if name in tools else UNKNOWN


def is_name(name: str) -> bool:
    return 0 < len(name) <= 256 and name.isprintable() and not set(name) & set(' <>"{}')


def read_tools(tools: Sequence[Mapping[str, Any]]) -> dict[str, Tool]:
    """From OpenAI's form, which is also the one that templates take."""
    found = {}
    for index, tool in enumerate(tools):
        if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f"tools.{index}.type", "only function tools are supported")
        function = tool.get("function")
        field = f"tools.{index}.function"
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError(field, "it needs a name")
        name = function["name"]
        if not is_name(name):
            raise RequestError(f"{field}.name", "must be 1 to 256 characters, with no space, quote or bracket")
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, Mapping):
            raise RequestError(f"{field}.parameters", "must be a JSON schema")
        if re.search("[\ud800-\udfff]", json.dumps(parameters, ensure_ascii=False, default=str)):
            raise RequestError(f"{field}.parameters", "it holds half of a surrogate pair, which is not text")
        found[name] = Tool(name, parameters, strict=function.get("strict") is True)
    return found
