"""Turns a chat request into a prompt, and into what the sampler and the parser need for its reply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tp_engine.config.values import replace_surrogates
from tp_engine.errors import InputError
from tp_engine.frontend.chat.conversation import (
    ConversationAdapter,
    describe_documents,
    describe_tools,
    read_messages,
)
from tp_engine.frontend.chat.inlined_schemas import with_references_inlined
from tp_engine.frontend.chat.quoted_marks import hide_quoted_marks, restore_marks
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.chat.templates import TemplateProbe, ToolSupport, find_reasoning_format
from tp_engine.frontend.chat.tool_calls import harmony
from tp_engine.frontend.chat.tool_calls.call_writer import to_json
from tp_engine.frontend.chat.tool_calls.formats import (
    HARMONY,
    HARMONY_THINK,
    REASONING_PARSERS,
    ReasoningFormat,
)
from tp_engine.frontend.chat.tools import read_tool_choice, read_tools
from tp_engine.frontend.images.parts import ImageMarks
from tp_engine.frontend.text import Tokenizer
from tp_engine.frontend.text.chat import Message, render_chat

# Takes the arguments of `render_chat`. The front gives one that runs it in a worker process.
Renderer = Callable[..., str]

MIN_MARK_CHARACTERS = 4  # Characters. A shorter added token, such as a run of spaces, is ordinary text.
# DeepSeek's and Granite's templates call their switch `thinking`.
THINKING_SWITCH = re.compile(r"\b(if|elif|not|and) thinking\b")


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation, with what the grammar and the parser need to know about its reply."""

    text: str  # With the template's own special tokens.
    reply: ReplyFormat
    mark_tokens: dict[str, int]  # The added tokens among the reply's marks, which the parser must see.
    barred_ids: frozenset[int]  # Tokens that only a call has, if tool_choice allows none.
    ends_with_user_turn: bool  # Leaving aside any system turns after it.
    continues_answer: bool = False  # Whether the prompt ends with the first words of the answer.


