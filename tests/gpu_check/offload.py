"""Tiny models whose weights stay on the host, against transformers. No plan would offload so little."""

import sys
from dataclasses import replace
from unittest import mock

from tests.gpu_check import models
from tests.gpu_check.variants import Variant
from tp_engine.declarations.offload import STAGING_SLOTS, Offload
from tp_engine.engine import startup

LAYERS = frozenset(range(2 * STAGING_SLOTS))  # So that each slot is used again within a step.
CASES = [
    (Variant("llama", {"enforce_eager": True}), Offload(embedding=True, layers=LAYERS)),
    (Variant("mixtral", {}), Offload(expert_layers=LAYERS)),  # Graphs read these across the bus.
]


def main(size):
    usual = models.SIZES[size]
    models.SIZES[size] = usual._replace(config=usual.config | {"num_hidden_layers": len(LAYERS)})
    plan_memory = startup.plan_memory
    for variant, offload in CASES:

        def plan_with_offload(*arguments, offload=offload):
            return replace(plan_memory(*arguments), offload=offload)

        # Under mpirun, the leader runs in this process.
        with mock.patch.object(startup, "plan_memory", side_effect=plan_with_offload) as planner:
            models.main(size, [Variant(variant.model, variant.options | {"overlap_steps": True})])
        assert planner.called, "nothing was offloaded"


if __name__ == "__main__":
    main(*sys.argv[1:])
