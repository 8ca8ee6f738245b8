"""What is particular to the Triton back end: its memory, its choices, and what it compiles to."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tp_engine.errors import InputError
from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.gemm.gpu.quantize import Fp8Inputs
from tp_engine.kernels.gemm.gpu.vendor import scaled_mm
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.moe.gpu.grouped_gemm import SortedTokens, sort_by_expert
from tp_engine.kernels.runtime.gpu import workspace
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.runtime.gpu.tiles import FOLDER, Crossover, file_for, read_tiles
from tp_engine.kernels.runtime.sources import source_files
from tp_engine.kernels.sizes import Extents, MatrixShape
from tp_engine.quantization.formats import FORMATS

ONE_HEAD = Layer(heads=1, kv_heads=1, page_size=16)
LLAMA_70B = Extents(
    tokens=8192,
    sequences=256,
    context=131072,
    heads=64,
    kv_heads=8,
    head_dim=128,
    vocab=128256,
    logit_rows=256,
    dtype="float16",
    matrices=frozenset({MatrixShape(FORMATS["int4"], 57344, 8192)}),
)
TINY_ACT_ORDER = replace(
    LLAMA_70B,
    tokens=5,
    sequences=3,
    dtype="float32",
    matrices=frozenset({MatrixShape(GROUPED_FORMATS["act-order"], 6, 96)}),
    gated_rows=6,
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="is about the interpreter")


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True
    )


@pytest.fixture
def expanding_cases(triton_cases):
    """On a card that gives quantized weights to cuBLAS from 65 tokens on."""
    device = triton_cases.start().device
    target = Target.of(device)
    target.tiles["fused dequantization"] = Crossover(most_tokens=64)
    return Cases(partial(TritonOps, device, target=target), "float16")


def shared_lens(cases, spans):
    groups = cases.attention(ONE_HEAD, spans).ops.attention.prepared[0].groups
    return groups.shared_lens[: len(spans)].tolist()


def test_a_model_runners_launches_compile_for_real_cards_without_spills_or_races():
    result = run_python("-m", "tests.kernels.compile_gate")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line for path in source_files("gpu") for line in path.read_text().splitlines()]
    kernels = {line[4:].split("(")[0] for line in lines if line.startswith("def ") and "_kernel(" in line}
    kernels.remove("wait_for_previous_kernel")  # Kernels call it. It is never launched.
    assert kernels and all(f" {name}:" in result.stdout for name in kernels)


def test_the_planner_can_size_the_workspace_without_torch():
    code = (
        "import sys, tp_engine.kernels.runtime.gpu.workspace; print({'torch', 'triton'} & set(sys.modules))"
    )
    assert run_python("-c", code).stdout == "set()\n"


@pytest.mark.parametrize("extents", [LLAMA_70B, TINY_ACT_ORDER])
def test_the_workspace_is_exactly_what_the_planner_is_told(triton_cases, extents):
    ops = triton_cases.make_ops(extents)
    buffers = (ops.scratch, ops.matmuls.gate_up, ops.matmuls.gathered, ops.attention.group_buffers)
    buffers += (ops.attention.split_buffers, ops.counters)
    held = sum(buffer.untyped_storage().nbytes() for buffer in buffers)
    assert held == workspace.workspace_bytes(extents) < 70e6


@pytest.mark.parametrize("name", ["float16", "int8", "fp8", "int4", *GROUPED_FORMATS])
def test_packed_weights_take_exactly_what_the_planner_is_told(triton_cases, name):
    triton_cases.start()
    plain, packed = triton_cases.matrix(name, 7, 256)
    held = sum(plane.nbytes for plane in packed.planes.values())
    assert held == workspace.packed_bytes(plain.format, 7, 256)


@pytest.mark.parametrize("format", ["int4", "int8", "q5_k", "act-order"])
def test_a_matrix_larger_than_the_scratch_is_expanded_in_slices(expanding_cases, monkeypatch, format):
    monkeypatch.setattr(workspace, "SCRATCH_LIMIT", 30 * 256 * 2)
    case = expanding_cases.linear(format, 70, 100, 256, "silu", bias=True)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(("tokens", "activation"), [(3, None), (70, "silu")])
def test_a_split_matmul_leaves_its_counters_ready_for_the_next(triton_cases, tokens, activation):
    case = triton_cases.linear("int4", tokens, 70, 768, activation, bias=True)
    case.ops.scratch.fill_(0xFF)
    assert case.error() <= case.tolerance
    assert not case.ops.scratch.view(torch.float32)[0].isnan()  # It was split.
    assert not case.ops.counters.any()


def test_each_card_has_a_file_with_every_tile_that_it_can_ask_for():
    names = {path.stem: set(read_tiles(path)) for path in FOLDER.iterdir()}
    assert names["sm_89"] == names["sm_90"] == names["sm_100"]
    assert names["sm_80"] == {name for name in names["sm_89"] if "fp8" not in name}
    assert [file_for(card).stem for card in (86, 90, 103, 120)] == ["sm_80", "sm_90", "sm_100", "sm_89"]


def test_torchs_fp8_matmul_is_given_each_scale_in_its_place(triton_cases):
    triton_cases.start()
    if triton_cases.ops.device.type == "cuda" and not triton_cases.ops.target.has_fp8:
        pytest.skip("needs fp8 instructions")
    if triton_cases.ops.device.type == "cpu" and torch.__version__ < "2.14":
        pytest.skip("on a CPU, torch 2.11 takes only one scale for each tensor")
    matrix = triton_cases.plain_matrix("fp8", 32, 48, bias=True)
    matrix = replace(matrix, bias=matrix.bias.bfloat16())
    x = triton_cases.random(32, 48).to(torch.float8_e4m3fn)
    scales = triton_cases.random(32).abs()
    out = triton_cases.ops.empty((32, 32), torch.bfloat16)
    scaled_mm(Fp8Inputs(x, scales[None]), matrix.data, matrix.scales.T, matrix.bias, out)
    expected = reference.linear(x.double() * scales[:, None], matrix)
    assert (out - expected).abs().max() < 0.01 * expected.abs().max()


def test_attention_gives_up_splitting_and_sharing_when_the_scratch_is_full(triton_cases, monkeypatch):
    monkeypatch.setattr(workspace, "SCRATCH_LIMIT", 64)
    case = triton_cases.attention(ONE_HEAD, [Span(130, 1), *[Span(130, 1, shared=128)] * 7])
    assert case.error() <= case.tolerance


@interpreted
def test_hoppers_tiles_and_fp8_instructions_match_the_reference(monkeypatch):
    cases = Cases(partial(TritonOps, torch.device("cpu"), target=Target(90, 4)), "float16")
    spans = [Span(200, 1), *[Span(200, 1, shared=192)] * 6, Span(100, 70)]
    case = cases.attention(Layer(heads=2, kv_heads=1, head_dim=128, page_size=16, cache="fp8"), spans)
    assert case.error() <= case.tolerance and case.ops.attention.prepared[0].groups.shared_lens.any()
    case = cases.linear("fp8", 5, 40, 96)
    assert case.error() <= case.tolerance
    monkeypatch.setattr(workspace, "SCRATCH_LIMIT", 48 * 100)  # 48 tokens at a time
    for activation in (None, "silu"):
        case = cases.linear("fp8", 70, 80, 96, activation, bias=True)
        assert case.error() <= case.tolerance <= 2 * cases.tolerance
        case.x.copy_(cases.random(70, 96))  # These the reference does not round, but the kernel does.
        assert case.error() > case.tolerance
    case = cases.experts(Mixture("fp8", experts=3, held=(2, 0), bias=True), 70)
    assert case.is_in_fp8 and case.error() <= case.tolerance


def test_each_run_of_sequences_shares_its_shortest_common_prefix(triton_cases):
    first = [Span(100, 1), Span(100, 1, shared=96), Span(90, 1, shared=80)]
    too_short = [Span(50, 1), Span(50, 1, shared=48)]
    second = [Span(64, 1), Span(64, 1, shared=64), *[Span(70, 1, shared=64)] * 3]
    assert shared_lens(triton_cases, first + too_short + second) == [80] * 3 + [0] * 2 + [64] * 5


def test_a_short_common_prompt_does_not_hide_longer_shared_prefixes(triton_cases):
    rest = [Span(200, 1, shared=192)] * 3
    assert shared_lens(triton_cases, [Span(200, 1), *rest, Span(200, 1, shared=64), *rest]) == [192] * 8


def test_one_sharing_pair_is_not_worth_a_pass_on_a_large_card(triton_cases):
    device = triton_cases.start().device
    large = Cases(partial(TritonOps, device, target=Target(80, 108)), "float16")
    assert shared_lens(large, [Span(64, 1), Span(64, 1, shared=64), *[Span(1, 1)] * 6]) == [0] * 8


def test_a_group_with_nan_in_its_prefix_does_not_spoil_its_neighbours(triton_cases):
    group = [Span(64, 1), *[Span(64, 1, shared=64)] * 3]
    case = triton_cases.attention(ONE_HEAD, group + group)
    case.attention.values[case.batch.pages[0]] = torch.nan
    case.run()
    assert case.out.isfinite().all(dim=1).tolist() == [False] * 4 + [True] * 4


@interpreted
def test_the_interpreter_refuses_bfloat16_rather_than_compute_garbage():
    with pytest.raises(InputError, match="bfloat16"):
        TritonOps(torch.device("cpu"), replace(LLAMA_70B, dtype="bfloat16"))


def test_a_card_older_than_ampere_is_refused_by_name(triton_cases):
    with pytest.raises(InputError, match="sm_75"):
        triton_cases.make_ops(LLAMA_70B, target=Target(75, 40))


@pytest.mark.parametrize("format", ["float16", "int4"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_cublas_is_never_given_a_bias_of_another_type(expanding_cases, monkeypatch, format, activation):
    pack = TritonOps.pack
    monkeypatch.setattr(
        TritonOps, "pack", lambda ops, matrix: replace(pack(ops, matrix), bias=matrix.bias.to(ops.device))
    )
    case = expanding_cases.linear(format, 70, 16, 32, activation, bias=True)
    assert case.error() <= case.tolerance


def test_each_page_table_keeps_its_own_groups(triton_cases):
    case = triton_cases.attention(ONE_HEAD, [Span(70, 1), *[Span(70, 1, shared=64)] * 7])
    one_long_prefix = replace(
        case.batch, pages=case.batch.pages * 0, context_lens=case.batch.context_lens + 10
    )
    case.ops.prepare(one_long_prefix, case.attention)
    assert [table.groups.shared_lens[0] for table in case.ops.attention.prepared] == [80, 64]
    assert case.error() <= case.tolerance


def test_a_batch_that_was_not_prepared_is_refused(triton_cases):
    case = triton_cases.attention(ONE_HEAD, [Span(0, 1)])
    with pytest.raises(ValueError, match="prepared"):
        case.ops.attend(case.queries, replace(case.batch), case.attention, case.out)


def test_sequences_that_have_only_freed_pages_in_common_read_none_of_them(triton_cases):
    """Their tables start alike, with page 0 of NaN, so they form a group. The last four truly share."""
    strangers = [Span(cached, 1) for cached in (150, 170, 131, 200)]
    sharers = [Span(140, 1), Span(130, 2, shared=128), Span(141, 1, shared=128), Span(135, 1, shared=128)]
    case = triton_cases.attention(replace(ONE_HEAD, window=40, sinks=True), strangers + sharers)
    assert case.ops.attention.prepared[0].groups.shared_lens.all()
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(
    "chosen",
    [[4] * 1100, [*range(7)] * 17, [0, 3, 5], [1] * 9],
    ids=["one expert", "a pair more than a tile each", "a pair each", "none held"],
)
def test_sorting_gives_each_held_pair_one_place_in_a_tile_of_its_expert(triton_cases, chosen):
    triton_cases.start()
    places = [2, -1, -1, 0, 3, 1, -1]
    tiles = workspace.most_pair_tiles(len(chosen), held=4, tile_pairs=16)
    stale = 99
    out = SortedTokens(*map(triton_cases.integers, ([stale] * tiles, [[stale] * 16] * tiles, [stale])))
    sort_by_expert(
        triton_cases.ops.target, triton_cases.integers(chosen), triton_cases.integers(places), 4, out
    )
    used = [
        (place, tile)
        for place, tile in zip(out.experts.tolist(), out.routed_ids.tolist(), strict=True)
        if place >= 0
    ]
    found = [(place, pair) for place, tile in used for pair in tile if pair != len(chosen)]
    assert out.used.item() == 16 * len(used)
    assert found == sorted(
        (places[expert], pair) for pair, expert in enumerate(chosen) if places[expert] >= 0
    )
