"""The shapes and types of every tensor that a rank holds apart from its weights.

The memory planner sums these declarations and the model runner allocates from them, so the two cannot
disagree.
"""

import math
from dataclasses import dataclass

from tp_engine.config import DEFAULT_MAX_LOGPROBS
from tp_engine.declarations.activations import NORMED, Buffer
from tp_engine.declarations.drafters import FIRST_DRAFT, Chain, DrafterSpec
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.sharding import round_up
from tp_engine.declarations.vision import VisionSpec
from tp_engine.kv_cache.layout import CacheLayout
from tp_engine.kv_cache.spec import CacheGroup
from tp_engine.kv_cache.state_slots import slot_parts
from tp_engine.quantization.formats import Layout

MAX_LOGIT_ROWS = 256
REDUCE_PIECE = 2**16  # An all-reduce over MPI adds this many elements at a time.
ONE_SHOT_BYTES = 2**18  # The largest one-shot all-reduce, in which each GPU reads all its peers' inputs.
TABLE_PIECE = 2**12  # The most changed block table entries that are uploaded with a step's inputs.
LOOKUP_WORDS = 4  # A lookup is three addresses, of which one is int64.
ALIGNED_WORDS = 4  # Arrays that share a buffer each start on 16 bytes.
# Floats of padding per row. Rows that are a power of two apart would all map to the same CPU cache sets.
ROW_GAP = 16

PICKED = Buffer("picked")  # [logit rows, padded hidden]: the hidden states whose logits are wanted


@dataclass(frozen=True)
class Limits:
    """The engine's limits and data types, which determine the size of every buffer."""

    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    page_size: int  # The tokens that each prefix hash covers. A cache group's pages may be smaller.
    draft_tokens: int  # The most draft tokens that a sequence verifies in one step.
    activation_dtype: str
    kv_dtype: str
    cache_groups: tuple[CacheGroup, ...] = ()  # One for each block table. Those with a window come last.
    long_rope_after: int = 0  # Longer sequences use LongRoPE's long factors. 0 means never.
    state_slots: int = 0  # For recurrent states. 0 if the model has none.
    hashes_next_token: bool = False  # Whether a page's KV depends on the token after the page.
    max_logprobs: int = DEFAULT_MAX_LOGPROBS  # The most top logprobs that a token can report.
    vision: VisionSpec | None = None  # The model's vision tower, with the largest image that is planned for.
    token_cost: int = (
        1  # A token's multiply-adds in the decoder, by which a tower's work is counted as tokens.
    )
    is_pooling: bool = False  # Whether a request ends with its prompt, in a pooled vector.
    is_encoder: bool = False
    padding_id: int | None = None  # As in `EncoderSpec`.
    needs_whole_prompts: bool = False  # As in `Architecture`.

    @property
    def logit_rows(self) -> int:
        """The most tokens whose logits are computed at a time."""
        return min(self.max_num_tokens, MAX_LOGIT_ROWS, max(8, self.max_batch_size * (1 + self.draft_tokens)))

    @property
    def has_rope_positions(self) -> bool:
        """Whether a token's RoPE position may differ from its position in its sequence."""
        has_mrope = bool(self.vision and self.vision.mrope_section)
        return self.long_rope_after > 0 or has_mrope or self.padding_id is not None

    @property
    def has_kv_scales(self) -> bool:
        """Whether the KV cache needs scales, because its type has a narrower range than the activations'."""
        return self.kv_dtype in ("fp8", "float16") and self.kv_dtype != self.activation_dtype

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages of `page_size` that cover this many tokens."""
        return -(-tokens // self.page_size)

    def table_entries(self, tokens: int) -> int:
        """Return the total length of the block tables of a sequence of this length."""
        return sum(group.pages_for(tokens) for group in self.cache_groups)

    def peak_pages(self, tokens: int, chunk: int | None = None) -> int:
        """Return the most KV pages that a sequence of this length holds at once, over all its tables."""
        chunk = min(chunk or tokens, self.max_num_tokens)
        return sum(group.peak_pages(tokens, chunk) for group in self.cache_groups)


def input_sections(limits: Limits, tokens: int, sequences: int) -> dict[str, int]:
    """Return the int32 length of each of a step's input arrays, in order."""
    sections = {
        "token_ids": tokens,
        "positions": tokens,
        "sequence_of": tokens,
        "query_starts": sequences + 1,
        "context_lens": sequences,
    }
    for table in range(len(limits.cache_groups)):
        sections[f"slots.{table}"] = tokens
        sections[f"page_starts.{table}"] = sequences
    if limits.has_rope_positions:
        sections["rope_rows"] = tokens
    if limits.is_encoder:
        sections["bounds"] = 2 * tokens
        sections["token_types"] = tokens
    if limits.state_slots:
        sections["state_sources"] = sequences
        sections["state_saves"] = tokens
    return sections


