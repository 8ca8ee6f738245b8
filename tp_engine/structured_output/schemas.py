"""Normalizes a JSON schema to a union of plain schemas, with no `$ref` or combinator at their top level.

Whatever cannot be carried over is left out, so the result never bars a value that the schema allows.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote

# A schema whose keywords are all among those of KEYWORDS, and whose `type` is a set.
Plain = dict[str, Any]

ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
NUMBER = (int, float)
SUBSCHEMA = (dict, bool)
STRING_KEYWORDS = {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)}
NUMBER_KEYWORDS = dict.fromkeys(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), NUMBER
)
# The keywords that can be enforced, each with the types of its value.
KEYWORDS: dict[str, tuple[type, ...]] = {
    **STRING_KEYWORDS,
    **NUMBER_KEYWORDS,
    "enum": (list,),
    "items": SUBSCHEMA,
    "prefixItems": (list,),
    "minItems": (int,),
    "maxItems": (int,),
    "properties": (dict,),
    "required": (list,),
    "additionalProperties": SUBSCHEMA,
}
# The other keywords that restrict a value. Any that is in neither place is an annotation.
UNSUPPORTED = frozenset(
    {
        *("not", "if", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("contains", "uniqueItems", "additionalItems", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
        "x-guidance",  # Options for llguidance's own translation.
    }
)
MAX_ALTERNATIVES = 1000  # For one value.
MAX_COMPARED_OPTIONS = 64
MAX_STEPS = 50_000  # For one schema. References can make a small one stand for a huge one.
MAX_REFERENCE_CHAIN = 32
MAX_OMISSIONS = 16  # The number that are reported for one schema.


def json_type(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
    return names.get(type(value), "object")


class SchemaReader:
    """Normalizes the parts of one schema, and records in `omissions` the constraints it had to drop."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.omissions: list[str] = []
        self._steps = 0
        self._targets: dict[str, list[Plain]] = {}  # By reference.

    def omit(self, what: str) -> None:
        """Record that a constraint is not enforced."""
        if what not in self.omissions and len(self.omissions) < MAX_OMISSIONS:
            self.omissions.append(what)

    def alternatives(self, schema: Any, references: tuple[str, ...] = ()) -> list[Plain]:
        """Return plain schemas whose union is `schema`. `references` are the `$ref`s being followed."""
        if schema is False:
            return []
        if not isinstance(schema, Mapping):
            if schema is not True:
                self.omit(f"{schema!r:.40}, which is not a schema")
            return [{"type": ALL_TYPES}]
        self._steps += 1
        if schema and self._steps > MAX_STEPS:
            return self._anything("a schema this large")
        result = [self._own_keywords(schema)]
        for options in self._conditions(schema, references):
            self._steps += len(result) * len(options)
            if len(result) * len(options) > MAX_ALTERNATIVES:
                self.omit(f"more than {MAX_ALTERNATIVES} alternatives for one value")
            else:
                result = [self._both(first, second) for first in result for second in options]
        if schema.get("nullable") is True:  # OpenAPI's spelling.
            result.append({"type": frozenset({"null"})})
        return [plain for plain in result if plain["type"]]

    def _anything(self, omission: str) -> list[Plain]:
        self.omit(omission)
        return [{"type": ALL_TYPES}]

    def _own_keywords(self, schema: Mapping[str, Any]) -> Plain:
        plain: Plain = {"type": self._types(schema.get("type"))}
        for keyword, value in schema.items():
            if type(value) in KEYWORDS.get(keyword, ()):
                plain[keyword] = value
            elif keyword in KEYWORDS or (
                keyword in UNSUPPORTED and (keyword, value) != ("uniqueItems", False)
            ):
                self.omit(keyword)
        if "patternProperties" in schema:  # Without it, more keys would count as additional.
            plain.pop("additionalProperties", None)
        if not all(isinstance(key, str) for key in plain.get("required", ())):
            self.omit("required")
            del plain["required"]
        if "const" in schema:
            plain = self._both(plain, {"type": ALL_TYPES, "enum": [schema["const"]]})
        return plain

    def _types(self, given: Any) -> frozenset[str]:
        if given is None:
            return ALL_TYPES
        types = frozenset(map(str, given if isinstance(given, list) else [given]))
        if not types <= ALL_TYPES:
            self.omit(f"the type {given!r:.40}")
            return ALL_TYPES
        return types | {"integer"} if "number" in types else types

    def _conditions(self, schema: Mapping[str, Any], references: tuple[str, ...]) -> list[list[Plain]]:
        """Return a list of alternatives for each `$ref` and combinator. A value must fit one from each."""
        conditions = []
        if "$ref" in schema:
            conditions.append(self._follow(str(schema["$ref"]), references))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if keyword not in schema:
                continue
            if not isinstance(schema[keyword], list):
                self.omit(keyword)
                continue
            branches = [self.alternatives(branch, references) for branch in schema[keyword]]
            if keyword == "allOf":
                conditions += branches
            else:
                conditions.append([plain for branch in branches for plain in branch])
            if keyword == "oneOf" and not _exclude_each_other(conditions[-1]):
                self.omit("a oneOf whose branches overlap")
        return conditions

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[Plain]:
        """Resolve a `$ref`. Targets are cached, since nested references can stand for millions of paths."""
        if reference in self._targets:
            return self._targets[reference]
        problem = f"the reference {reference!r:.80}"
        if reference in references or len(references) >= MAX_REFERENCE_CHAIN:
            return self._anything(problem)
        if self._has_inner_resource:
            return self._anything(f"{problem}, whose meaning an inner $id may change")
        target = referenced_schema(self.root, reference)
        if target is None:
            return self._anything(problem)
        self._targets[reference] = self.alternatives(target, (*references, reference))
        return self._targets[reference]

    @cached_property
    def _has_inner_resource(self) -> bool:
        """Whether a subschema has an address of its own, and references that are relative to it."""
        resources = (part for part in objects_in(self.root) if part is not self.root and _has_address(part))
        return any("$ref" in part for resource in resources for part in objects_in(resource))

    def _both(self, first: Plain, second: Plain) -> Plain:
        """Return the intersection of two plain schemas."""
        both = second | first
        for keyword in first.keys() & second.keys():
            one = first[keyword]
            other = second[keyword]
            if one is other:
                continue
            if keyword in INTERSECTIONS:
                both[keyword] = INTERSECTIONS[keyword](one, other)
            elif keyword not in ("properties", "prefixItems") and one != other:
                self.omit(f"two values of {keyword}")
        # In each schema, additionalProperties and items apply to whatever that schema alone does not list.
        if "properties" in both:
            keys = first.get("properties", {}) | second.get("properties", {})
            both["properties"] = {
                key: _all_of(property_schema(first, key), property_schema(second, key)) for key in keys
            }
        if "prefixItems" in both:
            length = max(len(plain.get("prefixItems", ())) for plain in (first, second))
            both["prefixItems"] = [
                _all_of(_item_schema(first, index), _item_schema(second, index)) for index in range(length)
            ]
        return both


