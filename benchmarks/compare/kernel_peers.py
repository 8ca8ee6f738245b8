"""The PyTorch baselines against which the kernel benchmark times each of the engine's kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tp_engine.kernels.attention.cases import Layer
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.sizes import MLAShape
from tp_engine.quantization.formats import INT4

Call = Callable[[], object]


class Peers:
    """The baselines. Each method makes random inputs of the given shapes, and returns the call to time.

    In a GEMM, the activations are [tokens, columns] and the weights are [rows, columns].
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def norm(self, tokens: int, width: int) -> Call:
        x = self.random(tokens, width)
        residual = self.random(tokens, width)
        weight = self.random(width)
        return lambda: functional.rms_norm(x + residual, [width], weight)

    def matmul(self, tokens: int, rows: int, columns: int) -> Call:
        return partial(torch.mm, self.random(tokens, columns), self.random(rows, columns).T)

    def gated(self, tokens: int, rows: int, columns: int) -> Call:
        x = self.random(tokens, columns)
        weights = self.random(rows, columns)

        def call() -> Tensor:
            gate, up = (x @ weights.T).chunk(2, dim=1)
            return functional.silu(gate) * up

        return call

    def fp8(self, tokens: int, rows: int, columns: int) -> Call:
        """An fp8 GEMM on activations that are already fp8. The engine's time includes quantizing them."""
        x = self.random(tokens, columns).to(torch.float8_e4m3fn)
        weights = self.random(rows, columns).to(torch.float8_e4m3fn)
        one = torch.ones((), device=self.device)
        return partial(torch._scaled_mm, x, weights.T, one, one, out_dtype=torch.bfloat16)

    def int4(self, tokens: int, rows: int, columns: int) -> Call:
        x = self.random(tokens, columns).bfloat16()
        scales = self.random(columns // INT4.group, rows, 2).bfloat16()  # Each with its zero point.
        if self.device.type == "cpu":
            nibbles = torch.randint(16, (rows, columns), dtype=torch.int32)
            packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
            return partial(torch._weight_int4pack_mm_for_cpu, x, packed, INT4.group, scales)
        pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=self.device)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
        return partial(torch._weight_int4pack_mm, x, packed, INT4.group, scales)

    def attention(self, backend: SDPBackend, layer: Layer, sequences: int, new: int, context: int) -> Call:
        """SDPA of `new` queries for each sequence over contiguous K and V, with no block table to look up."""
        queries = self.random(sequences, layer.heads, new, layer.head_dim)
        keys = self.random(sequences, layer.kv_heads, context, layer.head_dim)
        values = self.random(*keys.shape)

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(
                    queries, keys, values, is_causal=new == context, enable_gqa=True
                )

        return call

    def mla(self, shape: MLAShape, sequences: int, new: int, context: int) -> Call:
        """Weight-absorbed MLA over contiguous latents. The engine's time also includes W_UK and W_UV."""
        queries = self.random(sequences, new * shape.heads, shape.cached_dim)
        latents = self.random(sequences, context, shape.cached_dim)
        return lambda: (queries @ latents.mT).softmax(dim=2) @ latents[:, :, : shape.kv_lora_rank]

    def experts(self, mixture: Mixture, tokens: int) -> Call:
        """An unquantized MoE on presorted, evenly routed tokens. The engine's time includes sorting."""
        x = self.random(mixture.experts, -(-tokens * mixture.top_k // mixture.experts), mixture.hidden)
        gate_up = self.random(mixture.experts, 2 * mixture.width, mixture.hidden)
        down = self.random(mixture.experts, mixture.hidden, mixture.width)

        def call() -> Tensor:
            gate, up = (x @ gate_up.mT).chunk(2, dim=2)
            return (functional.silu(gate) * up) @ down.mT

        return call

    def log_normalizer(self, rows: int, vocab: int) -> Call:
        return partial(torch.logsumexp, self.random(rows, vocab).float(), 1)

    def greedy(self, rows: int, vocab: int) -> Call:
        return partial(torch.argmax, self.random(rows, vocab).float(), 1)

    def sort(self, rows: int, vocab: int) -> Call:
        logits = self.random(rows, vocab).float()
        return lambda: logits.sort(dim=1).values.softmax(dim=1).cumsum(dim=1)
