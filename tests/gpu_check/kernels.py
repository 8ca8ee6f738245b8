"""Each kernel of one back end against the reference, twice over."""

import sys
from dataclasses import replace
from functools import partial

import torch

from tests.interpreter import use_interpreter
from tp_engine.benchmarks.compare.kernel_jobs import LLAMA_8B, kernel_jobs
from tp_engine.benchmarks.compare.kernel_peers import Peers
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.backends import make_ops
from tp_engine.kernels.cases.standard import Cases, standard_cases
from tp_engine.kernels.cases.verdict import check_kernel
from tp_engine.kernels.gemm.cases import format_for
from tp_engine.kernels.gemm.folded_norm_cases import BiasedShape
from tp_engine.kernels.indexer.cases import IndexerLayer
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kernels.sizes import MatrixShape, MLAShape
from tp_engine.layers.gated_delta_net.spec import DeltaNetShape
from tp_engine.layers.indexer.spec import IndexerShape
from tp_engine.layers.mamba2.spec import Mamba2Shape


def fused_cases(cases):
    """Launches in which programs hand each other their parts, on every processor at once."""
    attention = partial(cases.attention, LLAMA_8B.layer, with_rope=True)
    sharing = [Span(4000, 1), *[Span(2100, 1, shared=2048)] * 15]
    out, qk, v = (
        BiasedShape(MatrixShape(format_for(format), rows, 4096))
        for format, rows in (("int4", 4096), ("int4", 5120), ("int8", 1024))
    )
    return {
        "a folded norm, int4, 32 tokens": partial(cases.across_norm, out, [qk, v], 32),
        "a folded norm, int4, gated, 5 tokens": partial(cases.across_norm, out, [qk], 5, "silu"),
        "decode with RoPE, 1 x 8192": partial(attention, [Span(8191, 1)]),
        "decode with RoPE, 1 x 16384 among 31 x 100": partial(
            attention, [Span(16383, 1), *[Span(99, 1)] * 31]
        ),
        "decode with RoPE, 16 sharing 2048": partial(attention, sharing),
        "a narrow matrix, int4, 32 tokens": partial(cases.linear, "int4", 32, 1280, 8192),
    }


def delta_net_cases(cases):
    """At Qwen3.5-27B's sizes."""
    state = DeltaNetShape(key_heads=16, value_heads=48, key_dim=128, value_dim=128, conv_kernel_size=4)
    return {
        "delta net, 64 decoding": partial(cases.delta_net, state, [Span(20, 1)] * 64),
        "delta net, drafts and prompts": partial(
            cases.delta_net, state, [Span(40, 4), Span(0, 700), Span(500, 300), Span(3, 16)], padding=4
        ),
    }


def mamba2_cases(cases):
    """At Nemotron 3 Nano's sizes."""
    mamba = partial(
        cases.mamba2, Mamba2Shape(groups=8, heads=64, head_dim=64, state_size=128, conv_kernel_size=4)
    )
    return {
        "Mamba-2, 80 decoding": partial(mamba, [Span(20, 1)] * 80),
        "Mamba-2, drafts and prompts": partial(
            mamba, [Span(40, 4), Span(0, 700), Span(500, 300), Span(3, 16)], padding=4
        ),
    }


def latent_cases(cases):
    """One rank's part of DeepSeek V3 on 8 cards, in each form."""
    shape = MLAShape(heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, value_dim=128)
    attention = partial(cases.latent_attention, MLALayer(shape, page_size=32))
    with_fp8 = partial(cases.latent_attention, MLALayer(shape, page_size=32, cache="fp8"))
    return {
        "latent, 1 x 8192": partial(attention, [Span(8191, 1)]),
        "latent, 600 tokens verified": partial(attention, [Span(200, 4)] * 150),
        "latent, prompts among decoding": partial(attention, [Span(0, 700), Span(900, 1), Span(1500, 300)]),
        "latent, fp8 cache": partial(with_fp8, [Span(0, 300), Span(900, 1)]),
    }


def sparse_cases(cases):
    """DeepSeek V3.2's indexer, and one rank's attention over its picks."""
    shape = MLAShape(heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, value_dim=128)
    attention = partial(cases.latent_attention, MLALayer(shape, page_size=32, top_k=2048))
    indexer = IndexerLayer(IndexerShape(heads=64, head_dim=128, top_k=2048), page_size=32)
    mixed = [Span(1900, 300), Span(9000, 1), Span(0, 40)]
    return {
        "index keys, prompts among decoding": partial(cases.store_index_keys, indexer, mixed, 64, False),
        "indexer, 1 x 131072": partial(cases.select_keys, indexer, [Span(131_071, 1)]),
        "indexer, in rounds": partial(cases.select_keys, replace(indexer, context=2**20), mixed),
        "sparse latent, 1 x 8192": partial(attention, [Span(8191, 1)]),
        "sparse latent, prompts among decoding": partial(attention, mixed),
    }


def main(size, which):
    """`size` is "full" for the GPU, "tiny" for Triton's interpreter, or "cpu" for the CPU's own kernels."""
    if size == "tiny":
        use_interpreter()
    device = torch.device("cuda" if size == "full" else "cpu")
    dtype = "float16" if size == "tiny" else "bfloat16"
    cases = Cases(partial(make_ops, device, size != "cpu", threads=2), dtype)
    if which == "standard":
        builders = standard_cases(cases)
    else:  # A race needs enough programs to fill the card.
        jobs = kernel_jobs(
            Cases(cases.make_ops, dtype, margin=0), Peers(device, torch_dtype(dtype)), LLAMA_8B
        )
        builders = {job.name: job.build for job in jobs} | fused_cases(cases) | delta_net_cases(cases)
        builders |= latent_cases(cases) | sparse_cases(cases) | mamba2_cases(cases)
    runs = 1 if size == "tiny" else 2  # The interpreter is slow, and cannot race.
    for name, build in builders.items():
        print(check_kernel(name, build, runs), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
