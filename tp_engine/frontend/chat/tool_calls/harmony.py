"""The parser and the grammar for Harmony, gpt-oss's format.

A reply is a list of messages. Each has a header that names its channel, and for a tool call also the
function:

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER
"""

import re
from collections.abc import Mapping
from functools import partial

from tp_engine.frontend.chat.reply import PartKind, ReplyFormat, Transcript
from tp_engine.frontend.chat.tool_calls.arguments import read_json
from tp_engine.frontend.chat.tool_calls.scanner import Emit, EndOfText, Reading, Scanner
from tp_engine.structured_output.lark import ANY_TEXT, Grammar, quoted

CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
BODY = "<|message|>"
END = "<|end|>"
ENDS = (END, "<|call|>", "<|return|>")
NEXT_MESSAGE = "<|start|>assistant"
# The model sometimes goes from a message straight to the next one's header.
ENDS_OF_EARLIER_MESSAGE = (*ENDS, NEXT_MESSAGE, CHANNEL)
RECIPIENT = " to=functions."
FINAL = f"{CHANNEL}final{BODY}"
MARKS = " ".join([*ENDS, NEXT_MESSAGE, FINAL, CONSTRAIN])
FUNCTION = re.compile(r"to=functions\.([\w.-]+)")


def read_messages(scanner: Scanner, reply: ReplyFormat, transcript: Transcript) -> Reading[None]:
    """Parse a Harmony reply into the transcript."""
    if reply.starts_in_answer or not (yield from _sees_header(scanner)):
        yield from _read_final(scanner, reply, transcript)
    while True:
        pieces: list[str] = []
        yield from scanner.until((BODY,), pieces.append)
        header = "".join(pieces)
        called = FUNCTION.search(header)
        if called and called[1] in reply.functions:
            call = transcript.open_call(called[1], reply)
            transcript.answer_edges.append(scanner.offset)
            yield from read_json(scanner, transcript.write_arguments)
            transcript.answer_edges.append(scanner.offset)
            call.is_whole = True
        elif "to=" in header:  # A function that may not be called, or a tool that was built into the model.
            yield from scanner.until(ENDS, lambda _: None)
        elif "analysis" in header:
            transcript.is_thinking = True
            yield from scanner.until(ENDS_OF_EARLIER_MESSAGE, partial(transcript.write, PartKind.REASONING))
            transcript.is_thinking = False
        elif "commentary" in header:  # Words for the user, before a call.
            transcript.answer_edges.append(scanner.offset)
            mark = yield from scanner.until(ENDS_OF_EARLIER_MESSAGE, _content_writer(transcript))
            transcript.answer_edges.append(scanner.offset - len(mark))
        else:
            yield from _read_final(scanner, reply, transcript)


def _sees_header(scanner: Scanner) -> Reading[bool]:
    try:
        return (yield from scanner.sees("<|")) or (yield from scanner.sees(" to="))
    except EndOfText:
        return False


def _read_final(scanner: Scanner, reply: ReplyFormat, transcript: Transcript) -> Reading[None]:
    """Read the message on the final channel.

    The answer may mention marks, so one ends it only before the next message or at the end of the text.
    """
    write = _content_writer(transcript)
    transcript.answer_edges.append(scanner.offset)
    while True:
        mark = yield from scanner.until(ENDS, write)
        is_before_message = yield from scanner.sees(NEXT_MESSAGE)
        if is_before_message and (reply.must_call or not reply.answer_is_constrained):
            transcript.answer_edges.append(scanner.offset)
            return
        write(mark)


def _content_writer(transcript: Transcript) -> Emit:
    return partial(transcript.write, PartKind.CONTENT)


def messages_rule(
    grammar: Grammar,
    reply: ReplyFormat,
    answer: str | None,
    arguments: Mapping[str, str],
    end_of_budget: str | None,
) -> str:
    """Return the grammar rule for a whole Harmony reply.

    `answer` is the rule for a constrained answer, and `arguments` has each function's. `end_of_budget` is the
    token that stands for the end of the reasoning's budget, if it has one.
    """
    message = grammar.new_name()
    after_channel = grammar.new_name()
    channel, body, next_message = map(quoted, (CHANNEL, BODY, NEXT_MESSAGE))
    any_end = grammar.terminal(*map(quoted, ENDS))
    content_type = f'((" " | " "? {quoted(CONSTRAIN)} " "?) ("json" | "code"))?'

    final = answer or grammar.rule(
        "TEXT?", f"{grammar.lazy(f'{ANY_TEXT} {any_end} {next_message}')} {message}"
    )
    text_and_more = grammar.rule(
        f"{grammar.lazy(f'{ANY_TEXT} {any_end}')} {next_message} {message}",
        f"{grammar.text_until(NEXT_MESSAGE)} {message}",
        f"{grammar.text_until(CHANNEL)} {after_channel}",
    )

    # The messages other than reasoning: those that begin with a recipient, and the rest after their channel.
    addressed = []
    on_channel = []
    if not reply.must_call:
        on_channel.append(f'"final" {content_type} {body} {final}')
    if arguments:
        # A call may be on either channel, which may come before its recipient or after it.
        either = '("commentary" | "analysis")'
        rest_of_header = grammar.rule(f"({channel} {either})? {content_type} {body}")
        calls = [f"{quoted(name)} {rest_of_header} {rule}" for name, rule in arguments.items()]
        addressed.append(f"{quoted(RECIPIENT)} {grammar.rule(*calls)}")
        on_channel.append(f"{either} {addressed[0]}")
    if arguments and not reply.answer_is_constrained:
        on_channel.append(f'"commentary" {body} {text_and_more}')

    reasoning = [text_and_more]
    if answer is None and not reply.must_call:
        reasoning.append("TEXT?")
    if end_of_budget:
        not_reasoning = grammar.rule(*addressed, f"{channel} {grammar.rule(*on_channel)}")
        reasoning.append(f"TEXT? {end_of_budget} {grammar.as_tokens(END + NEXT_MESSAGE)} {not_reasoning}")
    grammar.define(after_channel, *on_channel, f'"analysis" {body} {grammar.rule(*reasoning)}')
    grammar.define(message, *addressed, f"{channel} {after_channel}")
    if not reply.starts_in_answer:
        return message
    return f"{grammar.as_tokens(END + NEXT_MESSAGE)} {message}" if reply.must_call else final
