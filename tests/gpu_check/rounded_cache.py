"""transformers with its KV cache rounded as the engine's is."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tp_engine.kernels.ops import torch_dtype


def logprobs_with_rounded_cache(model: Any, ids: Tensor, kv_dtype: str) -> Tensor:
    """[batch, positions, vocabulary] from transformers' model, whose keys and values pass through a type."""
    import transformers

    cache = transformers.DynamicCache(config=model.config)
    cache.update = partial(_store_rounded, cache.update, torch_dtype(kv_dtype))
    # transformers has renamed this argument within the versions that we support.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits: Tensor = model(ids, **{keyword: cache}).logits
    return logits.log_softmax(-1)


def _store_rounded(
    update: Callable[..., Any], dtype: torch.dtype, keys: Tensor, values: Tensor, *rest: Any, **more: Any
) -> Any:
    largest = torch.finfo(dtype).max
    rounded = [tensor.clamp(-largest, largest).to(dtype).float() for tensor in (keys, values)]
    return update(*rounded, *rest, **more)
