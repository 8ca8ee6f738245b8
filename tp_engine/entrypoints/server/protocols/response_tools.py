"""The tools of OpenAI's Responses API. Each that runs in the client is offered to the model as a function."""

import json
import re
from typing import Any, NamedTuple

from tp_engine.config.request_fields import IgnoredFields, known_keys
from tp_engine.entrypoints.server.protocols.catalog import ToolCatalog, function_of
from tp_engine.entrypoints.server.reply import Json
from tp_engine.errors import InputError
from tp_engine.frontend.chat.tool_types import custom_function

_OWN_KEYS = ("type", "name", "description", "parameters", "strict", "format", "execution", "defer_loading")
TOOL_KEYS = known_keys(*_OWN_KEYS, tools=known_keys(*_OWN_KEYS))

DEFAULT_NAMESPACE = "functions"
MAX_NAMESPACE_LENGTH = 125  # It is copied into the name of each of its functions, which may have 128.
TOOL_SEARCH = "tool_search"


class ClientTool(NamedTuple):
    """The client's own name and type for a tool that the model sees as a function."""

    item_type: str  # The type of its calls: function_call, custom_tool_call or tool_search_call.
    name: str
    namespace: str | None = None


def function_name(name: Any, namespace: Any) -> Any:
    """Flatten a tool's namespace and name into the function name that the model sees."""
    return name if namespace in (None, "", DEFAULT_NAMESPACE) else f"{namespace}__{name}"


class ResponseTools:
    """One request's tools, from its `tools` and from the items that load more."""

    def __init__(self, tools: list[Json], ignored: IgnoredFields) -> None:
        self.catalog = ToolCatalog()
        self.by_function: dict[str, ClientTool] = {}
        self._by_own_name: dict[str, str] = {}  # From a tool's bare name to its function's name.
        self._ignored = ignored
        self._left_out: set[str] = set()  # The tool types that were ignored.
        self._has_search = False
        self.offer(tools)

    def offer(self, tools: Any) -> None:
        """Add tools to the list at the start of the prompt. Deferring one needs a tool search to find it."""
        functions = self._functions(tools)
        for function, tool in functions:
            self.catalog.offer(function, is_deferred=tool.get("defer_loading") is True and self._has_search)

    def load(self, tools: Any) -> str:
        """Add tools in the middle of the conversation. Returns the text that tells the model of them."""
        lines = []
        for function, _ in self._functions(tools):
            self.catalog.offer(function, is_deferred=True)
            lines.append(self.catalog.load(str(function.get("name"))))
        return "\n".join(lines) or "No tools were found."

    def chat_choice(self, choice: Any) -> Any:
        """Translate a Responses `tool_choice` to the form that chat completions use."""
        match choice:
            case {"type": "allowed_tools", "tools": list(allowed)}:
                references = [self.chat_choice(tool) for tool in allowed if not self._is_left_out(tool)]
                return {"type": "allowed_tools", "allowed_tools": {**choice, "tools": references}}
            case {"type": "function" | "custom", "name": str(name)}:
                named = function_name(name, choice.get("namespace"))
                if named not in self.by_function:  # The official client has no place for the namespace.
                    named = self._by_own_name.get(name, named)
                return {"type": "function", "name": named}
            case {"type": "tool_search"}:
                return {"type": "function", "name": TOOL_SEARCH}
            case {"type": str(kind)} if self._is_left_out(choice):
                raise InputError(
                    f"tool_choice asks for {kind!r:.40}, which this server cannot run.", "tool_choice"
                )
        return choice

    def _is_left_out(self, tool: Any) -> bool:
        return isinstance(tool, dict) and str(tool.get("type")) in self._left_out

    def _functions(self, tools: Any, namespace: str | None = None) -> list[tuple[Json, Json]]:
        """Each function that the tools give, with the tool that it comes from."""
        if not isinstance(tools, list):
            raise InputError("tools must be a list of objects.", "tools")
        functions = []
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name)} if namespace is None:
                    if len(name) > MAX_NAMESPACE_LENGTH:
                        raise InputError(
                            f"A namespace's name may have {MAX_NAMESPACE_LENGTH} characters.", "tools"
                        )
                    members = self._functions(tool.get("tools"), name)
                    if members and tool.get("description"):  # The first member carries this description.
                        first, _ = members[0]
                        first["description"] = _paragraphs(tool["description"], first.get("description"))
                    functions += members
                case {"type": "function" | "custom"} | {"type": "tool_search", "execution": "client"}:
                    functions.append((self._function(tool, namespace), tool))
                case {"type": str(kind)} if kind != "namespace":
                    self._left_out.add(kind)  # It runs on OpenAI's servers, or only OpenAI's models know it.
                    self._ignored.add(f"tools[].{kind}")
                case _:
                    raise InputError(
                        "Each tool must be an object with a type, and a namespace a name.", "tools"
                    )
        return functions

    def _function(self, tool: Json, namespace: str | None) -> Json:
        function = function_of(tool)
        item_type = "function_call"
        if tool["type"] == "tool_search":
            self._has_search = True
            item_type = "tool_search_call"
            function["name"] = TOOL_SEARCH
        elif tool["type"] == "custom":
            item_type = "custom_tool_call"
            function |= custom_function(tool)
            match tool.get("format"):
                case {"type": "grammar"}:
                    self._ignored.add("tools[].format")
        if isinstance(name := function.get("name"), str):
            function["name"] = function_name(name, namespace)
            self.by_function[function["name"]] = ClientTool(item_type, name, namespace)
            self._by_own_name.setdefault(name, function["name"])
        return function


def _paragraphs(*texts: Any) -> str:
    return "\n\n".join(str(text) for text in texts if text)


class CustomInput:
    """Reads a custom tool's input out of its function's arguments, `{"input": "..."}`, as they stream."""

    OPENING = re.compile(r'[^:]*:\s*"')
    # Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
    CHARACTERS = re.compile(
        r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u[dD][c-fC-F]\w\w|(?=[^\\]|\\[^u]|\\u\w{4})))*'
    )

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_string = False

    def push(self, arguments: str) -> str:
        """Consume the next piece of the arguments, and return the newly decoded part of the input."""
        self._unread += arguments
        if not self._is_in_string:
            opening = self.OPENING.match(self._unread)
            if opening is None:
                return ""
            self._is_in_string = True
            self._unread = self._unread[opening.end() :]
        characters = self.CHARACTERS.match(self._unread)
        assert characters is not None
        self._unread = self._unread[characters.end() :]
        text: str = json.loads(f'"{characters[0]}"', strict=False)
        return text
