"""The encoder families, BERT, XLM-RoBERTa and ModernBERT, and the classifier heads of any family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from tp_engine.config import check_number
from tp_engine.declarations.architecture import Architecture, Branch, LayerSpec
from tp_engine.declarations.pooling import Dense, EncoderSpec, Pooler, PoolingMode
from tp_engine.errors import InputError
from tp_engine.layers.encoder.spec import EncoderAttentionSpec, EncoderMlpSpec
from tp_engine.models.common import ACTIVATIONS, Config, layer_type, require
from tp_engine.models.rope import check_partial_rotary, read_rope

CLASSIFIER = "ForSequenceClassification"
# The endings of the classes that load. A masked language model runs as an embedder, without its head.
CLASS_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER)
ENCODER_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu", "relu": "relu", "quick_gelu": "quick_gelu"}
MAX_HEAD_DIM = 256


class EncoderFamily(NamedTuple):
    """A family of encoders: the start of its classes' names, and the function that reads its config."""

    class_prefix: str
    describe: Callable[[Config, bool], Architecture]  # It is told whether the model is a classifier.


def classifier(config: Config, mode: PoolingMode, *dense: Dense) -> Pooler:
    """Build the pooler of a model that ends in one logit for each label."""
    labels = tuple(str(config.id2label.get(label, f"LABEL_{label}")) for label in range(config.num_labels))
    return Pooler("classify", mode, dense, _classifier_activation(config), labels)


def cross_encoder_activation(name: object) -> Literal["sigmoid"] | None:
    """Read the class that sentence-transformers applies to a cross-encoder's logits."""
    last_word = str(name).rpartition(".")[2]
    if last_word not in ("Identity", "Sigmoid"):
        raise InputError(
            f"The activation function {name!r:.80} is not supported. These are: Identity, Sigmoid."
        )
    return "sigmoid" if last_word == "Sigmoid" else None


def _classifier_activation(config: Config) -> Literal["sigmoid", "softmax"] | None:
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    if named := named or getattr(config, "sbert_ce_default_activation_function", None):
        return cross_encoder_activation(named)
    if config.num_labels == 1 or config.problem_type == "multi_label_classification":
        return "sigmoid"
    return None if config.problem_type == "regression" else "softmax"


def _activation(config: Config, key: str) -> str:
    name = getattr(config, key)
    if name not in ENCODER_ACTIVATIONS:
        raise InputError(f"{key} {name!r} is not supported. These are: {', '.join(ENCODER_ACTIVATIONS)}.")
    return ENCODER_ACTIVATIONS[name]


def _attention(config: Config) -> EncoderAttentionSpec:
    head_dim, left_over = divmod(config.hidden_size, config.num_attention_heads)
    if left_over or head_dim > MAX_HEAD_DIM:
        raise InputError(
            f"hidden_size must be num_attention_heads times a head size of at most {MAX_HEAD_DIM}."
        )
    return EncoderAttentionSpec(config.num_attention_heads, head_dim)


def _post_norm(config: Config, padding_id: int | None, head: Pooler | None) -> Architecture:
    """Build BERT, whose norms follow the residual adds."""
    require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    first_position = 0 if padding_id is None else padding_id + 1
    check_number("type_vocab_size", config.type_vocab_size, 1, whole=True)
    check_number("max_position_embeddings", config.max_position_embeddings, first_position + 1, whole=True)
    mlp = EncoderMlpSpec(config.intermediate_size, _activation(config, "hidden_act"))
    branches = (
        Branch("attention", _attention(config), output_norm="attn_norm"),
        Branch("mlp", mlp, output_norm="mlp_norm"),
    )
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings - first_position,
        norm_eps=config.layer_norm_eps,
        layers=(LayerSpec(branches),) * config.num_hidden_layers,
        encoder=EncoderSpec(
            norm_bias=True,
            learned_positions=config.max_position_embeddings,
            padding_id=padding_id,
            token_types=config.type_vocab_size,
        ),
        pooler=head or Pooler("embed", "mean"),
    )


def bert(config: Config, is_classifier: bool) -> Architecture:
    dense = (
        Dense("pooler.dense", config.hidden_size, activation="tanh"),
        Dense("classifier", config.num_labels),
    )
    return _post_norm(config, None, classifier(config, "cls", *dense) if is_classifier else None)


def roberta(config: Config, is_classifier: bool) -> Architecture:
    dense = (
        Dense("classifier.dense", config.hidden_size, activation="tanh"),
        Dense("classifier.out_proj", config.num_labels),
    )
    head = classifier(config, "cls", *dense) if is_classifier else None
    return _post_norm(config, config.pad_token_id, head)


def modernbert(config: Config, is_classifier: bool) -> Architecture:
    check_partial_rotary(config)
    check_number("local_attention", config.local_attention, 2, whole=True)
    plain = _attention(config)
    activation = _activation(config, "hidden_activation")
    mlp = EncoderMlpSpec(config.intermediate_size, activation, config.mlp_bias, is_gated=True)

    def layer(index: int) -> LayerSpec:
        kind = layer_type(config, index)
        attention = EncoderAttentionSpec(
            plain.heads,
            plain.head_dim,
            bias=config.attention_bias,
            rope=read_rope(config, kind, plain.head_dim),
            window=config.local_attention // 2 if kind == "sliding_attention" else 0,
        )
        if attention.rope and attention.rope.long_after:
            raise InputError("RoPE scaling 'longrope' is not supported for modernbert.")
        first = Branch("attention", attention, "attn_norm" if index else None)
        return LayerSpec((first, Branch("mlp", mlp, "mlp_norm")))

    pooler = Pooler("embed", "mean")
    if is_classifier:
        head = Dense("head.dense", config.hidden_size, config.classifier_bias, norm="head.norm")
        head = replace(head, activation=_activation(config, "classifier_activation"))
        pooler = classifier(config, config.classifier_pooling, head, Dense("classifier", config.num_labels))
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.norm_eps,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        encoder=EncoderSpec(norm_bias=config.norm_bias, has_final_norm=True),
        pooler=pooler,
    )


ENCODERS = {
    "bert": EncoderFamily("Bert", bert),
    "roberta": EncoderFamily("Roberta", roberta),
    "xlm-roberta": EncoderFamily("XLMRoberta", roberta),
    "modernbert": EncoderFamily("ModernBert", modernbert),
}