def head_sections(rows: int) -> dict[str, int]:
    """Return the int32 length of each of a head's input arrays, in order."""
    width = round_up(rows, ALIGNED_WORDS)
    return {"rows": width, "settings": 4 * width, "noise": 2 * width}


def result_sections(limits: Limits) -> dict[str, int]:
    """Return the int32 length of each array that the device writes and a later pass or step reads."""
    sequences = limits.max_batch_size if limits.draft_tokens else 0
    return {
        "zero_and_one": 2,
        "sampled": limits.max_num_tokens,  # By logits row.
        "guessed": limits.max_num_tokens if sequences else 0,  # The same, for a drafter's latest head.
        "accepted": sequences,  # Each sequence's accepted drafts.
        "advance": sequences,  # The same, plus those that it had accepted in the step before.
        "chain": (FIRST_DRAFT + limits.draft_tokens) * sequences,  # [places, drafting sequences]
    }


def section_words(sections: dict[str, int]) -> int:
    return sum(round_up(words, ALIGNED_WORDS) for words in sections.values())


def staging_words(drafter: DrafterSpec | None, limits: Limits) -> tuple[int, int]:
    """Return upper bounds on two parts of what `worker/staging.py` needs for a step, in int32 words.

    The first is what it uploads beyond the model's own inputs, and the second is its scratch on the device.
    """
    batch = limits.max_batch_size
    drafts = limits.draft_tokens
    if not drafts:
        return LOOKUP_WORDS * batch + ALIGNED_WORDS, batch
    columns = len(limits.cache_groups) + 5  # The slots, position, RoPE row, context length and noise.
    per_token = columns + 3  # Lookups. A token may also need its id, its logits index and its state.
    tails = min(limits.max_num_tokens, batch * (1 + drafts))
    lookups = [per_token * tails + batch, 2 * batch]
    words = limits.max_num_tokens + 2 * batch * drafts  # The saved states, and the comparisons.
    ahead = 0
    if drafter:
        whole_step = section_words(input_sections(limits, limits.max_num_tokens, batch))
        words += whole_step  # For a pass that catches up, or for the ids of a pass over the step's tokens.
        lookups.append(tails)
        passes = drafter.passes(drafts)
        ahead = max(drafter.reach(drafts), sum(it.drafts for it in passes))
        for it in passes:
            length = it.tokens.length if isinstance(it.tokens, Chain) else 1
            tokens = min(limits.max_num_tokens, batch * length)
            # Padding for a graph at most doubles a pass, or brings it to the smallest mixed shape.
            padded = min(limits.max_num_tokens, 2 * tokens + 32)
            words += section_words(input_sections(limits, padded, batch) | head_sections(padded))
            words += batch * (1 + drafts)
            lookups.append(per_token * tokens)
    words += columns * batch * (1 + 2 * drafts + ahead)  # The reachable positions.
    alignment = ALIGNED_WORDS * (3 * len(lookups) + 8)
    return words + LOOKUP_WORDS * sum(lookups) + alignment, max(lookups) + tails + 2 * batch * drafts


def activation_buffers(shard: Shard, limits: Limits) -> Layout:
    """Return the layout of the step's inputs, the buffers that blocks declare, and any KV cache scales."""
    sections = input_sections(limits, limits.max_num_tokens, limits.max_batch_size)
    table_words = limits.max_batch_size * limits.table_entries(limits.max_seq_len)
    staged_words, scratch_words = staging_words(shard.drafter, limits)
    if shard.adapters:
        staged_words += round_up(limits.max_num_tokens, ALIGNED_WORDS)
    fixed = (result_sections(limits), head_sections(limits.max_num_tokens), sections)
    input_words = sum(map(section_words, fixed)) + staged_words + 2 * TABLE_PIECE

    def tensor(buffer: Buffer, rows: int) -> tuple[tuple[int, ...], str]:
        size = shard.buffers[buffer]
        dtype = buffer.dtype or limits.activation_dtype
        gap = ROW_GAP if size.feeds_matmul and dtype == "float32" else 0
        return (rows, size.columns + gap), dtype

    layout = {buffer.name: tensor(buffer, limits.max_num_tokens) for buffer in shard.buffers}
    layout["inputs"] = (input_words,), "int32"
    layout["lookups"] = (scratch_words,), "int32"
    layout["block_tables"] = (table_words,), "int32"
    layout[PICKED.name] = tensor(NORMED, limits.logit_rows)
    if limits.has_kv_scales:
        for id, spec in shard.caches.items():
            if spec.scales_shape:
                layout[kv_scales_buffer(id.layer)] = spec.scales_shape, "float32"
    return layout


