"""Find the two known races around a `wgmma`, in the machine code for sm_90.

A `wgmma` is asynchronous: it reads its operands and its accumulator until a wait covers it.

    HGMMA.64x16x16.F32.BF16 R24, R48, gdesc[UR12], R24, gsb0    R24-R31 += R48-R51 x shared; gsb0 ends a group
    WARPGROUP.DEPBAR.LE gsb0, 0x1                               wait until at most 1 group is in flight

The first race is on registers. Before CUDA 13.3, ptxas may put a copy into the left operand's registers ahead
of the wait (triton-lang/triton issue 9433). The PTX is correct, so only the machine code shows the fault.

The second is on shared memory. A wait covers only the four warps of its own warpgroup, so with eight warps
one warpgroup can pass it and overwrite an operand that the other still reads. That is triton-lang/triton
issue 11047.
"""

import re
from typing import NamedTuple

from tp_engine.kernels.tuning.sass import Instruction, search_paths

REGISTER = re.compile(r"R(\d+)(\.reuse)?")
PREDICATE = re.compile(r"U?P[\dT]")
OPERAND_REGISTERS = 4  # Of a `wgmma`'s left operand, for every type.
TRACKED_GROUPS = 8  # Older ones are merged, so that a loop with no wait has a finite number of states.
READ_ONLY = (
    "BAR",
    "BRX",
    "CALL",
    "FCHK",
    "NANOSLEEP",
    "RET",
    "WARPSYNC",
)  # Their first register is a source.
SHARED_STORES = ("STS", "STSM", "ATOMS", "LDGSTS", "UTMALDG")  # The last two copy from global memory.

# The registers of each group in flight, oldest first. The last group is still open.
InFlight = tuple[frozenset[int], ...]


class SharedReads(NamedTuple):
    """What the `wgmma`s on one path may still be reading from shared memory."""

    # For each group in flight, oldest first: whether a barrier has been passed since the group was issued.
    past_barrier: tuple[bool, ...] = ()
    # Whether such a group has been waited for, with no barrier since. Another warpgroup may still run it.
    is_unsynchronized: bool = False


def find_register_hazards(sass: str) -> list[str]:
    """Return a kernel's instructions that, on some path, write a register of a `wgmma` in flight."""

    def is_hazard(instruction: Instruction, in_flight: InFlight) -> bool:
        return not instruction.is_wgmma and any(_written(instruction) & group for group in in_flight)

    nothing_in_flight: InFlight = (frozenset(),)
    return search_paths(sass, nothing_in_flight, _registers_after, is_hazard)


def find_shared_memory_hazards(sass: str) -> list[str]:
    """Return the stores to shared memory that may overtake another warpgroup's `wgmma`.

    Triton takes a `wgmma` to read its operands at the moment when it is issued, and puts a barrier between
    that and any store to the same addresses. That is enough if the barrier follows the wait. So the pattern
    is: issue, barrier, wait, and a store with no second barrier. Addresses are not compared, so a store that
    is reported may be to another buffer.
    """

    def is_hazard(instruction: Instruction, reads: SharedReads) -> bool:
        return reads.is_unsynchronized and instruction.name in SHARED_STORES

    return search_paths(sass, SharedReads(), _shared_reads_after, is_hazard)


def _shared_reads_after(instruction: Instruction, reads: SharedReads) -> SharedReads:
    groups = reads.past_barrier
    if instruction.opcode.startswith("BAR.SYNC") and not instruction.is_guarded:
        return SharedReads((True,) * len(groups), is_unsynchronized=False)
    if instruction.is_wait:
        finished = max(0, len(groups) - int(instruction.operands[1], 16))
        return SharedReads(groups[finished:], reads.is_unsynchronized or any(groups[:finished]))
    if instruction.is_wgmma and "gsb0" in instruction.operands:
        return reads._replace(past_barrier=(*groups, False)[-TRACKED_GROUPS:])
    return reads


def _registers_after(instruction: Instruction, in_flight: InFlight) -> InFlight:
    *closed, open_group = in_flight
    if instruction.is_wait and not instruction.is_guarded:
        allowed = int(instruction.operands[1], 16)
        return (*closed[max(0, len(closed) - allowed) :], open_group)
    if not instruction.is_wgmma:
        return in_flight
    open_group |= _used_by_wgmma(instruction)
    if "gsb0" not in instruction.operands:
        return (*closed, open_group)
    if len(closed) == TRACKED_GROUPS:
        closed[:2] = [closed[0] | closed[1]]
    return (*closed, open_group, frozenset())


def _used_by_wgmma(instruction: Instruction) -> frozenset[int]:
    _, shape, accumulator_type, *_ = instruction.opcode.split(".")
    columns = int(shape.split("x")[1])
    accumulator_registers = columns // 4 if accumulator_type == "F16" else columns // 2
    accumulator = _registers(instruction.operands[0], accumulator_registers)
    return accumulator | _registers(instruction.operands[1], OPERAND_REGISTERS)


def _written(instruction: Instruction) -> frozenset[int]:
    name, *modifiers = instruction.opcode.split(".")
    if name in READ_ONLY:
        return frozenset()
    destination, *others = instruction.operands
    if PREDICATE.fullmatch(destination) and others:  # As in SHFL, a register may follow a predicate.
        destination = others[0]
    return _registers(destination, _result_registers(name, modifiers))


def _result_registers(name: str, modifiers: list[str]) -> int:
    if name == "LDSM":
        return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    if "128" in modifiers or name == "HMMA":
        return 4
    if "64" in modifiers or "WIDE" in modifiers or (name == "CS2R" and "32" not in modifiers):
        return 2
    return 1


def _registers(operand: str, count: int) -> frozenset[int]:
    """Return `count` registers from the one that an operand names, or none for a constant or an address."""
    match = REGISTER.fullmatch(operand)
    return frozenset(range(int(match[1]), int(match[1]) + count)) if match else frozenset()
