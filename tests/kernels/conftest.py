"""The back ends under test. Triton runs on a GPU where there is one, and in its interpreter otherwise."""

from functools import partial

import pytest
import torch

from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.ops import torch_dtype
from tp_engine.kernels.torch_ops import TorchOps

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRITON_TYPES = ["float32", "float16"]
if DEVICE.type == "cuda":
    TRITON_TYPES.append("bfloat16")


def make_cases(name: str) -> Cases:
    back_end, dtype = name.split("-")
    if back_end == "numba":
        from tp_engine.kernels.runtime.cpu.backend import NumbaOps

        return Cases(partial(NumbaOps, threads=2), "float32", model_dtype=dtype)
    if back_end == "torch":
        return Cases(lambda _: TorchOps(DEVICE, torch_dtype(dtype)), dtype)
    from tp_engine.kernels.runtime.gpu.backend import TritonOps

    return Cases(partial(TritonOps, DEVICE), dtype)


@pytest.fixture(params=["numba-float32", "torch-float32", *(f"triton-{dtype}" for dtype in TRITON_TYPES)])
def cases(request) -> Cases:
    return make_cases(request.param)


@pytest.fixture(params=["numba-float32", "triton-float32", "torch-float32"])
def logit_cases(request) -> Cases:
    """Each back end once, for the operations that read only float32 logits."""
    return make_cases(request.param)


@pytest.fixture(params=["numba-bfloat16", "triton-float16", "torch-bfloat16"])
def each_back_end(request) -> Cases:
    """Each back end once, in its usual type, for tests that have many variants."""
    return make_cases(request.param)


@pytest.fixture
def numba_cases() -> Cases:
    return make_cases("numba-float32")


@pytest.fixture
def triton_cases() -> Cases:
    return make_cases("triton-float16")