def referenced_schema(root: Any, reference: str) -> Any:
    """The part of `root` that a `$ref` points to, or None if it points nowhere or to another document."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def property_schema(plain: Plain, key: str) -> Any:
    """Return the schema for an object's `key`, whether or not it is listed."""
    return plain.get("properties", {}).get(key, plain.get("additionalProperties", True))


def _item_schema(plain: Plain, index: int) -> Any:
    prefix = plain.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else plain.get("items", True)


def _all_of(first: Any, second: Any) -> Any:
    # Python's == alone would take {"const": 1} and {"const": true} for the same schema.
    if first is True or first is second or (first == second and _as_text(first) == _as_text(second)):
        return second
    return first if second is True else {"allOf": [first, second]}


def _common_values(one: list[Any], other: list[Any]) -> list[Any]:
    allowed = set(map(_as_text, other))
    return [value for value in one if _as_text(value) in allowed]


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


# For each keyword, what two of its values come to when both must hold.
INTERSECTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "type": frozenset.intersection,
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
    "required": lambda one, other: list(dict.fromkeys(one + other)),
    "enum": _common_values,
    "items": _all_of,
    "additionalProperties": _all_of,
}


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object in a value, at any depth."""
    unvisited = [value]
    while unvisited:
        part = unvisited.pop()
        if isinstance(part, dict):
            yield part
            unvisited += part.values()
        elif isinstance(part, list):
            unvisited += part


def _has_address(schema: dict[str, Any]) -> bool:
    address = schema.get("$id")
    return isinstance(address, str) and not address.startswith("#")


def _exclude_each_other(options: list[Plain]) -> bool:
    """Return whether the options are clearly disjoint, by type or by a required key's constant."""
    if len(options) > MAX_COMPARED_OPTIONS:
        return False
    return all(
        not first["type"] & second["type"] or _have_different_tags(first, second)
        for first, second in combinations(options, 2)
    )


def _have_different_tags(first: Plain, second: Plain) -> bool:
    if first["type"] & second["type"] != {"object"}:
        return False
    for key in set(first.get("required", ())) & set(second.get("required", ())):
        ours = _constants(property_schema(first, key))
        theirs = _constants(property_schema(second, key))
        if ours and theirs and not any(value in theirs for value in ours):
            return True
    return False


def _constants(schema: Any) -> list[Any]:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": [*values]}:
            return values
    return []


def types_in(plain: Plain) -> frozenset[str]:
    """Return the JSON types that a plain schema allows, taking its `enum` into account."""
    types: frozenset[str] = plain["type"]
    if "enum" in plain:
        return types & {json_type(value) for value in plain["enum"]}
    return types


def exactly(value: Any) -> Plain:
    """Return a schema that only this object or array fits, with an object's keys in any order."""
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        return {"properties": properties, "required": list(value), "additionalProperties": False}
    return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
