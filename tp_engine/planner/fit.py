"""The search for limits that fit in memory.

When memory is short, it first shrinks the step, then the context, and only then offloads weights.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from tp_engine.config import MAX_DRAFT_TOKENS, EngineOptions
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.offload import Offload, spread
from tp_engine.declarations.shapes import draft_ladders
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.stages import Stage, WorldShape, check_pp_size
from tp_engine.declarations.weights import Role
from tp_engine.errors import InputError
from tp_engine.kv_cache.layout import choose_groups
from tp_engine.kv_cache.spec import FULL, CacheGroup
from tp_engine.kv_cache.state_slots import MIN_SLOTS, slots_for, useful_slots
from tp_engine.planner.balance import Balancer, Depths
from tp_engine.planner.footprint import GRAPH_BYTES_A_LAYER, Device, Footprint, draft_limits
from tp_engine.planner.plan import MemoryPlan, RankPlan


class StepSize(NamedTuple):
    """A choice of max_num_tokens and max_batch_size."""

    tokens: int
    sequences: int
    state_slots: int = MIN_SLOTS  # The fewest state slots to allocate, if the model has recurrent states.


# The step sizes to try, best first. A CPU gains nothing from steps of more than 512 tokens.
STEP_SIZES = {
    "cuda": ((8192, 1024), (8192, 256), (4096, 256), (2048, 128), (1024, 64), (512, 16), (256, 8)),
    "cpu": ((512, 256), (256, 64), (128, 16), (64, 8)),
}
# A smaller card seldom has the KV pool for more sequences than these, so their graphs would be wasted.
LARGE_CARD_BYTES = 70 * 2**30
SMALL_CARD_SEQUENCES = 256
PAGE_SIZE = 32
USEFUL_CONTEXT = 2048  # Weights are offloaded if the context would otherwise be shorter than this.
MIN_CONTEXT = 128
SMALL_BATCH = 8  # Sequences.
# The cap on a CPU's default KV pool over all ranks, unless one context needs more.
CPU_POOL_BYTES = 4 * 2**30
MAX_KV_TOKENS = 2**31 - 1  # The slot mapping is int32.


class Fitter:
    """Searches for the memory plan that gives up the least, with one rank on each device."""

    def __init__(
        self,
        spec: ModelSpec,
        draft: ModelSpec | None,
        options: EngineOptions,
        devices: Sequence[Device],
        depths: Depths | None = None,
    ) -> None:
        """`depths` has the number of layers in each pipeline stage. Without it, there is one stage."""
        self.depths = depths or (len(spec.arch.layers),)
        self.spec = spec
        self.draft = draft
        self.devices = devices
        self.long_rope_after = spec.arch.long_rope_after
        self.kind = devices[0].kind
        self.triton = self.kind == "cuda" or options.kernels == "triton"
        tp_size = len(devices) // len(self.depths)
        shards = []
        for number in range(len(self.depths)):
            stage = Stage(self.depths, number)
            shards += Shard.all_ranks(spec.arch, spec.precision, tp_size, spec.adapters, stage)
        self.ranks = [Footprint(it, device, self.triton) for it, device in zip(shards, devices, strict=True)]
        self.drafter_spec = shards[0].drafter
        self.token_cost = _token_cost(shards[:tp_size]) if spec.arch.vision else 1
        self.draft_rank = len(devices) - tp_size  # The last stage's first rank runs any draft model.
        self.drafter = None
        if draft is not None:
            self.drafter = Footprint(
                Shard(draft.arch, draft.precision), devices[self.draft_rank], self.triton
            )
        self._set_limits(options)

    def with_limits(self, options: EngineOptions) -> "Fitter":
        """The same search under other limits, without adding up the weights again."""
        other = copy(self)
        other._set_limits(options)
        return other

    def _kv_dtype(self, dtype: str) -> str:
        if self.options.kv_cache_dtype != "auto":
            return self.options.kv_cache_dtype
        # Beside the CPU's float32 activations, bfloat16 keys and values would be most of a model's error.
        return "float16" if dtype == "bfloat16" and not self.triton else dtype

    def _set_limits(self, options: EngineOptions) -> None:
        self.options = options
        utilization = options.gpu_memory_utilization or 1
        self.budgets = [min(device.free, int(device.total * utilization)) for device in self.devices]
        self._check_kv_dtype()
        self.page_size = self._page_size()
        self.cache_groups = self._cache_groups()
        self.wanted_context = self._within_pool_bytes(self._wanted_context())

    def _check_kv_dtype(self) -> None:
        asked = self.options.kv_cache_dtype
        stored = {spec.stored_dtype(asked) for spec in self.ranks[0].shard.caches_of_all_stages.values()}
        if asked != "auto" and stored and asked not in stored:
            raise InputError(
                f"{self.spec.name} keeps its caches in {', '.join(sorted(stored))}, so it cannot take "
                f"--kv_cache_dtype {asked}. Leave the option out."
            )

    def _page_size(self) -> int:
        """The tokens in a page, which must hold at least one entry of every cache."""
        specs = [
            spec for it in filter(None, [*self.ranks, self.drafter]) for spec in it.shard.caches.values()
        ]
        least = max((spec.tokens_per_entry for spec in specs), default=1)
        size = self.options.tokens_per_block or max(PAGE_SIZE, least)
        if size < least:
            raise InputError(
                f"tokens_per_block {size} is too small: the model caches one entry for every {least} tokens. "
                f"Give at least {least}, or leave it out."
            )
        return size

    def _cache_groups(self) -> tuple[CacheGroup, ...]:
        # A draft model shares the target's block table, and may need the pages behind the target's windows.
        if self.draft:
            return (CacheGroup(FULL, 0, self.page_size),)
        specs = list(self.ranks[0].shard.caches_of_all_stages.values())
        kv_dtype = self._kv_dtype(self.spec.precision.dtype)
        return choose_groups(specs, self.page_size, kv_dtype, self.spec.arch.max_positions)

    def fit(self) -> MemoryPlan:
        """The best plan that fits, or else the smallest plan."""
        steps = [StepSize(*sizes) for sizes in STEP_SIZES[self.kind]]
        if min(device.total for device in self.devices) < LARGE_CARD_BYTES:
            steps = [step for step in steps if step.sequences <= SMALL_CARD_SEQUENCES]
        smallest = steps[-1]
        wanted = self.wanted_context
        useful = wanted if self.options.max_seq_len else min(wanted, USEFUL_CONTEXT)
        least = wanted if self.options.max_seq_len else min(wanted, MIN_CONTEXT)
        least_limits = self._limits(smallest, least)

        offloads = self._offloads()
        offload = next((it for it in offloads if self._holds(smallest, useful, it)), None)
        if offload is None:
            offload = min(offloads, key=lambda it: self._peak_rank_bytes(least_limits, it))
        if not self._holds(smallest, least, offload):
            return self._plan(least_limits, offload, least_limits.peak_pages(least))

        if least_limits.state_slots:  # The context must not take the room that a small batch needs.
            small = self._limits(smallest, useful)
            slots = min(self._state_slots(small, offload), slots_for(min(small.max_batch_size, SMALL_BATCH)))
            steps = [step._replace(state_slots=slots) for step in steps]
            smallest = steps[-1]

        # A larger step may shorten a context that is already cut by a tenth, but may not cut a full one.
        longest = self._longest_context(smallest, offload)
        enough = wanted if longest == wanted else max(min(useful, longest), longest * 9 // 10)
        step = next(step for step in steps if self._holds(step, enough, offload))
        limits = self._limits(step, self._longest_context(step, offload))
        if limits.state_slots:
            limits = replace(limits, state_slots=self._state_slots(limits, offload))
        return self._plan(limits, offload, self._pool_pages(limits, offload))

    def _wanted_context(self) -> int:
        most = self.spec.arch.max_positions
        context = self.options.max_seq_len or self.spec.arch.default_context
        if context > most:
            reason = self.spec.arch.length_limit_reason
            raise InputError(f"max_seq_len {context} is more than the model's {most}. {reason}".rstrip())
        budget = self.options.max_num_tokens
        if self.spec.arch.needs_whole_prompts and budget and budget < context:
            if self.options.max_seq_len:
                raise InputError(
                    f"{self.spec.name} reads a whole text in one step, so max_num_tokens {budget} must be at "
                    f"least max_seq_len {context}."
                )
            context = budget
        cap = self.options.max_tokens_in_paged_kvcache
        if cap is None:
            return context
        if cap < max(2, self.page_size):
            raise InputError(f"max_tokens_in_paged_kvcache {cap} is less than one page of {self.page_size}.")
        return min(context, cap // self.page_size * self.page_size)

    def _within_pool_bytes(self, context: int) -> int:
        """The longest context, up to this one, that a pool of kv_cache_memory_bytes holds."""
        size = self.options.kv_cache_memory_bytes
        if size is None:
            return context
        smallest = StepSize(*STEP_SIZES[self.kind][-1])

        def is_too_long(length: int) -> bool:
            limits = self._limits(smallest, length)
            return any(self._pages_in(size, rank, limits) < limits.peak_pages(length) for rank in self.ranks)

        longest = bisect_left(range(1, context + 1), True, key=is_too_long)
        if longest < (context if self.options.max_seq_len else 2):
            raise InputError(
                f"kv_cache_memory_bytes {size} holds a context of only {longest} tokens. "
                "Raise it, or lower max_seq_len."
            )
        return longest

    @staticmethod
    def _pages_in(size: int, rank: Footprint, limits: Limits) -> int:
        """The pages that fit in `size` bytes, beside the recurrent states."""
        return _pages_within(size - rank.state_bytes(limits.state_slots), rank.page_bytes(limits))

    @property
    def _is_sized_by_user(self) -> bool:
        options = self.options
        shares = (options.kv_cache_free_gpu_mem_fraction, options.gpu_memory_utilization)
        return any(shares) or options.kv_cache_memory_bytes is not None

    def _offloads(self) -> list[Offload]:
        """The offloads to try, from none to all: the embedding, then MoE experts, then whole layers.

        That is the order of cost. A step reads a few rows of the embedding, a few experts, and all the rest.
        """
        if self.kind == "cpu" and self.options.device_memory is None:
            return [Offload()]  # On a CPU, offloading frees nothing unless the user has set device_memory.
        layers = list(range(len(self.spec.arch.layers)))
        sparse = [layer for layer in layers if any(it.layer_experts[layer] for it in self.ranks)]
        offloads = [Offload(), Offload(embedding=self.ranks[0].lookup_tables > 0)]
        for count in range(1, len(sparse) + 1):
            offloads.append(replace(offloads[-1], expert_layers=spread(count, sparse)))
        for count in range(1, len(layers) + 1):
            offloads.append(replace(offloads[-1], layers=spread(count, layers)))
        return offloads

    def _limits(self, step: StepSize, context: int) -> Limits:
        options = self.options
        dtype = self.spec.precision.dtype
        tokens = options.max_num_tokens or max(step.tokens, options.max_batch_size or 0)
        arch = self.spec.arch
        if (arch.needs_whole_prompts or not options.enable_chunked_context) and not options.max_num_tokens:
            tokens = max(tokens, context)
        vision = self.spec.arch.vision
        vision = vision.within(context) if vision else None
        if vision and vision.bidirectional != "none" and not options.max_num_tokens:
            tokens = max(tokens, vision.max_tokens)  # Such an image is read in one step.
        long_rope_after = self.long_rope_after
        return Limits(
            max_batch_size=min(options.max_batch_size or step.sequences, tokens),
            max_num_tokens=tokens,
            max_seq_len=context,
            page_size=self.page_size,
            draft_tokens=self._draft_tokens(),
            activation_dtype=dtype if self.triton else "float32",
            kv_dtype=self._kv_dtype(dtype),
            cache_groups=self.cache_groups,
            max_logprobs=options.most_logprobs(self.spec.arch.vocab_size),
            hashes_next_token=bool(self.drafter_spec and self.drafter_spec.reads_next_token),
            vision=vision,
            token_cost=self.token_cost,
            long_rope_after=long_rope_after if long_rope_after < context else 0,
            state_slots=step.state_slots if any(it.shard.states for it in self.ranks) else 0,
            is_pooling=arch.pooler is not None,
            is_encoder=arch.encoder is not None,
            padding_id=arch.encoder.padding_id if arch.encoder else None,
            needs_whole_prompts=arch.needs_whole_prompts,
        )

    def _draft_tokens(self) -> int:
        """The maximum draft length, or 0 without speculation."""
        options = self.options
        if options.speculative == "none" or self.spec.arch.pooler:
            return 0
        if (drafter := self.drafter_spec) is None:
            return options.num_draft_tokens or MAX_DRAFT_TOKENS  # N-gram drafts need no memory of their own.
        wanted = options.num_draft_tokens or min(drafter.max_drafts, MAX_DRAFT_TOKENS)
        return min(wanted, drafter.draft_limit or wanted)

    def _terms(self, rank: int, limits: Limits, offload: Offload, pages: int = 0) -> dict[str, int]:
        """One rank's memory use in bytes, by the names that the plan shows."""
        footprint = self.ranks[rank]
        is_eager = self.options.enforce_eager
        terms = footprint.tensors(limits, offload) | {"KV pool": pages * footprint.page_bytes(limits)}
        if self.draft and self.drafter and rank == self.draft_rank:
            own = draft_limits(limits, self.draft, self.triton)
            tensors = self.drafter.tensors(own, Offload())
            graphs = 0 if is_eager else self._draft_graph_bytes(self.draft, limits)
            terms["draft model"] = tensors.pop("weights")
            terms["draft KV pool"] = pages * self.drafter.page_bytes(own)
            terms["draft buffers"] = sum(tensors.values()) + graphs
        return terms | footprint.reserves(limits, has_graphs=not is_eager and not offload.layers)

    def _draft_graph_bytes(self, draft: ModelSpec, limits: Limits) -> int:
        if self.kind == "cpu" or self.drafter_spec is None:
            return 0
        graphs = sum(map(len, draft_ladders(self.drafter_spec, limits).values()))
        return graphs * len(draft.arch.layers) * GRAPH_BYTES_A_LAYER

    def _peak_rank_bytes(self, limits: Limits, offload: Offload) -> int:
        return max(sum(self._terms(rank, limits, offload).values()) for rank in range(len(self.ranks)))

    def _spare_bytes(self, limits: Limits, offload: Offload) -> Iterator[tuple[int, int]]:
        """Yield each rank's room for the KV pool, within the user's limits, and the size of its page."""
        fraction = self.options.kv_cache_free_gpu_mem_fraction or 1
        for rank, budget in enumerate(self.budgets):
            fixed = sum(self._terms(rank, limits, offload).values())
            page = sum(self._terms(rank, limits, offload, pages=1).values()) - fixed
            states = self.ranks[rank].state_bytes(limits.state_slots)  # They count against that share.
            room = int((budget - fixed + states) * fraction) - states
            if (size := self.options.kv_cache_memory_bytes) is not None:
                # The limit is on the target's own pool, so a draft model's part of each page comes on top.
                own = self.ranks[rank].page_bytes(limits)
                room = min(room, (size - states) // own * page if own else size - states)
            yield room, page

    def _spare_pages(self, limits: Limits, offload: Offload) -> Iterator[int]:
        """Yield the number of pages that each rank has room for."""
        return (_pages_within(room, page) for room, page in self._spare_bytes(limits, offload))

    def _holds(self, step: StepSize, context: int, offload: Offload) -> bool:
        """Whether every rank has room for steps of this size and for one sequence of this length."""
        limits = self._limits(step, context)
        needed = limits.peak_pages(context)
        return all(pages >= needed for pages in self._spare_pages(limits, offload))

    def _longest_context(self, step: StepSize, offload: Offload) -> int:
        if self._holds(step, self.wanted_context, offload):
            return self.wanted_context
        contexts = range(1, self.wanted_context)
        return bisect_left(contexts, True, key=lambda context: not self._holds(step, context, offload))

    def _state_slots(self, limits: Limits, offload: Offload) -> int:
        """The number of state slots. They take up to half of the room left once one context has its pages."""
        most = useful_slots(limits.max_batch_size)
        is_modest = self.kind == "cpu" and not self._is_sized_by_user
        if is_modest:
            most = min(most, CPU_POOL_BYTES // sum(rank.state_bytes(1) for rank in self.ranks))
        needed = limits.peak_pages(limits.max_seq_len)
        for rank, (spare, page) in zip(self.ranks, self._spare_bytes(limits, offload), strict=True):
            if rank.state_bytes(1):
                room = (spare - needed * page) // (4 if is_modest else 2)
                most = min(most, limits.state_slots + room // rank.state_bytes(1))
        return max(limits.state_slots, most)

    def _host_cache(self, limits: Limits) -> tuple[int, int]:
        """The numbers of pages and state slots in the host's cache. States get up to half of it."""
        size = self.options.kv_host_cache_bytes if self.options.enable_kv_cache_reuse else 0
        state_bytes = max(rank.state_bytes(1) for rank in self.ranks)
        slots = size // 2 // state_bytes if state_bytes else 0
        page_bytes = max(rank.page_bytes(limits) for rank in self.ranks)
        return (size - slots * state_bytes) // page_bytes if page_bytes else 0, slots

    def _pool_pages(self, limits: Limits, offload: Offload) -> int:
        """The number of pages in the KV pool. Unless the user has sized it, some memory is left free."""
        options = self.options
        if not limits.cache_groups:
            return 0
        pages = min(self._spare_pages(limits, offload))
        if options.max_tokens_in_paged_kvcache:
            tokens = options.max_tokens_in_paged_kvcache // limits.page_size * limits.page_size
            return min(pages, limits.table_entries(tokens))
        if not self._is_sized_by_user:
            modest = _pages_within(CPU_POOL_BYTES, sum(rank.page_bytes(limits) for rank in self.ranks))
            default = pages * 9 // 10 if self.kind == "cuda" else min(pages // 2, modest)
            pages = max(default, limits.peak_pages(limits.max_seq_len))
        return min(pages, MAX_KV_TOKENS // limits.page_size)

    def _plan(self, limits: Limits, offload: Offload, pages: int) -> MemoryPlan:
        ranks = tuple(
            RankPlan(self._terms(rank, limits, offload, pages), self.ranks[rank].offloaded(offload), budget)
            for rank, budget in enumerate(self.budgets)
        )
        fraction = self.options.kv_cache_free_gpu_mem_fraction
        if fraction and min(self._spare_pages(limits, offload)) < pages:
            ranks = tuple(_less_what_is_kept_free(rank, fraction) for rank in ranks)
        host_pages, host_state_slots = self._host_cache(limits)
        return MemoryPlan(
            limits,
            pages,
            host_pages,
            offload,
            ranks,
            self.depths,
            enforce_eager=self.options.enforce_eager,
            host_state_slots=host_state_slots,
        )


def balanced_fitter(
    spec: ModelSpec, draft: ModelSpec | None, options: EngineOptions, devices: Sequence[Device]
) -> Fitter:
    """A fitter whose pipeline stages are balanced by time, or by memory if that gives up less.

    An MTP layer that the user did not ask for is kept only on one stage, and if it costs no context and
    causes no offload. `as_planned` gives the model that the plan is then for.
    """
    tp_size, pp_size = WorldShape.of(len(devices), options.pp_size)
    check_pp_size(len(spec.arch.layers), pp_size)
    if spec.arch.draft_layer and options.speculative is None:
        without = balanced_fitter(_without_draft_layer(spec), draft, options, devices)
        if pp_size > 1:
            return without
        fitter = Fitter(spec, draft, options, devices)
        return fitter if _given_up(fitter.fit()) == _given_up(without.fit()) else without
    if pp_size == 1:
        return Fitter(spec, draft, options, devices)
    if len(options.depths) == pp_size:
        return Fitter(spec, draft, options, devices, options.depths)
    balancer = Balancer(spec)
    fastest = Fitter(spec, draft, options, devices, balancer.by_time(pp_size))
    budgets = [tp_size * min(fastest.budgets[it : it + tp_size]) for it in range(0, len(devices), tp_size)]
    depths = balancer.by_memory(budgets, fastest.wanted_context)
    if depths == fastest.depths:
        return fastest
    roomiest = Fitter(spec, draft, options, devices, depths)
    return min(fastest, roomiest, key=lambda fitter: _given_up(fitter.fit()))


def as_planned(spec: ModelSpec, options: EngineOptions, plan: MemoryPlan) -> tuple[ModelSpec, EngineOptions]:
    """Return the model and the options with the plan's decision on an MTP layer, for later plans to keep."""
    if spec.arch.draft_layer is None or options.speculative is not None:
        return spec, options
    if plan.limits.hashes_next_token:
        return spec, replace(options, speculative="mtp")
    return _without_draft_layer(spec), options


def _without_draft_layer(spec: ModelSpec) -> ModelSpec:
    return replace(spec, arch=replace(spec.arch, draft_layer=None))


def _token_cost(shards: Sequence[Shard]) -> int:
    """Return the multiply-adds of one token in the decoder's layers, given the ranks of one stage."""
    weights = (it for shard in shards for it in shard.weights_of_all_stages if it.role is Role.MATRIX)
    return sum(
        it.rows * len(it.stored_columns) * it.count * it.sparsity.top_k // it.sparsity.experts
        for it in weights
    )


def _pages_within(size: int, page_bytes: int) -> int:
    """The pages that fit in `size` bytes. A rank with no paged cache has room for any number, or for none."""
    if page_bytes:
        return size // page_bytes
    return MAX_KV_TOKENS if size >= 0 else -1


def _given_up(plan: MemoryPlan) -> tuple[int, ...]:
    """A sort key for plans: the bytes that are lacking, then the offloaded layers, then the context."""
    lacking = max(0, plan.tightest.total - plan.tightest.budget)
    return lacking, len(plan.offload.layers), len(plan.offload.expert_layers), -plan.limits.max_seq_len


def _less_what_is_kept_free(rank: RankPlan, fraction: float) -> RankPlan:
    """Reduce a rank's budget by the memory that kv_cache_free_gpu_mem_fraction keeps free."""
    left_for_pool = max(0, rank.budget - rank.total + rank.terms["KV pool"])
    return replace(rank, budget=rank.budget - int(left_for_pool * (1 - fraction)))
