"""RoPE, the KV write and attention together, since the layout within a page is the back end's own."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.standard import Cases
from tp_engine.kernels.runtime.cpu.backend import NumbaOps

MIXED = [Span(0, 21), Span(9, 1), Span(70, 19), Span(0, 1), Span(33, 2)]
# Two groups with a loner between them. The second sequence leaves the first one's pages early.
GROUPS = [
    Span(90, 1),
    Span(75, 1, shared=72),
    Span(72, 1, shared=72),
    Span(10, 1),
    Span(66, 1),
    Span(81, 1, shared=64),
    Span(64, 1, shared=64),
    Span(65, 1, shared=64),
]


def assert_matches(case):
    assert case.error() <= case.tolerance


def assert_matches_through_sharing(case):
    assert_matches(case)
    if hasattr(case.ops, "attention"):  # The Triton back end shares only if that pays.
        assert case.ops.attention.prepared[0].groups.shared_lens.any()


@pytest.mark.parametrize(
    "layer",
    [
        Layer(heads=2, kv_heads=2, head_dim=2, page_size=1),
        Layer(heads=6, kv_heads=2, head_dim=10, page_size=2),
        Layer(heads=7, kv_heads=1, head_dim=64, page_size=16),
        Layer(heads=2, kv_heads=1, head_dim=96, page_size=128),
        Layer(heads=2, kv_heads=1, head_dim=128, page_size=32),
        Layer(heads=1, kv_heads=1, head_dim=256, page_size=8),
    ],
    ids=lambda layer: f"{layer.heads}/{layer.kv_heads}x{layer.head_dim}-page{layer.page_size}",
)
def test_prefill_and_decode_share_a_padded_batch(cases, layer):
    assert_matches(cases.attention(layer, MIXED, padding=1))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 13},
        {"softcap": 1.5},
        {"qk_norm": True},
        {"rotary_dim": 6, "qk_norm": True},
        {"cache": "fp8", "has_kv_scales": True, "rotary_dim": 6},
        {"sinks": True, "softcap": 1.5, "window": 13},
        {"normalizes_values": True, "qk_norm": True},
        {"writes_cache": False, "qk_norm": True},
        {"page_gap": 48},
    ],
    ids=str,
)
def test_layer_options_match_the_reference(cases, options):
    assert_matches(cases.attention(Layer(heads=2, kv_heads=1, **options), MIXED[1:4]))


@pytest.mark.parametrize("cache", ["float16", "bfloat16"])
def test_a_16_bit_cache_serves_float32_activations(logit_cases, cache):
    case = logit_cases.attention(Layer(heads=2, kv_heads=1, cache=cache), MIXED[:2])
    assert case.error() <= 2 * case.tolerance  # The interpreter truncates to bfloat16, where a GPU rounds.


def test_a_soft_cap_does_not_hide_a_key_that_overflows_float16(triton_cases):
    cases = triton_cases
    case = cases.attention(Layer(heads=1, kv_heads=1, softcap=30.0), [Span(0, 1)])
    qkv = cases.activations(1, 3 * 16)
    qkv[0, [16, 24]] = 60000.0  # Turned by 45 degrees, this pair reaches 84,853.
    cos_sin = cases.put(torch.full((1, 16), 0.5**0.5))
    case.ops.rope_and_attend(qkv, cos_sin, case.batch.positions, case.batch, case.attention, case.out)
    assert case.out.isnan().all()


@pytest.mark.parametrize("new", [1, 4])
@pytest.mark.parametrize("window", [0, 70])
def test_few_long_sequences_decode_and_verify(cases, new, window):
    assert_matches(cases.attention(Layer(heads=3, kv_heads=1, window=window), [Span(270, new), Span(2, 1)]))


@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize("page_size", [4, 32, 1024])
def test_cpu_threads_that_split_a_long_context_give_the_bits_of_one_that_prefills_it(window, page_size):
    layer = Layer(heads=3, kv_heads=1, page_size=page_size, window=window, cache="bfloat16")

    def last_row(threads, new):
        spans = [Span(0, 1), Span(2100 - new, new)]
        case = Cases(partial(NumbaOps, threads=threads), "float32").attention(layer, spans)
        assert_matches(case)
        case.run()  # A second launch finds the splits' counters as the first did.
        return case.out[-1]

    whole = last_row(1, 900)
    for threads, new in ((1, 1), (3, 1), (2, 2), (7, 1)):
        assert torch.equal(last_row(threads, new), whole)


@pytest.mark.parametrize("new", [1, 30])
def test_freeing_the_pages_behind_the_window_changes_no_bit(each_back_end, new):
    """They become page 0, which holds NaN. The windows begin at a page's start, middle and end."""
    layer = Layer(heads=2, kv_heads=1, window=9, page_gap=16)
    spans = [Span(200, new), Span(41, 1), Span(43, 2)]
    freed = each_back_end.attention(layer, spans)
    kept = each_back_end.attention(replace(layer, frees_pages=False), spans)
    assert_matches(freed)
    kept.run()
    assert (freed.batch.pages == 0).sum() == 48 + 8 + 8
    assert torch.equal(freed.out, kept.out)


def test_a_sink_counts_once_in_a_context_that_is_split(each_back_end):
    assert_matches(
        each_back_end.attention(Layer(heads=3, kv_heads=1, page_size=16, sinks=True), [Span(600, 1)])
    )


