"""The machine's two limits: the best rates that torch or our own kernels reach."""

import multiprocessing.pool
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from tp_engine.checkpoints.quantized.codecs import encode
from tp_engine.errors import EngineError
from tp_engine.kernels.backends import make_ops
from tp_engine.kernels.ops import Matrix, torch_dtype
from tp_engine.kernels.sizes import Extents, MatrixShape
from tp_engine.launch.host import cpu_quota
from tp_engine.quantization.formats import FORMATS, WeightFormat

Result = TypeVar("Result")
Call = Callable[[], object]
FIRST_FP8_CARD = (8, 9)
BFLOAT16 = FORMATS["bfloat16"]
CHOOSING_ROUNDS = 2
SETTLE_SECONDS = 0.05  # For threads to stop spinning.


class Sizes(NamedTuple):
    """Of the measurements."""

    streamed_bytes: int
    rows: int  # Of the input of a product.
    side: int  # Of its square matrix.
    seconds: float  # For each candidate.


SIZES = {
    "cpu": Sizes(streamed_bytes=2**31, rows=1024, side=2048, seconds=0.2),
    "cuda": Sizes(streamed_bytes=2**32, rows=8192, side=8192, seconds=0.5),
    "tiny": Sizes(streamed_bytes=2**20, rows=32, side=128, seconds=0.0),
}


@dataclass(frozen=True)
class Machine:
    """The rates that set the limit of every workload."""

    name: str
    bandwidth: float  # Bytes read a second.
    matmul_rate: float  # FLOP a second, in the engine's arithmetic. On a GPU that is bfloat16.
    other_rates: dict[str, float] = field(default_factory=dict)  # By type. These are torch's.

    def best_with(self, other: "Machine") -> "Machine":
        """The higher of each rate, from two readings."""
        return replace(
            self,
            bandwidth=max(self.bandwidth, other.bandwidth),
            matmul_rate=max(self.matmul_rate, other.matmul_rate),
            other_rates={type: max(rate, other.other_rates[type]) for type, rate in self.other_rates.items()},
        )

    def __str__(self) -> str:
        others = "".join(f", {rate / 1e9:,.0f} in torch's {type}" for type, rate in self.other_rates.items())
        return (
            f"{self.name}: reads {self.bandwidth / 1e9:,.1f} GB/s, and multiplies at "
            f"{self.matmul_rate / 1e9:,.0f} GFLOP/s in the engine's arithmetic{others}."
        )


def cores() -> int:
    return max(1, int(min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1, cpu_quota())))


