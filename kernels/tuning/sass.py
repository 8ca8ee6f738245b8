"""Parses a kernel's machine code (SASS), and follows every path through it."""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

# Some versions of cuobjdump follow the operands with scheduling notes, which begin with & or ?.
INSTRUCTION = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<text>[^;&?]+)[^;]*;")

State = TypeVar("State", bound=Hashable)


class Instruction(NamedTuple):
    """One line of SASS, as cuobjdump prints it."""

    address: int
    is_guarded: bool
    opcode: str
    operands: list[str]

    @property
    def name(self) -> str:
        return self.opcode.split(".")[0]

    @property
    def is_wait(self) -> bool:
        return self.opcode.startswith("WARPGROUP.DEPBAR")

    @property
    def is_wgmma(self) -> bool:
        return "GMMA" in self.opcode

    def __str__(self) -> str:
        return f"{self.address:#x} {self.opcode} {', '.join(self.operands)}"


def search_paths(
    sass: str,
    first_state: State,
    state_after: Callable[[Instruction, State], State],
    is_hazard: Callable[[Instruction, State], bool],
) -> list[str]:
    """Carry a state along every path of a kernel, and list the instructions that are a hazard on any."""
    program = _parse(sass)
    index_of = {instruction.address: index for index, instruction in enumerate(program)}
    reached = {(0, first_state)}
    pending = [(0, first_state)]
    hazards = set()
    while pending:
        index, state = pending.pop()
        instruction = program[index]
        if is_hazard(instruction, state):
            hazards.add(index)
        state = state_after(instruction, state)
        for successor in _successors(instruction, index, index_of):
            if (successor, state) not in reached:
                reached.add((successor, state))
                pending.append((successor, state))
    return [str(program[index]) for index in sorted(hazards)]


def _parse(sass: str) -> list[Instruction]:
    program = []
    for match in INSTRUCTION.finditer(sass):
        opcode, _, operands = match["text"].strip().partition(" ")
        program.append(
            Instruction(
                address=int(match["address"], 16),
                is_guarded=match["guard"] is not None,
                opcode=opcode,
                operands=[operand.strip() for operand in operands.split(",")],
            )
        )
    return program


def _successors(instruction: Instruction, index: int, index_of: dict[int, int]) -> list[int]:
    name = instruction.name
    if name == "BRX":
        raise ValueError(f"An indirect branch cannot be followed: {instruction}")
    if name in ("EXIT", "RET"):
        return [index + 1] if instruction.is_guarded else []
    if name not in ("BRA", "CALL"):
        return [index + 1]
    target = index_of[int(instruction.operands[-1], 16)]
    always_jumps = name == "BRA" and not instruction.is_guarded and len(instruction.operands) == 1
    return [target] if always_jumps else [target, index + 1]
