"""The work that the kernels are timed on, with the least that each job must read and compute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from tp_engine.benchmarks.compare.kernel_peers import Call, Peers
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.sizes import MLAShape
from tp_engine.quantization.formats import FORMATS, FP8, INT4, INT8, PUBLISHED_FORMATS

BLOCK_FP8 = PUBLISHED_FORMATS["fp8-block"]
SHORT_TURN = 32  # Tokens.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model's widths, and the batches to run at them."""

    hidden: int
    mlp: int
    vocab: int
    layer: Layer
    latents: MLAShape
    mixture: Mixture
    matmul_tokens: tuple[int, ...]
    prompt: int
    context: int
    sequences: int


LLAMA_8B = Sizes(
    hidden=4096,
    mlp=14336,
    vocab=128256,
    layer=Layer(heads=32, kv_heads=8, head_dim=128, page_size=16),
    latents=MLAShape(heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, value_dim=128),
    mixture=Mixture("", experts=128, top_k=8, hidden=2048, width=768, distinct=3),  # Qwen3-30B-A3B's
    matmul_tokens=(1, 16, 64, 256, 2048),
    prompt=4096,
    context=2048,
    sequences=256,
)
TINY = Sizes(
    hidden=128,
    mlp=128,
    vocab=100,
    layer=Layer(heads=2, kv_heads=1, head_dim=16, page_size=16),
    latents=MLAShape(heads=2, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, value_dim=16),
    mixture=Mixture("", experts=2, top_k=1, hidden=128, width=128),
    matmul_tokens=(2,),
    prompt=20,
    context=64,
    sequences=2,
)


@dataclass(frozen=True)
class Job:
    """One kernel at one size."""

    name: str
    build: Callable[[], Case]
    peers: dict[str, Callable[[], Call]]  # Each makes its inputs and returns the call to time.
    bytes: int  # The least that must be read or written.
    flops: int = 0
    has_fp8_operands: bool = False  # On a card that multiplies fp8, and then at that rate.


def kernel_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    """Those that take most of a step come first, in case time runs out."""
    for jobs in (
        _attention_jobs,
        _mla_jobs,
        _matmul_jobs,
        _moe_jobs,
        _logit_jobs,
        _norm_jobs,
        _sampling_jobs,
    ):
        yield from jobs(cases, peers, sizes)


