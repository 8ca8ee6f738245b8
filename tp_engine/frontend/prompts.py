"""Converts a prompt in any of its forms (text, token ids, embeddings or messages) to the model's input."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from tp_engine.config import EngineOptions
from tp_engine.config.request_fields import Unsupported, refuse_unsupported
from tp_engine.config.values import plain_prompt, plain_str, plain_token_ids
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.chat.processor import ChatProcessor, ChatPrompt
from tp_engine.frontend.chat.request import ChatRequest
from tp_engine.frontend.images.parts import TOKEN_BREAK, ImageSource, sources_in, take_images
from tp_engine.frontend.images.reader import ImagePrompt, ImageReader, TooManyImageTokens
from tp_engine.frontend.prompt_embeddings import PromptEmbeddings
from tp_engine.frontend.rendering import render_within
from tp_engine.frontend.text import Tokenizer
from tp_engine.frontend.workers import WorkerFailure, WorkerPool
from tp_engine.inputs import PromptType
from tp_engine.layers.specs import MoESpec
from tp_engine.messages import Span

Prompt = PromptType
FORMS = {"prompt", "prompt_token_ids", "prompt_embeds", "messages"}
MIXED_FORM = {"prompt_embeds", "prompt_token_ids", "prompt_is_token_ids"}
MAX_CHARACTERS_PER_TOKEN = 64  # A longer text cannot fit, and is refused before it is tokenized.
TOO_DEEP = "messages nest their values too deeply."
# What vLLM takes in a prompt beside its text or tokens.
UNSUPPORTED_KEYS = dict.fromkeys(
    ("media_io_kwargs", "token_type_ids"),
    Unsupported("A prompt holds only text, token ids, images or embeddings."),
)
# The ids in `multi_modal_uuids` are not read, because an image is always known by its content.
IMAGE_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")


class TooLong(InputError):
    """The prompt and the tokens asked for exceed what the engine can hold."""


def too_long_message(size: str, max_seq_len: int) -> str:
    """Return the error message for a prompt that does not fit the context.

    Clients shorten a conversation when they recognize this error, and they recognize it by its words. So it
    has both Anthropic's "prompt is too long: N tokens > M maximum" and OpenAI's "maximum context length is".
    """
    return (
        f"The prompt is too long: {size}. This model's maximum context length is {max_seq_len} tokens. "
        "Shorten the prompt, or raise max_seq_len and the KV pool."
    )


def split_cache_salt(prompt: Prompt) -> tuple[Prompt, str]:
    """Return the prompt without its `cache_salt` key, and that salt or "".

    Keys whose value is None are dropped, and vLLM's keys that this engine does not support are refused.
    """
    if not isinstance(prompt, Mapping):
        return prompt, ""
    given = {name: value for name, value in prompt.items() if value is not None}
    refuse_unsupported(given, UNSUPPORTED_KEYS)
    return given, plain_str("cache_salt", given.pop("cache_salt", ""))


class Reading(NamedTuple):
    """The settings for reading one prompt."""

    max_seq_len: int  # Text that is far too long for it is refused unread, unless it is to be truncated.
    keep: int | None  # Truncate the prompt to this many of its last tokens.
    is_constrained: bool  # Whether a schema or a grammar constrains the answer.
    # By default text gets the tokenizer's special tokens, and a chat does not: its template writes its own.
    add_special_tokens: bool | None
    budget: RequestBudget
    cache_salt: str = ""


class ReadPrompt(NamedTuple):
    """A tokenized prompt, in which embeddings may take the place of any tokens."""

    tokens: list[int]  # 0 wherever an embedding is used.
    text: str | None = None
    embeddings: PromptEmbeddings | None = None
    chat: ChatPrompt | None = None
    image_spans: tuple[Span, ...] = ()

    def last(self, count: int | None) -> "ReadPrompt":
        """Return the prompt truncated to its last `count` tokens. None keeps them all."""
        if count is None or len(self.tokens) <= count:
            return self
        if self.image_spans:
            raise TooLong(
                f"The prompt is too long: {len(self.tokens)} tokens > {count} maximum, and "
                "truncate_prompt_tokens does not cut a prompt that has images.",
                "truncate_prompt_tokens",
            )
        embeddings = None if self.embeddings is None else self.embeddings.last(count)
        return self._replace(tokens=self.tokens[-count:], text=None, embeddings=embeddings)


class PromptReader:
    """Tokenizes and validates prompts for one model."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer | None,
        workers: WorkerPool,
        options: EngineOptions | None = None,
    ) -> None:
        self.spec = spec
        self._tokenizer = tokenizer
        self._workers = workers
        self._options = options or EngineOptions(model=spec.name)

    def tokenizer(self, needed_for: str) -> Tokenizer:
        """Return the tokenizer, or raise an InputError that says which field needs one."""
        if self._tokenizer is None:
            raise InputError(
                f"{self.spec.name} has no tokenizer files, which {needed_for} needs. Give token ids.",
                needed_for,
            )
        return self._tokenizer

    def read(self, prompt: Prompt, reading: Reading) -> ReadPrompt:
        """Validate a prompt in any form, tokenize it and truncate it."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if "messages" not in prompt and not prompt.keys().isdisjoint(IMAGE_KEYS):
            return self._read_with_image_data(prompt, reading)
        forms = prompt.keys() & FORMS if "messages" in prompt else prompt.keys()
        if forms == {"prompt", "prompt_token_ids"}:  # As in vLLM, the text only comes back on the result.
            read = self.read({"prompt_token_ids": prompt["prompt_token_ids"]}, reading._replace(keep=None))
            return read._replace(text=plain_prompt("prompt", prompt["prompt"])).last(reading.keep)
        if forms == MIXED_FORM:
            return self._read_mixed(prompt).last(reading.keep)
        if len(forms) != 1 or not forms <= FORMS:
            raise InputError(
                "Give exactly one of prompt, prompt_token_ids, prompt_embeds and messages. To mix tokens "
                "with embeddings, give prompt_token_ids, prompt_embeds and prompt_is_token_ids.",
                "prompt",
            )
        (form,) = forms
        if form == "prompt":
            read = self._read_text(prompt[form], reading)
        elif form == "messages":
            read = self._read_chat(prompt, reading)
        elif form == "prompt_embeds":
            embeddings = self._read_embeddings(prompt[form])
            read = ReadPrompt([0] * len(embeddings.rows), embeddings=embeddings)
        else:
            read = ReadPrompt(self.token_ids("input_ids", prompt[form]))
        if not read.tokens or read.text == "":
            raise InputError("The prompt is empty.", "prompt")
        return read.last(reading.keep)

    def token_ids(self, field: str, values: object) -> list[int]:
        """Return a copy of the ids, or raise InputError if one is outside the vocabulary."""
        ids = plain_token_ids(field, values)
        vocab = self.spec.arch.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < vocab:
            bad = next(id for id in ids if not 0 <= id < vocab)
            shown = bad if abs(bad) < 2**64 else "of more than 64 bits"
            raise InputError(
                f"{field} has the token id {shown}, but this model's ids run from 0 to {vocab - 1}.", field
            )
        return ids

    def _read_text(self, value: object, reading: Reading) -> ReadPrompt:
        text = plain_prompt("prompt", value)
        return ReadPrompt(
            self._tokenize("prompt", text, reading.add_special_tokens is not False, reading), text
        )

    def _tokenize(self, field: str, text: str, add_special_tokens: bool, reading: Reading) -> list[int]:
        """Tokenize a text in bounded memory.

        If the text is to be truncated, one token too many is kept, so that `ReadPrompt.last` sees that it was
        cut.
        """
        _check_characters(field, len(text), reading)
        tokens: list[int] = []
        for run in self.tokenizer(field).encode_in_runs(text, add_special_tokens):
            reading.budget.check_wanted()
            tokens += run
            if reading.keep is not None:
                del tokens[: -(reading.keep + 1)]
        return self.token_ids(field, tokens)

    def chat_text(self, chat: Mapping[str, Any], budget: RequestBudget) -> str:
        """Return a conversation's prompt, with the tokens of its images written out."""
        messages, sources = take_images(chat.get("messages"))
        text = self._prepare_chat({**chat, "messages": messages}, bool(sources), budget).text
        if not sources:
            return text
        reading = Reading(self.spec.arch.max_positions, None, False, None, budget)
        return self._expand("messages", text, sources, chat, reading).text.replace(TOKEN_BREAK, "")

    def _prepare_chat(
        self, chat: Mapping[str, Any], has_images: bool, budget: RequestBudget, is_constrained: bool = False
    ) -> ChatPrompt:
        """Check and render a conversation, which has the fields of `ChatRequest` and anchors for images."""
        marks = self._images.marks if has_images else None
        renderer = partial(render_within, self._workers, budget)
        try:
            return self._chat_processor.prepare(
                ChatRequest.from_mapping(chat), is_constrained, renderer, marks
            )
        except RecursionError as error:
            raise InputError(TOO_DEEP, "messages") from error
        except WorkerFailure as failure:
            message = f"messages cannot be used: the model's chat template {failure}."
            raise InputError(message, "messages") from failure

    def as_continued(self, read: ReadPrompt) -> ChatPrompt:
        """Treat a raw prompt as a chat prompt, so that a thinking_token_budget can apply to it.

        The prompt may have opened the reasoning already.
        """
        text = self.tokenizer("thinking_token_budget").decode(read.tokens, skip_special_tokens=False)
        return self._chat_processor.continuing(text)

    def _read_chat(self, prompt: Mapping[str, Any], reading: Reading) -> ReadPrompt:
        messages, sources = take_images(prompt["messages"])
        try:
            _check_characters("messages", len(str(messages)), reading)
        except RecursionError as error:
            raise InputError(TOO_DEEP, "messages") from error
        prompt = {**prompt, "messages": messages}
        chat = self._prepare_chat(prompt, bool(sources), reading.budget, reading.is_constrained)
        if sources:
            expanded = self._expand("messages", chat.text, sources, prompt, reading)
            read = self._tokenize_images("messages", expanded, reading.add_special_tokens is True, reading)
            return read._replace(chat=chat)
        tokens = self._tokenize("messages", chat.text, reading.add_special_tokens is True, reading)
        return ReadPrompt(tokens, chat=chat)

    @cached_property
    def _chat_processor(self) -> ChatProcessor:
        return ChatProcessor(self.tokenizer("messages"))

    @cached_property
    def _images(self) -> ImageReader:
        return ImageReader(self.spec, self.tokenizer, self._options, self._workers)

    def _read_with_image_data(self, prompt: Mapping[str, Any], reading: Reading) -> ReadPrompt:
        """Read vLLM's form of a raw prompt, which has one mark for each image of its `multi_modal_data`."""
        sources = sources_in(prompt.get("multi_modal_data", {}))
        plain = {name: value for name, value in prompt.items() if name not in IMAGE_KEYS}
        if not sources:
            return self.read(plain, reading)
        marks = self._images.marks
        read = self.read(plain, reading._replace(keep=None))
        if read.embeddings is not None:
            raise InputError("A prompt cannot have both prompt_embeds and images.", "multi_modal_data")
        # The images' text is tokenized with its neighbours, as in transformers, since tokens may span both.
        is_text = "prompt_token_ids" not in plain
        text = (
            read.text if is_text else self.tokenizer("prompt").decode(read.tokens, skip_special_tokens=False)
        )
        anchored = marks.anchored(text or "", list(range(len(sources))), "prompt")
        expanded = self._expand("multi_modal_data", anchored, sources, prompt, reading)
        add_special_tokens = is_text and reading.add_special_tokens is not False
        with_images = self._tokenize_images("prompt", expanded, add_special_tokens, reading)
        return with_images._replace(text=read.text).last(reading.keep)

    def _expand(
        self, field: str, text: str, sources: list[ImageSource], prompt: Mapping[str, Any], reading: Reading
    ) -> ImagePrompt:
        try:
            return self._images.expand(
                text,
                sources,
                prompt.get("mm_processor_kwargs"),
                field=field,
                max_tokens=reading.max_seq_len,
                cache_salt=reading.cache_salt,
                budget=reading.budget,
            )
        except TooManyImageTokens as tokens:
            size = f"{tokens} tokens > {reading.max_seq_len} maximum, in its images alone"
            raise TooLong(too_long_message(size, reading.max_seq_len), field) from None

    def _tokenize_images(
        self, field: str, prompt: ImagePrompt, add_special_tokens: bool, reading: Reading
    ) -> ReadPrompt:
        _check_characters(field, len(prompt.text), reading._replace(keep=None))
        tokens: list[int] = []
        for piece in prompt.text.split(TOKEN_BREAK):
            tokens += self._tokenize(
                field, piece, add_special_tokens and not tokens, reading._replace(keep=None)
            )
        return ReadPrompt(tokens, image_spans=self._images.place(prompt.spans, tokens, field))

    def _read_mixed(self, prompt: Mapping[str, Any]) -> ReadPrompt:
        """Read a prompt in which `prompt_is_token_ids` chooses each position's id or its embedding."""
        ids = self.token_ids("prompt_token_ids", prompt["prompt_token_ids"])
        embeddings = self._read_embeddings(prompt["prompt_embeds"])
        if len(ids) != len(embeddings.rows):
            raise InputError(
                f"prompt_token_ids has {len(ids)} ids, but prompt_embeds has {len(embeddings.rows)} rows.",
                "prompt_token_ids",
            )
        embeddings = embeddings.unless(prompt["prompt_is_token_ids"])
        tokens = [0 if is_used else id for id, is_used in zip(ids, embeddings.is_used.tolist(), strict=True)]
        return ReadPrompt(tokens, embeddings=embeddings)

    def _read_embeddings(self, value: Any) -> PromptEmbeddings:
        if self.spec.arch.input_blocks:
            raise InputError(
                f"{self.spec.name} has per-layer embeddings, which need token ids, so it cannot take "
                "prompt_embeds.",
                "prompt_embeds",
            )
        if any(isinstance(block, MoESpec) and block.hashed_tokens for block in self.spec.arch.blocks()):
            raise InputError(
                f"{self.spec.name} chooses experts by token id, so it cannot take prompt_embeds.",
                "prompt_embeds",
            )
        return PromptEmbeddings.read(value, self.spec.arch.hidden_size)


def _check_characters(field: str, characters: int, reading: Reading) -> None:
    if reading.keep is None and characters > MAX_CHARACTERS_PER_TOKEN * reading.max_seq_len:
        raise TooLong(too_long_message(f"{characters} characters", reading.max_seq_len), field)
