"""Tools that are not functions: custom tools become functions, and hosted ones are left out."""

from collections.abc import Mapping
from typing import Any

from tp_engine.config.request_fields import IgnoredFields

# A custom tool takes free text, which becomes its function's one argument.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


def without_hosted_tools(tools: list[Any], ignored: IgnoredFields) -> list[Any]:
    """Leave out and name the tools that a provider's servers would run, such as web search."""
    kept = []
    for tool in tools:
        match tool:
            case {"type": str(kind)} if kind not in ("function", "custom") and "function" not in tool:
                ignored.add(f"tools[].{kind}")
                continue
            case {"custom": {"format": {"type": "grammar"}}}:
                ignored.add("tools[].custom.format")
        kept.append(tool)
    return kept


def custom_function(custom: Mapping[str, Any]) -> dict[str, Any]:
    """The function that stands for a custom tool. The model is shown its grammar, but is not held to it."""
    paragraphs = [str(custom["description"])] if custom.get("description") else []
    match custom.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)} | {
            "grammar": {"syntax": str(syntax), "definition": str(definition)}
        }:
            paragraphs.append(f"The input must match this {syntax} grammar:\n{definition}")
    return {
        "name": custom.get("name"),
        "description": "\n\n".join(paragraphs),
        "parameters": CUSTOM_PARAMETERS,
    }


def as_function_tool(tool: Any) -> Any:
    """A chat's custom tool as a function. Any other tool is returned as it is."""
    match tool:
        case {"type": "custom", "custom": dict(custom)}:
            return {"type": "function", "function": custom_function(custom)}
    return tool


def as_function_call(call: Any) -> Any:
    """A call of a chat's custom tool as a call of its function. Any other call is returned as it is."""
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function = {"name": name, "arguments": {"input": text}}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
