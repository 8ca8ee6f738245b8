"""Counts the SMs of an H100 that attention keeps busy, in the steps of every row of the GPU benchmark.

The kernels that share out the work run in the interpreter. Those that would do the work are only counted.
"""

import math
from collections import defaultdict
from functools import cache
from itertools import accumulate

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from tp_engine.benchmarks.compare import gpu_suite
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.shard import Shard
from tp_engine.kernels.attention.cases import Span
from tp_engine.kernels.ops import MLA, Attention, Batch, Matrix, torch_dtype
from tp_engine.kernels.runtime.gpu.backend import TritonOps
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.sizes import Extents, mla_shape
from tp_engine.quantization.formats import FORMATS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
H100 = Target(90, num_sms=132)
LARGE = 4 << 20  # Bytes of KV cache.
STEP_TOKENS = 8192
PLANNERS = ("split_kernel", "list_work_kernel", "choose_prompts_kernel")
RACES = [race for race in (*gpu_suite.HEADLINES, *gpu_suite.OTHERS) if not race.is_baseline]


def steps_of(workload):
    """Its steps of prompts, alone and beside decoding, a last short chunk, and its batch as that drains."""
    prefix, own, count = workload.prefix_len, workload.input_len, workload.sequences
    length = prefix + own
    prompts = [Span(prefix, own)] * min(count, STEP_TOKENS // own)
    yield prompts
    yield prompts[:1]
    if count > len(prompts):
        yield [Span(length, 1)] * min(count - len(prompts), own) + prompts[1:]
        yield [Span(length, 1)] * (count - 1) + [Span(length - 20, 20)]
    for batch in sorted({min(count, size) for size in (1, 2, 17, 34, 150, count)}):
        yield [Span(length + workload.output_len, 1, shared=prefix if batch >= 8 else 0)] * batch


class Counter:
    """Runs one layer's attention, and finds each launch's positions read and programs with work."""

    def __init__(self, monkeypatch, model, kv_dtype):
        spec = resolve_model(str(gpu_suite.SHAPES / model), config_only=True)
        self.attention, self.widths, self.position_bytes, extents = _layer_of(spec, torch_dtype(kv_dtype))
        self.ops = TritonOps(torch.device("cpu"), extents, target=H100)
        self.run = InterpretedFunction.run
        monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **kwargs: self._launch(*args, **kwargs))

    def launches(self, spans):
        self.spans = spans
        self.found = []
        starts = [0, *accumulate(span.new for span in spans)]
        by_token = torch.zeros(starts[-1], dtype=torch.int32)
        lengths = torch.tensor([span.length for span in spans], dtype=torch.int32)
        query_starts = torch.tensor(starts, dtype=torch.int32)
        longest = max(span.new for span in spans)
        batch = Batch(*[by_token] * 4, query_starts, lengths, lengths * 0, lengths * 0, longest)
        queries, out = (torch.empty(starts[-1], width, dtype=torch.float16) for width in self.widths)
        if isinstance(self.attention, MLA):
            self.ops.attend_to_latents(queries, batch, self.attention, out)
        else:
            self.ops.prepare(batch, self.attention)
            self.ops.attend(queries, batch, self.attention, out)
        return self.found

    def _launch(self, kernel, *, grid, warmup, **arguments):
        name = kernel.fn.__name__
        count = len(self.spans)
        if name in PLANNERS:
            self.run(kernel, grid=grid, warmup=warmup, **arguments)
        elif name == "group_kernel":
            arguments["groups"].shared_lens[:count] = torch.tensor([span.shared for span in self.spans])
        elif name == "prefix_attention_kernel":
            self.found.append((name, self.spans[0].shared, math.prod(grid)))
        elif name == "decode_attention_kernel":
            splits = arguments["splits"]
            counts = splits.counts[:count].tolist()
            firsts = (splits.starts[:count] // splits.share).tolist()
            busy = {first + split for first, own in zip(firsts, counts, strict=True) for split in range(own)}
            assert max(busy, default=0) < grid[1]
            self.found.append((name, self._positions(counts), len(busy) * grid[0]))
        elif name in ("context_attention_kernel", "absorbed_attention_kernel"):
            starts = arguments["work"].starts[: count + 1]
            programs = min(int(starts[-1]), grid[0]) * math.prod(grid[1:])
            self.found.append((name, self._positions(starts.diff()), programs))
        elif name == "decompressed_attention_kernel":
            starts = arguments["prompts"].query_tiles[: count + 1]
            self.found.append((name, self._positions(starts.diff()), int(starts[-1]) * grid[1]))

    def _positions(self, has_work):
        return sum(span.length - span.shared for span, own in zip(self.spans, has_work, strict=True) if own)


def _layer_of(spec, kv_dtype):
    """A layer with one page, the widths of its queries and output, a position's bytes, and the extents."""
    arch = spec.arch
    sizes = {"tokens": STEP_TOKENS, "sequences": 1024, "context": 33000, "vocab": 1, "logit_rows": 1}
    sizes |= {"dtype": "float16", "matrices": frozenset()}
    if arch.mla_layers:
        shape = mla_shape(arch.mla_layers[0], Shard(arch, spec.precision))

        def stack(rows, columns):
            data = torch.empty(shape.heads, rows, columns, dtype=torch.float16)
            return Matrix(FORMATS["float16"], rows, columns, data)

        stacks = stack(shape.kv_lora_rank, shape.qk_nope_head_dim), stack(shape.value_dim, shape.kv_lora_rank)
        pages = torch.empty(1, 32, shape.cached_dim, dtype=kv_dtype)
        layer = MLA(pages, *stacks, norm=pages, norm_eps=0.0, scale=1.0, rope_interleave=True)
        extents = Extents(**sizes, heads=1, kv_heads=1, head_dim=1, latents=frozenset({shape}))
        return (
            layer,
            (shape.heads * shape.query_dim, shape.heads * shape.value_dim),
            pages.nbytes // 32,
            extents,
        )
    own = arch.attentions[0]
    pages = torch.empty(1, own.kv_heads, 32, own.head_dim, dtype=kv_dtype)
    extents = Extents(**sizes, heads=own.heads, kv_heads=own.kv_heads, head_dim=own.head_dim)
    widths = (own.heads * own.head_dim,) * 2
    return Attention(pages, pages, own.heads, scale=1.0), widths, 2 * pages.nbytes // 32, extents


@cache
def workloads_by_layer():
    workloads = defaultdict(dict)
    for race in RACES:
        workloads[race.model, "fp8" if race.kv_cache_dtype == "fp8" else "float16"] |= race.targets
    return workloads


@pytest.mark.parametrize(("model", "kv_dtype"), workloads_by_layer())
def test_no_large_attention_launch_leaves_over_a_quarter_of_the_sms_idle(monkeypatch, model, kv_dtype):
    counter = Counter(monkeypatch, model, kv_dtype)
    steps = {
        tuple(spans) for workload in workloads_by_layer()[model, kv_dtype] for spans in steps_of(workload)
    }
    large = [
        (name, len(spans), spans[-1], programs)
        for spans in steps
        for name, positions, programs in counter.launches(spans)
        if positions * counter.position_bytes > LARGE
    ]
    assert large or model == gpu_suite.SMALL  # That model runs only one short stream.
    assert [launch for launch in large if launch[-1] < 0.75 * H100.num_sms] == []


@pytest.mark.parametrize("batch", [1, 9, 17, 34, 50, 67, 133, 1000])
def test_decoding_gives_every_program_an_even_share_at_any_batch_size(monkeypatch, batch):
    counter = Counter(monkeypatch, gpu_suite.LARGE, "float16")
    counter.launches([Span(8191, 1)] * batch)
    table = counter.ops.attention.prepared[0]
    plan = table.plans.decode
    assert plan.programs * 8 == 2 * H100.num_sms
    even_share = batch * 8192 / plan.tile.span / plan.programs
    assert int(table.splits.share) <= 1.04 * even_share


def test_an_agents_turn_fills_the_card_in_one_wave(monkeypatch):
    launches = Counter(monkeypatch, gpu_suite.LARGE, "float16").launches([Span(32768, 32)])
    assert launches[0] == ("context_attention_kernel", 32800, 128)
