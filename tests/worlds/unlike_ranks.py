"""Runs jobs as tests.worlds.jobs does, with a planted difference in how the last rank computes its routers.

The name of a job's model folder says whether the difference is there, and whether the rank admits to it.
"""

import runpy
from contextlib import ExitStack
from unittest import mock

import torch

from tp_engine.engine import startup
from tp_engine.layers.moe.layer import MoEBlock

ALIKE, UNLIKE, SECRETLY_UNLIKE = "alike", "unlike", "secretly-unlike"
real_load = startup.load
real_init = MoEBlock.__init__


def init_with_another_router(block, spec, context):
    real_init(block, spec, context)
    router = block.router_matrix
    errors = torch.linspace(-0.1, 0.1, spec.count)

    def multiply(*arguments):
        logits = router(*arguments)
        context.ops.enqueue(lambda: logits.add_(errors))
        return logits

    multiply.rows = router.rows
    block.router_matrix = multiply


def load(control, start, *rest):
    kind = start.spec.path.name
    with ExitStack() as patches:
        if control.rank == control.size - 1 and kind != ALIKE:
            patches.enter_context(mock.patch.object(MoEBlock, "__init__", init_with_another_router))
        if control.rank == control.size - 1 and kind == UNLIKE:
            patches.enter_context(mock.patch.object(startup, "rounding_signature", lambda *_: ("another",)))
        loaded = real_load(control, start, *rest)
    assert loaded.runner.shard.shares_routing == (kind == UNLIKE)
    return loaded


if __name__ == "__main__":
    startup.load = load
    runpy.run_module("tests.worlds.jobs", run_name="__main__")