def test_a_sink_counts_once_beside_a_shared_prefix(each_back_end):
    assert_matches_through_sharing(each_back_end.attention(Layer(heads=3, kv_heads=1, sinks=True), GROUPS))


def test_a_back_end_sized_for_the_largest_layer_serves_a_smaller_one(each_back_end):
    largest = {"heads": 8, "kv_heads": 1, "head_dim": 512}
    cases = Cases(lambda extents: each_back_end.make_ops(replace(extents, **largest)), each_back_end.dtype)
    for layer in Layer(**largest, page_size=16), Layer(heads=8, kv_heads=4, head_dim=24, window=20):
        assert_matches(cases.attention(layer, [Span(40, 1), Span(0, 18)]))


@pytest.mark.parametrize("options", [{}, {"window": 20, "softcap": 2.0}], ids=str)
def test_several_groups_share_prefixes_in_one_batch(cases, options):
    assert_matches_through_sharing(cases.attention(Layer(heads=3, kv_heads=1, **options), GROUPS, padding=1))


def test_a_group_verifies_drafts_of_uneven_length_across_tiles(cases):
    spans = [Span(130, 3), *(Span(128 + index, 1 + index % 3, shared=128) for index in range(7))]
    assert_matches_through_sharing(cases.attention(Layer(heads=5, kv_heads=1, page_size=16), spans))


def test_a_prefill_among_sharing_sequences_attends_by_itself(cases):
    spans = [Span(64, 1), *(Span(66, new, shared=64) for new in (1, 1, 20, 1, 1, 1, 1))]
    assert_matches_through_sharing(cases.attention(Layer(heads=2, kv_heads=1, page_size=16), spans))


def test_more_query_heads_than_a_tile_has_rows_still_decode(cases):
    assert_matches(cases.attention(Layer(heads=71, kv_heads=1, head_dim=4), [Span(5, 1), Span(0, 2)]))


def test_padding_tokens_write_nowhere(cases):
    case = cases.attention(Layer(), [Span(0, 3)], padding=2)
    for cache in case.attention.keys, case.attention.values:
        assert cache[0].isnan().all()
        assert cache.isfinite().sum() == 3 * 2 * 16


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_last_page_of_a_pool_above_2_to_the_31_elements_is_reached(logit_cases, tokens):
    """It takes 4 GiB on a GPU. On the host, pages that are never touched cost nothing."""
    cases = logit_cases
    results = []
    case = cases.attention(Layer(heads=2, kv_heads=1, page_size=32, cache="fp8"), [Span(0, tokens)])
    qkv = cases.activations(tokens, 4 * 16)
    cos_sin = cases.put(cases.random(tokens, 16))
    for pages in (2, 2**31 // (32 * 16) + 2):
        keys, values = (case.ops.empty((pages, 1, 32, 16), torch.float8_e4m3fn) for _ in "kv")
        last_page = keys[-1].view(torch.uint8).zero_()
        attention = replace(case.attention, keys=keys, values=values)
        batch = cases.batch([range(tokens)], [[pages - 1]], 32)
        own = qkv.clone()
        out = case.out.clone()
        case.ops.prepare(batch, attention)
        case.ops.rope_and_store(own, cos_sin, batch, attention)
        case.ops.attend(own[:, : 2 * 16], batch, attention, out)
        results.append((out, last_page))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)


def test_an_fp8_cache_rounds_to_even_and_saturates(cases):
    """A lone token attends to its own value, so the output is what the cache made of it."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    sizes = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([1e-4, 470.0, 60000.0])])
    values = torch.stack([sizes, -sizes])
    case = cases.attention(Layer(heads=2, kv_heads=2, head_dim=256, cache="fp8"), [Span(0, 1)])
    qkv = cases.blank(1, 6 * 256).zero_()
    qkv[0, 4 * 256 :] = values.flatten()
    case.ops.rope_and_store(qkv, cases.put(torch.ones(1, 256)), case.batch, case.attention)
    case.run()
    expected = qkv[:, 4 * 256 :].float().clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(case.out.float(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(heads=6, kv_heads=2, page_size=16, qk_norm=True, rotary_dim=8, sinks=True, has_kv_scales=True),
        Layer(
            heads=1, kv_heads=1, head_dim=24, page_size=16, cache="fp8", normalizes_values=True, window=150
        ),
        Layer(heads=2, kv_heads=1, page_size=16, writes_cache=False, has_kv_scales=True),
    ],
    ids=["grouped", "windowed", "borrowed"],
)
@pytest.mark.parametrize(
    "spans",
    [[Span(400, 1), Span(0, 1)], [Span(330, 1), *[Span(66, 1, shared=64)] * 5, Span(9, 1)], [Span(9, 3)]],
    ids=["split", "sharing", "drafts"],
)
def test_rope_and_attention_in_one_call_match_the_reference(each_back_end, layer, spans):
    case = each_back_end.attention(layer, spans, padding=1, with_rope=True)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("window", [0, 13])
def test_a_bidirectional_block_sees_all_of_itself(cases, window):
    """These are DFlash's blocks. The first crosses a KV tile's edge, and the last two share a prefix."""
    spans = [Span(509, 6), Span(0, 6), Span(70, 6), Span(66, 6, shared=64)]
    layer = Layer(heads=2, kv_heads=1, window=window, is_causal=False, frees_pages=False)
    assert_matches(cases.attention(layer, spans, padding=1, with_rope=True))