def in_own_process(timeout: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """So that its device memory and its spinning threads are gone before the engines run."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return _call(pool, timeout, function, *arguments)


def measure(kind: str, tiny: bool, weights: str = "bfloat16") -> Machine:
    """The first call in a process finds the fastest way to each rate. Later ones time only those ways."""
    machine = _meter(kind, tiny, weights).read()
    time.sleep(SETTLE_SECONDS)
    return machine


class Gauge:
    """Measures a CPU again and again, in a process that stays, since a shared machine's rates drift."""

    def __init__(self, tiny: bool, weights: str, timeout: float) -> None:
        self._arguments = ("cpu", tiny, weights)
        self._timeout = timeout
        self._pool = multiprocessing.get_context("spawn").Pool(1)

    def read(self) -> Machine:
        return _call(self._pool, self._timeout, measure, *self._arguments)

    def close(self) -> None:
        self._pool.terminate()


def _call(
    pool: multiprocessing.pool.Pool, timeout: float, function: Callable[..., Result], *arguments: Any
) -> Result:
    try:
        return pool.apply_async(function, arguments).get(timeout)
    except multiprocessing.TimeoutError:
        raise EngineError(f"no result within {timeout:.0f} seconds") from None


@cache
def _meter(kind: str, tiny: bool, weights: str) -> "_Meter":
    torch.set_num_threads(cores())
    return _Meter(torch.device(kind), SIZES["tiny" if tiny else kind], FORMATS[weights])


def _cpu_name() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{cores()} cores of {model[1] if model else platform.machine()}"


class _Meter:
    """Times several ways to do one thing on a device, and gives the rate of the best."""

    def __init__(self, device: torch.device, sizes: Sizes, format: WeightFormat) -> None:
        self._device = device
        self._format = format  # Of the weights that the engine's kernels multiply.
        self._sizes = sizes
        self._on_gpu = device.type == "cuda"
        self._dtype = "bfloat16" if self._on_gpu else "float32"  # Of the activations.
        self._tall_rows = sizes.streamed_bytes // BFLOAT16.size(1, sizes.side)
        self._flops = 2 * sizes.rows * sizes.side**2
        tall = MatrixShape(BFLOAT16, self._tall_rows, sizes.side)
        square = MatrixShape(format, sizes.side, sizes.side)
        extents = Extents(
            tokens=sizes.rows,
            sequences=1,
            context=1,
            heads=1,
            kv_heads=1,
            head_dim=64,
            vocab=1,
            logit_rows=1,
            dtype=self._dtype,
            matrices=frozenset([tall, square]),
            may_round_inputs=True,
        )
        self._ops = make_ops(device, self._on_gpu, extents, cores())
        self._inputs = self._filled(sizes.rows, sizes.side, self._dtype)
        self._weights = self._filled(sizes.side, sizes.side, self._dtype)
        self._out = self._filled(sizes.rows, sizes.side, self._dtype)
        self._fastest_read = self._fastest(self._reads())
        self._fastest_product = self._fastest(self._products())
        self._other_products = self._products_by_type()

    def read(self) -> Machine:
        # A GPU is read only once, and needs longer to reach its clocks.
        seconds = self._sizes.seconds if self._on_gpu else 0.0

        def rate(amount: int, call: Call) -> float:
            return amount / self._least_seconds(call, seconds)

        return Machine(
            name=torch.cuda.get_device_name() if self._on_gpu else _cpu_name(),
            bandwidth=rate(self._sizes.streamed_bytes, self._fastest_read),
            matmul_rate=rate(self._flops, self._fastest_product),
            other_rates={type: rate(self._flops, call) for type, call in self._other_products.items()},
        )

    def _reads(self) -> list[Call]:
        side = self._sizes.side
        plain = self._filled(self._tall_rows, side, "bfloat16")
        packed = self._ops.pack(Matrix(BFLOAT16, self._tall_rows, side, plain))
        out = self._filled(1, self._tall_rows, self._dtype)
        floats = plain.view(torch.float32)
        ones = floats.new_ones(side // 2)
        return [floats.sum, lambda: floats @ ones, lambda: self._ops.linear(self._inputs[:1], packed, out)]

    def _products(self) -> list[Call]:
        packed = self._ops.pack(Matrix.of(self._format, encode(self._weights, self._format)))
        return [self._torch_product, lambda: self._ops.linear(self._inputs, packed, self._out)]

    def _products_by_type(self) -> dict[str, Call]:
        if not self._on_gpu:
            return {"float32": self._torch_product}
        if torch.cuda.get_device_capability() < FIRST_FP8_CARD:
            return {}
        inputs = self._inputs.to(torch_dtype("fp8"))
        weights = self._weights.to(torch_dtype("fp8")).T
        scale = torch.ones((), device=self._device)

        def multiply() -> object:
            return torch._scaled_mm(
                inputs, weights, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True
            )

        return {"fp8": multiply}

    def _torch_product(self) -> object:
        return torch.mm(self._inputs, self._weights.T, out=self._out)

    def _filled(self, height: int, width: int, dtype: str) -> torch.Tensor:
        """In huge pages on a CPU. Random, since a card multiplies constants on less power, and so faster."""
        tensor = self._ops.empty((height, width), torch_dtype(dtype))
        pattern = torch.randn(min(height, self._sizes.side), width).to(self._device)
        for block in tensor.split(len(pattern)):
            block.copy_(pattern[: len(block)])
        return tensor

    def _fastest(self, candidates: list[Call]) -> Call:
        """They take turns, so that one slow moment cannot decide it."""
        seconds = self._sizes.seconds / CHOOSING_ROUNDS
        turns = [(self._least_seconds(call, seconds), call) for call in candidates * CHOOSING_ROUNDS]
        _, fastest = min(turns, key=itemgetter(0))
        return fastest

    def _least_seconds(self, call: Call, seconds: float) -> float:
        """Of two calls, or of as many as take that long."""
        least = self._seconds(call)  # The first call may compile.
        end = time.perf_counter() + seconds
        while True:
            least = min(least, self._seconds(call))
            if time.perf_counter() > end:
                return least

    def _seconds(self, call: Call) -> float:
        repeats = 10 if self._on_gpu else 1  # Enough to hide the launch and the wait.
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if self._on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats
