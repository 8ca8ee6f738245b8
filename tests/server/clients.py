"""Drives a scripted server through each official client, streamed or not."""

import json

from tests.server.scripted import KEY
from tests.server.scripts import ASK, FUNCTION, SCHEMA, TOOLS

MODEL = "scripted"


def post(server, path, body, key=KEY):
    return server.http.post(path, json=body, headers={"Authorization": f"Bearer {key}"})


def chat(server, is_streamed, **given):
    given = {"model": MODEL, "messages": ASK} | given
    if not is_streamed:
        return server.openai.chat.completions.create(**given)
    with server.openai.chat.completions.stream(**given, stream_options={"include_usage": True}) as stream:
        return stream.until_done().current_completion_snapshot


def respond(server, is_streamed, **given):
    if not is_streamed:
        return server.openai.responses.create(model=MODEL, **given)
    with server.openai.responses.stream(model=MODEL, **given) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


def message(server, is_streamed, **given):
    given = {"model": MODEL, "messages": ASK, "max_tokens": 1000} | given
    if not is_streamed:
        return server.anthropic.messages.create(**given)
    with server.anthropic.messages.stream(**given) as stream:
        return stream.get_final_message()


def talk_by_chat(server, is_streamed):
    """Each `talk` returns the first reasoning, the call, and the final answer."""
    (first,) = chat(server, is_streamed, tools=TOOLS).choices
    assert first.finish_reason == "tool_calls" and not first.message.content
    (call,) = first.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "minus four"}
    (last,) = chat(server, is_streamed, tools=TOOLS, messages=[*ASK, first.message, result]).choices
    assert last.finish_reason == "stop"
    reasoning = getattr(first.message, "reasoning", "")
    assert reasoning == getattr(first.message, "reasoning_content", "")
    return reasoning, call.function.name, json.loads(call.function.arguments), last.message.content


def talk_by_responses(server, is_streamed):
    tools = [{"type": "function", **FUNCTION}]
    output = respond(server, is_streamed, input=ASK, tools=tools).output
    *reasoning_parts, call = output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "minus four"}
    last = respond(server, is_streamed, input=[*ASK, *output, result], tools=tools)
    assert (call.status, last.status) == ("completed", "completed")
    return (
        "".join(item.content[0].text for item in reasoning_parts),
        call.name,
        json.loads(call.arguments),
        last.output_text,
    )


def talk_by_messages(server, is_streamed):
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    first = message(server, is_streamed, tools=tools)
    *reasoning_parts, call = first.content
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "minus four"}],
    }
    turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = message(server, is_streamed, tools=tools, messages=turns)
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    counted = server.anthropic.messages.count_tokens(model=MODEL, messages=turns, tools=tools)
    assert counted.input_tokens == last.usage.input_tokens
    return "".join(block.thinking for block in reasoning_parts), call.name, call.input, last.content[-1].text
