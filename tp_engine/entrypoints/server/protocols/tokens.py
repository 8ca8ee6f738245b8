"""vLLM's /tokenize and /detokenize, and Anthropic's count of tokens. No prompt is too long for these."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from tp_engine.config.request_fields import KnownKeys
from tp_engine.config.values import replace_surrogates
from tp_engine.entrypoints.server.bodies import Body
from tp_engine.entrypoints.server.generation import ServedEngine
from tp_engine.entrypoints.server.protocols.chat import ChatFields
from tp_engine.entrypoints.server.protocols.messages import ConversationBody
from tp_engine.entrypoints.server.reply import Json
from tp_engine.entrypoints.server.reply_size import check_reply_size
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.chat.known_keys import CONVERSATION_KEYS


class PromptTokenizer:
    """Tokenizes a text or a conversation exactly as the generation routes would."""

    def __init__(self, engine: ServedEngine, settings: ServerSettings, budget: RequestBudget) -> None:
        if engine.tokenizer is None:
            raise InputError(f"{settings.model_name} has no tokenizer files.")
        self.tokenizer = engine.tokenizer
        self.vocab_size = max(engine.spec.arch.vocab_size, self.tokenizer.vocab_size)
        self.max_model_len = engine.plan.limits.max_seq_len
        self._settings = settings
        self._engine = engine
        self.budget = budget

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = []
        for run in self.tokenizer.encode_in_runs(replace_surrogates(text), add_special_tokens):
            self.budget.check_wanted()
            tokens += run
        return tokens

    def encode_chat(self, chat: Mapping[str, Any], add_special_tokens: bool = False) -> list[int]:
        text = self._engine.chat_text(self._settings.with_chat_defaults(chat), self.budget)
        return self.encode(text, add_special_tokens)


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
            tokens = prompts.encode(self.prompt, self.add_special_tokens is not False)
        else:
            raise InputError("Give either prompt, or messages and their options.", "prompt")
        return {
            "count": len(tokens),
            "max_model_len": prompts.max_model_len,
            "tokens": tokens,
            "token_strs": map(prompts.tokenizer.piece, tokens) if self.return_token_strs else None,
        }


class DetokenizeBody(TokensBody):
    """Token ids to write out, special ones included."""

    tokens: list[int]

    def answer(self, prompts: PromptTokenizer) -> Json:
        if any(token < 0 or token >= prompts.vocab_size for token in self.tokens):
            raise InputError(f"tokens must be ids from 0 to {prompts.vocab_size - 1}.", "tokens")
        size = sum(len(prompts.tokenizer.piece_bytes(id)) for id in self.tokens)
        check_reply_size(size, prompts.budget.reply_bytes)
        return {"prompt": prompts.tokenizer.decode(self.tokens, skip_special_tokens=False)}


class CountTokensBody(TokensBody, ConversationBody):
    """A conversation whose prompt is counted."""

    def answer(self, prompts: PromptTokenizer) -> Json:
        return {"input_tokens": len(prompts.encode_chat(self.chat()))}
