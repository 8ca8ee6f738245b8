"""transformers' model, made to take the same discrete decisions as the engine.

A rounding error can tip a router between two experts that are nearly tied, after which the two models are no
longer comparable. So the oracle is given the engine's expert ids, and reports how far each was from its own
choice. The same goes for the keys that a sparse indexer picks. It also rounds its KV cache and its
activations to fp8 wherever the engine did.
"""

import copy
import inspect
import itertools
import re
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch.overrides import TorchFunctionMode

from tests.checkpoints.reference import TABLES, is_rounded_to_fp8, rounded
from tp_engine.kernels.gemm.reference import as_stored

LAYER = re.compile(r"(?<!vision_tower\.encoder)\.layers\.(\d+)$")


class Pass(NamedTuple):
    """The results of one forward over a sequence."""

    logprobs: torch.Tensor  # [positions, vocab] float32, from the first position asked for
    router_scores: dict  # [tokens, experts] for each MoE layer: what its router ranks the experts by
    index_scores: dict  # [tokens, tokens] for each layer with an indexer, and -inf for later keys


class Oracle:
    """One of transformers' models in one type."""

    def __init__(self, model, dtype=torch.float32, fp8_cache_scales=None):
        """`fp8_cache_scales`, if the cache is fp8, has [2, kv_heads, head_dim] for each layer: K and V."""
        self.model = model
        self.fp8_cache_scales = fp8_cache_scales
        if dtype != torch.float32:
            self.model = copy.deepcopy(model)
            for parameter in self.model.parameters():  # Buffers stay float32, as from_pretrained leaves them.
                parameter.data = parameter.data.to(dtype)

    @torch.no_grad()
    def run(self, tokens, records=None, first=0):
        """`records` has a `TokenRecord` for each token. A dense model in 16 bits needs none."""
        routing = ForcedRouting(records, len(tokens))
        with ExitStack() as hooks, routing:
            for name, module in self.model.named_modules():
                if match := LAYER.search(name):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(routing.enter, int(match[1])))
                    )
                if name.endswith(".indexer") and records and records[0].picks:
                    hooks.enter_context(module.register_forward_hook(routing.force_picks))
                if hook := _round_inputs(name, module, records):
                    hooks.enter_context(hook)
            logits = self.model(torch.tensor([tokens]), **self._cache()).logits[0, first:]
        return Pass(logits.float().log_softmax(-1), routing.scores, routing.index_scores)

    def _cache(self):
        """The forward's keyword for a KV cache that rounds to fp8, if one is needed."""
        if self.fp8_cache_scales is None:
            return {}
        cache = transformers.DynamicCache(config=self.model.config)
        update = cache.update

        def store_rounded(keys, values, layer, *rest, **more):
            pairs = zip((keys, values), self.fp8_cache_scales[layer], strict=True)
            stored = [as_stored(x.float(), torch.float8_e4m3fn, scales[:, None]).to(x) for x, scales in pairs]
            return update(*stored, layer, *rest, **more)

        cache.update = store_rounded
        # transformers has renamed this argument within the versions that we support.
        parameters = inspect.signature(self.model.forward).parameters
        return {"cache" if "cache" in parameters else "past_key_values": cache}


def with_scaled_matrices(model, gain):
    """A copy of the model in which the matrices of every layer are `gain` times as large."""
    scaled = copy.deepcopy(model)
    for name, parameter in scaled.named_parameters():
        if parameter.dim() >= 2 and not TABLES.search(name) and not name.endswith("bias"):
            parameter.data *= gain
    return scaled


class ForcedRouting(TorchFunctionMode):
    """Answers each router's top-k with the engine's expert ids, and keeps the scores that it was asked about.

    Every family's router calls `topk` on [tokens, experts]. One with groups first calls it on
    [tokens, groups, experts in a group], before any expert is masked, and then on [tokens, groups].
    DeepSeek V2's makes the first of those calls with `max`.
    """

    def __init__(self, records, tokens):
        super().__init__()
        self.records = records
        self.tokens = tokens
        self.layer = None
        self.scores = {}
        self.index_scores = {}
        self._last_ranked = None

    def enter(self, layer, *_):
        self.layer = layer

    def force_picks(self, indexer, inputs, own_picks):
        """Replace an indexer's output, and keep the scores that it has just ranked."""
        self.index_scores[self.layer] = self._last_ranked[0].float()
        return picks_of(self.records, self.layer)[None].to(own_picks)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.topk:
            self._last_ranked = args[0]
        if function is torch.Tensor.max and args[0].dim() == 3 and len(args[0]) == self.tokens:
            self.scores.setdefault(self.layer, args[0].flatten(1).float())
        if function not in (torch.topk, torch.Tensor.topk) or len(args[0]) != self.tokens:
            return result
        assert self.records, "an MoE can be checked only under mpirun, where the probes see its expert ids"
        ranked = args[0]
        scores = self.scores.setdefault(self.layer, ranked.flatten(1).float())
        if ranked.shape != scores.shape:
            return result
        ids = expert_ids_of(self.records, self.layer)
        return torch.return_types.topk((scores.gather(1, ids).to(ranked), ids))


