"""Watches an engine from inside its ranks, for what its answers do not show.

The reference needs each token's experts and keys, and whether it was rounded to fp8. These are copied out
by work that is queued among the kernels, so a graph records it too. Each replay of a graph is also compared
with an eager forward. The probes reach only ranks that run this module, as those under mpirun do.
"""

from collections import defaultdict
from functools import cache, wraps
from typing import NamedTuple

import torch

EXPERT_IDS = "probe: expert ids of layer "  # With a layer's number, a key of a runner's buffers.
PICKS = "probe: picks of layer "  # The same for an indexer.
FP8_PARTS = ("dense", "experts", "in blocks")  # The last says that each 128 columns had a scale.


class TokenRecord(NamedTuple):
    """What the engine did with one token."""

    expert_ids: dict  # [top_k] for each MoE layer
    picks: dict  # [index_topk] for each layer with an indexer: the positions that it chose, and then -1
    fp8_parts: frozenset  # Those of FP8_PARTS whose inputs were rounded to fp8.


class Probes:
    """What has been seen since the last `reset`, in this process."""

    def __init__(self):
        self.fp8_flags = None  # [FP8_PARTS] bool, on the device: which have rounded their inputs in this step
        self.reset()

    def reset(self):
        self.steps = []  # (chunks, expert ids, picks, fp8 flags), of each step that the leader launched
        self.graph_differences = []  # For each replay, whether it differed from the eager forward.

    def install(self, triton):
        """Call it on every rank, before any engine starts. Its imports start MPI."""
        from tp_engine.engine.leader import Leader
        from tp_engine.layers.indexer.layer import Indexer
        from tp_engine.layers.moe.layer import MoEBlock
        from tp_engine.worker.model_runner import ModelRunner

        _wrap(MoEBlock, "run_experts", _keep_expert_ids)
        _wrap(Indexer, "forward", _keep_picks)
        _wrap(Leader, "_launch", self._record_step)
        _wrap(ModelRunner, "_run", self._compare_graph)
        if triton:
            from tp_engine.kernels.gemm.gpu import dispatch as linear
            from tp_engine.kernels.moe.gpu import dispatch as experts

            _wrap(linear, "quantize", self._flag_dense)
            _wrap(experts, "quantize", self._flag_experts)

    def records(self, sequences):
        """A `TokenRecord` for each token of each (prompt, tokens), or None if the leader is another process.

        A token that was computed twice, after a failed step or a rejected draft, has its last record. One
        that came from the prefix cache has the record of the first request that computed it.
        """
        if not self.steps:
            return [None] * len(sequences)
        by_prompt = defaultdict(dict)
        for chunks, expert_ids, picks, flags in self.steps:
            expert_ids = {layer: ids.cpu() for layer, ids in expert_ids.items()}
            picks = {layer: positions.cpu() for layer, positions in picks.items()}
            parts = frozenset(part for part, is_set in zip(FP8_PARTS, flags.tolist(), strict=True) if is_set)
            places = [
                (prompt, position)
                for prompt, it in chunks
                for position in range(it.start, it.end + len(it.drafts))
            ]
            for row, (prompt, position) in enumerate(places):
                own_ids = {layer: ids[row] for layer, ids in expert_ids.items()}
                own_picks = {layer: positions[row] for layer, positions in picks.items()}
                by_prompt[prompt][position] = TokenRecord(own_ids, own_picks, parts)

        def record_of(prompt, position):
            prefix = prompt[: position + 1]
            sharers = (other for other in (prompt, *by_prompt) if other[: len(prefix)] == prefix)
            return next(by_prompt[other][position] for other in sharers if position in by_prompt[other])

        return [[record_of(tuple(prompt), at) for at in range(len(tokens))] for prompt, tokens in sequences]

    def _record_step(self, launch, leader, step):
        runner = leader.ranks.runner
        flags = self._flags_on(runner.ops.device).zero_()
        launch(leader, step)
        chunks = [
            (tuple(chunk.seq.prompt.tokens), chunk)  # The step before may still move its positions back.
            for chunk in step.chunks
        ]

        def by_layer(prefix):
            names = {layer: f"{prefix}{layer}" for layer in range(len(runner.shard.arch.layers))}
            return {layer: runner.buffers[it].clone() for layer, it in names.items() if it in runner.buffers}

        self.steps.append((chunks, by_layer(EXPERT_IDS), by_layer(PICKS), flags.clone()))

    def _flag(self, part, quantize, target, x, scratch, group, *rest):
        for index in (FP8_PARTS.index(it) for it in ([part, "in blocks"] if group else [part])):
            self._flags_on(x.device)[index : index + 1].fill_(True)
        return quantize(target, x, scratch, group, *rest)

    def _flag_dense(self, *arguments):
        return self._flag("dense", *arguments)

    def _flag_experts(self, *arguments):
        return self._flag("experts", *arguments)

    def _flags_on(self, device):
        if self.fp8_flags is None:  # The warm-up comes first, so this is never within a capture.
            self.fp8_flags = torch.zeros(len(FP8_PARTS), dtype=torch.bool, device=device)
        return self.fp8_flags

    def _compare_graph(self, run, runner, launched, call, *others):
        """Follow the graph of the model's forward by an eager one, on the same inputs and padded shape.

        A later stage overwrites its inputs, and so cannot run twice. In Triton's interpreter, a graph is the
        eager forward itself.
        """
        run(runner, launched, call, *others)
        forward = runner.builder.forward
        if call.segment is not forward or not call.replays or runner.shard.receives:
            return
        if getattr(forward.graphs.captured[call.shape], "func", None) == forward._run_alone:
            return
        outputs = runner.decoder.states(launched.plan.num_tokens)
        replayed = outputs.clone()
        forward._run_alone(call.shape)  # A step reads recurrent states from slots that it does not write.
        self.graph_differences.append((replayed != outputs).any())
        outputs.copy_(replayed)  # The logits are the graph's.


def _keep_expert_ids(run_experts, block, x, choices, *rest, **options):
    """Every layer writes its choices to the same buffer, so each gets one of its own here."""
    context = block.context
    name = f"{EXPERT_IDS}{context.layer}"
    if name not in context.buffers:
        context.buffers[name] = torch.zeros_like(block.topk_ids)
    context.copy(choices.ids, context.buffers[name][: len(x)])
    run_experts(block, x, choices, *rest, **options)


def _keep_picks(forward, indexer, x, step):
    forward(indexer, x, step)
    context = indexer.context
    name = f"{PICKS}{context.layer}"
    if name not in context.buffers:
        context.buffers[name] = torch.zeros_like(indexer.selected)
    context.copy(indexer.selected[: len(x)], context.buffers[name][: len(x)])


@cache  # So that it is done once, however often the probes are installed.
def _wrap(owner, name, wrapper):
    """Replace a function by `wrapper`, which is given the original as its first argument."""
    original = getattr(owner, name)
    setattr(
        owner, name, wraps(original)(lambda *arguments, **options: wrapper(original, *arguments, **options))
    )


PROBES = Probes()
