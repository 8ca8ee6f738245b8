"""The intermediate tensors that each rank of a pipeline stage sends to the same TP rank of the next.

Most models send only the residual stream. Gemma 4 also sends its per-layer inputs, and the new keys and
values of each layer whose KV cache a later stage reads. That stage keeps a copy of the cache. GLM-5.2 sends
an indexer's picks if the next stage begins with a layer that shares them.
"""

from tp_engine.declarations.activations import QKV, RESIDUAL, Buffer, BufferSize
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.scope import Declarations
from tp_engine.declarations.stages import Stage
from tp_engine.declarations.vision import DEEPSTACK
from tp_engine.kv_cache.spec import CacheId, PagedKV
from tp_engine.layers.hyper_connections.spec import STREAMS
from tp_engine.layers.per_layer_embedding.spec import LAYER_INPUTS
from tp_engine.layers.specs import AttentionSpec, LayerEmbeddingSpec


def lent_buffer(layer: int) -> Buffer:
    """Return the buffer that carries a layer's K and V to a later stage.

    It is [tokens, 2 * kv_heads * head_dim], with the keys and then the values, before any norm or RoPE.
    """
    return Buffer(f"lent_kv.{layer}")


def borrowed_caches(arch: Architecture, layers: range) -> dict[int, AttentionSpec]:
    """Return the attention spec of each earlier layer whose KV cache one of `layers` reads."""
    owners = {attention.reads_cache_of for layer in layers for attention in _attentions(arch, layer)}
    earlier = sorted(owner for owner in owners if owner is not None and owner < layers.start)
    return {owner: attention for owner in earlier for attention in _attentions(arch, owner)}


def declare_hand_over(
    arch: Architecture, stage: Stage, own: Declarations, whole: Declarations
) -> tuple[tuple[Collective, ...], tuple[Collective, ...]]:
    """Add to `own` what a stage needs from the `whole` model beyond its layers.

    Return the stage's receives and its sends.
    """
    received = {} if stage.is_first else _crossing(arch, stage.layers.start, whole)
    sent = {} if stage.is_last else _crossing(arch, stage.layers.stop, whole)
    own.buffers |= received | sent
    for layer, attention in borrowed_caches(arch, stage.layers).items():
        norms = (f"layers.{layer}.q_norm", f"layers.{layer}.k_norm")
        own.weights += [weight for weight in whole.weights if weight.name in norms]
        own.caches[CacheId(layer)] = whole.caches[CacheId(layer)]
        own.ropes.add(attention.rope)
        own.buffers[QKV] = whole.buffers[QKV]
    receives = tuple(Collective(Exchange.RECEIVE, buffer.name) for buffer in received)
    sends = tuple(Collective(Exchange.SEND, buffer.name) for buffer in sent)
    return receives, sends


def _crossing(arch: Architecture, cut: int, whole: Declarations) -> dict[Buffer, BufferSize]:
    """Return the buffers that are written before layer `cut` and read from that layer on."""
    hidden_states = STREAMS if arch.hyper_connections else RESIDUAL
    buffers = {hidden_states: whole.buffers[hidden_states]}
    if any(isinstance(block, LayerEmbeddingSpec) for block in arch.input_blocks):
        buffers[LAYER_INPUTS] = whole.buffers[LAYER_INPUTS]
    if arch.vision and cut < len(arch.vision.deepstack):
        buffers[DEEPSTACK] = whole.buffers[DEEPSTACK]
    for branch in arch.layers[cut].branches:
        buffers |= {buffer: whole.buffers[buffer] for buffer in branch.block.carried_buffers}
    for layer in borrowed_caches(arch, range(cut, len(arch.layers))):
        cache = whole.caches[CacheId(layer)]
        assert isinstance(cache, PagedKV)
        buffers[lent_buffer(layer)] = BufferSize(2 * cache.kv_heads * cache.head_dim)
    return buffers


def _attentions(arch: Architecture, layer: int) -> list[AttentionSpec]:
    blocks = (branch.block for branch in arch.layers[layer].branches)
    return [block for block in blocks if isinstance(block, AttentionSpec)]
