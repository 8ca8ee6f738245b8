"""Text to tokens and back: the tokenizer, the chat template, and streaming with stop strings."""

from tp_engine.frontend.text.stream import Detokenizer
from tp_engine.frontend.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Detokenizer", "Tokenizer", "load_tokenizer"]
