"""Every tensor that a rank holds beside its weights. The planner adds them up and the model runner allocates
them, so the two cannot disagree."""

import math
from dataclasses import dataclass

from tp_engine.config import DEFAULT_MAX_LOGPROBS
from tp_engine.declarations.scope import Buffer
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.sharding import round_up
from tp_engine.kv_cache.spec import CacheLayout
from tp_engine.quantization.formats import Layout

MAX_LOGIT_ROWS = 256
REDUCE_PIECE = 2**16  # An all-reduce over MPI adds this many elements at a time.
ONE_SHOT_BYTES = 2**18  # The largest all-reduce in which each GPU reads all of its peers' parts.
ALIGNED_WORDS = 4  # Arrays that share a buffer each start on 16 bytes.
ROW_GAP = 16  # Floats. Rows a power of two apart would all fall in the same sets of a CPU's cache.


@dataclass(frozen=True)
class Limits:
    """What sizes every buffer."""

    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    page_size: int
    draft_tokens: int  # The most that a sequence verifies in one step.
    activation_dtype: str
    kv_dtype: str
    windows: tuple[int, ...] = (0,)  # Of each page table, in tokens. 0 is full attention.
    long_rope_after: int = 0  # A sequence of more tokens than this uses longrope's long factors. 0 is never.
    state_slots: int = 0  # For recurrent states. 0 if the model has none.
    has_draft_layer: bool = False
    max_logprobs: int = DEFAULT_MAX_LOGPROBS  # The most of the likeliest tokens that a row reports.

    @property
    def logit_rows(self) -> int:
        """Logits are made for at most this many tokens at a time."""
        return min(self.max_num_tokens, MAX_LOGIT_ROWS, max(8, self.max_batch_size * (1 + self.draft_tokens)))

    @property
    def has_kv_scales(self) -> bool:
        """Whether the cache's type has a narrower range than the activations', and so needs scales."""
        return self.kv_dtype in ("fp8", "float16") and self.kv_dtype != self.activation_dtype

    def pages_for(self, tokens: int) -> int:
        """The entries that each page table has for this many tokens."""
        return -(-tokens // self.page_size)

    def window_pages(self, window: int, tokens: int, chunk: int) -> int:
        """The most that a window table holds for a sequence of `tokens`, computed `chunk` at a time."""
        reach = window - 1 + min(chunk, self.max_num_tokens)
        return min(self.pages_for(tokens), 1 + self.pages_for(reach - 1))

    def peak_pages(self, tokens: int, chunk: int | None = None) -> int:
        """The most pages that one sequence of this length ever holds at once, over all its tables."""
        return sum(
            self.window_pages(window, tokens, chunk or tokens) if window else self.pages_for(tokens)
            for window in self.windows
        )


def input_sections(limits: Limits, tokens: int, sequences: int) -> dict[str, int]:
    """The int32 words of each array of a step's inputs, in their order. The page tables follow them."""
    sections = {
        "token_ids": tokens,
        "positions": tokens,
        "sequence_of": tokens,
        "query_starts": sequences + 1,
        "context_lens": sequences,
    }
    for table in range(len(limits.windows)):
        sections[f"slots.{table}"] = tokens
        sections[f"page_starts.{table}"] = sequences
    if limits.long_rope_after:
        sections["rope_rows"] = tokens
    if limits.state_slots:
        sections["state_sources"] = sequences
        sections["state_saves"] = tokens
    return sections


def activation_buffers(shard: Shard, limits: Limits) -> Layout:
    """The step's inputs, what the blocks declare, and any KV scales."""
    sections = input_sections(limits, limits.max_num_tokens, limits.max_batch_size)
    table_words = len(limits.windows) * limits.max_batch_size * limits.pages_for(limits.max_seq_len)
    input_words = sum(round_up(words, ALIGNED_WORDS) for words in sections.values()) + table_words

    def tensor(buffer: Buffer, rows: int) -> tuple[tuple[int, ...], str]:
        dtype = buffer.dtype or limits.activation_dtype
        gap = ROW_GAP if buffer.feeds_matmul and dtype == "float32" else 0
        return (rows, buffer.columns + gap), dtype

    layout = {name: tensor(buffer, limits.max_num_tokens) for name, buffer in shard.buffers.items()}
    layout["inputs"] = (input_words,), "int32"
    layout["picked"] = tensor(shard.buffers["normed"], limits.logit_rows)
    if shard.arch.medusa_heads:
        layout["medusa_states"] = layout["picked"]
    if shard.arch.draft_layer:
        layout["draft_states"] = layout["normed"]
    if limits.has_kv_scales:
        layout |= {
            kv_scales_buffer(layer): (it.scales_shape, "float32") for layer, it in shard.caches.items()
        }
    return layout


def kv_scales_buffer(layer: int) -> str:
    """The name of the tensor that holds the scales of a layer's cache. It is filled once, at the start."""
    return f"kv_scales.{layer}"


def rope_bytes(shard: Shard, limits: Limits) -> int:
    return sum(4 * math.prod(rope.table_shape(limits.max_seq_len)) for rope in shard.ropes)


def logit_stride(columns: int) -> int:
    """torch treats rows that do not touch all alike, so an elementwise result cannot depend on the batch."""
    return round_up(columns + 1, 16)


def sampling_buffers(shard: Shard, limits: Limits) -> Layout:
    if not shard.stage.is_last:
        return {}
    tokens = limits.max_num_tokens
    rows = limits.logit_rows
    stride = logit_stride(shard.arch.vocab_size)
    return {
        "logits": ((rows, stride), "float32"),
        "spare_logits": ((rows * max(stride, shard.tp_size * logit_stride(shard.widest_vocab)),), "float32"),
        "row_indices": ((tokens,), "int64"),
        "row_settings": ((6 * round_up(rows, ALIGNED_WORDS),), "int32"),
        "sampled": ((1 + shard.arch.medusa_heads, tokens), "int32"),
        "checks": ((2 * tokens,), "float64"),
        "guess_scores": ((rows,), "float64"),
        "normalizers": ((rows,), "float32"),
        "candidates": ((rows, 2), "float64"),  # Room for a score and an id.
        "all_candidates": ((shard.tp_size * rows, 2), "float64"),
        "winning_ranks": ((rows,), "int64"),
    }


def edit_piece(logit_rows: int, vocab_size: int) -> int:
    """How many penalties and biases are applied at a time. One row takes at most a few pieces."""
    return max(256, vocab_size // 4, logit_rows * vocab_size // 512)


def mask_bytes(vocab_size: int) -> int:
    """A grammar's mask has a bit for each token id."""
    return math.ceil(vocab_size / 8)


def temporary_bytes(shard: Shard, limits: Limits) -> int:
    """A bound on what a step allocates as it goes: edits, grammars' masks, top logprobs, carried tokens."""
    if not shard.stage.is_last:
        return 0
    edits = 24 * edit_piece(limits.logit_rows, shard.arch.vocab_size)
    # Each slice's top logprobs are found on the device, and then copied to where the whole step's are kept.
    top_count = min(limits.max_logprobs, shard.arch.vocab_size)
    logprobs = (limits.logit_rows + limits.max_num_tokens) * 12 * (top_count + 4)
    masks = limits.logit_rows * (4 + mask_bytes(shard.arch.vocab_size))
    return edits + masks + logprobs


def cache_layout(shard: Shard, limits: Limits) -> CacheLayout:
    return shard.cache_layout(frees_pages=any(limits.windows))


def kv_pool(shard: Shard, limits: Limits, pages: int) -> Layout:
    return {"kv": (cache_layout(shard, limits).pool_shape(pages, limits.page_size), limits.kv_dtype)}


def state_pool(shard: Shard, slots: int) -> Layout:
    return {"states": ((slots, sum(state.floats for state in shard.states.values())), "float32")}
