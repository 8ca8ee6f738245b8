"""Make CUDA invalidate a capture, and check that the engine still starts and is right. It needs a GPU."""

import itertools

import torch

from tests.gpu_check import models
from tests.gpu_check.variants import Variant
from tp_engine.kernels.runtime.gpu.backend import TritonOps

SPOILED = 2  # The captures before this one succeed.


def main():
    capture = TritonOps.capture
    numbers = itertools.count()

    def spoil_one(ops, forward):
        def waits_for_the_device():
            forward()
            torch.cuda.current_stream().synchronize()

        return capture(ops, waits_for_the_device if next(numbers) == SPOILED else forward)

    TritonOps.capture = spoil_one  # Under mpirun, the leader runs in this process.
    models.main("full", [Variant("llama", {"overlap_steps": True})], capture_fails=True)
    assert next(numbers) > SPOILED, "no capture was spoiled"


if __name__ == "__main__":
    main()
