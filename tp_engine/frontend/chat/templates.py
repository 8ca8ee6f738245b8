"""Probes what a chat template supports, by rendering short trial conversations with it.

Nothing here knows a template by name, so a fine-tune's edited template is judged by what it does.
`conversation.py` makes up for whatever a template turns out to refuse or to lose.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, product, takewhile
from typing import Any

from tp_engine.errors import InputError
from tp_engine.frontend.chat.reply import ReplyFormat
from tp_engine.frontend.chat.tool_calls.call_writer import to_json
from tp_engine.frontend.chat.tool_calls.formats import (
    HARMONY,
    HARMONY_THINK,
    HERMES,
    REASONING_FORMATS,
    TOOL_CALL_PARSERS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
)
from tp_engine.frontend.chat.tool_calls.parser import parse_reply
from tp_engine.frontend.chat.tools import read_tools
from tp_engine.frontend.text.chat import REASONING_FIELDS, Message, render_chat

QUESTION = "probe-question"
DESCRIPTION = "probe-description"
RESULT = "probe-result"
ARGUMENTS = {"x": "probe-value"}
PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": DESCRIPTION, "parameters": PARAMETERS}}
]
ASKED = {"role": "user", "content": QUESTION}
TRIAL_TEXT = re.compile(r"probe-(\d+)-(\d+)-text")  # The numbers of the turn and of the text.

EFFORT_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# gpt-oss's template prints whatever level it is given, but the model was trained on these.
HARMONY_EFFORT_LEVELS = ("low", "medium", "high")
# The switches with which templates keep the reasoning from before the user's latest turn.
KEEP_ALL_REASONING = {
    "preserve_thinking": True,  # Qwen, Gemma 4, LFM2
    "keep_past_thinking": True,  # Earlier LFM2
    "clear_thinking": False,  # GLM
    "drop_thinking": False,  # DeepSeek
    "truncate_history_thinking": False,  # Nemotron
}


@dataclass(frozen=True, kw_only=True)
class ToolSupport:
    """What a chat template does with tools by itself. The defaults describe one with no tool support."""

    format: ToolFormat = HERMES
    # A model that was not trained on its format tends to repeat a call until it runs out of tokens.
    has_parallel_calls: bool = False
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    takes_arguments_as_text: bool = False
    needs_null_content: bool = False  # It writes the calls of a turn only if that turn's content is None.
    takes_any_call_id: bool = True

    def calling_turn(self, message: Message) -> Message:
        """Convert an assistant message with tool calls to the form that the template reads."""
        calls = [
            {**call, "function": {**call["function"], "arguments": self._arguments(call["function"])}}
            for call in message["tool_calls"]
        ]
        content = message["content"] or (None if self.needs_null_content else "")
        return message | {"content": content, "tool_calls": calls}

    def _arguments(self, function: Mapping[str, Any]) -> str | dict[str, Any]:
        given = function["arguments"]
        if self.takes_arguments_as_text:
            return given if isinstance(given, str) else to_json(given)
        return arguments_object(given)


def arguments_object(given: str | dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments as a dict, so that a template can loop over its keys."""
    if not isinstance(given, str):
        return given
    try:
        decoded = json.loads(given or "{}")
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"unparsed_arguments": given}  # It was cut short.


def find_reasoning_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    """Detect a model's reasoning marks from its chat template, or else from its added tokens."""
    for known in (template, added_tokens):
        for reasoning_format in REASONING_FORMATS:
            if reasoning_format.open in known:
                return reasoning_format
    # Some templates name only the closing mark, to cut earlier reasoning off at it.
    named = [it for it in REASONING_FORMATS if it.close in template and it is not HARMONY_THINK]
    return named[0] if named else None


