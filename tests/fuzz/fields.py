"""Valid bodies for every route, and the places in them where a request can put a value.

The places come from the server's own classes, so a new field is covered without a change here.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

from tp_engine.config.request_fields import NO_EFFECT
from tp_engine.entrypoints.server.app import GENERATION_ROUTES, TOKEN_ROUTES
from tp_engine.entrypoints.server.bodies import SAMPLING_FIELDS

Path = tuple[str | int, ...]
ROUTES = GENERATION_ROUTES | TOKEN_ROUTES

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Says what it is like outside.", "parameters": SCHEMA}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
TEXT = {"type": "text", "text": "Hello"}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": "One moment.",
            "reasoning": "I should look.",
            "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
        {"role": "user", "content": "And now?"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "documents": [{"title": "Oslo", "text": "A city."}],
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "I should look."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "call_1", **CALL},
        {"type": "function_call_output", "call_id": "call_1", "output": "Sunny"},
    ],
    "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "patch"}],
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "Hello"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should look.", "signature": "signed"},
                TEXT,
                {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": [TEXT]}, TEXT],
        },
    ],
    "tools": [{"name": "weather", "description": "Says what it is like outside.", "input_schema": SCHEMA}],
}
SAMPLING = {"stop": ["end"], "stop_token_ids": [5], "logit_bias": {"7": 1}, "bad_words": ["bad"]}
NAMED_SCHEMA = {"name": "answer", "schema": SCHEMA}
SHORT = {"max_tokens": 3}
HELLO = {"prompt": "Hello"} | SHORT

# The first of each route's is the one that gets the fields which no example has.
EXAMPLES: list[tuple[str, dict[str, Any]]] = [
    ("/v1/completions", HELLO | SAMPLING),
    ("/v1/completions", {"prompt": ["Hello", [5, 6]], "echo": True, "logprobs": 2} | SHORT),
    ("/v1/completions", HELLO | {"truncate_prompt_tokens": 8}),
    ("/v1/completions", HELLO | {"structured_outputs": {"json": SCHEMA}}),
    ("/v1/completions", HELLO | {"structured_outputs": {"choice": ["yes", "no"]}}),
    ("/v1/completions", HELLO | {"structured_outputs": {"regex": "yes"}}),
    ("/v1/completions", HELLO | {"structured_outputs": {"grammar": 'start: "yes"'}}),
    ("/v1/chat/completions", CHAT | SHORT),
    ("/v1/chat/completions", {"messages": CHAT["messages"][-1:], "prompt_logprobs": 1} | SHORT),
    (
        "/v1/chat/completions",
        {
            "messages": CHAT["messages"][-1:],
            "response_format": {"type": "json_schema", "json_schema": NAMED_SCHEMA},
        }
        | SHORT,
    ),
    ("/v1/responses", RESPONSES | {"max_output_tokens": 3}),
    (
        "/v1/responses",
        {
            "input": "Hello",
            "max_output_tokens": 3,
            "text": {"format": {"type": "json_schema", **NAMED_SCHEMA}},
        },
    ),
    ("/v1/messages", MESSAGES | SHORT | {"stop_sequences": ["end"]}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/tokenize", CHAT),
    ("/tokenize", {"prompt": "Hello", "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
assert {route for route, _ in EXAMPLES} == ROUTES.keys(), "Give each new route an example."


def paths_in(value: Any, path: Path = ()) -> Iterator[Path]:
    """The place of everything within a value."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths_in(item, (*path, key))


def absent_fields(route: str, body: dict[str, Any]) -> list[Path]:
    """The fields that the route knows and that `body` lacks, at any depth."""
    schema = ROUTES[route]
    plain = [
        *NO_EFFECT,
        *schema.NEUTRAL,
        *schema.IGNORED,
        *(SAMPLING_FIELDS if route in GENERATION_ROUTES else ()),
    ]
    known = dict.fromkeys(sorted(plain)) | dict(schema.field_keys()) | dict(schema.NESTED_KEYS)
    return list(_absent(body, known, ()))


def _absent(value: Any, known: Any, path: Path) -> Iterator[Path]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _absent(item, known, (*path, index))
    elif isinstance(value, dict):
        for key, nested in known.items():
            if key not in value:
                yield (*path, key)
            if nested:
                yield from _absent(value.get(key, {}), nested, (*path, key))


def value_at(body: Any, path: Path) -> Any:
    for key in path:
        body = body[key]
    return body


def with_value(body: dict[str, Any], path: Path, value: Any) -> dict[str, Any]:
    """A copy of `body` that has `value` at `path`. Only the containers on the way there are copied."""
    if not path:
        return value
    key, *rest = path
    changed = copy(body)
    inner = changed.get(key, {}) if isinstance(changed, dict) else changed[key]
    changed[key] = with_value(inner, tuple(rest), value)
    return changed
