"""Inlines the local `$ref`s in tool schemas, for chat templates that leave out `$defs`.

Only the prompt uses the result. The grammar still enforces the schemas as they were given.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tp_engine.frontend.chat.tool_calls.call_writer import to_json
from tp_engine.structured_output.schemas import referenced_schema

# Definitions that refer to each other can expand exponentially, so references past these limits stay.
MAX_INLINED_CHARACTERS = 500_000  # For all of a request's tools.
MAX_NESTED_REFERENCES = 12
NOT_WALKED = ("$defs", "definitions", "default", "const", "enum", "examples")
NULL = {"type": "null"}


def with_references_inlined(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    inliner = _Inliner()
    return [inliner.tool(tool) for tool in tools]


class _Inliner:
    """Inlines references within one request's limit on the added characters."""

    def __init__(self) -> None:
        self._characters_left = MAX_INLINED_CHARACTERS

    def tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" in tool:
            return {**tool, "function": self.tool(tool["function"])}
        root = tool.get("parameters")
        return {**tool, "parameters": self._schema(root, root, ("#",))} if root else tool

    def _schema(self, schema: Any, root: Any, followed: tuple[str, ...]) -> Any:
        """Return the schema with its references inlined. `followed` holds those that are being expanded."""
        if isinstance(schema, list):
            return [self._schema(item, root, followed) for item in schema]
        if not isinstance(schema, dict):
            return schema
        schema = _with_sole_reference_unwrapped(schema)
        inlined = {}
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                inlined[key] = {name: self._schema(own, root, followed) for name, own in value.items()}
            else:
                inlined[key] = value if key in NOT_WALKED else self._schema(value, root, followed)
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not isinstance(
            definition := referenced_schema(root, reference), dict
        ):
            return inlined
        if reference in followed or len(followed) > MAX_NESTED_REFERENCES or self._characters_left <= 0:
            kind = definition.get("type")
            return {"type": kind, **inlined} if isinstance(kind, str) and kind.isalpha() else inlined
        self._characters_left -= len(to_json(definition))
        del inlined["$ref"]
        return {**self._schema(definition, root, (*followed, reference)), **inlined}


def _with_sole_reference_unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Unwrap an `anyOf` or `allOf` that holds one reference, and perhaps null.

    Pydantic wraps the reference of an optional field in `anyOf`, which these templates do not read.
    """
    for keyword in ("anyOf", "allOf"):
        match schema.get(keyword):
            case [{"$ref": str()} as sole, *others] if others in ([], [NULL]):
                rest = {key: value for key, value in schema.items() if key != keyword}
                return {**sole, **rest, **({"nullable": True} if others else {})}
    return schema
