"""Hold a conversation in the terminal. The prefix cache keeps its KV pages from one turn to the next."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

from tp_engine.config import SamplingParams
from tp_engine.entrypoints.cli.options import (
    add_engine_options,
    add_sampling_flags,
    engine_options,
    given_sampling,
    sampling_params,
)
from tp_engine.entrypoints.llm import LLM
from tp_engine.errors import EngineError, InputError
from tp_engine.frontend.chat.tool_calls.parser import parse_reply
from tp_engine.frontend.choice import Choice
from tp_engine.frontend.input_processor import Job, TooLong

HELP = "Ctrl-C stops an answer, /reset starts over, and /exit or Ctrl-D leaves."
IMAGE_HELP = "/image FILE adds an image to your next message."
MAX_IMAGE_BYTES = 256 * 2**20
ANSWER_ROOM = 256  # Tokens kept free for an answer of no set length.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.
Turn = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_sampling_flags(parser)
    add_engine_options(parser, without=["seed"])


def run(args: argparse.Namespace) -> int:
    options = engine_options(args)
    params = sampling_params(given_sampling(args))
    if params.logprobs is not None:
        raise InputError("chat does not show logprobs. Use generate --input, or the server.")
    status = 0
    with LLM(options) as llm, llm.engine.profiling():
        if not llm.engine.tokenizer or not llm.engine.tokenizer.has_chat_template:
            raise InputError(f"{options.model} has no chat template. Use generate --prompt to continue text.")
        conversation = Conversation(llm, params, args.system)
        for line in _lines(f"{HELP} {IMAGE_HELP}" if llm.engine.spec.arch.vision else HELP):
            if line == "/exit":
                break
            if line == "/reset":
                conversation.turns.clear()
                conversation.images.clear()
            elif line:
                try:
                    command, _, argument = line.partition(" ")
                    if command == "/image":
                        conversation.images.append(_read_image(argument.strip()))
                    else:
                        conversation.answer(line)
                except (InputError, EngineError) as error:
                    if llm.engine.state == "failed":
                        raise
                    _note(f"not answered: {error}")
                    status = 1
    return status


class Conversation:
    """The turns so far. The oldest are forgotten when the context cannot hold them."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self.turns: list[Turn] = []  # The user's and the assistant's, in pairs.
        self.images: list[bytes] = []  # The files that go with the next question.
        self._llm = llm
        self._params = params
        self._context = llm.engine.plan.limits.max_seq_len
        self._system = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, question: str) -> None:
        images = [{"type": "image", "image": file} for file in self.images]
        self.images.clear()
        content = [*images, question] if images else question
        turns, job = self._fit([*self.turns, {"role": "user", "content": content}])
        asked_at = time.monotonic()
        text = ""
        was_stopped = False
        try:
            with closing(self._llm.stream(job)) as deltas:
                for delta in deltas:
                    text += delta.text
                    print(_escape_controls(delta.text), end="", flush=True)
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:  # SIGTERM ends the command, not just the answer.
                raise
            was_stopped = True
        print(flush=True)
        choice = job.choices[0]
        if choice.output.error:
            raise EngineError(choice.output.error)
        # A template takes the answer alone, without the reasoning that came before it.
        answer = parse_reply(job.reply_format, text).content if job.reply_format else text
        self.turns = [*turns, {"role": "assistant", "content": answer}]

        facts = _speed(choice, asked_at)
        facts.append(f"{choice.output.cached_tokens} of {len(job.prompt_token_ids)} prompt tokens reused")
        if was_stopped:
            facts.append("stopped")
        elif choice.output.finish_reason == "length":
            is_full = len(job.prompt_token_ids) + len(choice.output.token_ids) >= self._context
            facts.append("cut off: the context is full" if is_full else "cut off at max_new_tokens")
        _note(", ".join(facts))

    def _fit(self, turns: list[Turn]) -> tuple[list[Turn], Job]:
        """Drop the oldest turns until there is room for an answer, and return the rest with their job.

        The room that is kept for the answer is at most a quarter of the context.
        """
        room = min(self._params.max_tokens or ANSWER_ROOM, self._context // 4)
        forgotten = 0
        while True:
            try:
                job = self._llm.engine.prepare({"messages": self._system + turns}, self._params)
                if len(job.prompt_token_ids) + room <= self._context or len(turns) == 1:
                    break
            except TooLong:
                if len(turns) == 1:
                    raise
            turns = turns[2:]
            forgotten += 1
        if forgotten:
            oldest = "exchange is" if forgotten == 1 else f"{forgotten} exchanges are"
            _note(
                f"the conversation outgrew the context of {self._context} tokens: "
                f"its oldest {oldest} forgotten"
            )
        return turns, job


def _read_image(name: str) -> bytes:
    """Read the file that /image names. A terminal puts quotes around a path that is dragged into it."""
    if not name:
        raise InputError(IMAGE_HELP)
    try:
        with Path(name.strip("'\"")).expanduser().open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the image: {error}.") from error
    if len(content) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB.")
    return content


def _speed(choice: Choice, asked_at: float) -> list[str]:
    tokens = len(choice.output.token_ids)
    ended_at = choice.finished_at or time.monotonic()
    facts = [f"{tokens} tokens"]
    if tokens > 1:
        facts.append(f"{(tokens - 1) / (ended_at - choice.first_token_at):.1f} tokens/s")
    if tokens > 0:
        facts.append(f"first after {choice.first_token_at - asked_at:.2f} s")
    return facts


def _escape_controls(text: str) -> str:
    return CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _lines(help: str) -> Iterator[str]:
    """The user's messages, one a line."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        import_module("readline")  # Gives input() editing and history.
        _note(help)
    while True:
        try:
            if is_typed and not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if is_typed and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not valid {error.encoding} text.") from error


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)
