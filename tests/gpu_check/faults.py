"""Faults to plant in an engine, to show that the checks notice them. None raises an error or makes a NaN.

Each is planted in rank 0, which under mpirun is the process that runs the check.
"""

from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from unittest import mock

import torch

# These are named and not imported, since an import would start MPI, or load Numba or Triton.
CPU_OPS = "tp_engine.kernels.runtime.cpu.backend.NumbaOps"
QUANTIZE = "tp_engine.kernels.gemm.gpu.dispatch.quantize"
COLLECTIVE_CALL = "tp_engine.distributed.collectives.Collectives._call"


def _after(name, spoil):
    """Call `spoil` with the same positional arguments after each call of a method."""
    original = resolve_name(name)

    def spoiled(*arguments, **keywords):
        original(*arguments, **keywords)
        spoil(*arguments)

    return mock.patch(name, spoiled)


def matmuls_4_percent_off():
    yield _after(f"{CPU_OPS}.linear", lambda ops, x, matrix, out: ops.enqueue(lambda: out.mul_(1.04)))


def indexer_ignores_a_head():
    select = resolve_name(f"{CPU_OPS}.select_keys")

    def without_a_head(ops, queries, head_weights, *rest):
        ops.enqueue(lambda: head_weights[:, 0].zero_())
        select(ops, queries, head_weights, *rest)

    yield mock.patch(f"{CPU_OPS}.select_keys", without_a_head)


def card_with_fp8():
    """No fault. The interpreter plays an Ada card, which rounds a prompt's activations to fp8."""
    from tp_engine.kernels.runtime.gpu.target import Target

    yield mock.patch.object(Target, "of", lambda device: Target(89, num_sms=4))


def fp8_scale_5_percent_off():
    quantize = resolve_name(QUANTIZE)

    def with_wrong_scales(*arguments):
        inputs = quantize(*arguments)
        inputs.scales.mul_(1.05)
        return inputs

    yield from card_with_fp8()
    yield mock.patch(QUANTIZE, with_wrong_scales)


def padded_steps():
    """No fault. The CPU pads its steps to a GPU's ladder of shapes."""
    yield mock.patch(
        "tp_engine.worker.build.ExactGraphs", resolve_name("tp_engine.worker.graphs.LadderGraphs")
    )


def garbage_in_padded_moe_rows():
    """A batch of 20 is padded to 24 rows, and the experts' output is wrong from row 16 on."""

    def spoil(block, x, choices):
        rows = block.update[16:24]
        if len(x) == 24:
            block.context.ops.enqueue(lambda: rows.copy_(rows.flip(1)))

    yield from padded_steps()
    yield _after("tp_engine.layers.moe.layer.MoEBlock.mix", spoil)


def router_skips_an_expert():
    route = resolve_name(f"{CPU_OPS}.route")

    def without_expert_0(ops, logits, *arguments):
        ops.enqueue(lambda: logits[:, 0].fill_(-30))
        route(ops, logits, *arguments)

    yield mock.patch(f"{CPU_OPS}.route", without_expert_0)


def graph_replays_stale_positions():
    """From its second replay on, a graph rotates by the positions of its first."""

    def spoil(forward, shape):
        graph = forward.graphs.captured[shape]
        positions = forward.inputs.step(shape).rope_rows
        first_positions = []

        def replay():
            fresh = positions.clone()
            first_positions.append(fresh)
            positions.copy_(first_positions[0])
            graph()
            positions.copy_(fresh)

        forward.graphs.captured[shape] = replay

    yield _after("tp_engine.worker.passes.Forward.capture", spoil)


def wrong_all_reduce():
    """Rank 0's part of each block's sum is 10% too small. The engine's trial at the start is spared."""
    make_call = resolve_name(COLLECTIVE_CALL)

    def with_a_small_part(collectives, transport, collective):
        call = make_call(collectives, transport, collective)
        if collective.buffer != "update":
            return call
        return lambda: (collectives._tensor(collective).mul_(0.9), call())

    yield mock.patch(COLLECTIVE_CALL, with_a_small_part)


def sampler_ignores_probabilities():
    """It draws uniformly among the ids that the filters keep."""

    def redraw(logits, sampling, out):
        for row in (sampling.top_k > 0).nonzero()[:, 0]:
            kept = logits[row].topk(int(sampling.top_k[row])).indices
            out.ids[row] = kept[torch.randint(len(kept), ())]

    def spoil(ops, logits, sampling, out, *_):
        ops.enqueue(lambda: redraw(logits, sampling, out))

    yield _after(f"{CPU_OPS}.sample", spoil)


@contextmanager
def planted(name):
    """`name` is that of a function above, or empty."""
    with ExitStack() as patches:
        for patch in globals()[name]() if name else ():
            patches.enter_context(patch)
        yield
