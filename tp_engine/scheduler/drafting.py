"""The scheduler's part in a drafter's passes: which of a step's sequences draft, and the pages for that."""

from typing import NamedTuple

from tp_engine.declarations.drafters import DrafterSpec
from tp_engine.kv_cache.coordinator import CacheCoordinator
from tp_engine.messages import CatchUp, Drafting
from tp_engine.scheduler.step import Chunk, Step, as_int32, carried_token


class DraftOrder(NamedTuple):
    """Asks for a drafter's passes at the end of a step."""

    drafter: DrafterSpec
    length: int  # The drafts to make for each sequence. With 0, the drafter only keeps its KV complete.


def choose_drafting(chunks: list[Chunk], order: DraftOrder, caches: CacheCoordinator) -> None:
    """Choose the chunks after which drafts are made, and allocate the pages that the drafter writes to.

    It must come before `pack`, which takes the changes to the block tables.
    """
    if not order.length:
        return
    drafter = order.drafter
    reach = drafter.reach(order.length)
    longest_chain = max([chain.length for chain in drafter.chains(order.length)], default=1)
    room = caches.limits.max_num_tokens // longest_chain  # For sequences.
    catch_up_room = caches.limits.max_num_tokens
    for chunk in chunks:
        seq = chunk.seq
        limit = caches.position_limit(seq)
        if not room or chunk.end < len(seq.tokens) or chunk.end - chunk.unsettled + 1 >= limit:
            continue
        end = min(chunk.end + len(chunk.drafts) + reach, limit)
        if end < longest_chain or not caches.allocate_for_drafts(seq, end):
            continue
        if drafter.catch_up:
            missing = _missing_positions(chunk)
            if missing is None:
                continue
            chunk.catch_up = missing[:catch_up_room]
            catch_up_room -= len(chunk.catch_up)
            if chunk.catch_up:
                seq.drafted = chunk.catch_up.stop
            if len(chunk.catch_up) < len(missing):
                continue
        chunk.drafting_end = end
        room -= 1


def _missing_positions(chunk: Chunk) -> range | None:
    """The positions that a drafter must catch up on before it can draft, or None if it cannot now.

    Its first pass covers the last accepted token. So it needs its KV for every position before the chunk's
    last, and the host must know the tokens there. It has that KV for the drafts that it made itself.
    """
    seq = chunk.seq
    if seq.request.spans and not seq.images_end:  # A drafter reads past images, but not prompt_embeds.
        return None
    if seq.pending and seq.pending.drafting_end:
        return range(0)
    if chunk.unsettled:
        return None
    return range(seq.drafted, chunk.end + len(chunk.drafts) - 1)


def pack_drafting(step: Step, order: DraftOrder) -> None:
    """Add the drafter's passes to a packed step's plan, if it has any to run."""
    drafting: list[int] = []
    catching_up = []
    for index, chunk in enumerate(step.chunks):
        if chunk.catch_up:
            catching_up.append(index)
        if chunk.drafting_end:
            chunk.draft_index = len(drafting)
            chunk.seq.later_drafts = [carried_token(chunk)] * order.length
            drafting.append(index)
    length = order.length if drafting else 0
    if not catching_up and not order.drafter.passes(length):
        return
    step.plan.drafting = Drafting(
        length=length,
        sequences=as_int32(drafting),
        ends=as_int32([step.chunks[index].drafting_end for index in drafting]),
        next_ids=_next_ids(step.chunks) if order.drafter.reads_next_token else b"",
        catch_up=_catch_up(step.chunks, catching_up) if catching_up else None,
    )


def _next_ids(chunks: list[Chunk]) -> bytes:
    return as_int32([it.seq.tokens[it.end] if it.end < len(it.seq.tokens) else -1 for it in chunks])


def _catch_up(chunks: list[Chunk], indices: list[int]) -> CatchUp:
    token_ids: list[int] = []
    for index in indices:
        chunk = chunks[index]
        known = chunk.seq.tokens
        token_ids += known[chunk.catch_up.start : chunk.catch_up.stop]
        token_ids += chunk.drafts[: max(0, chunk.catch_up.stop - len(known))]
    return CatchUp(
        token_ids=as_int32(token_ids),
        query_lens=as_int32([len(chunks[index].catch_up) for index in indices]),
        context_lens=as_int32([chunks[index].catch_up.stop for index in indices]),
        sequences=as_int32(indices),
    )
