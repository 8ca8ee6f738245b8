"""The one-shot all-reduce's kernel, between processes that run Triton's interpreter on shared memory."""

import mmap
import multiprocessing
import time

import pytest
import torch

from tp_engine.kernels.all_reduce.gpu import REGION_BYTES, OneShot
from tp_engine.kernels.gemm.interface import InputNorm

RANKS = 3
EPS = 1e-5
# The shapes change from launch to launch, so each lays its rows over those of the launch before the last.
STEPS = [(2, 40), (1, 100), (3, 24), (1, 2), (2, 40), (2, 40)]


def parts_of(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn((RANKS + 2, *STEPS[step]), generator=generator).half()


def run_rank(regions, rank):
    """The last rank never fuses the norm, like one that drains a failed step. Each lags in turn."""
    torch.set_num_threads(1)
    one_shot = OneShot(regions, rank, torch.device("cpu"))
    for step in range(len(STEPS)):
        *parts, residual, weights = parts_of(step)
        total = sum(part.float() for part in parts).half()
        x = parts[rank].clone()
        time.sleep(0.05 * (step % RANKS == rank))
        if rank == RANKS - 1:
            one_shot.all_reduce(x)
        else:
            added = residual + total
            out = torch.full_like(x, torch.nan)
            one_shot.all_reduce_and_norm(InputNorm(x, weights[0].float(), EPS, residual), out)
            expected = torch.rms_norm(added.double(), [x.shape[1]], weights[0].double(), EPS)
            assert torch.equal(residual, added)
            torch.testing.assert_close(out.double(), expected, rtol=2**-10, atol=1e-7)
        assert torch.equal(x, total)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fused_and_plain_launches_meet_and_give_every_rank_the_same_sums():
    memory = torch.frombuffer(mmap.mmap(-1, RANKS * REGION_BYTES), dtype=torch.uint8).view(RANKS, -1)
    regions = [region.data_ptr() for region in memory]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(regions, rank), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 120
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * RANKS


def test_the_kernel_takes_a_few_rows_of_floats():
    def takes(*shape, dtype=torch.bfloat16):
        return OneShot.takes(torch.empty(shape, dtype=dtype, device="meta"))

    assert takes(1, 2) and takes(16, 8192) and takes(64, 2048, dtype=torch.float16)
    assert not any([takes(17, 8192), takes(65, 2), takes(1, 32768), takes(8), takes(1, 8, dtype=torch.int32)])
