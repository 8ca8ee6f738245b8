"""Renders a chat template in a sandbox, with the names that transformers offers to templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, parser, sandbox

from tp_engine.errors import InputError

Message = dict[str, Any]

# Clients and templates disagree on where a message keeps its reasoning. The first one that is set wins.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The field that holds the words, for each type of content part that has any.
TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}
IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")
CONTINUE_HERE = "TP_ENGINE_CONTINUES_HERE"


def render_chat(
    template: str,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any],
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    as_parts: bool = False,
) -> str:
    """Render a conversation as a prompt. `variables` are the template's other names, such as bos_token.

    With `as_parts`, the template is given each message's text as a list of one text part.
    """
    conversation = list(messages)
    if continue_final_message:
        begun = conversation[-1]["content"] or ""
        conversation[-1] = conversation[-1] | {"content": f"{begun}{CONTINUE_HERE} "}
    if as_parts:
        conversation = [
            turn
            if isinstance(turn["content"], list)
            else turn | {"content": [{"type": "text", "text": turn["content"]}]}
            for turn in conversation
        ]
    try:
        text = _compile(template).render(
            {"documents": None, **variables},
            messages=conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
        )
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way on unexpected input.
        raise InputError(
            f"The model's chat template rejects these messages: {error!s:.500}", "messages"
        ) from error
    return _cut_where_it_continues(text) if continue_final_message else text


def _cut_where_it_continues(text: str) -> str:
    before, found, after = text.rpartition(CONTINUE_HERE)
    if not found:
        raise InputError(
            "The model's chat template leaves out the final message, so it cannot be continued.",
            "continue_final_message",
        )
    template_trims_messages = not after.startswith(" ")
    return before.rstrip() if template_trims_messages else before


def plain_messages(messages: object) -> list[Message]:
    """Return copies of the messages as templates expect them: content is a string, and no field is null."""
    if not messages or not isinstance(messages, list | tuple):
        raise InputError("messages must be a list of at least one message.", "messages")
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{where} must be an object with a role and content.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    if plain["role"] == "assistant":
        _move_thinking_parts(plain, where)
        plain["content"] = plain.get("content") or plain.get("refusal", "")
    plain["content"] = text_of(plain.get("content"), f"{where}.content", "messages")
    reasoning = next((plain[name] for name in REASONING_FIELDS if name in plain), None)
    if reasoning is not None:
        plain["reasoning_content"] = text_of(reasoning, f"{where}'s reasoning", "messages")
    return plain


def _move_thinking_parts(message: Message, where: str) -> None:
    """Move `thinking` parts from a message's content to its `reasoning_content`.

    Some clients give the reasoning among the content's parts, as Anthropic's and Mistral's APIs do.
    """
    if not isinstance(message.get("content"), list | tuple):
        return
    texts, reasoning_parts = [], []
    for index, part in enumerate(message["content"]):
        place = f"{where}.content[{index}]"
        match part:
            case {"type": "thinking"}:
                reasoning_parts.append(part_text(part, place, "messages"))
            case {"type": "redacted_thinking"}:
                pass  # Only the model that wrote it can read it.
            case _:
                texts.append(part_text(part, place, "messages"))
    message["content"] = "\n".join(texts)
    if reasoning_parts and not any(message.get(name) for name in REASONING_FIELDS):
        message["reasoning_content"] = "".join(reasoning_parts)


def text_of(content: object, where: str, field: str) -> str:
    """Return the text of a string or of a list of text parts.

    Errors name the value as `where`, and blame the request's `field`.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(f"{where} must be a string or a list of text parts.", field)
    return "\n".join(part_text(part, f"{where}[{index}]", field) for index, part in enumerate(content))


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def content_of(content: object, where: str, field: str) -> str | list[Any]:
    """As `text_of`, but content that has images stays a list, of texts and image parts."""
    if not isinstance(content, list) or not any(map(is_image_part, content)):
        return text_of(content, where, field)
    return [
        part if is_image_part(part) else part_text(part, f"{where}[{index}]", field)
        for index, part in enumerate(content)
    ]


def part_text(part: object, where: str, field: str) -> str:
    """Return the text of one content part, or raise InputError for a part that has none, such as audio."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise InputError(f"{where} must be an object with a type and text.", field)
    match part:
        case {"type": "thinking", "thinking": reasoning}:
            return text_of(reasoning, f"{where}.thinking", field)
        case {"type": "tool_reference", "name": str(name)} | {
            "type": "tool_reference",
            "tool_name": str(name),
        }:
            return f"The function {name} can be called."
    kind = str(part.get("type", "text"))
    if kind not in TEXT_FIELDS:
        raise InputError(
            f"{where} has the type {kind!r:.40}, but only text parts are read there. The engine takes "
            "images from users and tools, and no audio, video or files.",
            field,
        )
    text = part.get(TEXT_FIELDS[kind])
    if not isinstance(text, str):
        raise InputError(f"{where}.{TEXT_FIELDS[kind]} must be a string.", field)
    return text


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _compile(template: str) -> Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(template)
