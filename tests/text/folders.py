"""Folders that hold a config and a tokenizer, and no weights."""

import io
import json
from pydoc_data.topics import topics

import sentencepiece

from tests.tiny import CHAT_TEMPLATE, SIZES
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.frontend.text import load_tokenizer


def save_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama"} | settings))


def train_sentencepiece(sentences, vocab_size, **training):
    """With Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **training,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def save_sentencepiece(folder, **training):
    """As Llama 2 publishes it: tokenizer.model, no tokenizer.json, and the template inside the settings."""
    text = topics["execmodel"].encode("ascii", "ignore").decode()
    processor = train_sentencepiece(text.splitlines(), vocab_size=500, **training)
    (folder / "tokenizer.model").write_bytes(processor.serialized_model_proto())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return processor


def load(folder):
    return load_tokenizer(resolve_model(str(folder), config_only=True))
