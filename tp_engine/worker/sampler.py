"""The sampler, which turns each rank's vocabulary shard of the logits into tokens and logprobs on rank 0.

Nothing here waits for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tp_engine.declarations.buffers import edit_piece, mask_bytes
from tp_engine.declarations.sharding import round_up
from tp_engine.kernels.ops import Draws, Sampling
from tp_engine.messages import ROW_SETTINGS, LogitEdits, Logprob, RowExtras, SamplingBatch
from tp_engine.model_executor.context import Context
from tp_engine.worker.transfer import download, upload, upload_into

LOWEST_LOGPROB = float(np.finfo(np.float32).min)  # JSON has no -inf.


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

    batch: SamplingBatch
    positions: NDArray[Any]  # [rows]: the position of each row's token.
    # Whether each rank samples from its own shard, so that only the candidates are gathered.
    is_plain: bool = False
    scores: list[Scores] = field(default_factory=list)

    def extras(self, rows: range) -> dict[int, RowExtras]:
        """The rows in this slice that have extras, numbered from the slice's start."""
        extras = self.batch.extras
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


class Sampler:
    """Samples tokens into rank 0's `sampled` buffer, a slice of rows at a time.

    Every rank makes the same calls. A row's entry in `checks` is finite only if its logits were. When
    logprobs are wanted, that entry is the row's LSE (log-sum-exp).
    """

    def __init__(self, context: Context) -> None:
        self.shard = context.shard
        self.buffers = context.buffers
        self.ops = context.ops
        self.collectives = context.collectives
        self._uploaded = b""  # The settings that `row_settings` holds, if they use no noise.
        self._sampling = lru_cache(1024)(self._view_settings)
        self._draws = lru_cache(1024)(self._view_draws)
        self._candidates = lru_cache(1024)(self._view_candidates)
        # Tensors are cached by identity, and the LM head returns the same one for each number of rows.
        self._draw_from_slice = lru_cache(1024)(self._bind_draw_from_slice)
        self._draw_from_whole = lru_cache(1024)(self._bind_draw_from_whole)

    def sample(self, own_logits: Tensor, sample: Sample | None, rows: range, ahead: int = 0) -> None:
        """Sample these rows from `own_logits`, this rank's shard of the logits.

        Only rank 0 has a `sample`, unless it is plain. A Medusa head drafts the token `ahead` positions
        later, with the noise that the target model will use there.
        """
        if sample is not None and sample.is_plain:
            self._upload_settings(sample, rows, ahead)
            self._draw_from_slice(own_logits)()
            self._choose_among_ranks(rows, ahead)
            return
        self._gather(len(rows))
        if sample is None:
            return
        self._upload_settings(sample, rows, ahead)
        if ahead == 0 and sample.extras(rows):
            self._draw_with_extras(sample, rows)
        else:
            self._draw_from_whole(rows, ahead)()

    def _bind_draw_from_slice(self, own_logits: Tensor) -> Callable[[], None]:
        count = len(own_logits)
        mine, _ = self._candidates(count)
        first_id = self.shard.vocab_spans[self.shard.rank].start
        return self.ops.bind(partial(self.ops.sample, own_logits, self._sampling(count), mine, first_id))

    def _bind_draw_from_whole(self, rows: range, ahead: int) -> Callable[[], None]:
        logits = self._whole_logits(len(rows))
        out = self._draws(rows, ahead)
        return self.ops.bind(partial(self.ops.sample, logits, self._sampling(len(rows)), out))

    def _choose_among_ranks(self, rows: range, ahead: int) -> None:
        """Gather each rank's candidate, and keep the best.

        A tie goes to the lowest rank, and so the lowest id.
        """
        self.collectives.run("candidates")
        if self.shard.rank == 0:
            _, all_ranks = self._candidates(len(rows))
            out = self._draws(rows, ahead)
            winners = self.buffers["winning_ranks"][: len(rows)]
            torch.max(all_ranks.scores, 0, out=(out.scores, winners))
            torch.gather(all_ranks.ids, 0, winners[None], out=out.ids[None])

    def _gather(self, count: int) -> None:
        """Gather the logits' shards into whole rows on rank 0. With one rank, they are already whole."""
        self.collectives.run("logits")
        if self.shard.tp_size > 1 and self.shard.rank == 0:
            logits = self._whole_logits(count)
            _, gathered = self.collectives.logit_exchange(count)
            for span, part in zip(self.shard.vocab_spans, gathered, strict=True):
                logits[:, span.start : span.stop] = part[:, : len(span)]

    def _whole_logits(self, count: int) -> Tensor:
        return self.buffers["logits"][:count, : self.shard.arch.vocab_size]

    def _draw_with_extras(self, sample: Sample, rows: range) -> None:
        """Sample rows that have logit edits, masks or logprobs."""
        logits = self._whole_logits(len(rows))
        out = self._draws(rows, 0)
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
        self.ops.sample(edited, self._sampling(len(rows)), out)
        out.scores.copy_(normalizers)
        if top_counts:
            sample.scores.append(_score(logits, spare, out.ids, rows, extras, top_count=max(top_counts)))

    def _upload_settings(self, sample: Sample, rows: range, ahead: int) -> None:
        """Upload the rows' sampling parameters in one copy.

        They are four 32-bit columns, and then the 64-bit noise.
        """
        count = len(rows)
        packed = sample.batch.settings[rows.start * ROW_SETTINGS.itemsize : rows.stop * ROW_SETTINGS.itemsize]
        if packed == self._uploaded:
            return
        self._uploaded = b""
        settings = np.frombuffer(packed, ROW_SETTINGS)
        staged = np.zeros((6, round_up(count, 4)), np.int32)
        staged[:4, :count] = settings.view(np.int32).reshape(count, 6).T[:4]
        is_greedy = not staged[0].any()  # The temperatures.
        if not is_greedy:
            noise = noise_of(settings["seed"], sample.positions[rows.start : rows.stop] + ahead)
            staged[4:].reshape(-1).view(np.uint64)[:count] = noise
        upload_into(staged.reshape(-1), self.buffers["row_settings"])
        if is_greedy:
            self._uploaded = packed

    def _view_settings(self, count: int) -> Sampling:
        width = round_up(count, 4)
        columns = self.buffers["row_settings"][: 6 * width].view(6, width)
        temperature, top_p, min_p = columns[:3].view(torch.float32)[:, :count]
        noises = columns[4:].view(-1).view(torch.int64)[:count]
        return Sampling(temperature, top_p, min_p, columns[3, :count], noises)

    def _view_draws(self, rows: range, ahead: int) -> Draws:
        ids = self.buffers["sampled"][ahead, rows.start : rows.stop]
        if ahead == 0:
            return Draws(ids, self.buffers["checks"][rows.start : rows.stop])
        return Draws(ids, self.buffers["guess_scores"][: len(rows)])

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
    top_values, top_ids = logits.topk(min(top_count, logits.shape[1]))
    return Scores(rows, download(chosen), download(likelier), download(top_values), download(top_ids))
