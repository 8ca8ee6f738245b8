"""What the CPU back end promises beyond the interface: the same bits in any batch, and exact memory."""

import ast
from functools import partial
from pathlib import Path

import pytest
import torch

from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS, format_for
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.ops import TopK
from tp_engine.kernels.runtime.cpu import workspace
from tp_engine.kernels.runtime.cpu.backend import NumbaOps
from tp_engine.kernels.runtime.sources import KERNELS, reachable_files, source_files


def cases_on(threads, back_end=NumbaOps, model_dtype="bfloat16"):
    return Cases(partial(back_end, threads=threads), "float32", model_dtype)


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4", *GROUPED_FORMATS, "float32", "int4 in float32"])
def test_a_row_of_a_matmul_has_the_same_bits_in_every_shape_of_tile(name):
    format, _, model_dtype = name.partition(" in ")
    cases = cases_on(threads=2, model_dtype=model_dtype or "bfloat16")
    case = cases.linear(format, 60, 150, 256)
    case.run()
    x, matrix, _ = case.run.args
    for tokens in range(1, 8):
        out = cases.blank(tokens, 150)
        case.ops.linear(x[-tokens:], matrix, out)
        assert torch.equal(out, case.out[-tokens:])


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_a_token_gets_the_same_bits_from_experts_in_any_batch_on_any_threads(format):
    mixture = Mixture(format, experts=7, top_k=3, hidden=70, width=50, bias=True)
    most = workspace.EXPERT_TOKENS + 30
    whole = cases_on(threads=1).experts(mixture, most)
    assert whole.error() <= whole.tolerance
    case = cases_on(threads=3).experts(mixture, most)
    for tokens in (1, 2, 17, 200, most):
        last = slice(-tokens, None)
        choices = TopK(case.choices.ids[last], case.choices.weights[last])
        case.ops.experts(case.x[last], choices, case.experts, case.out[last], False)
        assert torch.equal(case.out[last], whole.out[last])


@pytest.mark.parametrize("format", ["bfloat16", "int8", "fp8", "int4", *GROUPED_FORMATS])
@pytest.mark.parametrize("model_dtype", ["float32", "bfloat16"])
def test_packed_weights_take_exactly_what_the_planner_is_told(model_dtype, format):
    cases = cases_on(threads=2, model_dtype=model_dtype)
    cases.start()
    columns = {"act-order": 96, "bfloat16": 300, "int8": 300}.get(format, 256)
    _, packed = cases.matrix(format, 37, columns)
    taken = sum(it.nbytes for it in (*packed.planes.values(), packed.column_scales) if it is not None)
    assert taken == workspace.packed_bytes(format_for(format), 37, columns, is_exact=model_dtype == "float32")


@pytest.mark.parametrize("format", ["bfloat16", "nvfp4"])
def test_wide_experts_stay_within_the_workspace_that_the_planner_is_told(format):
    """Every allocation is followed by a fence, and all the tokens go to one expert."""
    fences = []

    class Fenced(NumbaOps):
        def __init__(self, extents, threads):
            self.allocated = 0
            super().__init__(extents, threads)
            assert self.allocated == workspace.workspace_bytes(extents, threads)

        def empty(self, shape, dtype):
            tensor = super().empty(shape, dtype)
            self.allocated += tensor.nbytes
            fences.append(super().empty((64,), torch.uint8).fill_(7))
            return tensor

    case = cases_on(1, Fenced).experts(Mixture(format, experts=1, top_k=1, hidden=8192, width=16), 96)
    assert case.error() <= case.tolerance
    assert (torch.stack(fences) == 7).all()


def test_the_cache_key_covers_every_file_that_a_kernel_can_inline():
    """Otherwise an edit to one of them would load a stale kernel, with no error."""
    for path in source_files("cpu"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [alias.name for it in nodes if isinstance(it, ast.Import) for alias in it.names]
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        files = {
            KERNELS.parent.joinpath(*it.split(".")[1:]).with_suffix(".py")
            for it in modules
            if ".kernels." in it
        }
        assert set(filter(Path.is_file, files)) <= set(reachable_files(path))
    indirect = KERNELS / "runtime/cpu/intrinsics.py"
    assert indirect in reachable_files(KERNELS / "runtime/cpu/backend.py")