class ChatProcessor:
    """Renders chat requests for one tokenizer, on any thread, and caches its probe of each template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._probe = lru_cache(maxsize=16)(self._new_probe)
        self._tokens_in = lru_cache(maxsize=64)(self._find_tokens_in)

    def prepare(
        self,
        request: ChatRequest,
        answer_is_constrained: bool = False,
        renderer: Renderer = render_chat,
        image_marks: ImageMarks | None = None,
    ) -> ChatPrompt:
        """Validate a chat request, adapt its messages to the chat template, and render the prompt.

        `image_marks` is given if the messages have anchors in place of images. The prompt then has them too.
        """
        messages = read_messages(request.messages)
        functions = read_tools(request.tools, request.unlisted_tools)
        choice = read_tool_choice(request.tool_choice, functions)
        template = self._template(request)
        reasoning_format = self._reasoning_format(request, template)
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in messages)

        probe = self._probe(
            template, HARMONY.name if reasoning_format is HARMONY_THINK else request.tool_call_parser
        )
        begun = messages[-1]["content"] if request.continue_final_message else ""

        has_results = any(message["role"] == "tool" for message in messages)
        support = probe.tool_support if functions or earlier_calls or has_results else ToolSupport()
        tools = list(request.tools) if support.lists_tools else []
        if tools and not probe.shows_definitions:
            tools = with_references_inlined(tools)
        if request.documents and not probe.shows_documents:
            describe_documents(messages, request.documents)
        if choice.functions and not support.lists_tools:
            describe_tools(messages, request.tools, support.format)
        adapter = ConversationAdapter(probe, support, has_tools=bool(tools))
        messages = adapter.adapt(messages, opens_turn=bool(request.add_generation_prompt))
        opens_reasoning = reasoning_format is not None and probe.opens_reasoning(reasoning_format)
        hide_quoted_marks(messages, reasoning_format, opens_reasoning, request.continue_final_message)
        if image_marks is None:
            text = self._render(renderer, request, probe, messages, tools)
        else:
            text = self._render_with_images(renderer, request, probe, messages, tools, image_marks)
        text = replace_surrogates(restore_marks(text))

        reply = ReplyFormat(
            reasoning_format=HARMONY_THINK if support.format is HARMONY else reasoning_format,
            tools=support.format if functions else None,
            functions=choice.functions,
            must_call=choice.must_call,
            may_call_several=support.has_parallel_calls
            and request.parallel_tool_calls
            and not choice.is_named,
            answer_is_constrained=answer_is_constrained,
            earlier_calls=earlier_calls,
        )
        reply = _placed_after(reply, text, begun)
        last_role = next((turn["role"] for turn in reversed(messages) if turn["role"] != "system"), None)
        begun_answer = begun.rpartition(reasoning_format.close)[2] if reasoning_format else begun
        return ChatPrompt(
            text,
            reply,
            self._mark_tokens(reply),
            self._barred_ids(reply),
            ends_with_user_turn=last_role == "user",
            continues_answer=bool(begun_answer.strip()) and not reply.starts_in_reasoning,
        )

    def continuing(self, text: str) -> ChatPrompt:
        """Describe the reply to a raw prompt, so that a thinking_token_budget can be applied to it."""
        template = self._tokenizer.chat_templates.get("default", "")
        reasoning_format = find_reasoning_format(template, self._tokenizer.added_tokens)
        if reasoning_format is None or (
            reasoning_format is HARMONY_THINK and not text.endswith(harmony.NEXT_MESSAGE)
        ):
            raise InputError(
                "thinking_token_budget needs a model that marks its reasoning. With gpt-oss, a raw prompt "
                f"must also end with {harmony.NEXT_MESSAGE}.",
                "thinking_token_budget",
            )
        is_open = reasoning_format is not HARMONY_THINK and _ends_in_reasoning(text, reasoning_format)
        reply = ReplyFormat(reasoning_format=reasoning_format, starts_in_reasoning=is_open)
        return ChatPrompt(text, reply, self._mark_tokens(reply), frozenset(), ends_with_user_turn=False)

    def _template(self, request: ChatRequest) -> str:
        if request.chat_template is not None:
            return request.chat_template
        templates = self._tokenizer.chat_templates
        if request.tools and "tool_use" in templates:
            return templates["tool_use"]
        if "default" not in templates:
            raise InputError(
                "This model has no chat template. Send a raw prompt, or give one with --chat_template.",
                "messages",
            )
        return templates["default"]

    def _reasoning_format(self, request: ChatRequest, template: str) -> ReasoningFormat | None:
        if request.reasoning_parser:
            return REASONING_PARSERS[request.reasoning_parser]
        return find_reasoning_format(template, self._tokenizer.added_tokens)

    def _new_probe(self, template: str, tool_call_parser: str | None) -> TemplateProbe:
        return TemplateProbe(template, self._tokenizer.named_tokens, tool_call_parser)

    def _render(
        self,
        renderer: Renderer,
        request: ChatRequest,
        probe: TemplateProbe,
        messages: list[Message],
        tools: list[Any],
    ) -> str:
        variables = self._tokenizer.named_tokens | _variables(request, probe)

        def render(tools: list[Any]) -> str:
            return renderer(
                probe.template,
                messages,
                tools or None,
                variables,
                add_generation_prompt=bool(request.add_generation_prompt),
                continue_final_message=request.continue_final_message,
                as_parts=probe.needs_content_parts,
            )

        try:
            return render(tools)
        except InputError:
            # Some templates need fields of a tool that a caller may leave out, or fail on parts of a schema.
            complete = [_with_all_fields(tool) for tool in tools]
            if complete == tools:
                raise
            return render(complete)

    def _render_with_images(
        self,
        renderer: Renderer,
        request: ChatRequest,
        probe: TemplateProbe,
        messages: list[Message],
        tools: list[Any],
        marks: ImageMarks,
    ) -> str:
        request = replace(request, documents=marks.quoted(request.documents))
        messages, tools = marks.quoted(messages), marks.quoted(tools)

        def takes_parts(message: Message) -> bool:
            is_continued = request.continue_final_message and message is messages[-1]
            return not is_continued and probe.writes_images(message["role"], marks.mark)

        numbers = marks.restore_parts(messages, takes_parts)
        return marks.anchored(self._render(renderer, request, probe, messages, tools), numbers, "messages")

    def _mark_tokens(self, reply: ReplyFormat) -> dict[str, int]:
        """Return the added tokens that occur in the reply's reasoning and tool-call marks."""
        marks = [reply.reasoning_format.open, reply.reasoning_format.close] if reply.reasoning_format else []
        if reply.reasoning_format is HARMONY_THINK:
            marks.append(harmony.MARKS)
        if reply.tools:
            marks.append(reply.tools.marks)
        return self._tokens_in(" ".join(marks))

    def _barred_ids(self, reply: ReplyFormat) -> frozenset[int]:
        """Return the tool-call tokens to suppress when the request has tools but may call none."""
        if reply.tools is None or reply.functions or reply.tools is HARMONY:  # Its marks are any message's.
            return frozenset()
        return frozenset(self._tokens_in(reply.tools.marks).values())

    def _find_tokens_in(self, marks: str) -> dict[str, int]:
        added = self._tokenizer.added_tokens
        return {
            text: id
            for text, id in added.items()
            if len(text.strip()) >= MIN_MARK_CHARACTERS and text in marks
        }


