"""The functions that a request offers, where the client may load some of them during the conversation."""

from tp_engine.entrypoints.server.reply import Json
from tp_engine.frontend.chat.tool_calls.call_writer import to_json


class ToolCatalog:
    """Sorts a request's functions into those that the prompt lists at its start, and the rest.

    Agents defer most of their tools, and load one when the model searches for it. To add it to the list at
    the start of the prompt would lose the whole prefix cache. So a function that is loaded is described at
    that place in the conversation, and may be called like any other.
    """

    def __init__(self) -> None:
        self._listed: list[Json] = []
        self._deferred: dict[str, Json] = {}  # By name.
        self._described: set[str] = set()  # The names of those that the prompt has shown.

    def offer(self, function: Json, is_deferred: bool = False) -> None:
        """Register a function, either to be listed at the start of the prompt or as deferred."""
        name = str(function.get("name"))
        if not is_deferred:
            self._listed.append(function)
            self._described.add(name)
        elif name in self._deferred or name not in self._described:
            self._deferred[name] = function

    def load(self, name: str) -> str:
        """The text that tells the model of a function. It has the definition only the first time."""
        if name in self._described or name not in self._deferred:
            return f"The function {name} can be called."
        self._described.add(name)
        return f"This function can now be called: {to_json(self._deferred[name])}"

    def chat_fields(self) -> Json:
        """Return the functions as the tool fields of a `ChatRequest`."""
        listed, deferred = (
            [{"type": "function", "function": function} for function in functions]
            for functions in (self._listed, self._deferred.values())
        )
        # A template explains how to write a call only if it has a function to list.
        return {"tools": listed, "unlisted_tools": deferred} if listed else {"tools": deferred}


def function_of(tool: Json, schema_key: str = "parameters") -> Json:
    """A tool's function, without the fields that it leaves out."""
    given = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get(schema_key),
        "strict": tool.get("strict"),
    }
    return {name: value for name, value in given.items() if value is not None}
