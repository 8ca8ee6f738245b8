"""Random conversations with any order of roles, calls and results, as each API's request holds them."""

import json
from itertools import count

from tp_engine.entrypoints.server.protocols.chat import ChatBody
from tp_engine.entrypoints.server.protocols.messages import MessagesBody
from tp_engine.entrypoints.server.protocols.responses import ResponsesBody

SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "A path."}}}
NAMES = ("read", "list_files", "search")
DESCRIPTIONS = {name: f"About-{name}." for name in NAMES}
MARKS = ("<think>", "</think>", "<|channel>", "<channel|>", "<|channel|>final<|message|>", "[/THINK]")
KINDS = ("system", "developer", "user", "user", "assistant", "calls", "calls", "result", "empty")


def random_conversation(rng, length):
    """Chat messages, and the texts in them that a prompt must have. Reasoning is the template's to drop."""
    numbers = count()
    texts = []
    messages = []
    waiting = []  # The ids of calls that have no result yet.

    def text(may_quote=True):
        quote = f" {rng.choice(MARKS)} and {rng.choice(MARKS)} " if rng.random() < 0.3 else ""
        texts.append(f"text-{len(texts)}{quote if may_quote else ''}-end")
        return texts[-1]

    def add_result():
        id = waiting.pop(rng.randrange(len(waiting))) if waiting else f"unknown_{next(numbers)}"
        messages.append({"role": "tool", "tool_call_id": id, "content": text() if rng.random() < 0.9 else ""})

    for kind in rng.choices(KINDS, k=length):
        reasoning = {"reasoning_content": "Let me see."} if rng.random() < 0.5 else {}
        if kind == "calls":
            message = {"role": "assistant", "content": text() if rng.random() < 0.5 else None, **reasoning}
            message["tool_calls"] = [
                call(f"toolu_{next(numbers):020}", rng.choice(NAMES), text(may_quote=False))
                for _ in range(rng.choice([1, 2, 3]))
            ]
            messages.append(message)
            waiting += [made["id"] for made in message["tool_calls"]]
            while waiting and rng.random() < 0.85:
                add_result()
        elif kind == "result":
            add_result()
        elif kind == "empty":
            messages.append({"role": rng.choice(["system", "user", "assistant"]), "content": ""})
        else:
            messages.append({"role": kind, "content": text(), **(reasoning if kind == "assistant" else {})})
    return messages, texts


def call(id, name, path):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps({"path": path})}}


def chat_request(messages, has_tools):
    functions = [{"name": name, "description": DESCRIPTIONS[name], "parameters": SCHEMA} for name in NAMES]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools if has_tools else []}


def responses_request(messages, has_tools):
    items = []
    for message in messages:
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **output})
            continue
        if reasoning := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
        if message["content"] is not None:
            items.append({"role": message["role"], "content": message["content"]})
        for made in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": made["id"], **made["function"]})
    tools = [{"type": "function", **tool["function"]} for tool in chat_request([], has_tools)["tools"]]
    return {"input": items, "tools": tools}


def messages_request(messages, has_tools):
    turns = []
    for message in messages:
        if message["role"] == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
            turns.append({"role": "user", "content": [{"type": "tool_result", **result}]})
            continue
        blocks = []
        if reasoning := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
        if message["content"] is not None:
            blocks.append({"type": "text", "text": message["content"]})
        for made in message.get("tool_calls", ()):
            name, arguments = made["function"].values()
            blocks.append(
                {"type": "tool_use", "id": made["id"], "name": name, "input": json.loads(arguments)}
            )
        turns.append({"role": message["role"].replace("developer", "system"), "content": blocks})
    tools = [{"name": name, "description": DESCRIPTIONS[name], "input_schema": SCHEMA} for name in NAMES]
    return {"messages": turns, "tools": tools if has_tools else [], "max_tokens": 16}


REQUESTS = {"chat": chat_request, "responses": responses_request, "messages": messages_request}
BODIES = {"chat": ChatBody, "responses": ResponsesBody, "messages": MessagesBody}


def chat_of(api, body):
    """What the server makes of a request's body."""
    (chat,) = BODIES[api].parse(json.dumps(body).encode()).generation().prompts
    return chat


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
