"""Renders chat templates in a worker process, unless the conversation is too simple to be costly.

A chat template is a program, and the request decides what it costs. Gemma 4's scans all the messages once for
each message. Llama 3's indents a tool's schema, so a deep one comes out hundreds of times as long.
"""

import marshal
from collections.abc import Mapping, Sequence
from typing import Any

from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.text.chat import Message, render_chat
from tp_engine.frontend.workers import WorkerPool

MAX_SIMPLE_MESSAGES = 64
# A prompt may have this many characters, and this many more for each byte of its conversation.
MAX_ADDED_CHARACTERS = 8 * 2**20
MAX_CHARACTERS_PER_BYTE = 4


def render_within(
    workers: WorkerPool,
    budget: RequestBudget,
    template: str,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any],
    **options: Any,
) -> str:
    """Call `render_chat` within a request's budget, and raise WorkerFailure if it exceeds that."""
    arguments: Any = (template, messages, tools, variables)
    if not tools and len(messages) <= MAX_SIMPLE_MESSAGES and all(map(_is_flat, [*messages, variables])):
        return render_chat(*arguments, **options)
    try:
        marshalled = marshal.dumps((arguments, options))
    except ValueError:  # It holds objects of the Python caller's own, which no other process could rebuild.
        return render_chat(*arguments, **options)
    with budget.while_waiting():
        return workers.run(_render, marshalled, budget=budget, cpu_seconds=budget.template_cpu_seconds)


def _is_flat(values: Mapping[str, Any]) -> bool:
    return not any(value and isinstance(value, list | dict) for value in values.values())


def _render(marshalled: bytes) -> str:
    arguments, options = marshal.loads(marshalled)
    text = render_chat(*arguments, **options)
    limit = MAX_ADDED_CHARACTERS + MAX_CHARACTERS_PER_BYTE * len(marshalled)
    if len(text) > limit:
        raise InputError(
            f"messages expand to {len(text):,} characters in the model's chat template. "
            f"For a request of this size, the limit is {limit:,}.",
            "messages",
        )
    return text
