"""One small case of every kernel and format, for the tests and `make gpu-check`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tp_engine.declarations.routing import Routing
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.compressed_attention.cases import CompressedAttentionCases, CompressedLayer
from tp_engine.kernels.encoder.cases import EncoderCases
from tp_engine.kernels.gated_delta_net.cases import DeltaNetCases
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.folded_norm_cases import FoldedNormCases
from tp_engine.kernels.hyper_connections.cases import HyperConnectionCases
from tp_engine.kernels.indexer.cases import IndexerCases, IndexerLayer
from tp_engine.kernels.mamba2.cases import Mamba2Cases
from tp_engine.kernels.mla.cases import MLACases, MLALayer
from tp_engine.kernels.moe.cases import Mixture, MoECases
from tp_engine.kernels.norm.cases import RowCases
from tp_engine.kernels.sampling.cases import SamplingCases
from tp_engine.kernels.sizes import MatrixShape
from tp_engine.layers.gated_delta_net.spec import DeltaNetShape
from tp_engine.layers.hyper_connections.spec import HyperConnections
from tp_engine.layers.mamba2.spec import Mamba2Shape

# Between them, these have every kind of code, scale and offset that published files bring.
PUBLISHED_SAMPLE = ("fp8-block", "mxfp4", "nvfp4", "q5_k", "q6_k", "gptq-8", "act-order")


class Cases(
    MLACases,
    IndexerCases,
    CompressedAttentionCases,
    HyperConnectionCases,
    DeltaNetCases,
    Mamba2Cases,
    EncoderCases,
    MoECases,
    FoldedNormCases,
    RowCases,
    SamplingCases,
):
    """Builds any case, for one back end and activation type."""


def standard_cases(cases: Cases) -> dict[str, Callable[[], Case]]:
    """Return a function that builds each standard case, by the case's name."""
    layer = Layer(heads=4, kv_heads=1, head_dim=64, page_size=16)
    sharing = [Span(70, 1), *[Span(70, 1, shared=64)] * 7]
    windowed = replace(layer, window=24, sinks=True, normalizes_values=True, page_gap=64)
    grouped_rule = Routing(top_k=4, scoring="sigmoid", scale=2.5, groups=4, top_groups=2)
    clamped = Mixture("mxfp4", activation="clamped_swiglu", limit=1.0, bias=True)
    state = DeltaNetShape(key_heads=1, value_heads=2, key_dim=32, value_dim=32, conv_kernel_size=4)
    mamba = Mamba2Shape(groups=1, heads=2, head_dim=32, state_size=32, conv_kernel_size=4)
    # Thousands of draws would take minutes in Triton's interpreter, where each draw is checked instead.
    is_interpreted = getattr(cases.start(), "is_interpreted", False)
    frequencies = {
        "sample, frequencies under top-k": partial(cases.frequencies, top_k=3),
        "sample, frequencies under top-p": partial(cases.frequencies, top_p=0.45),
    }
    return {
        "embed": partial(cases.embed, cases.model_dtype, 5, 48, 64),
        "norm": partial(cases.norm, 5, 192),
        "norm in shards": partial(cases.split_norm, 5, 192),
        "LoRA": partial(
            cases.experts, Mixture(cases.model_dtype, top_k=1, width=5, activation=None), 9, True
        ),
        "routed linear": partial(
            cases.routed_linear, MatrixShape(format_for(cases.model_dtype), 40, 64), 3, 9
        ),
        "add": partial(cases.add, 5, 192),
        "gate": partial(cases.gate, 5, 192, "gelu_tanh"),
        "scale by position": partial(cases.scale_by_position, 5, 192),
        "gated linear": partial(cases.linear, cases.model_dtype, 5, 64, 128, "silu"),
        **{
            f"linear, {format}, batch {tokens}": partial(cases.linear, format, tokens, 48, 128)
            for format in (cases.model_dtype, "int8", "int4", "fp8")
            for tokens in (1, 5, 80)
        },
        **{
            f"linear, {format}, batch {tokens}": partial(cases.linear, format, tokens, 48, 256)
            for format in PUBLISHED_SAMPLE
            for tokens in (1, 5)
        },
        "route, softmax": partial(cases.route, 5, 12, Routing(top_k=3)),
        "route, sigmoid in groups": partial(cases.route, 5, 24, grouped_rule, choice_bias=True),
        **{
            f"experts, {format}, batch {tokens}": partial(cases.experts, Mixture(format), tokens)
            for format in (cases.model_dtype, "int4")
            for tokens in (1, 40)
        },
        "experts, mxfp4, clamped": partial(cases.experts, clamped, 5),
        "experts, squared ReLU": partial(cases.experts, Mixture(cases.model_dtype, activation="relu2"), 5),
        "attention, prefill and decode": partial(cases.attention, layer, [Span(20, 40), Span(150, 1)], 1),
        "attention, a short turn on a long context": partial(cases.attention, layer, [Span(400, 20)]),
        "attention, shared prefix": partial(cases.attention, layer, sharing),
        "attention, decode with RoPE": partial(cases.attention, layer, [Span(300, 1)], with_rope=True),
        "attention, shared prefix with RoPE": partial(cases.attention, layer, sharing, with_rope=True),
        "attention, fp8 cache": partial(cases.attention, replace(layer, cache="fp8"), [Span(30, 2)]),
        "attention, window and sinks": partial(cases.attention, windowed, [Span(70, 1), Span(50, 20)]),
        "latent attention, prompt and decode": partial(
            cases.latent_attention, MLALayer(), [Span(0, 17), Span(20, 1)]
        ),
        "latent attention, sparse": partial(cases.latent_attention, MLALayer(top_k=9), [Span(7, 4)]),
        "index keys": partial(cases.store_index_keys, IndexerLayer(), [Span(7, 4)], 10, False),
        "select keys": partial(cases.select_keys, IndexerLayer(), [Span(7, 4), Span(90, 1)], 1),
        "delta net, prefill and decode": partial(cases.delta_net, state, [Span(5, 1), Span(20, 50)], 1),
        "Mamba-2, prefill and decode": partial(cases.mamba2, mamba, [Span(5, 1), Span(20, 50)], 1),
        "compressed attention": partial(
            cases.compressed_attention, CompressedLayer(head_dim=64, top_k=3), [Span(40, 1), Span(9, 8)], 1
        ),
        "rotate heads": partial(cases.rotate_heads, CompressedLayer(head_dim=64), 5),
        "hyper-connection": partial(cases.hyper_connection, HyperConnections(4, 20, 1e-6), 5, 192),
        "LayerNorm": partial(cases.layer_norm, 5, 192),
        "exact GELU": partial(cases.activate, 5, 192, "gelu"),
        "encoder RoPE": partial(cases.rope, 5, 2, 64),
        "encoder attention": partial(cases.encoder_attention, [3, 70], 2, 64, window=20, padding=1),
        "pooling": partial(cases.pool, [3, 40], 192),
        "log normalizer": partial(cases.log_normalizer, 2, 5000),
        "mask logits": partial(cases.mask_logits, 3, 5003),
        "sample, greedy": partial(cases.sample, 2, 5000, 0.0),
        "sample, top-k and top-p": partial(cases.sample, 2, 5000, 2.0, 20, 0.8),
        "sample, in slices": partial(cases.sample_in_slices, 4, 5000),
        "replay": partial(cases.replay, 2, 64),
        **({} if is_interpreted else frequencies),
    }
