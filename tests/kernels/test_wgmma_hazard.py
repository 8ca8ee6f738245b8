"""The compile gate's reading of machine code. The gate itself also tries it on a real, hazardous kernel."""

import pytest

from tp_engine.kernels.tuning.machine_code import is_serialized
from tp_engine.kernels.tuning.wgmma_hazard import find_register_hazards, find_shared_memory_hazards

WGMMA = "HGMMA.64x16x16.F32.BF16 R24, R48, gdesc[UR12], R24, gsb0"
OTHER_WGMMA = "HGMMA.64x16x16.F32.BF16 R24, R52, gdesc[UR12], R24, gsb0"
BARRIER = "BAR.SYNC.DEFER_BLOCKING 0x0"
TWO_PRODUCTS = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry two_products(.param .u64 operands) {
    .reg .b64 %tile;
    .reg .f32 %s<4>;
    ld.param.u64 %tile, [operands];
    ld.global.v4.f32 {%s0, %s1, %s2, %s3}, [%tile];
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%s0, %s1, %s2, %s3}, %tile, %tile, 1, 1, 1, 0, 0;
    BETWEEN
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%s0, %s1, %s2, %s3}, %tile, %tile, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.v4.f32 [%tile], {%s0, %s1, %s2, %s3};
}
"""


def wait(groups_left):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups_left:#x}"


def hazards(*instructions, find=find_register_hazards):
    lines = [f"/*{16 * index:04x}*/ {text} ;" for index, text in enumerate([*instructions, "EXIT"])]
    return [hazard.split(" ", 1)[1] for hazard in find("\n".join(lines))]


@pytest.mark.parametrize(
    "write",
    [
        "MOV R51, R2",
        "MOV R31, R2",
        "LDS.128 R48, [R2]",
        "IMAD.WIDE R47, R2, R3, R4",
        "LDSM.16.M88.4 R46, [R2]",
        "SHFL.BFLY PT, R49, R2, 0x1, 0x1f",
    ],
)
def test_a_write_to_an_operand_is_a_hazard_until_the_wait(write):
    assert hazards(WGMMA, write, wait(0)) == [write]
    assert hazards(WGMMA, wait(0), write) == []


@pytest.mark.parametrize(
    "other", ["MOV R52, R48", "MOV R32, R2", "STS [R48], R49", "ISETP.GE P0, PT, R48, R2"]
)
def test_reads_and_other_registers_are_safe(other):
    assert hazards(WGMMA, other, wait(0)) == []


def test_a_wait_covers_only_the_older_groups():
    assert hazards(WGMMA, OTHER_WGMMA, wait(1), "MOV R48, R2", "MOV R52, R2") == ["MOV R52, R2"]


def test_a_wait_does_not_cover_a_group_that_is_still_open():
    assert hazards(WGMMA.removesuffix(", gsb0"), wait(0), "MOV R48, R2") == ["MOV R48, R2"]


def test_a_hazard_across_the_end_of_a_loop_is_found():
    assert hazards("MOV R48, R2", WGMMA, wait(1), "@P0 BRA 0x0", wait(0)) == ["MOV R48, R2"]
    assert hazards("MOV R48, R2", WGMMA, wait(0), "@P0 BRA 0x0") == []


@pytest.mark.parametrize("store", ["STS [R2], R3", "STSM.16.M88.4 [R2], R4", "LDGSTS.E.128 [R2], [R4.64]"])
def test_a_store_to_shared_memory_needs_a_barrier_after_the_wait_and_not_before_it(store):
    def races(*instructions):
        return hazards(*instructions, find=find_shared_memory_hazards)

    assert races(WGMMA, BARRIER, wait(0), store) == [store]
    assert races(WGMMA, BARRIER, wait(0), BARRIER, store) == []
    assert races(WGMMA, wait(0), store) == []  # Triton has seen that this store is to another buffer.
    assert races(WGMMA, BARRIER, wait(1), store) == []  # A pipeline fills a buffer that is not in use.
    assert races(BARRIER, wait(0), store, WGMMA, "@P0 BRA 0x0") == [store]


def test_ptxass_warning_of_a_serialized_wgmma_is_noticed():
    assert is_serialized(TWO_PRODUCTS.replace("BETWEEN", "st.global.f32 [%tile], %s0;"))
    assert not is_serialized(TWO_PRODUCTS.replace("BETWEEN", ""))