class TemplateProbe:
    """Answers questions about one template. Each trial is run when it is first needed, and only once."""

    def __init__(self, template: str, variables: Mapping[str, Any], tool_call_parser: str | None) -> None:
        """`variables` holds the tokenizer's named tokens. `tool_call_parser` limits the formats to try."""
        self.template = template
        self._variables = variables
        self._parser = tool_call_parser
        self.takes = cache(self._takes)
        self.writes_images = cache(self._writes_images)

    @cached_property
    def needs_content_parts(self) -> bool:
        """Whether a turn's content must be a list of parts, as in the templates of some vision models."""
        return not self._shows_question(as_parts=False) and self._shows_question(as_parts=True)

    def _shows_question(self, as_parts: bool) -> bool:
        try:
            return QUESTION in render_chat(self.template, [ASKED], None, self._variables, as_parts=as_parts)
        except InputError:
            return False

    def _render(
        self, messages: list[Message], tools: Any = None, is_open: bool = True, **variables: Any
    ) -> str:
        """Render a trial. Returns "" if the template rejects the messages."""
        try:
            return render_chat(
                self.template,
                messages,
                tools,
                {**self._variables, **variables},
                add_generation_prompt=is_open,
                as_parts=self.needs_content_parts,
            )
        except InputError:
            return ""

    @cached_property
    def shows_documents(self) -> bool:
        return DESCRIPTION in self._render([ASKED], documents=[{"title": "probe", "text": DESCRIPTION}])

    @cached_property
    def shows_definitions(self) -> bool:
        """Whether the prompt has what a tool's schema keeps under `$defs`."""
        parameters = {
            "type": "object",
            "properties": {"x": {"$ref": "#/$defs/X"}},
            "$defs": {"X": {"type": "object", "properties": {"probe_inner": {"type": "string"}}}},
        }
        function = {"name": "probe", "description": DESCRIPTION, "parameters": parameters}
        return "probe_inner" in self._render([ASKED], [{"type": "function", "function": function}])

    def _writes_images(self, role: str, mark: str) -> bool:
        """Whether the template writes `mark` for an image part in a turn of this role, and keeps the text."""
        if role not in ("user", "tool"):
            return False
        messages, _ = self._trial_conversation("user" if role == "user" else "user call result")
        messages[-1]["content"] = [{"type": "image"}, {"type": "text", "text": RESULT}]
        prompt = self._render(messages)
        return prompt.count(mark) == 1 and RESULT in prompt

    def opens_reasoning(self, reasoning_format: ReasoningFormat) -> bool:
        """Whether the prompt can end with the opening mark, so that a reply has only the closing one."""
        return self._prompt_for_reasoning.endswith(reasoning_format.open)

    @cached_property
    def _prompt_for_reasoning(self) -> str:
        return self._render([ASKED], enable_thinking=True, thinking=True).rstrip()

    # The order of turns.

    def _takes(self, shape: str, has_tools: bool) -> bool:
        """Whether a conversation of this shape gets a prompt with all its texts in order, and an open turn.

        A shape has a word for each turn: `system`, `user`, `assistant`, `call`, `two_calls` or `result`. A
        word may have the prefixes `reasoning+`, `text+` (beside a call) and `empty+`.
        """
        if not self._takes_a_question:  # No trial can tell anything, so conversations are left as they are.
            return True
        if re.search(r"assistant \S*(assistant|call)", shape) and not self._reopens_turns:
            return False
        messages, text_count = self._trial_conversation(shape)
        tools = TOOLS if has_tools and self.tool_support.lists_tools else None
        prompt = self._render(messages, tools)
        turns = [int(turn) for turn, _ in dict.fromkeys(TRIAL_TEXT.findall(prompt))]
        if not prompt or len(turns) != text_count or turns != sorted(turns):
            return False
        if tools and prompt.count(DESCRIPTION) != self._prompt_with_tools.count(DESCRIPTION):
            return False
        # Only these endings are checked. After a result, some models rightly go on in the same turn.
        return not shape.endswith(("system", "call")) or prompt.endswith(self._generation_prompt)

    def skips_role(self, role: str) -> bool:
        """Whether the template leaves out a turn of an unusual role, rather than write it or refuse it."""
        turn = {"role": role, "content": RESULT}
        trials = ([ASKED, {"role": "assistant", "content": "."}, turn], [turn, ASKED])
        prompts = "".join(map(self._render, trials))
        return QUESTION in prompts and RESULT not in prompts

    @cached_property
    def identifies_results(self) -> bool:
        """Whether the prompt shows which call a result answers. If not, only their order tells the model."""
        (question, calls, first, second), _ = self._trial_conversation("user two_calls result result")
        swapped = [second | {"content": first["content"]}, first | {"content": second["content"]}]
        return self._render([question, calls, first, second]) != self._render([question, calls, *swapped])

    @cached_property
    def _takes_a_question(self) -> bool:
        return QUESTION in self._render([ASKED])

    @cached_property
    def _reopens_turns(self) -> bool:
        """False if, of two assistant's turns in a row, the first is closed and the second is never opened."""
        first, second = ({"role": "assistant", "content": text} for text in ("probe-first", "probe-second"))
        prompt = self._render([ASKED, first, second], is_open=False)
        between, _, closing = prompt.partition("probe-first")[2].partition("probe-second")
        return not (closing and between == closing and self._generation_prompt)

    @cached_property
    def _generation_prompt(self) -> str:
        opened = self._render([ASKED])
        closed = self._render([ASKED], is_open=False)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(opened, closed, strict=False))
        return opened[len(list(shared)) :]

    def _trial_conversation(self, shape: str) -> tuple[list[Message], int]:
        """Return the messages for a shape, and the number of texts in them. No two texts are the same."""
        messages: list[Message] = []
        text_numbers = count()
        call_count = 0
        result_numbers = count()

        def new_text() -> str:
            return f"probe-{len(messages)}-{next(text_numbers)}-text"

        for word in shape.split():
            *prefixes, kind = word.split("+")
            message: Message = {"role": kind}
            if "reasoning" in prefixes:
                message |= dict.fromkeys(REASONING_FIELDS, new_text())
            calls = {"call": 1, "two_calls": 2}.get(kind, 0)
            has_text = "text" in prefixes if calls else "empty" not in prefixes
            message["content"] = new_text() if has_text else ""
            if kind == "result":
                message |= _result_fields(self.tool_support.format, next(result_numbers))
            elif calls:
                support = self.tool_support
                made = [_call(support.format, call_count + n, {"x": new_text()}) for n in range(calls)]
                result_numbers = count(call_count)
                call_count += calls
                message["role"] = "assistant"
                if support.writes_calls:
                    message = support.calling_turn(message | {"tool_calls": made})
                else:
                    message["content"] += to_json(made)
            messages.append(message)
        return messages, next(text_numbers)

    # Tools.

    @cached_property
    def tool_support(self) -> ToolSupport:
        """The template's tool support, with the first call format whose parser reads back its calls.

        If the user has named a parser, one of its formats is used even if none reads the calls back.
        """
        formats = TOOL_CALL_PARSERS[self._parser] if self._parser else TOOL_FORMATS
        for needs_null, format, as_text in product((False, True), formats, (False, True)):
            support = ToolSupport(
                format=format, takes_arguments_as_text=as_text, needs_null_content=needs_null
            )
            if self._reads_back(support):
                return self._completed(support)
        described = [format for format in formats if format.hint and re.search(format.hint, self.template)]
        if self._parser is None and not (DESCRIPTION in self._prompt_with_tools and described):
            return ToolSupport()
        support = ToolSupport(format=(described or formats)[0])
        exchange = self._exchange(support)
        return ToolSupport(
            format=support.format,
            has_parallel_calls=True,
            lists_tools=DESCRIPTION in self._prompt_with_tools,
            writes_calls=ARGUMENTS["x"] in exchange,
            writes_results=RESULT in exchange,
        )

    def _completed(self, support: ToolSupport) -> ToolSupport:
        """Fill in the rest of `support`, once the way in which the template writes calls is known."""
        return replace(
            support,
            has_parallel_calls=self._exchange(support, calls=2).count(ARGUMENTS["x"]) > 1,
            lists_tools=DESCRIPTION in self._prompt_with_tools,
            writes_calls=True,
            writes_results=RESULT in self._exchange(support),
            takes_any_call_id=bool(self._exchange(replace(support, format=HERMES))),  # Hermes has long ids.
        )

    @cached_property
    def _prompt_with_tools(self) -> str:
        return self._render([ASKED], TOOLS)

    def _exchange(self, support: ToolSupport, calls: int = 1) -> str:
        """Render a question, tool calls and their results."""
        made = [_call(support.format, number, ARGUMENTS) for number in range(calls)]
        turn = support.calling_turn({"role": "assistant", "content": "", "tool_calls": made})
        results = [_result_fields(support.format, number) | {"content": RESULT} for number in range(calls)]
        return self._render([ASKED, turn, *results], TOOLS)

    def _reads_back(self, support: ToolSupport) -> bool:
        """Return whether the parser recovers the arguments of a call that the template has rendered."""
        text = self._exchange(support)
        # A prompt can hold more than the transcript does, such as the mark that opens the reasoning.
        is_continuation = text.startswith(self._prompt_with_tools)
        written = (
            text.removeprefix(self._prompt_with_tools) if is_continuation else text.partition(QUESTION)[2]
        )
        reasoning_format = HARMONY_THINK if support.format is HARMONY else None
        # Some formats differ only in the marks of a section, so a call with none must not count.
        format = replace(support.format, bare_opener=None)
        reply = ReplyFormat(reasoning_format=reasoning_format, tools=format, functions=read_tools(TOOLS))
        calls = parse_reply(reply, written.partition(RESULT)[0]).tool_calls
        return bool(calls) and re.sub(r"\s", "", calls[0].arguments) == json.dumps(ARGUMENTS).replace(" ", "")

    # Reasoning effort.

    def nearest_effort(self, level: str) -> str:
        """The template's level that is nearest to `level`, and the higher of two that are equally near.

        A request for some reasoning never gets `none`. A name that is not on the scale is left as it is.
        """
        known = [known for known in self._effort_levels if known != "none" or level == "none"]
        if level not in EFFORT_LEVELS or not known:
            return level
        return min(
            reversed(known), key=lambda own: abs(EFFORT_LEVELS.index(own) - EFFORT_LEVELS.index(level))
        )

    def effort_for_switch(self, thinks: bool) -> str | None:
        """The level that turns reasoning on or off, for a template that has levels and no switch."""
        if not self._has_only_levels:
            return None
        if thinks:
            return self.nearest_effort("medium") if self._is_off_by_default else None
        return self.nearest_effort("none")

    @cached_property
    def _effort_levels(self) -> Sequence[str]:
        if HARMONY_THINK.open in self.template and "reasoning_effort" in self.template:
            return HARMONY_EFFORT_LEVELS
        # Some templates refuse a level that they lack, and others take their default without a word. The
        # default itself then looks like a level that is lacking, but the template names it.
        lacking = self._prompt_at("probe-level")
        prompts = {level: self._prompt_at(level) for level in EFFORT_LEVELS}
        if set(prompts.values()) == {lacking}:
            return ()
        return [
            level
            for level, prompt in prompts.items()
            if prompt and (prompt != lacking or re.search(f"""["']{level}["']""", self.template))
        ]

    @cached_property
    def _has_only_levels(self) -> bool:
        on, off = (self._render([ASKED], enable_thinking=is_on, thinking=is_on) for is_on in (True, False))
        return on == off and bool(self._effort_levels)

    @cached_property
    def _is_off_by_default(self) -> bool:
        return "none" in self._effort_levels and self._prompt_at("none") == self._render([ASKED])

    def _prompt_at(self, level: str) -> str:
        return self._render([ASKED], reasoning_effort=level, enable_thinking=True)


def _call_id(format: ToolFormat, number: int) -> str:
    return format.call_id.format(random=str(number) * 24, name="probe", number=number)


def _call(format: ToolFormat, number: int, arguments: dict[str, str]) -> dict[str, Any]:
    function = {"name": "probe" if number == 0 else f"probe{number}", "arguments": arguments}
    return {"id": _call_id(format, number), "type": "function", "function": function}


def _result_fields(format: ToolFormat, number: int) -> Message:
    call = _call(format, number, {})
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
