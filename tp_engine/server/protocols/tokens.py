"""vLLM's /tokenize and /detokenize, and Anthropic's count of tokens. No prompt is too long for these."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from tp_engine.chat.known_keys import CONVERSATION_KEYS
from tp_engine.chat.processor import ChatProcessor
from tp_engine.chat.request import ChatRequest
from tp_engine.config.request_fields import KnownKeys
from tp_engine.errors import InputError
from tp_engine.front.client import EngineClient
from tp_engine.server.bodies import Body
from tp_engine.server.protocols.chat import ChatFields
from tp_engine.server.protocols.messages import ConversationBody
from tp_engine.server.reply import Json
from tp_engine.server.settings import ServerSettings


class PromptTokenizer:
    """Gives the tokens that the generating routes would."""

    def __init__(self, engine: EngineClient, settings: ServerSettings) -> None:
        if engine.tokenizer is None:
            raise InputError(f"{settings.model_name} has no tokenizer files.")
        self.tokenizer = engine.tokenizer
        self.vocab_size = max(engine.spec.arch.vocab_size, self.tokenizer.vocab_size)
        self.max_model_len = engine.plan.limits.max_seq_len
        self._settings = settings
        self._chat = ChatProcessor(self.tokenizer)

    def encode_chat(self, chat: Mapping[str, Any], add_special_tokens: bool = False) -> list[int]:
        request = ChatRequest.from_mapping(self._settings.with_chat_defaults(chat))
        return self.tokenizer.encode(self._chat.prepare(request).text, add_special_tokens)


class TokensBody(Body):
    """The body of a request that only the tokenizer works on."""

    @abstractmethod
    def answer(self, prompts: PromptTokenizer) -> Json: ...


class TokenizeBody(TokensBody, ChatFields):
    """A text or a conversation to tokenize."""

    NESTED_KEYS: ClassVar[KnownKeys] = CONVERSATION_KEYS

    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default a prompt gets them, and a template writes its own.
    return_token_strs: bool = False
    response_format: Any = None  # It changes no prompt.

    def answer(self, prompts: PromptTokenizer) -> Json:
        if self.prompt is None:
            tokens = prompts.encode_chat(self.chat(self.ignored), self.add_special_tokens is True)
        elif self.model_fields_set.isdisjoint(ChatFields.model_fields):
            tokens = prompts.tokenizer.encode(self.prompt, self.add_special_tokens is not False)
        else:
            raise InputError("Give either prompt, or messages and their options.", "prompt")
        return {
            "count": len(tokens),
            "max_model_len": prompts.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(prompts.tokenizer.piece, tokens)) if self.return_token_strs else None,
        }


class DetokenizeBody(TokensBody):
    """Token ids to write out, special ones included."""

    tokens: list[int] = Field(fail_fast=True)

    def answer(self, prompts: PromptTokenizer) -> Json:
        if any(token < 0 or token >= prompts.vocab_size for token in self.tokens):
            raise InputError(f"tokens must be ids from 0 to {prompts.vocab_size - 1}.", "tokens")
        return {"prompt": prompts.tokenizer.decode(self.tokens, skip_special_tokens=False)}


class CountTokensBody(TokensBody, ConversationBody):
    """A conversation whose prompt is counted."""

    def answer(self, prompts: PromptTokenizer) -> Json:
        return {"input_tokens": len(prompts.encode_chat(self.chat()))}