def _variables(request: ChatRequest, probe: TemplateProbe) -> dict[str, Any]:
    """Return the template variables that the request sets, such as its switches for reasoning."""
    variables: dict[str, Any] = {"documents": request.documents}
    effort = request.reasoning_effort
    if request.enable_thinking is not None:
        variables["enable_thinking"] = request.enable_thinking
        if THINKING_SWITCH.search(probe.template):
            variables["thinking"] = request.enable_thinking
        effort = effort or probe.effort_for_switch(request.enable_thinking)
    if effort is not None:
        variables["reasoning_effort"] = effort
    variables |= request.chat_template_kwargs or {}
    if isinstance(variables.get("reasoning_effort"), str):
        variables["reasoning_effort"] = probe.nearest_effort(variables["reasoning_effort"])
    return variables


def _with_all_fields(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tool with defaults for its description and parameters, which some templates require."""
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None}
    function.setdefault("description", "")
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    function["parameters"] = _plain_schema(parameters)
    return {"type": "function", "function": function}


def _plain_schema(schema: Any) -> Any:
    """The schema with no `true` in place of a schema, and with each default as text that can be printed."""
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    plain = dict(schema)
    if not isinstance(plain.get("default", ""), str):
        plain["default"] = to_json(plain["default"])
    if isinstance(listed := plain.get("properties"), dict):
        plain["properties"] = {key: _plain_schema(value or {}) for key, value in listed.items()}
    if "items" in plain:
        plain["items"] = _plain_schema(plain["items"])
    for keyword in ("anyOf", "oneOf"):
        if isinstance(plain.get(keyword), list):
            plain[keyword] = list(map(_plain_schema, plain[keyword]))
    return plain


def _ends_in_reasoning(text: str, reasoning_format: ReasoningFormat) -> bool:
    return text.rfind(reasoning_format.open) > text.rfind(reasoning_format.close)


def _placed_after(reply: ReplyFormat, prompt: str, begun: str) -> ReplyFormat:
    """Return the reply format with where the reply starts: in the reasoning, in the answer, or before both.

    `begun` is the text of a final message that is being continued.
    """
    reasoning_format = reply.reasoning_format
    if reasoning_format is None:
        return reply
    if reasoning_format is HARMONY_THINK:
        return replace(reply, starts_in_answer=bool(begun) or prompt.endswith(harmony.FINAL))
    ending = begun if begun.strip() else prompt.rstrip()
    if ending.endswith(reasoning_format.open) or _ends_in_reasoning(begun, reasoning_format):
        return replace(reply, starts_in_reasoning=True)
    return replace(reply, starts_in_answer=bool(begun.strip()) or ending.endswith(reasoning_format.close))