def vision_buffers(shard: Shard, limits: Limits) -> Layout:
    """Return the layout of a vision tower's activations and encoder cache, which the first stage has."""
    vision = limits.vision
    if vision is None or not shard.stage.is_first:
        return {}
    share = vision.share(shard.tp_size, shard.rank)
    return vision.buffers(
        share, shard.arch.hidden_size, limits.max_num_tokens, limits.max_seq_len, limits.activation_dtype
    )


def kv_scales_buffer(layer: int) -> str:
    """Return the name of the buffer with a layer's KV cache scales, which is filled once at start-up."""
    return f"kv_scales.{layer}"


def rope_bytes(shard: Shard, limits: Limits) -> int:
    return sum(4 * math.prod(rope.table_shape(limits.max_seq_len)) for rope in shard.ropes)


def logit_stride(columns: int) -> int:
    """Return the row stride of a logits buffer, which always leaves a gap between rows. torch then treats
    every row alike, so an elementwise result cannot depend on the batch.
    """
    return round_up(columns + 1, 16)


def sampling_buffers(shard: Shard, limits: Limits) -> Layout:
    """Return the layout of the sampler's buffers, which only the last pipeline stage has."""
    if not shard.stage.is_last or limits.is_pooling:
        return {}
    tokens = limits.max_num_tokens
    rows = limits.logit_rows
    stride = logit_stride(shard.arch.vocab_size)
    return {
        "logits": ((rows, stride), "float32"),
        "spare_logits": ((rows * max(stride, shard.tp_size * logit_stride(shard.widest_vocab)),), "float32"),
        "checks": ((2 * tokens,), "float64"),
        "guess_scores": ((tokens if limits.draft_tokens else 0,), "float64"),
        "normalizers": ((rows,), "float32"),
        "candidates": ((rows, 2), "float64"),  # Room for a score and an id.
        "all_candidates": ((shard.tp_size * rows, 2), "float64"),
        "winning_ranks": ((rows,), "int64"),
    }


def edit_piece(logit_rows: int, vocab_size: int) -> int:
    """Return how many logit penalties and biases are applied at a time.

    One row needs at most a few such chunks.
    """
    return max(256, vocab_size // 4, logit_rows * vocab_size // 512)


def mask_bytes(vocab_size: int) -> int:
    """Return the size of a grammar's token bitmask, which has one bit per token id."""
    return math.ceil(vocab_size / 8)


def temporary_bytes(shard: Shard, limits: Limits) -> int:
    """Return an upper bound on a step's temporary memory: logit edits, grammar bitmasks and top logprobs."""
    if not shard.stage.is_last or limits.is_pooling:
        return 0
    edits = 24 * edit_piece(limits.logit_rows, shard.arch.vocab_size)
    # Each slice's top logprobs are found on the device, and then copied to where the whole step's are kept.
    top_count = min(limits.max_logprobs, shard.arch.vocab_size)
    logprobs = (limits.logit_rows + limits.max_num_tokens) * 12 * (top_count + 4)
    masks = limits.logit_rows * (4 + mask_bytes(shard.arch.vocab_size))
    return edits + masks + logprobs


def cache_layout(shard: Shard, limits: Limits) -> CacheLayout:
    return shard.cache_layout(limits.cache_groups, limits.kv_dtype)


def kv_pool(shard: Shard, limits: Limits, pages: int) -> Layout:
    return {"kv": ((pages * cache_layout(shard, limits).page_bytes,), "uint8")}


def state_pool(shard: Shard, slots: int) -> Layout:
    return {"states": ((slots, sum(slot_parts(shard.states).values())), "float32")}
