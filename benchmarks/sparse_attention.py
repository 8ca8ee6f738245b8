"""Sparse attention at its real sizes, on the CPU: python -m tp_engine.benchmarks.sparse_attention

It times one layer of DeepSeek V3.2, as one rank of eight, for one decoded token at two lengths of context.
The main attention should cost the same at both. Only the indexer should grow.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from tp_engine.benchmarks.compare import machine
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.backends import make_ops
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.indexer.cases import IndexerLayer
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.sizes import MLAShape
from tp_engine.layers.indexer.spec import IndexerShape

MLA_SHAPE = MLAShape(heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, value_dim=128)
INDEXER = IndexerShape(heads=64, head_dim=128, top_k=2048)
PAGE_SIZE = 32
CONTEXTS = (8192, 65536)
RUNS = 21
EVICTED_BYTES = 256 << 20  # Read between runs, to empty the caches as a model's other layers would.


def cold_seconds(call: Callable[[], None], other_layers: torch.Tensor) -> float:
    other_layers.sum()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main() -> None:
    cases = Cases(
        lambda extents: make_ops(torch.device("cpu"), False, extents, machine.cores()), "float32", "bfloat16"
    )
    mla = partial(MLALayer, MLA_SHAPE, PAGE_SIZE, cache="float16")
    torch.set_num_threads(1)  # Torch's idle threads would spin on the kernels' cores.
    replays = {}
    for context in CONTEXTS:
        spans = [Span(context - 1, 1)]
        for name, case in {
            "sparse MLA": cases.latent_attention(mla(top_k=INDEXER.top_k), spans),
            "indexer": cases.select_keys(IndexerLayer(INDEXER, PAGE_SIZE), spans),
            "dense MLA": cases.latent_attention(mla(), spans),
        }.items():
            # The case owns the tensors that the recording points to.
            replays[name, context] = case.ops.capture(case.run), case

    other_layers = torch.ones(EVICTED_BYTES // 4)
    times: dict[tuple[str, int], list[float]] = {key: [] for key in replays}
    for _ in range(RUNS):
        for key, (replay, _case) in replays.items():
            times[key].append(cold_seconds(replay, other_layers))
    for name in dict.fromkeys(name for name, _ in times):
        short, long = (median(times[name, context]) for context in CONTEXTS)
        print(
            f"{name}: {short * 1e3:.2f} ms at {CONTEXTS[0]:,} tokens, "
            f"{long * 1e3:.2f} ms at {CONTEXTS[1]:,} ({long / short:.2f}x)"
        )


if __name__ == "__main__":
    main()
