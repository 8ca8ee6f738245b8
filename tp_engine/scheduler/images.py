"""Schedules the vision tower, and manages its output like vLLM's `EncoderCacheManager`.

An image is encoded when a sequence reaches it, so one that lies in a cached prefix never is. The tower's work
counts against the step's token budget, and a large image is spread over several steps, a few layers in each.

The ranks run steps in order, so all of this is decided when a step is planned. A failed step empties the
cache, since any part of it may be unwritten or be the cause.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.vision import VisionSpec
from tp_engine.messages import ImageBlock, ImageTokens, Pixels, Span, Stats, TowerWork
from tp_engine.scheduler.sequence import Sequence
from tp_engine.scheduler.step import Step

Integers = NDArray[np.integer]


@dataclass
class Encoding:
    """An image in the encoder cache."""

    key: bytes
    rows: NDArray[np.int32]  # Of the cache, one for each of its tokens.
    pixels: Pixels | None  # Until they are sent to the ranks.
    layers_done: int = 0


class ImageScheduler:
    """Decides how far a sequence with images can go in a step, and adds the tower's work to the plan."""

    def __init__(self, vision: VisionSpec, limits: Limits, stats: Stats) -> None:
        self.vision = vision
        self.limits = limits
        self.stats = stats
        self._cache: OrderedDict[bytes, Encoding] = OrderedDict()  # The least recently used comes first.
        self._free = np.arange(vision.cache_rows(limits.max_seq_len), dtype=np.int32)
        self._in_tower: Encoding | None = None  # The one whose layers are not all planned yet.
        # These wait for the next step that is packed.
        self._works: list[TowerWork] = []
        self._owners: list[int] = []
        self._in_step: set[bytes] = set()  # The images that the step being planned reads.
        # An image whose encoding a failure has cut short is then encoded in one step. Otherwise its earlier
        # layers would succeed between the failures of a later one, and its request would never be blamed.
        self._interrupted: set[bytes] = set()

    @property
    def has_work(self) -> bool:
        return bool(self._works)

    def begin_step(self) -> None:
        self._in_step.clear()

    def reach(
        self, seq: Sequence, budget: int, capacity: int, peers: Callable[[], Iterable[Sequence]]
    ) -> tuple[int, int]:
        """Plan the tower's work for a prefill chunk. Return where the chunk ends, and the budget spent on it.

        The chunk and the tower share `budget`. An image that must be read in one step may exceed that, up to
        `capacity` tokens. `peers` lists the sequences that the step may hold.
        """
        first = seq.planned
        spent = 0
        for span in _images_in(seq, first, first + budget):
            start = max(span.offset, first)
            room = budget - spent - (start - first)
            if room <= 0:
                break
            cost, is_ready = self._encode(seq, span, room, peers)
            spent += cost
            if not is_ready:
                return start, spent
            if self.vision.bidirectional != "none" and span.end - start > room - cost:
                if start == first and span.end - first <= capacity:
                    return span.end, spent
                # The rest of the budget is held back, or newer sequences could keep the image out for ever.
                return start, budget - (start - first)
        return min(len(seq.tokens), first + budget - spent), spent

    def pack(self, step: Step) -> None:
        """Add to a packed step the tower's work, the tokens of its images, and any M-RoPE positions."""
        step.plan.tower, self._works = self._works, []
        step.encoding_ids, self._owners = self._owners, []
        if any(chunk.seq.images_end for chunk in step.chunks):
            self._pack_tokens(step)

    def commit(self, step: Step) -> None:
        for work in step.plan.tower:
            if work.stop == self.vision.layers:
                self.stats.encoded_images += 1
                self._interrupted.discard(work.key)

    def roll_back(self, running: Iterable[Sequence]) -> None:
        """Forget every image, after the sequences have been rolled back."""
        wanted = {_key(seq, span) for seq in running for span in _images_in(seq, seq.planned, seq.images_end)}
        self._interrupted = wanted.intersection([*self._interrupted, *self._cache])
        for key in list(self._cache):
            self._evict(key)
        self._works = []
        self._owners = []

    # The tower and the cache

    def _encode(
        self, seq: Sequence, span: Span, room: int, peers: Callable[[], Iterable[Sequence]]
    ) -> tuple[int, bool]:
        """Work towards an image's embeddings within `room`. Return the cost, and whether they are ready."""
        key = _key(seq, span)
        spent = 0
        while key not in self._cache or self._cache[key] is self._in_tower:
            if self._in_tower is None or self._in_tower.key != key:
                awaited = self._in_step.union(_next_images(peers()))
                if self._in_tower and self._in_tower.key not in awaited:
                    self._evict(self._in_tower.key)
                if self._in_tower is None and (spent == room or not self._admit(key, span, awaited)):
                    return spent, False
            spent += self._advance(seq, room - spent)  # Another sequence's image is finished first.
            if self._in_tower:
                return room, False
        self._cache.move_to_end(key)
        self._in_step.add(key)
        return spent, True

    def _admit(self, key: bytes, span: Span, awaited: set[bytes]) -> bool:
        """Give an image the tower and rows of the cache, unless the cache is full of `awaited` images."""
        assert span.image is not None
        tokens = math.prod(self.vision.token_grid(span.image.height, span.image.width))
        while len(self._free) < tokens:
            victim = next((key for key in self._cache if key not in awaited), None)
            if victim is None:
                return False
            self._evict(victim)
        rows, self._free = self._free[:tokens].copy(), self._free[tokens:]
        self._in_tower = self._cache[key] = Encoding(key, rows, span.image)
        self._in_step.add(key)
        return True

    def _advance(self, seq: Sequence, room: int) -> int:
        """Plan the tower's next layers that fit `room`, or a step's first one, and return their cost."""
        image = self._in_tower
        assert image is not None
        patches = len(image.rows) * self.vision.merge_size**2
        layer_cost = self.vision.layer_cost(patches) / self.limits.token_cost
        layers = self.vision.layers - image.layers_done
        if image.key not in self._interrupted:
            layers = min(layers, max(int(room / layer_cost), 0 if self._works else 1))
        if not layers:
            return 0
        start = image.layers_done
        image.layers_done += layers
        self._works.append(TowerWork(image.key, start, image.layers_done, image.rows.tobytes(), image.pixels))
        self._owners.append(seq.id)
        image.pixels = None
        if image.layers_done == self.vision.layers:
            self._in_tower = None
        return min(room, math.ceil(layers * layer_cost))

    def _evict(self, key: bytes) -> None:
        image = self._cache.pop(key)
        self._free = np.concatenate([self._free, image.rows])
        if image is self._in_tower:
            self._in_tower = None

    # The plan

    def _pack_tokens(self, step: Step) -> None:
        vision = self.vision
        plan = step.plan
        query_lens = np.frombuffer(plan.query_lens, np.int32)
        firsts = query_lens.cumsum() - query_lens
        chunk_starts = np.frombuffer(plan.context_lens, np.int32) - query_lens
        positions = np.arange(plan.num_tokens) + (chunk_starts - firsts).repeat(query_lens)
        indices, cache_rows, mrope_positions, blocks = [], [], [], []
        for number, chunk in enumerate(step.chunks):
            seq = chunk.seq
            if not seq.images_end:
                continue
            first = int(firsts[number])
            if vision.mrope_section:
                own = positions[first : first + query_lens[number]]
                own[:] = self._text_positions(seq, own)
            for span in _images_in(seq, chunk.start, chunk.end):
                start, end = max(span.offset, chunk.start), min(span.end, chunk.end)
                places, rows, columns = self._places(span, start, end)
                indices.append(first + places - chunk.start)
                cache_rows.append(self._cache[_key(seq, span)].rows.reshape(self._grid(span))[rows, columns])
                if vision.mrope_section:
                    origin = self._text_positions(seq, np.array([span.offset - 1])) + 1
                    mrope_positions.append(origin + np.stack([0 * rows, rows, columns], axis=1))
                if vision.bidirectional != "none":
                    blocks.append(
                        ImageBlock(number, first + start - chunk.start, first + end - chunk.start, end)
                    )
        if vision.mrope_section:
            plan.rope_positions = _packed([positions.clip(min=0)])
        if not indices:
            return
        plan.images = ImageTokens(_packed(indices), _packed(cache_rows), _packed(mrope_positions), blocks)
        if vision.stand_in_id is not None:
            token_ids = np.frombuffer(plan.token_ids, np.int32).copy()
            token_ids[np.concatenate(indices)] = vision.stand_in_id
            plan.token_ids = token_ids.tobytes()

    def _grid(self, span: Span) -> tuple[int, int]:
        assert span.image is not None
        return self.vision.token_grid(span.image.height, span.image.width)

    def _places(self, span: Span, start: int, end: int) -> tuple[Integers, Integers, Integers]:
        """Return the positions in this range that take an image's embeddings, and their rows and columns."""
        height, width = self._grid(span)
        places = np.arange(start, end)
        rows, columns = np.divmod(places - span.offset, span.length // height)
        is_image = columns < width  # Pixtral's rows end with a text token.
        return places[is_image], rows[is_image], columns[is_image]

    def _text_positions(self, seq: Sequence, positions: Integers) -> Integers:
        """Return the M-RoPE positions of text. An image advances them only by its longer side."""
        if seq.prompt.rope_lags is None:
            spans = list(_images_in(seq, 0, seq.images_end))
            lags = np.cumsum([0, *(span.length - max(self._grid(span)) for span in spans)])
            seq.prompt.rope_lags = np.array([span.offset for span in spans]), lags
        offsets, lags = seq.prompt.rope_lags
        return positions - lags[offsets.searchsorted(positions, side="right")]


def _key(seq: Sequence, span: Span) -> bytes:
    """Return an image's key in the cache. With the salt, no client can time what another has sent."""
    return span.content_hash + seq.request.cache_salt


def _images_in(seq: Sequence, start: int, end: int) -> Iterator[Span]:
    return (span for span in seq.prompt.spans_in(start, end) if span.image)


def _next_images(sequences: Iterable[Sequence]) -> Iterator[bytes]:
    """Yield the key of the image that each sequence is reading, or will read next."""
    for seq in sequences:
        if span := next(_images_in(seq, seq.planned, seq.images_end), None):
            yield _key(seq, span)


def _packed(arrays: Iterable[Integers]) -> bytes:
    return b"".join(array.astype(np.int32).tobytes() for array in arrays)
