"""Rejoins MLA's kv_b_proj, which llama.cpp's converter splits into a stack for keys and one for values."""

from typing import TYPE_CHECKING

from tp_engine.checkpoints.entry import Entry
from tp_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from tp_engine.checkpoints.gguf.container import StoredTensor
from tp_engine.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

KEYS = "attn_k_b.weight"  # [heads, kv_lora_rank, qk_nope_head_dim]
VALUES = "attn_v_b.weight"  # [heads, v_head_dim, kv_lora_rank]
JOINED = "attn_kv_b.weight"


def take_joined(tensors: dict[str, StoredTensor]) -> dict[str, Entry]:
    """Remove each layer's two stacks from `tensors`, and return them joined, under the joined tensor's name.

    The result is float32, because the engine never keeps this matrix quantized.
    """
    joined = {}
    for layer in [name.removesuffix(KEYS) for name in tensors if name.endswith(KEYS)]:
        if layer + VALUES in tensors:
            keys = tensors.pop(layer + KEYS)
            joined[layer + JOINED] = _join(layer + KEYS, keys, tensors.pop(layer + VALUES))
    return joined


def _join(name: str, keys: StoredTensor, values: StoredTensor) -> Entry:
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise InputError(f"{name} has the shape {list(keys.shape)}, which does not suit its {VALUES}.")
    heads, kv_lora_rank, key_dim = keys.shape

    def load() -> "Tensor":
        import torch

        return torch.cat([_decoded(keys).mT, _decoded(values)], dim=1).flatten(0, 1)

    return Entry(name, (heads * (key_dim + values.shape[1]), kv_lora_rank), "float32", load)


def _decoded(stack: StoredTensor) -> "Tensor":
    from tp_engine.checkpoints.quantized.codecs import decode

    heads, rows, columns = stack.shape
    block_type = BLOCK_TYPES[stack.type.name]
    planes = block_type.read(stack.data.reshape(heads * rows, -1), range(heads * rows), range(columns))
    return decode(planes, block_type.format).float().view(stack.shape)
