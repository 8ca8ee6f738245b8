"""Rewrites a conversation only as far as its template needs, so that no tool, call or result is dropped."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tp_engine.chat.call_writer import to_json, write_calls
from tp_engine.chat.formats import HARMONY, ToolFormat
from tp_engine.chat.templates import ToolSupport
from tp_engine.errors import InputError
from tp_engine.text.chat import THOUGHT_FIELDS, Message, plain_messages

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and its arguments like this:
{example}
If you need no function, or already have its result, answer in plain words."""
EXAMPLE = {"id": "0", "function": {"name": "the_name", "arguments": {"a_parameter": "its value"}}}
SHORT_ID_LENGTH = 9  # Mistral's templates insist on it.


def read_messages(messages: object) -> list[Message]:
    """Checked copies, in which each call's arguments are still as they were given."""
    plain = plain_messages(messages)
    for index, message in enumerate(plain):
        if message["role"] == "developer":
            message["role"] = "system"
        for name in ("audio", "function_call"):
            if name in message:
                raise InputError(f"messages[{index}].{name} is not supported.", "messages")
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
            raise InputError(
                f"messages[{index}].tool_calls must be a list of calls, each with a function that has a name "
                "and arguments.",
                "messages",
            )
        if calls:
            message["tool_calls"] = [{**call, "function": dict(call["function"])} for call in calls]
    return plain


def _is_call(call: object) -> bool:
    match call:
        case {"function": {"name": str(), "arguments": str() | dict()}}:
            return True
    return False


def fit_to_template(messages: list[Message], support: ToolSupport) -> list[Message]:
    """Changes `messages`, which must come from `read_messages`."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = _arguments(function["arguments"], support.takes_arguments_as_text)
        if not support.takes_any_call_id:
            _shorten_ids(message)
        if "tool_calls" not in message:
            continue
        if not support.writes_calls:
            written = write_calls(support.format, message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        elif support.format is HARMONY and message["content"] and message.get("thinking"):
            _move_content_into_thought(message)  # The template has one place for both.
    if not support.writes_results:
        return _with_results_as_user_turns(messages)
    return messages if support.takes_user_after_result else _with_user_turns_in_results(messages)


def describe_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]], format: ToolFormat) -> None:
    """Add the tools to the first turn, whatever its role, because some templates have no system turn."""
    listed = "\n".join(to_json(tool.get("function", tool)) for tool in tools)
    instructions = INSTRUCTIONS.format(tools=listed, example=write_calls(format, [EXAMPLE]))
    first = messages[0]
    if first["role"] == "system":
        first["content"] = f"{first['content']}\n\n{instructions}"
    else:
        first["content"] = f"{instructions}\n\n{first['content']}"


def _arguments(given: str | dict[str, Any], as_text: bool) -> Any:
    if as_text:
        return given if isinstance(given, str) else to_json(given)
    if not isinstance(given, str):
        return given
    try:
        decoded = json.loads(given or "{}")
    except ValueError:
        decoded = None
    # Templates loop over an object's keys, so the text of a call that was cut short is put in one.
    return decoded if isinstance(decoded, dict) else {"unparsed_arguments": given}


def _shorten_ids(message: Message) -> None:
    holders = [(call, "id") for call in message.get("tool_calls", ())]
    if message["role"] == "tool":
        holders.append((message, "tool_call_id"))
    for holder, key in holders:
        id = str(holder.get(key))
        if len(id) != SHORT_ID_LENGTH:
            holder[key] = hashlib.sha256(id.encode(errors="replace")).hexdigest()[:SHORT_ID_LENGTH]


def _move_content_into_thought(message: Message) -> None:
    thought = f"{message['thinking']}\n{message['content']}"
    message |= dict.fromkeys(THOUGHT_FIELDS, thought) | {"content": ""}


def _with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Results join the user turns next to them, as many templates insist that the roles alternate."""
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        if (is_result or follows_result) and turns and turns[-1]["role"] == message["role"] == "user":
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append(message)
            follows_result = False
        follows_result |= is_result
    return turns


def _with_user_turns_in_results(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1]["content"] += f"\n\nThe user adds: {message['content']}"
        else:
            turns.append(message)
    return turns
