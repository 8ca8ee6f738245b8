"""Compile a recorded launch for a real card, with no GPU, and say what is wrong with its machine code."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from tp_engine.kernels.gemm.gpu.formats import Weights, is_in_words
from tp_engine.kernels.runtime.gpu.target import BLACKWELL, Target
from tp_engine.kernels.runtime.gpu.tiles import MatmulTile
from tp_engine.kernels.tuning.launches import Launch, gpu_target
from tp_engine.kernels.tuning.pdl_hazard import find_early_instructions
from tp_engine.kernels.tuning.wgmma_hazard import find_register_hazards, find_shared_memory_hazards

WARPGROUP = 4  # Warps.
MIN_SHARED_BYTES = 99 << 10  # Of sm_86, sm_89 and sm_120. An A100 has more, but sm_86 runs its tiles.
SHARED_BYTES = {9: 227 << 10, 10: 227 << 10}  # By generation, for those that differ.
OLDEST_INSTRUCTION = "mma.sync"
MATRIX_INSTRUCTION = {9: "wgmma", 10: "tcgen05.mma"}
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\.shared\.global.*0x10")
# As in arrivals.py, with no store of a part after the first barrier, and no load of one before the second.
ARRIVAL = re.compile(
    r"bar\.sync(?:(?!st\.global).)*atom\.global\.gpu\.acq_rel(?:(?!ld\.global).)*bar\.sync", re.S
)
# Each has the names of its weights' arguments, one for each main loop.
GEMM_KERNELS = {
    "matmul_kernel": ("weights",),
    "matmul_pair_kernel": ("weights", "second_weights"),
    "expert_matmul_kernel": ("stack",),
}
JOINING_KERNELS = ("matmul_kernel", "matmul_pair_kernel", "norm_gemv_kernel", "decode_attention_kernel")
ATTENTION_KERNELS = ("context_attention_kernel", "prefix_attention_kernel", "decode_attention_kernel")
# These read only tables or scattered elements, so they need no wide load.
NARROW_KERNELS = {
    "link_kernel",
    "group_kernel",
    "split_kernel",
    "list_work_kernel",
    "describe_prompts_kernel",
    "mask_logits_kernel",
    "route_kernel",
    "sort_by_expert_kernel",
    "gather_inputs_kernel",
    "choose_prompts_kernel",
    "index_key_store_kernel",
}

# Those of latent attention that multiply, and an argument of each that has the activations' type.
LATENT_KERNELS = {
    "head_matmul_kernel": "x",
    "absorbed_attention_kernel": "absorbed",
    "decompress_latents_kernel": "decompressed",
    "decompressed_attention_kernel": "decompressed",
}


class Findings(NamedTuple):
    """What a compiled kernel uses, and what is wrong with it."""

    registers: int
    shared_bytes: int
    problems: list[str]


class CompileOnlyDriver:
    """Stands in for Triton's CUDA driver, so that it compiles for a card that is not there."""

    def __init__(self, target: Target) -> None:
        self.target = gpu_target(target)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return int(self.target.arch)  # Triton keeps one compiler for each device.

    def get_current_stream(self, device: int) -> int:
        return 0


def inspect(launch: Launch, target: Target) -> Findings:
    """Compile a launch for `target`, and check its resource use, its instructions and its known races."""
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    kernel = launch.kernel.run(grid=launch.grid, warmup=True, **launch.arguments)
    ptx = kernel.asm["ptx"]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage"))
    assert usage is not None
    spilled_bytes = int(usage[2])
    instruction = _matrix_instruction(launch, target)

    problems = []
    if spilled_bytes:
        problems.append(f"spills {spilled_bytes} bytes")
    if kernel.metadata.shared > SHARED_BYTES.get(target.generation, MIN_SHARED_BYTES):
        problems.append("needs too much shared memory")
    if instruction and instruction not in ptx:
        problems.append(f"has no {instruction}")
    if "tf32" in ptx:
        problems.append("uses tf32")
    # A thread loads 32 codes at a time, which with fields of 2 bits are only 8 bytes.
    is_narrow = any(getattr(it, "CODES", None) in ("int2", "int3") for it in launch.arguments.values())
    # The second half of a head of 72 values, as vision towers have, does not start on 16 bytes.
    is_narrow |= launch.name == "encoder_rope_kernel" and launch.arguments["HALF"] % 8 != 0
    # One warp takes a head, so an indexer's head of 128 values has only 8 bytes for each thread.
    is_narrow |= launch.name == "rotate_heads_kernel" and launch.arguments["rotation"].HEAD_DIM.value <= 128
    if launch.name not in NARROW_KERNELS and not is_narrow and not WIDE_LOAD.search(ptx):
        problems.append("has no 16-byte load")
    if kernel.metadata.launch_pdl and (early := find_early_instructions(_dump(kernel, "-sass"))):
        problems.append(f"does not wait for the previous kernel before {early[0]}")
    if "wgmma" in ptx:
        problems += wgmma_races(kernel)
    if "wgmma" in ptx and is_serialized(ptx):
        problems.append("has its wgmma serialized by ptxas")
    if launch.name in ATTENTION_KERNELS and not _prefetches(kernel, launch):
        problems.append("does not load K and V ahead")
    if launch.name in GEMM_KERNELS and instruction:
        problems += _gemm_problems(kernel.asm["ttgir"], launch, target)
    if launch.name in JOINING_KERNELS and "atom." in ptx and not ARRIVAL.search(ptx):
        problems.append("counts its arrival outside a pair of barriers")
    return Findings(int(usage[1]), kernel.metadata.shared, problems)


