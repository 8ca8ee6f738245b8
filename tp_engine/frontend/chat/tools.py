"""Validates a request's `tools` and `tool_choice`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tp_engine.errors import InputError
from tp_engine.structured_output.schemas import ALL_TYPES, SchemaReader, property_schema, types_in

MAX_TOOLS = 2048
PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class ArgumentTypes(NamedTuple):
    """The JSON types that a function's arguments may have."""

    listed: dict[str, frozenset[str]]  # By key.
    unlisted: frozenset[str]


def find_argument_types(schema: dict[str, Any]) -> ArgumentTypes:
    """Return the JSON types that a function's schema allows for each argument.

    This expands the schema, so for a request's tools it runs in a worker process.
    """
    reader = SchemaReader(schema)
    objects = reader.alternatives(schema)

    def types_of(schemas: list[Any]) -> frozenset[str]:
        types = [types_in(plain) for schema in schemas for plain in reader.alternatives(schema)]
        return frozenset().union(*types) or ALL_TYPES

    keys = {key for plain in objects for key in plain.get("properties", ())}
    return ArgumentTypes(
        listed={key: types_of([property_schema(plain, key) for plain in objects]) for key in keys},
        unlisted=types_of([plain.get("additionalProperties", True) for plain in objects]),
    )


@dataclass(frozen=True)
class Function:
    """A tool that the model may call."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool = False  # Refuse the request unless all of the schema can be enforced.
    argument_types: ArgumentTypes | None = None  # If None, they are found when they are needed.

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The schema of the arguments.

        JSON Schema allows unlisted keys by default, but a function takes only its own parameters. So a plain
        object schema gets `additionalProperties: false`, unless it requires a key that it does not list.
        """
        schema = self.parameters | {"type": "object"}
        listed = schema.get("properties")
        required = schema.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and schema.keys() <= PLAIN_OBJECT_KEYWORDS:
            return schema | {"additionalProperties": not listed.keys() >= set(map(str, required))}
        return schema

    def types_of(self, key: str) -> frozenset[str]:
        """The JSON types that an argument may have."""
        types = self.argument_types or find_argument_types(self.schema)
        return types.listed.get(key, types.unlisted)


class ToolChoice(NamedTuple):
    """A parsed `tool_choice`: which functions the model may call, and whether it must."""

    functions: dict[str, Function]  # Those that may be called.
    must_call: bool = False
    is_named: bool = False


def read_tools(tools: object, unlisted: object = ()) -> dict[str, Function]:
    """Validate the tools and return their functions by name.

    A tool is in OpenAI's format, or is just its `function` object, as transformers allows.
    """
    if not isinstance(tools, list | tuple) or not isinstance(unlisted, list | tuple):
        raise InputError("tools must be a list of objects.", "tools")
    if len(tools) + len(unlisted) > MAX_TOOLS:
        raise InputError(f"tools may have up to {MAX_TOOLS} functions.", "tools")
    functions = {}
    for index, tool in enumerate([*tools, *unlisted]):
        function = _read_tool(tool, f"tools[{index}]")
        if function.name in functions:
            raise InputError(f"tools has two functions named {function.name}.", "tools")
        functions[function.name] = function
    return functions


def _read_tool(tool: object, where: str) -> Function:
    if not isinstance(tool, Mapping):
        raise InputError(f"{where} must be an object.", "tools")
    if tool.get("type", "function") != "function":
        raise InputError(
            f"{where} has the type {tool['type']!r:.40}. Only functions are supported, and tools such as "
            '{"type": "custom", "custom": {"name": NAME}}.',
            "tools",
        )
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,128}", name):
        raise InputError(
            f"{where} needs a function whose name is 1 to 128 letters, digits, dots, - and _.", "tools"
        )
    parameters = function.get("parameters")
    if parameters is None:
        parameters = {"properties": {}}
    if not isinstance(parameters, dict):
        raise InputError(f"{where}'s parameters must be a JSON schema, as an object.", "tools")
    if not isinstance(function.get("strict"), bool | None):
        raise InputError(f"{where}'s strict must be true or false.", "tools")
    return Function(name, parameters, is_strict=function.get("strict") is True)


def read_tool_choice(choice: object, functions: dict[str, Function]) -> ToolChoice:
    match choice:
        case "none":
            return ToolChoice({})
        case "auto" | None:
            return ToolChoice(functions)
        case "required" if functions:
            return ToolChoice(functions, must_call=True)
        case {"type": "function" | "custom"}:
            return ToolChoice(_chosen([choice], functions), must_call=True, is_named=True)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [*allowed]}}:
            return ToolChoice(_chosen(allowed, functions))
        case {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [*allowed]}} if allowed:
            return ToolChoice(_chosen(allowed, functions), must_call=True)
    raise InputError(
        'tool_choice must be "none" or "auto"; or, with tools, "required", a function or allowed_tools.',
        "tool_choice",
    )


def _chosen(references: list[Any], functions: dict[str, Function]) -> dict[str, Function]:
    chosen = {}
    for reference in references:
        match reference:
            case (
                {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}
            ) if name in functions:
                chosen[name] = functions[name]
            case _:
                raise InputError(
                    f"tool_choice names a function that is not among the tools: {reference!r:.200}.",
                    "tool_choice",
                )
    return chosen
