"""Check the order of a kernel's wait under programmatic dependent launch, in its machine code.

    CCTL.E.PF2 [R2]    a prefetch into the L2 cache, which may come first
    ACQBULK            griddepcontrol.wait
    PREEXIT            griddepcontrol.launch_dependents

The source is not enough, since ptxas may move a load that it takes to be read-only ahead of the wait.
"""

from tp_engine.kernels.tuning.sass import Instruction, search_paths

WAIT = "ACQBULK"
GLOBAL_ACCESSES = ("LD", "LDG", "LDGSTS", "LDGMC", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG")
BULK_ACCESSES = ("UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED")
MUST_FOLLOW_THE_WAIT = (*GLOBAL_ACCESSES, *BULK_ACCESSES, "EXIT")


def find_early_instructions(sass: str) -> list[str]:
    """Return the accesses to global memory, and the exits, that some path reaches before the wait."""

    def has_waited_after(instruction: Instruction, has_waited: bool) -> bool:
        return has_waited or (instruction.name == WAIT and not instruction.is_guarded)

    def is_early(instruction: Instruction, has_waited: bool) -> bool:
        return not has_waited and instruction.name in MUST_FOLLOW_THE_WAIT

    return search_paths(sass, False, has_waited_after, is_early)
