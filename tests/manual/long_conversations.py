"""The CPU time from a request's body to its prompt, at two sizes. Linear code gives a ratio near 10.

python -m tests.manual.long_conversations [TEMPLATE...]
"""

import sys
import time

from tests.chat.conversations import chat_of
from tests.chat.published import make_tokenizer, published_templates
from tp_engine.frontend.chat.processor import ChatProcessor
from tp_engine.frontend.chat.request import ChatRequest

SIZES = (4_000, 40_000)
TEXT = "Some words. " * 10
ASK = {"role": "user", "content": TEXT}


def bodies(size):
    def responses(*items):
        return "responses", {"input": [ASK, *items]}

    def messages(*turns):
        return "messages", {"messages": [ASK, *turns, ASK], "max_tokens": 1}

    ids = [f"call_{number}" for number in range(size)]
    uses = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": TEXT} for id in reversed(ids)]
    calls = [{"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in ids]
    outputs = [{"type": "function_call_output", "call_id": id, "output": TEXT} for id in ids]
    return {
        "system items": responses(*[{"role": "system", "content": TEXT}] * size),
        "user items": responses(*[ASK] * size),
        "assistant items": responses(*[{"role": "assistant", "content": TEXT}] * size),
        "reasoning items": responses(*[{"type": "reasoning", "content": TEXT}] * size),
        "calls and outputs": responses(*calls, *outputs),
        "outputs with no call": responses(*outputs),
        "thinking blocks": messages(
            {"role": "assistant", "content": [{"type": "thinking", "thinking": TEXT}] * size}
        ),
        "tool results": messages(
            {"role": "assistant", "content": uses}, {"role": "user", "content": results}
        ),
    }


def seconds(processor, api, body):
    start = time.process_time()
    processor.prepare(ChatRequest.from_mapping(chat_of(api, body)))
    return time.process_time() - start


def main(names):
    small, large = map(bodies, SIZES)
    for name in names or ["qwen3_6", "gemma3"]:
        processor = ChatProcessor(make_tokenizer(published_templates()[name]))
        for kind in small:
            seconds(processor, *bodies(2)[kind])  # The template is compiled and probed.
            short, long = (seconds(processor, *sized[kind]) for sized in (small, large))
            print(f"{name}, {kind}: {short:.2f} s and {long:.2f} s, a ratio of {long / short:.0f}")


if __name__ == "__main__":
    main(sys.argv[1:])
