"""The formats that published files are read into."""

import pytest
import torch

from tp_engine.kernels.gemm import reference
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.gemm.planes import pack_bits, sort_columns, unpack_bits
from tp_engine.kernels.moe.cases import Mixture
from tp_engine.kernels.ops import Matrix
from tp_engine.quantization.formats import PUBLISHED_FORMATS, WeightFormat


def columns_for(name):
    """Two blocks or a few groups."""
    format = GROUPED_FORMATS[name]
    return 256 if format.indexed_groups else 2 * format.block or 3 * format.column_unit


@pytest.mark.parametrize("name", GROUPED_FORMATS)
def test_matmuls_embedding_and_experts_match_the_reference(each_back_end, name):
    check_every_use(each_back_end, name)


@pytest.mark.parametrize("name", ["nvfp4", "q5_k", "q6_k", "gptq-8", "act-order", "iq4_nl", "q3_k"])
def test_so_do_they_in_a_float32_model_on_a_cpu(numba_cases, name):
    check_every_use(numba_cases, name)


@pytest.mark.parametrize(
    "format", ["iq2_xs", "ternary", WeightFormat("int3", "float16", 128, "zeros")], ids=str
)
def test_the_rare_formats_match_the_reference(each_back_end, format):
    """They have a table with a unit and groups of 16, the widest groups, and GPTQ's three bits."""
    case = each_back_end.linear(format, 3, 37, 512)
    assert case.error() <= case.tolerance


def check_every_use(cases, name):
    columns = columns_for(name)
    uses = [
        cases.linear(name, 1, 37, columns, bias=True),
        cases.linear(name, 9, 2 * 19, columns, "silu", bias=True),
        cases.linear(name, 70, 19, columns),
        cases.embed(name, tokens=5, rows=37, width=columns - 9),
        cases.experts(Mixture(name, experts=2, top_k=1, hidden=20, width=9, bias=True, first_column=3), 3),
    ]
    assert [use.error() <= use.tolerance for use in uses] == [True] * len(uses)


@pytest.mark.parametrize("columns", [32, 96, 224, 256])
def test_sorting_any_shard_of_an_act_order_matrix_keeps_its_products(numba_cases, columns):
    numba_cases.start()
    matrix = numba_cases.plain_matrix("act-order", 5, columns)
    ordered = sort_columns(matrix)
    x = numba_cases.random(3, columns)
    gathered = torch.nn.functional.pad(x, (0, 1))[:, ordered.order[0].long()]  # -1 picks the added zero.
    torch.testing.assert_close(reference.linear(gathered, ordered), reference.linear(x, matrix))
    assert (ordered.format, ordered.columns) == matrix.format.with_sorted_columns(columns)


def test_an_act_order_group_with_too_many_columns_is_refused(numba_cases):
    numba_cases.start()
    matrix = numba_cases.plain_matrix("act-order", 5, 96)
    matrix.group_of.zero_()
    with pytest.raises(ValueError, match="groups do not fit"):
        sort_columns(matrix)


def test_the_reference_reads_each_bit_where_the_layout_says():
    """Worked by hand, since the kernels are only ever compared with the reference."""

    def first_weights(format, *planes):
        return reference.weights(Matrix.of(format, planes))[0, :4].tolist()

    nibbles = torch.tensor([[0xF1, 0x87] + [0] * 14], dtype=torch.uint8)  # 1, 15, 7, 8
    high = torch.tensor([[0b0110] + [0] * 3], dtype=torch.uint8)
    scale = torch.tensor([[2.0]]).half()
    assert first_weights(PUBLISHED_FORMATS["q5_0"], nibbles, high, scale) == [-30, 30, 14, -16]
    assert first_weights(PUBLISHED_FORMATS["q4_1"], nibbles, scale, -scale) == [0, 28, 12, 14]
    exponent = torch.tensor([[129]], dtype=torch.uint8)
    assert first_weights(PUBLISHED_FORMATS["mxfp4"], nibbles, exponent) == [2, -24, 24, 0]
    zero = torch.tensor([[-7]], dtype=torch.int8)
    assert first_weights(WeightFormat("int4", "float16", 32, "zeros"), nibbles, scale, zero) == [
        0,
        28,
        12,
        14,
    ]


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_packing_bits_undoes_unpacking(bits):
    packed = torch.arange(256, dtype=torch.uint8).view(2, -1)
    assert torch.equal(pack_bits(unpack_bits(packed, bits), bits), packed)


@pytest.mark.parametrize(
    ("name", "bits_in_file"),
    [
        ("fp8-block", 8),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("q8_0", 8.5),
        ("q4_1", 5),
        ("q5_0", 5.5),
        ("q5_1", 6),
        ("iq4_nl", 4.5),
        ("iq4_xs", 4.25),
        ("q3_k", 3.4375),
        ("q4_k", 4.5),
        ("q5_k", 5.5),
        ("q6_k", 6.5625),
        ("awq", 4 + 20 / 128),
    ],
)
def test_a_format_takes_at_most_4_percent_more_memory_than_its_file(name, bits_in_file):
    assert GROUPED_FORMATS[name].size(4096, 4096) * 8 / 4096**2 <= 1.04 * bits_in_file


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (("int7", "float16", 32), "unknown type"),
        (("int4", "float16"), "needs groups"),
        (("int4", "float16", 24), "multiple of 16"),
        (("int5", "float16", 16), "multiple of 32"),
        (("e2m1", "fp8", 16, "zeros"), "only integer codes"),
        (("int6", "int8", 32, None, 48), "whole groups"),
    ],
)
def test_a_format_that_no_kernel_reads_is_refused_with_the_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        WeightFormat(*fields)