def weights_of(launch: Launch) -> list[Weights]:
    """Return the matrices that a launch of one of GEMM_KERNELS multiplies by."""
    return [launch.arguments[name] for name in GEMM_KERNELS[launch.name]]


def wgmma_races(kernel: Any) -> list[str]:
    """Describe the races around a `wgmma` that wgmma_hazard.py finds in a compiled kernel."""
    sass = _dump(kernel, "-sass")
    problems = []
    if hazards := find_register_hazards(sass):
        problems.append(f"overwrites the registers of a wgmma in flight, first at {hazards[0]}")
    if kernel.metadata.num_warps > WARPGROUP and (hazards := find_shared_memory_hazards(sass)):
        problems.append(f"may overwrite the operands of another warpgroup's wgmma, first at {hazards[0]}")
    return problems


def is_serialized(ptx: str) -> bool:
    """Whether ptxas warns that each `wgmma` will wait for the one before. Triton does not keep its log."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [
            triton.knobs.nvidia.ptxas.path,
            "-v",
            "--gpu-name=sm_90a",
            source,
            "-o",
            Path(folder, "cubin"),
        ]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return "instructions are serialized" in log


def _prefetches(kernel: Any, launch: Launch) -> bool:
    """Whether K and V have a buffer in shared memory to fill, besides those that are being multiplied.

    It is not asked of float32, nor of heads of 512, which leave no room.
    """
    span = launch.arguments["BLOCK_N"]
    head = launch.arguments["LAYER"].padded_dim
    types = (launch.arguments["queries"].base.dtype, launch.arguments["cache"].k.dtype)
    if torch.float32 in types or head > 256:
        return True
    buffers = re.findall(rf"local_alloc.*memdesc<(\d+)x{span}x{head}x", kernel.asm["ttgir"])
    reads_in_place = "wgmma" in kernel.asm["ptx"] and types[0] == types[1]  # A `wgmma` holds one more.
    return min(map(int, buffers), default=0) >= (3 if reads_in_place else 2)


def _gemm_problems(ttgir: str, launch: Launch, target: Target) -> list[str]:
    """Check the main loop of each of a GEMM's matrices."""
    loops = re.findall(r"scf\.for.*?scf\.yield", ttgir, re.S)
    main_loops = [loop for loop in loops if "cacheModifier = cg" not in loop]  # The others add up parts.
    return [
        problem
        for loop, weights in zip(main_loops, weights_of(launch), strict=True)
        for problem in _main_loop_problems(loop, weights, launch.arguments["TILE"], target)
    ]


def _main_loop_problems(loop: str, weights: Weights, tile: MatmulTile, target: Target) -> list[str]:
    """Check that a GEMM on tensor cores copies its codes ahead, and unpacks small ones in registers."""
    is_packed = is_in_words(weights.CODES.value)
    codes = f"{tile.rows}x{tile.depth // 8 if is_packed else tile.depth}x"
    problems = []
    # An asynchronous copy needs rows that are aligned, which a ragged matrix does not have.
    if weights.columns % 16 == 0 and not re.search(rf"async_copy_global_to_local.*tensor<{codes}", loop):
        problems.append("does not copy its weights ahead")
    # Blackwell's tensor cores take no operand from registers.
    moved = re.search(rf"(local_alloc|convert_layout).*: \(?tensor<{tile.rows}x{tile.depth}x", loop)
    if is_packed and moved and target.generation != BLACKWELL:
        problems.append("passes unpacked weights through shared memory")
    return problems


def _matrix_instruction(launch: Launch, target: Target) -> str | None:
    """Return the tensor-core instruction that a kernel must use, if any."""
    arguments = launch.arguments
    operands: tuple[Any, ...]
    if launch.name in GEMM_KERNELS:
        operands = (arguments["x"].base, *(it.codes for it in weights_of(launch)))
        rows = arguments["TILE"].rows
    elif launch.name in ATTENTION_KERNELS:
        operands = (arguments["queries"].base, arguments["cache"].k)
        rows = arguments["BLOCK_M"] if launch.name == "context_attention_kernel" else 0
    elif launch.name in LATENT_KERNELS:
        operand = arguments[LATENT_KERNELS[launch.name]]
        operands = (getattr(operand, "base", operand),)
        rows = 0
    else:
        return None
    if any(operand.dtype == torch.float32 for operand in operands):
        return None
    if rows < 64:  # The newer instructions take 64 rows.
        return "mma"
    return MATRIX_INSTRUCTION.get(target.generation, OLDEST_INSTRUCTION)


def _dump(kernel: Any, option: str) -> str:
    cuobjdump = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": str(cuobjdump.parent)}  # It runs the nvdisasm that lies beside it.
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [str(cuobjdump), option, cubin.name]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
