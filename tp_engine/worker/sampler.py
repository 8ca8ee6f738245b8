"""The sampler, which turns each rank's vocabulary shard of the logits into tokens and logprobs.

Nothing here waits for the device, except `processed_logprobs` with top-p.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tp_engine.declarations.buffers import edit_piece, mask_bytes
from tp_engine.declarations.collectives import Collective, Exchange
from tp_engine.declarations.drafters import DrafterSpec
from tp_engine.declarations.shapes import Shape
from tp_engine.kernels.ops import Draws, Sampling
from tp_engine.kernels.sampling.reference import distribution
from tp_engine.messages import LogitEdits, Logprob, RequestParams, RowExtras, SamplingBatch, StepPlan
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.head import LogitsHead
from tp_engine.worker.graphs import Graphs
from tp_engine.worker.inputs import Inputs
from tp_engine.worker.passes import Call, Head
from tp_engine.worker.transfer import download, upload

LOWEST_LOGPROB = float(np.finfo(np.float32).min)  # JSON has no -inf.
TOP_RUN = 128  # The ids in a run of `top_logits`.


def noise_of(seeds: NDArray[np.uint64], positions: NDArray[Any]) -> NDArray[np.uint64]:
    """Hash each seed and position (MurmurHash3's finaliser) into the random bits for sampling.

    A token's draw therefore does not depend on the batch, or on any earlier draw.
    """
    bits = seeds + positions.astype(np.uint64) * np.uint64(0xD1B54A32D192ED03)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits = (bits ^ bits >> np.uint64(33)) * np.uint64(multiplier)
    return np.asarray(bits ^ bits >> np.uint64(33))


@dataclass
class Scores:
    """The raw logits that one slice of rows needs for its logprobs, as they are copied to the host."""

    rows: range
    chosen: Tensor  # [rows]
    likelier: Tensor  # [rows]: how many tokens have a higher logit than the chosen one.
    top_values: Tensor  # [rows, top], likeliest first
    top_ids: Tensor  # [rows, top]


@dataclass
class Sample:
    """The sampling state of one step."""

    row_extras: dict[int, RowExtras]  # By row. Only rank 0 has any.
    # Whether each rank samples from its own shard, so that only the candidates are gathered.
    is_plain: bool
    scores: list[Scores] = field(default_factory=list)

    def extras(self, rows: range) -> dict[int, RowExtras]:
        """The rows in this slice that have extras, numbered from the slice's start."""
        extras = self.row_extras
        if not extras:
            return {}
        return {row - rows.start: extras[row] for row in rows if row in extras}

    def logprobs(self, normalizers: list[float]) -> dict[int, Logprob]:
        """The logprobs by row, given each row's LSE. The scores must have reached the host."""
        logprobs = {}
        for scores in self.scores:
            chosen = scores.chosen.tolist()
            likelier = scores.likelier.tolist()
            top_values = scores.top_values.tolist()
            top_ids = scores.top_ids.tolist()
            for index, extras in self.extras(scores.rows).items():
                if extras.top_logprobs is None:
                    continue
                row = scores.rows[index]
                logits = [chosen[index], *top_values[index][: extras.top_logprobs]]
                value, *top = (max(logit - normalizers[row], LOWEST_LOGPROB) for logit in logits)
                pairs = list(zip(top_ids[index], top, strict=False))
                logprobs[row] = Logprob(value, pairs, rank=1 + int(likelier[index]))
        return logprobs


class SamplingHead(Head):
    """A head that computes logits and samples a token from each row, a slice of rows at a time.

    Every rank makes the same calls, and ends up with the tokens: the model's in the `sampled` buffer, and a
    drafter's in `guessed`. On rank 0, a row's entry in `checks` is finite only if the model's logits were.
    When logprobs are wanted, that entry is the row's LSE (log-sum-exp).
    """

    def __init__(
        self,
        context: Context,
        lm_head: LogitsHead | None,
        inputs: Inputs,
        graphs: Graphs,
        drafter: DrafterSpec | None = None,
    ) -> None:
        """`lm_head` is None if it belongs to an unsharded `drafter`, which another rank runs."""
        super().__init__(context.ops, context.collectives, graphs)
        self.shard = context.shard
        self.buffers = context.buffers
        self.lm_head = lm_head
        self.inputs = inputs
        self.is_sharded = drafter is None or drafter.is_sharded
        self.target_ids = lm_head.target_ids if lm_head else None
        # The noise of an id depends on its number, which a slice of a smaller vocabulary does not know.
        self.may_be_plain = self.is_sharded and self.target_ids is None and self.shard.tp_size > 1
        self._tokens, self._scores = ("guessed", "guess_scores") if drafter else ("sampled", "checks")
        self._slices = lru_cache(1024)(self._cut_into_slices)
        self._collectives = lru_cache(1024)(self._list_collectives)
        self._draws = lru_cache(1024)(self._view_draws)
        self._candidates = lru_cache(1024)(self._view_candidates)
        # Tensors are cached by identity, and the LM head returns the same one for each number of rows.
        self._draw_from_slice = lru_cache(1024)(self._bind_draw_from_slice)
        self._draw_from_whole = lru_cache(1024)(self._bind_draw_from_whole)

    def call(self, plan: StepPlan, sampling: SamplingBatch | None, rows: int, may_replay: bool) -> Call:
        """Replay a graph if the step needs nothing that a graph cannot hold, and every rank can know that."""
        is_plain = self.may_be_plain and bool(plan.plain_settings)
        has_extras = sampling is not None and bool(sampling.extras)
        is_as_captured = is_plain if self.may_be_plain else not has_extras
        exact = Shape(rows, rows, 1)
        padded = self.graphs.shape_for(exact) if may_replay and is_as_captured else None
        shape = padded or exact
        return Call(self, shape, self._collectives(shape.tokens, is_plain), replays=padded is not None)

    def collectives_at(self, shape: Shape) -> tuple[Collective, ...]:
        return self._collectives(shape.tokens, self.may_be_plain)

    def run(self, shape: Shape) -> None:
        self.sample(shape.tokens, Sample({}, is_plain=True))

    def sample(self, count: int, sample: Sample) -> None:
        """Sample the `count` rows whose inputs are in place."""
        is_plain = self.may_be_plain and sample.is_plain
        for rows in self._slices(count) if self.lm_head else ():
            assert self.lm_head is not None
            inputs = self.inputs.head(count, rows)
            logits = self.lm_head.logits(inputs.rows)
            if is_plain:
                self._draw_from_slice(logits, count, rows)()
                self._choose_among_ranks(rows)
                continue
            if self.is_sharded:
                self.collectives.run("logits")
            if self.shard.rank != 0:
                continue
            self._assemble(logits, self.lm_head.vocab_spans)
            if sample.extras(rows):
                self._draw_with_extras(sample, rows, inputs.sampling)
            else:
                self._draw_from_whole(logits, count, rows)()
        if not is_plain and self.shard.tp_size > 1:
            self.collectives.run(self._tokens)

    def _cut_into_slices(self, count: int) -> list[range]:
        """Split the rows into slices that fit the logits buffer."""
        size = self.inputs.limits.logit_rows
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def _list_collectives(self, count: int, is_plain: bool) -> tuple[Collective, ...]:
        gathered = "candidates" if is_plain else "logits"
        slices = self._slices(count) if self.is_sharded else []
        collectives = [Collective(Exchange.ALL_GATHER, gathered, rows=len(rows)) for rows in slices]
        if not is_plain and self.shard.tp_size > 1:
            collectives.append(Collective(Exchange.BROADCAST, self._tokens, rows=count))
        return tuple(collectives)

    def _bind_draw_from_slice(self, own_logits: Tensor, count: int, rows: range) -> Callable[[], None]:
        mine, _ = self._candidates(len(rows))
        sampling = self.inputs.head(count, rows).sampling
        first_id = self.shard.vocab_spans[self.shard.rank].start
        return self.ops.bind(partial(self.ops.sample, own_logits, sampling, mine, first_id))

    def _bind_draw_from_whole(self, own_logits: Tensor, count: int, rows: range) -> Callable[[], None]:
        logits = self._whole_logits(len(rows)) if self.is_sharded else own_logits
        sampling = self.inputs.head(count, rows).sampling
        return self.ops.bind(partial(self.ops.sample, logits, sampling, self._draws(rows)))

    def _choose_among_ranks(self, rows: range) -> None:
        """Gather each rank's candidate, and keep the best.

        A tie goes to the lowest rank, and so the lowest id.
        """
        self.collectives.run("candidates")
        _, all_ranks = self._candidates(len(rows))
        out = self._draws(rows)
        winners = self.buffers["winning_ranks"][: len(rows)]
        torch.max(all_ranks.scores, 0, out=(out.scores, winners))
        torch.gather(all_ranks.ids, 0, winners[None], out=out.ids[None])

    def _assemble(self, own_logits: Tensor, vocab_spans: list[range]) -> None:
        """Join the gathered shards of the logits into whole rows. With one rank, they usually are already."""
        if not self.is_sharded or (self.shard.tp_size == 1 and self.target_ids is None):
            return
        logits = self._whole_logits(len(own_logits))
        _, gathered = self.collectives.logit_exchange(len(own_logits))
        if self.target_ids is None:
            for span, part in zip(vocab_spans, gathered, strict=True):
                logits[:, span.start : span.stop] = part[:, : len(span)]
            return
        if self.shard.tp_size == 1:
            gathered[0, :, : own_logits.shape[1]] = own_logits
        logits.fill_(-math.inf)
        for span, part in zip(vocab_spans, gathered, strict=True):
            logits.index_copy_(1, self.target_ids[span.start : span.stop], part[:, : len(span)])

    def _whole_logits(self, count: int) -> Tensor:
        return self.buffers["logits"][:count, : self.shard.arch.vocab_size]

    def _draw_with_extras(self, sample: Sample, rows: range, sampling: Sampling) -> None:
        """Sample rows that have logit edits, masks or logprobs."""
        logits = self._whole_logits(len(rows))
        out = self._draws(rows)
        normalizers = self.buffers["normalizers"][: len(rows)]
        self.ops.log_normalizer(logits, normalizers)  # Before a mask can hide a NaN.
        extras = sample.extras(rows)
        top_counts = [extra.top_logprobs for extra in extras.values() if extra.top_logprobs is not None]
        edits = {index: extra.edits for index, extra in extras.items() if extra.edits is not None}
        masks = {index: extra.allowed for index, extra in extras.items() if extra.allowed is not None}

        spare = self.buffers["spare_logits"][: logits.numel()].view(logits.shape)
        edited = logits
        if top_counts and (edits or masks):  # Logprobs are of the logits as the model gave them.
            edited = spare.copy_(logits)
        if edits:
            self._apply_edits(edited, edits)
        if masks:
            self._apply_masks(edited, masks)
        self.ops.sample(edited, sampling, out)
        out.scores.copy_(normalizers)
        for index, extra in extras.items():
            if extra.processed_with:  # `Sample.logprobs` subtracts the normalizer again.
                processed = _processed(edited[index], extra.processed_with, out.ids[index : index + 1])
                logits[index] = processed + normalizers[index]
        if top_counts:
            sample.scores.append(_score(logits, spare, out.ids, rows, extras, top_count=max(top_counts)))

    def _view_draws(self, rows: range) -> Draws:
        part = slice(rows.start, rows.stop)
        return Draws(self.buffers[self._tokens][part], self.buffers[self._scores][part])

    def _view_candidates(self, rows: int) -> tuple[Draws, Draws]:
        """Views of this rank's candidates, [rows], and of every rank's, [ranks, rows]."""

        def draws_in(words: Tensor) -> Draws:
            return Draws(ids=words[..., 2 * rows : 3 * rows], scores=words.view(torch.float64)[..., :rows])

        mine, gathered = self.collectives.candidate_exchange(rows)
        return draws_in(mine), draws_in(gathered)

    def _apply_masks(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        width = mask_bytes(logits.shape[1])
        bits = np.stack([np.frombuffer(allowed, np.uint8, width) for allowed in masks.values()])
        rows = np.fromiter(masks, np.int32)
        self.ops.mask_logits(logits, upload(rows, logits.device), upload(bits, logits.device))

    def _apply_edits(self, logits: Tensor, edits: dict[int, LogitEdits]) -> None:
        """Apply penalties and biases to all rows at once, through flat indices.

        It works in pieces, so that the temporaries stay within the memory plan.
        """
        stride = logits.stride(0)
        flat = logits.as_strided(((len(logits) - 1) * stride + logits.shape[1],), (1,))
        indices = np.concatenate([edit.ids + index * stride for index, edit in edits.items()])
        penalties = np.concatenate([edit.penalties for edit in edits.values()])
        addends = np.concatenate([edit.addends for edit in edits.values()])
        size = edit_piece(len(self.buffers["logits"]), logits.shape[1])
        for start in range(0, len(indices), size):
            piece = slice(start, start + size)
            _edit(flat, LogitEdits(indices[piece], penalties[piece], addends[piece]))


def _edit(flat_logits: Tensor, edits: LogitEdits) -> None:
    """Apply the edits in place. This takes 24 bytes of device memory for each edit."""
    indices, penalties, addends = (upload(column, flat_logits.device) for column in edits)
    values = flat_logits.gather(0, indices)
    # One of the two parts is 0. On a CPU this is several times as fast as `torch.where`.
    positive_part = values.clamp(min=0).div_(penalties)
    values.clamp_(max=0).mul_(penalties).add_(positive_part)
    flat_logits.scatter_(0, indices, values.add_(addends))


def _processed(logits: Tensor, params: RequestParams, drawn: Tensor) -> Tensor:
    """Return the logprobs of the distribution from which a row's token was `drawn`.

    As in vLLM, a greedy row gets those of its edited logits.
    """
    scores = logits.double() / (params.temperature or 1)
    if params.temperature and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0):
        is_cut = distribution(logits, params.temperature, params.top_k, params.top_p, params.min_p) == 0
        is_cut.index_fill_(0, drawn.long(), False)  # The kernel may round a token at the edge the other way.
        scores.masked_fill_(is_cut, -math.inf)
    return scores.log_softmax(0)


def top_logits(logits: Tensor, count: int, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(count)` for [rows, vocab]. `spare` is as large, contiguous, and overwritten.

    On a CPU `topk` is slow, so it is given only the `count` runs of ids with the highest maxima, and the ids
    after the last whole run.
    """
    rows, vocab = logits.shape
    runs, rest = divmod(vocab, TOP_RUN)
    if logits.is_cuda or not 0 < 8 * count <= runs:
        values, ids = logits.topk(count)
        return values, ids
    by_run = logits[:, : runs * TOP_RUN].unflatten(1, (runs, TOP_RUN))
    maxima = torch.amax(by_run, 2, out=spare.view(-1)[: rows * runs].view(rows, runs))
    chosen = pad(maxima.topk(count).indices, (0, 1), value=runs)  # [rows, count + 1]
    candidates = spare.view(-1)[: rows * (count + 1) * TOP_RUN].view(rows, count + 1, TOP_RUN)
    torch.gather(by_run, 1, chosen[:, :count, None].expand(-1, -1, TOP_RUN), out=candidates[:, :count])
    candidates[:, count, :rest] = logits[:, runs * TOP_RUN :]
    values, places = candidates.flatten(1)[:, : count * TOP_RUN + rest].topk(count)
    return values, chosen.gather(1, places // TOP_RUN).mul_(TOP_RUN).add_(places % TOP_RUN)


def _score(
    logits: Tensor, spare: Tensor, tokens: Tensor, rows: range, extras: dict[int, RowExtras], top_count: int
) -> Scores:
    """Start downloading what logprobs need: the chosen token's logit and rank, and the top logits.

    `spare` has the shape of `logits`, [rows, vocab], and is overwritten.
    """
    targets = np.full(len(rows), -1)
    for index, extra in extras.items():
        if extra.target is not None:
            targets[index] = extra.target
    given = upload(targets, logits.device)
    chosen = logits.gather(1, torch.where(given < 0, tokens, given)[:, None])[:, 0]
    likelier = torch.gt(logits, chosen[:, None], out=spare).sum(1)  # float32 counts exactly up to 2^24.
    top_values, top_ids = top_logits(logits, min(top_count, logits.shape[1]), spare)
    return Scores(rows, download(chosen), download(likelier), download(top_values), download(top_ids))
