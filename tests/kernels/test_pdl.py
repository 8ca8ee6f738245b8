"""Programmatic dependent launch: the order that the compile gate asks for, and the way back from it."""

from functools import partial

import pytest

from tests.kernels.conftest import DEVICE
from tests.kernels.test_wgmma_hazard import hazards
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.implementations import AS_PREFERRED, PDL, Selection
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.tuning.launches import record_launches
from tp_engine.kernels.tuning.pdl_hazard import find_early_instructions

LOAD = "LDG.E.CONSTANT R2, desc[UR4][R2.64]"
STORE = "STG.E desc[UR4][R2.64], R5"


@pytest.mark.parametrize(
    ("program", "early"),
    [
        (["CCTL.E.PF2 [R2]", "LDC R1, c[0x0][0x28]", "ACQBULK", "PREEXIT", LOAD, STORE], []),
        ([LOAD, "ACQBULK"], [LOAD]),
        ([STORE, "ACQBULK"], [STORE]),
        (["@P0 EXIT", "ACQBULK"], ["EXIT "]),
        (["@P0 BRA 0x20", "ACQBULK", LOAD], [LOAD, "EXIT "]),
        (["@P0 ACQBULK", LOAD, "ACQBULK"], [LOAD]),
    ],
)
def test_every_path_must_wait_before_it_touches_memory_or_exits(program, early):
    assert hazards(*program, find=find_early_instructions) == early


@pytest.mark.parametrize(
    ("capability", "selection", "uses_pdl"),
    [(89, AS_PREFERRED, False), (90, AS_PREFERRED, True), (90, Selection({PDL.name: "wrong"}), False)],
)
def test_only_a_card_that_has_it_and_passed_the_check_launches_with_pdl(capability, selection, uses_pdl):
    target = Target(capability, 4)
    case = Cases(partial(TritonOps, DEVICE, target=target, selection=selection), "float16").norm(2, 64)
    with record_launches(target) as launches:
        case.run()
    assert [launch.arguments["launch_pdl"] for launch in launches] == [uses_pdl]


def test_a_chain_of_dependent_launches_gives_exact_sums(triton_cases):
    assert triton_cases.dependent_launches().error() == 0