def _attention_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    layer = sizes.layer
    context = sizes.context
    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION}
    if peers.device.type == "cuda":
        backends["SDPA cuDNN"] = SDPBackend.CUDNN_ATTENTION

    unshared = [Span(context - 1, 1)] * max(2, sizes.sequences // 4)
    odd_batch = [Span(context - 1, 1)] * (sizes.sequences // 16 + 1)  # It does not divide an H100's SMs.
    sharing = [Span(context + 15, 1)] + [Span(context + 15, 1, shared=context)] * (sizes.sequences - 1)
    batches = {
        f"prefill, {sizes.prompt} tokens": [Span(0, sizes.prompt)],
        f"decode, 1 x {4 * context}": [Span(4 * context - 1, 1)],
        f"decode, {len(unshared)} x {context}": unshared,
        f"decode, {len(odd_batch)} x {context}": odd_batch,
        f"{SHORT_TURN} new tokens on {16 * context}": [Span(16 * context, SHORT_TURN)],
        f"decode, {len(sharing)} sharing {context}": sharing,
    }
    for name, spans in batches.items():
        cached = spans[0].cached
        new = spans[0].new
        positions = sum(span.cached + span.new - span.shared for span in spans)
        query_key_pairs = len(spans) * (new * cached + new * (new + 1) // 2)
        sdpa = partial(peers.attention, layer=layer, sequences=len(spans), new=new, context=cached + new)
        yield Job(
            name,
            build=partial(cases.attention, layer, spans),
            peers={peer: partial(sdpa, backend) for peer, backend in backends.items()},
            bytes=2 * positions * layer.kv_heads * layer.head_dim * peers.dtype.itemsize,
            flops=4 * query_key_pairs * layer.heads * layer.head_dim,
        )


def _mla_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    """One rank's part of DeepSeek V3 on 8 cards, which decodes, and then verifies three drafts."""
    shape = sizes.latents
    layer = MLALayer(shape, page_size=sizes.layer.page_size)
    sequences = max(2, sizes.sequences // 4)
    positions = sequences * sizes.context
    for new in (1, 4):
        yield Job(
            f"MLA, {sequences} x {new} on {sizes.context}",
            build=partial(cases.latent_attention, layer, [Span(sizes.context - new, new)] * sequences),
            peers={"bmm, softmax": partial(peers.mla, shape, sequences, new, sizes.context)},
            bytes=positions * shape.cached_dim * peers.dtype.itemsize,
            flops=2 * positions * new * shape.heads * (shape.cached_dim + shape.kv_lora_rank),
        )


def _moe_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    """Steps so large that they choose every expert."""
    mixture = sizes.mixture
    for format in (FORMATS[cases.dtype], BLOCK_FP8):
        for tokens in (sizes.sequences, sizes.prompt):
            yield Job(
                f"experts, {format.name}, {tokens} tokens",
                build=partial(cases.experts, replace(mixture, format=format), tokens),
                peers={"bmm": partial(peers.experts, mixture, tokens)},
                bytes=3 * mixture.experts * format.size(mixture.width, mixture.hidden),
                flops=6 * tokens * mixture.top_k * mixture.width * mixture.hidden,
                has_fp8_operands=format.codes == "fp8",
            )


def _matmul_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    own_peers = {
        FORMATS[cases.dtype]: {},
        INT8: {},
        FP8: {"_scaled_mm": peers.fp8},
        BLOCK_FP8: {"_scaled_mm": peers.fp8},
        INT4: {"_weight_int4pack_mm": peers.int4},
    }
    for format, quantized_peers in own_peers.items():
        matrices = [
            ("down", sizes.hidden, sizes.mlp, None, {"mm": peers.matmul, **quantized_peers}),
            ("gate and up", 2 * sizes.mlp, sizes.hidden, "silu", {"mm, silu": peers.gated}),
        ]
        for tokens in sizes.matmul_tokens:
            for name, rows, columns, activation, makers in matrices:
                yield Job(
                    f"{name}, {format.name}, {tokens} tokens",
                    build=partial(cases.linear, format, tokens, rows, columns, activation),
                    peers={peer: partial(make, tokens, rows, columns) for peer, make in makers.items()},
                    bytes=format.size(rows, columns),
                    flops=2 * tokens * rows * columns,
                    has_fp8_operands=format.codes == "fp8",
                )


def _logit_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    for rows in (1, sizes.sequences):
        yield Job(
            f"logits, {rows} rows",
            build=partial(cases.linear, cases.dtype, rows, sizes.vocab, sizes.hidden, logits=True),
            peers={"mm": partial(peers.matmul, rows, sizes.vocab, sizes.hidden)},
            bytes=FORMATS[cases.dtype].size(sizes.vocab, sizes.hidden),
            flops=2 * rows * sizes.vocab * sizes.hidden,
        )


def _norm_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    for tokens in (1, sizes.prompt):
        yield Job(
            f"residual and norm, {tokens} tokens",
            build=partial(cases.norm, tokens, sizes.hidden),
            peers={"rms_norm": partial(peers.norm, tokens, sizes.hidden)},
            bytes=4 * tokens * sizes.hidden * peers.dtype.itemsize,  # Two tensors in, and two out.
        )


def _sampling_jobs(cases: Cases, peers: Peers, sizes: Sizes) -> Iterator[Job]:
    for rows in (1, sizes.sequences):
        sample = partial(cases.sample, rows, sizes.vocab)
        kernels = [
            (
                "log normalizer",
                partial(cases.log_normalizer, rows, sizes.vocab),
                "logsumexp",
                peers.log_normalizer,
            ),
            ("greedy", partial(sample, temperature=0.0), "argmax", peers.greedy),
            ("top-p", partial(sample, temperature=1.0, top_p=0.9), "sort", peers.sort),
            ("top-k and top-p", partial(sample, temperature=1.0, top_k=50, top_p=0.9), "sort", peers.sort),
        ]
        for name, build, peer, make in kernels:
            yield Job(
                f"{name}, {rows} rows",
                build=build,
                peers={peer: partial(make, rows, sizes.vocab)},
                bytes=rows * sizes.vocab * torch.float32.itemsize,
            )