def expert_ids_of(records, layer):
    """[tokens, top_k] int64."""
    return torch.stack([record.expert_ids[layer] for record in records]).long()


def picks_of(records, layer):
    """[tokens, index_topk] int64."""
    return torch.stack([record.picks[layer] for record in records]).long()


def picking_shortfalls(scores, picks):
    """[tokens]: by how much the best key that was passed over beats the worst that was picked, or else 0."""
    is_picked = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, picks.clamp(min=0), True)
    gaps = scores.masked_fill(is_picked, -torch.inf).amax(1) - scores.masked_fill(~is_picked, torch.inf).amin(
        1
    )
    has_too_few = is_picked.sum(1) < scores.isfinite().sum(1).clamp(max=picks.shape[1])
    return gaps.nan_to_num(nan=torch.inf).clamp(min=0).masked_fill(has_too_few, torch.inf)


def routing_shortfalls(scores, ids, groups=1, top_groups=1, group_top_k=2):
    """[tokens]: by how much a score would have to change for `ids` to be the router's choice. 0 if they are.

    `scores` is [tokens, experts]. With groups, each set of groups that holds the ids is considered.
    """
    is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids, True)
    worst_chosen = scores.gather(1, ids).amin(1)
    group_of = torch.arange(scores.shape[1]) // (scores.shape[1] // groups)
    # A group ranks by the sum of its best scores. Their mean moves only as far as one score does.
    group_scores = scores.unflatten(1, (groups, -1)).topk(group_top_k).values.mean(2)
    candidates = []
    for kept in map(torch.tensor, itertools.combinations(range(groups), top_groups)):
        is_open = torch.isin(group_of, kept)
        best_passed_over = scores.masked_fill(is_chosen | ~is_open, -torch.inf).amax(1)
        best_closed_group = group_scores.index_fill(1, kept, -torch.inf).amax(1)
        gap = torch.maximum(
            best_passed_over - worst_chosen, best_closed_group - group_scores[:, kept].amin(1)
        )
        candidates.append(gap.masked_fill((is_chosen & ~is_open).any(1), torch.inf))
    has_repeats = is_chosen.sum(1) < ids.shape[1]
    return torch.stack(candidates).amin(0).clamp(min=0).masked_fill(has_repeats, torch.inf)


def _round_inputs(name, module, records):
    """Hook a module so that it rounds its matmuls' inputs to fp8, for the tokens where the engine did."""
    is_experts = name.endswith(".experts")
    if not is_experts and not (isinstance(module, torch.nn.Linear) and is_rounded_to_fp8(f"{name}.weight")):
        return None
    part = "experts" if is_experts else "dense"
    rounds = torch.tensor([part in record.fp8_parts for record in records or ()])
    if not rounds.any():
        return None

    def replace_rows(module, args, kwargs, output):
        with Fp8Inputs(in_blocks=any("in blocks" in record.fp8_parts for record in records)):
            with_rounding = module.forward(*args, **kwargs)
        return torch.where(rounds[:, None], with_rounding, output)

    return module.register_forward_hook(replace_rows, with_kwargs=True)


class Fp8Inputs(TorchFunctionMode):
    """Rounds the left operand of each matmul to fp8, with a scale for each token or for each block of one."""

    def __init__(self, in_blocks):
        super().__init__()
        self.in_blocks = in_blocks

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.nn.functional.linear, torch.Tensor.matmul, torch.Tensor.__matmul__):
            x = args[0]
            blocks = x.float().split(128 if self.in_blocks else x.shape[-1], dim=-1)
            args = (torch.cat([rounded(block, "fp8") for block in blocks], dim=-1).to(x), *args[1:])
        return function(*args, **kwargs or {})
