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
    """Drop the tools that a provider would run itself, such as web search, and note them in `ignored`."""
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
    """Return the function that stands for a custom tool. Its grammar is shown but not enforced."""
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
    """Convert a chat request's custom tool to a function. Any other tool is returned as it is."""
    match tool:
        case {"type": "custom", "custom": dict(custom)}:
            return {"type": "function", "function": custom_function(custom)}
    return tool


def as_function_call(call: Any) -> Any:
    """Convert a call of a custom tool to a call of its function. Any other call is returned as it is."""
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function = {"name": name, "arguments": {"input": text}}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
