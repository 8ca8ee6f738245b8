"""Escapes reasoning marks that a message only quotes, so that the chat template does not act on them.

Templates search a turn's text for marks such as `</think>`, and then cut the text there or refuse it. So a
filler is put into the middle of each quoted mark before rendering, and is taken out of the prompt afterwards.
"""

import re
import secrets

from tp_engine.frontend.chat.tool_calls.formats import HARMONY_THINK, REASONING_FORMATS, ReasoningFormat
from tp_engine.frontend.text.chat import REASONING_FIELDS, Message

FILLER = secrets.token_hex(8)  # It is random, so that no text has it already.
MARKS = (
    *("<|channel>", "<|channel|>"),  # Gemma 4's and gpt-oss's templates search for these with any channel.
    *(mark for known in REASONING_FORMATS for mark in (known.open, known.close)),
)
ANY_MARK = re.compile("|".join(map(re.escape, MARKS)))
WRAPPED_RESULT = re.compile(r"\s*<tool_response>.*</tool_response>\s*", re.DOTALL)
# A sentence that quotes a mark has one of these before it. A model that ends its reasoning does not.
BEFORE_A_QUOTE = tuple(" `'\"(*")


def hide_quoted_marks(
    messages: list[Message],
    reasoning_format: ReasoningFormat | None,
    prompt_opens_reasoning: bool,
    is_continued: bool,
) -> None:
    """Put the filler into every mark, except those around the reasoning with which a reply begins."""
    for message in messages:
        for name in REASONING_FIELDS:
            if isinstance(message.get(name), str):
                message[name] = _hidden(message[name])
        if not (text := message["content"]):
            continue
        if message["role"] == "assistant" and reasoning_format and reasoning_format is not HARMONY_THINK:
            may_begin_in_reasoning = prompt_opens_reasoning and not message.get("reasoning_content")
            is_unfinished = is_continued and message is messages[-1]
            message["content"] = _hidden_in_reply(
                text, reasoning_format, may_begin_in_reasoning, is_unfinished
            )
        else:
            message["content"] = _hidden(text)
    # Qwen's templates take such a turn for a tool's result, and some insist on one turn that is not.
    users = [message for message in messages if message["role"] == "user"]
    if users and all(WRAPPED_RESULT.fullmatch(user["content"]) for user in users):
        users[0]["content"] = users[0]["content"].replace("<tool_response>", _filled("<tool_response>"), 1)


def restore_marks(prompt: str) -> str:
    """Remove the filler from a rendered prompt."""
    return prompt.replace(FILLER, "")


def _hidden_in_reply(
    text: str, reasoning_format: ReasoningFormat, may_begin_in_reasoning: bool, is_unfinished: bool
) -> str:
    """Escape the marks in an assistant message, except those around its leading reasoning.

    A server with no reasoning parser leaves the reasoning in the content, and its clients send it back.
    """
    reasoning, close, answer = text.partition(reasoning_format.close)
    space, open, inside = reasoning.partition(reasoning_format.open)
    if open and not space.strip() and (close or is_unfinished):
        return space + open + _hidden(inside) + close + _hidden(answer)
    ends_reasoning = may_begin_in_reasoning and not open and not reasoning.endswith(BEFORE_A_QUOTE)
    if close and (ends_reasoning or not reasoning):
        return _hidden(reasoning) + close + _hidden(answer)
    return _hidden(text)


def _hidden(text: str) -> str:
    return ANY_MARK.sub(lambda mark: _filled(mark[0]), text)


def _filled(mark: str) -> str:
    middle = len(mark) // 2
    return mark[:middle] + FILLER + mark[middle:]
