"""How a model's launches would use an H100, from those that a real model runner makes. It needs no GPU.

It fails if a large matmul or attention launch leaves processors idle, if a small decode step takes too many
launches, or if a small step expands a matrix. With --compile it inspects the machine code too.
Library calls choose their own grids, so they are only listed.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from tests.kernels.model_launches import LAYER_EDGE, Model, build_runner, calls_of
from tp_engine.declarations.shapes import Shape
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.workspace import MIN_FP8_TOKENS, SMALL_BATCH
from tp_engine.kernels.tuning.launches import Launch, LibraryCall
from tp_engine.kernels.tuning.machine_code import ATTENTION_KERNELS, inspect

H100 = Target(90, num_sms=132)
MODELS = [
    Model(name, format, tp_size=tp_size)
    for name, tp_size in (("llama-3.1-8b", 1), ("llama-3.1-70b", 8), ("qwen3-30b-a3b", 1))
    for format in (None, "fp8", "int4")
]
STEPS = [Shape(1, 1, 1), Shape(32, 32, 1), Shape(256, 256, 1), Shape(4096, 1, 4096)]
CONTEXT = 4096  # Of each sequence.
LARGE = 4 << 20  # Bytes of weights or cache. An H100 reads fewer in less than the time of a launch.
MAX_LAUNCHES = 6  # In a dense layer of a small decode step, besides its all-reduces.
MAX_FP8_LAUNCHES = 10  # With fp8 activations, a quantizer comes before each of the four GEMMs.
FEWEST_TO_EXPAND = 257  # Tokens.


class Work(NamedTuple):
    """What one matmul or attention launch does."""

    subject: str
    bytes: int  # Of weights or cache, counting each once.
    programs: int  # That have work, and for experts under the routing that gives the fewest.


class Line(NamedTuple):
    cells: list
    problems: list[str]


def work_of(launch: Launch, shape: Shape) -> Work | None:
    """None for a launch that is no matmul or attention, or that finds nothing to do in such a step."""
    arguments = launch.arguments
    programs = math.prod(launch.grid)
    if launch.name in ("gemv_kernel", "norm_gemv_kernel", "matmul_kernel", "matmul_pair_kernel"):
        matrices = [arguments[name] for name in ("weights", "second_weights") if name in arguments]
        subject = " and ".join(f"{it.codes.shape[0]} x {it.columns}" for it in matrices)
        return Work(subject, sum(it.codes.nbytes for it in matrices), programs)
    if launch.name in ("expert_gemv_kernel", "expert_matmul_kernel"):
        codes = arguments["stack"].codes
        experts, rows, _ = codes.shape
        pairs = arguments["out"].base.shape[0]
        if launch.name == "expert_matmul_kernel":
            # At the fewest, every token chooses the same experts.
            token_tiles = pairs // shape.tokens * math.ceil(shape.tokens / arguments["TILE"].tokens)
            programs = token_tiles * math.ceil(rows / arguments["TILE"].rows)
        subject = f"{experts} x {rows} x {arguments['stack'].columns}"
        return Work(subject, codes.nbytes * min(pairs, experts) // experts, programs)
    return _attention_work(launch, shape) if launch.name in ATTENTION_KERNELS else None


def _attention_work(launch: Launch, shape: Shape) -> Work | None:
    arguments = launch.arguments
    layer = arguments["LAYER"]
    one_context = 2 * CONTEXT * layer.kv_heads * layer.head_dim * arguments["cache"].k.dtype.itemsize
    if launch.name == "context_attention_kernel":
        tiles = math.ceil(shape.tokens * layer.group / arguments["BLOCK_M"])
        return Work("a prompt", tiles * one_context // 2, tiles * layer.kv_heads)  # Each tile reads anew.
    if shape.max_query > 1:
        return None
    if launch.name == "prefix_attention_kernel":
        return Work("if all share", one_context, math.prod(launch.grid))
    tiles = shape.sequences * CONTEXT // arguments["BLOCK_N"]
    return Work("if none share", shape.sequences * one_context, min(launch.grid[1], tiles) * layer.kv_heads)


def last_layer(calls: list[Launch | LibraryCall]) -> list[Launch | LibraryCall]:
    """The calls of the last decoder layer, with its norms."""
    marks = [place for place, call in enumerate(calls) if call == LAYER_EDGE]
    return calls[marks[-2] + 1 : marks[-1]]


def lines_of(model: Model, *, compiles: bool) -> Iterator[Line]:
    runner = build_runner(model, H100)
    for shape in STEPS:
        calls = calls_of(runner, shape, marks_layers=True)
        layer = last_layer(calls)
        yield Line(
            [model, shape.tokens, f"a layer of {len(layer)} launches"], _layer_problems(model, layer, shape)
        )
        for call in calls:
            if isinstance(call, LibraryCall):
                if call.name.endswith("mm"):
                    yield Line([model, shape.tokens, f"torch.{call.name}"], [])
            elif work := work_of(call, shape):
                is_large = work.bytes >= LARGE
                cells = [
                    model,
                    shape.tokens,
                    call.name,
                    work.subject,
                    "yes" if is_large else "no",
                    work.programs,
                ]
                problems = (
                    ["does not fill the card"] if is_large and work.programs < H100.enough_programs else []
                )
                if compiles:
                    found = inspect(call, H100)
                    cells += [found.registers, found.shared_bytes]
                    problems += found.problems
                yield Line(cells, problems)


def problems_of(model: Model) -> list[str]:
    """Those that need no compiler to be seen."""
    lines = lines_of(model, compiles=False)
    return [
        f"{cells[2]}, at {cells[1]} tokens, {problem}" for cells, problems in lines for problem in problems
    ]


def max_launches(model: Model, sequences: int) -> int:
    """The most launches of a dense layer that decodes up to SMALL_BATCH sequences."""
    if model.format == "fp8" and sequences >= MIN_FP8_TOKENS:
        return MAX_FP8_LAUNCHES
    if model.tp_size == 1 or sequences == 1:
        return MAX_LAUNCHES
    # An all-reduce comes between the GEMMs, so no norm is folded, and int4's V is a launch of its own. These
    # runners have no peers. Over NVLink, the all-reduce's kernel applies the two norms that are counted here.
    return MAX_LAUNCHES + 2 + (model.format == "int4")


def _layer_problems(model: Model, layer: list[Launch | LibraryCall], shape: Shape) -> list[str]:
    names = [call.name for call in layer]
    most = max_launches(model, shape.tokens)
    problems = []
    if "route_kernel" not in names and shape.tokens <= SMALL_BATCH and len(layer) > most:
        problems.append(f"takes over {most} launches")
    if "embed_kernel" in names and shape.tokens < FEWEST_TO_EXPAND:
        problems.append("expands a matrix")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="make launch-report", description=__doc__)
    parser.add_argument("--compile", action="store_true")
    compiles = parser.parse_args().compile
    heads = ["Model", "Tokens", "Launch", "Of", "Large", "Programs"]
    heads += ["Registers", "Shared bytes"] if compiles else []
    print("|", " | ".join([*heads, "Problems"]), "|")
    print("|", " --- |" * (len(heads) + 1))
    failures = 0
    for model in MODELS:
        for cells, problems in lines_of(model, compiles=compiles):
            blanks = [""] * (len(heads) - len(cells))
            print("|", " | ".join([*map(str, cells), *blanks, "; ".join(problems)]), "|", flush=True)
            failures += len(problems)
    print(f"\n{failures} problems")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
