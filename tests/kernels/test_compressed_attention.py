"""DeepSeek V4's kernels, on each back end: compressed attention and hyper-connections."""

import pytest

from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.compressed_attention.cases import CompressedLayer
from tp_engine.layers.hyper_connections.spec import HyperConnections

LAYERS = {
    "window alone": CompressedLayer(ratio=0),
    "picked entries": CompressedLayer(top_k=5, heads=35),
    "all entries": CompressedLayer(ratio=2, overlaps=False),
    "groups longer than a page": CompressedLayer(ratio=16, overlaps=False, window=20),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_prompts_and_decoding_see_their_window_and_the_finished_groups(cases, layer):
    case = cases.compressed_attention(layer, [Span(0, 5), Span(111, 1), Span(30, 3, shared=16)], padding=1)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("is_inverse", [False, True])
def test_heads_turn_their_last_elements(cases, is_inverse):
    case = cases.rotate_heads(CompressedLayer(), 3, is_inverse)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(("streams", "hidden", "is_head"), [(4, 600, False), (3, 37, False), (4, 37, True)])
def test_streams_are_collapsed_and_remixed(cases, streams, hidden, is_head):
    case = cases.hyper_connection(HyperConnections(streams, 3, 0.01), 3, hidden, is_head)
    assert case.error() <= case.tolerance
