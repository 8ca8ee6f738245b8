"""The launches that a real model runner makes for a published model's shape, with no weights and no GPU.

The runner is built on torch's meta device, whose tensors have shapes and no memory. A tensor that was left on
the host therefore stands out, and so does any operation that would allocate or wait for the device.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tp_engine.config import EngineOptions
from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.model import ModelSpec
from tp_engine.declarations.shapes import Shape
from tp_engine.declarations.shard import Shard
from tp_engine.declarations.weights import Role, Weight
from tp_engine.engine.warm_up import dummy_images
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.ops import Draws, torch_dtype
from tp_engine.kernels.runtime.gpu.target import Target
from tp_engine.kernels.tuning.launches import Launch, LibraryCall, Pointer, record_launches
from tp_engine.messages import ImageBlock, ImageTokens
from tp_engine.model_executor.decoder import ResidualStream
from tp_engine.models import FAMILIES, read_architecture
from tp_engine.models.encoders import CLASSIFIER, ENCODERS
from tp_engine.planner.fit import Fitter
from tp_engine.planner.footprint import Device
from tp_engine.quantization.formats import FORMATS, WeightFormat
from tp_engine.quantization.policy import rounded_precision
from tp_engine.worker.build import build_model_runner
from tp_engine.worker.model_runner import ModelRunner

SHAPES = Path(__file__).parents[2] / "benchmarks" / "model_shapes"
# Where a default of transformers' suits no real model.
PUBLISHED_SIZES = {
    "glm4_moe": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_group": 8, "topk_group": 3}
    | {"topk_method": "group_limited_greedy"},
    "nemotron_h": {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_intermediate_size": 2688}
    | {"moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376, "num_key_value_heads": 2},
    # Its state keeps the default size of 256, the largest that the kernels take. Nemotron-H's has 128.
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    | {
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "intermediate_size": 768,
        "num_key_value_heads": 8,
    },
}
# The published towers. Their heads of 72 values are no power of two.
_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_SIGLIP = _SO400M | {"num_attention_heads": 16, "num_hidden_layers": 1}
TOWERS = {
    "gemma3": {"vision_config": _SIGLIP | {"patch_size": 14, "image_size": 896}},
    "gemma4": {"vision_config": _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72}},
    "qwen3_vl": {
        "vision_config": _SO400M | {"depth": 1, "out_hidden_size": 4096, "deepstack_visual_indexes": [0]}
    },
}
META = torch.device("meta")
LAYER_EDGE = LibraryCall("the edge of a layer")
AMPLE_MEMORY = Device("cuda", total=2**38, free=2**38)


@dataclass(frozen=True)
class Model:
    """Rank 0 of a model."""

    name: str  # A folder in benchmarks/model_shapes, or a family at the sizes that transformers defaults to.
    format: str | None = None  # Of the matrices: one that the engine rounds to, or a published one.
    dtype: str = "bfloat16"
    cache: str = "auto"
    tp_size: int = 1

    def __str__(self) -> str:
        return f"{self.name}/{self.tp_size} {self.format or self.dtype}"


class NoAllocation(TorchDispatchMode):
    """Lets through only views and writes into existing tensors, which rules out `.item()` and `.cpu()`."""

    def __init__(self, calls: list) -> None:
        super().__init__()
        self.calls = calls  # Each write is added.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.is_view or func._schema.is_mutable, f"{func} allocates or waits for the device"
        if not func.is_view:
            self.calls.append(LibraryCall(func.overloadpacket.__name__))
        if func is torch.ops.aten._scaled_mm.out:  # On this device, only the form that allocates checks it.
            out = kwargs.pop("out")
            assert torch.ops.aten._scaled_mm.default(*args, **kwargs).shape == out.shape
            return out
        return func(*args, **(kwargs or {}))


def build_runner(model: Model, target: Target) -> ModelRunner:
    spec = _spec_of(model)
    options = EngineOptions(
        model=model.name, kv_cache_dtype=model.cache, max_seq_len=min(8192, spec.arch.max_positions)
    )
    plan = Fitter(spec, None, options, [AMPLE_MEMORY] * model.tp_size).fit()
    shard = Shard(spec.arch, spec.precision, model.tp_size)
    with (
        record_launches(target),
        mock.patch.object(torch, "get_device_module", lambda device: torch.cpu),
        mock.patch("tp_engine.worker.build.find_kv_scales", return_value={}),  # The weights have no values.
    ):
        return build_model_runner(_read, shard, plan, Backend(META, triton=True))


def calls_of(runner: ModelRunner, shape: Shape, marks_layers: bool = False) -> list[Launch | LibraryCall]:
    """Those of a forward, and of sampling as many rows as it could have, in their order.

    With `marks_layers`, LAYER_EDGE comes before and after each decoder layer's.
    """
    pass_through = ResidualStream.pass_through

    def between_marks(*arguments):
        calls.extend([LAYER_EDGE] * marks_layers)
        pass_through(*arguments)
        calls.extend([LAYER_EDGE] * marks_layers)

    with (
        record_launches(runner.ops.target) as calls,
        NoAllocation(calls),
        mock.patch.object(ResidualStream, "pass_through", between_marks),
    ):
        _step(runner, shape)
    return calls


def launches_of(runner: ModelRunner, shapes: Iterable[Shape]) -> list[Launch]:
    """Triton's, at each shape."""
    launches = [call for shape in shapes for call in calls_of(runner, shape) if isinstance(call, Launch)]
    for launch in launches:
        assert all(pointer.device == META for pointer in _pointers(launch.arguments.values())), (
            f"{launch.name} is given host memory"
        )
        assert min(launch.grid) > 0 and max(launch.grid[1:], default=1) < 2**16, (
            f"{launch.name} has the grid {launch.grid}"
        )
    return launches


def image_launches(runner: ModelRunner) -> list[Launch]:
    """Triton's, for a vision tower's warm-up and for attention within an image."""
    if runner.images is None:
        return []
    with (
        record_launches(runner.ops.target) as calls,
        mock.patch(
            "tp_engine.worker.images.upload", lambda values, device: torch.from_numpy(values).to(device)
        ),
    ):
        for work in dummy_images(runner.limits, every_variant=True):
            runner.collectives.begin(runner.images.collectives([work]), tokens=1)
            runner.images.encode([work])
        places = bytes(4 * 256)
        tokens = ImageTokens(
            places, places, b"", [ImageBlock(sequence=0, start=3, stop=259, context_len=259)]
        )
        runner.collectives.begin(runner.shard.collectives, tokens=300)
        runner.decoder.forward(runner.images.with_images(runner.inputs.step(Shape(300, 1, 300)), tokens))
    return [call for call in calls if isinstance(call, Launch)]


def _pointers(arguments: Iterable) -> Iterator[Pointer]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _pointers(argument)
        elif isinstance(argument, Pointer):
            yield argument


def _spec_of(model: Model) -> ModelSpec:
    quantization = model.format if model.format in FORMATS else None
    arch = _architecture(model.name)
    precision = rounded_precision(arch, model.dtype, quantization)
    if model.format in GROUPED_FORMATS:
        precision = replace(
            precision, formats=_everywhere(GROUPED_FORMATS[model.format], Shard(arch, precision))
        )
    return ModelSpec(model.name, "random", SHAPES, arch, precision)


@cache
def _architecture(name: str) -> Architecture:
    """Without the later layers, which only repeat launches. The first has no update for its norm to add."""
    if name in ENCODERS:  # As a classifier, which launches all that an embedding model does.
        config = {"model_type": name, "architectures": [ENCODERS[name].class_prefix + CLASSIFIER]}
    elif name in TOWERS:
        config = {"model_type": name, **TOWERS[name]}
    elif name in FAMILIES:
        config = {"model_type": name, **PUBLISHED_SIZES.get(name, {})}
    else:
        config = json.loads((SHAPES / name / "config.json").read_text())
    config.pop("quantization_config", None)
    arch = read_architecture(config)
    last_new_layer = max(map(arch.layers.index, arch.layers))
    return replace(arch, layers=arch.layers[: max(2, last_new_layer + 1)])


def _everywhere(format: WeightFormat, shard: Shard) -> dict[str, WeightFormat]:
    """`format` for each matrix but the routers, by its published name."""
    formats = {}
    for weight in shard.weights:
        if weight.columns and weight.role is not Role.ROUTER:
            groups = math.ceil(weight.columns.width / format.group) if format.indexed_groups else 0
            formats |= {part.source: replace(format, indexed_groups=groups) for part in weight.parts}
    return formats


def _read(weight: Weight, shard: Shard) -> dict[str, torch.Tensor]:
    """Only the values that loading computes with are real."""
    tensors = {}
    for name, (shape, dtype) in weight.tensors().items():
        if weight.columns is None:
            tensors[name] = torch.ones(shape)
        elif name.endswith(".group_of"):
            tensors[name] = torch.arange(shape[1], dtype=torch.int32)[None] % weight.format.indexed_groups
        else:
            tensors[name] = torch.empty(shape, dtype=torch_dtype(dtype), device=META)
    return tensors


def _step(runner: ModelRunner, shape: Shape) -> None:
    buffers = runner.buffers
    rows = min(shape.tokens, runner.limits.logit_rows)
    runner.collectives.begin(runner.shard.collectives, shape.tokens)
    runner.decoder.forward(runner.inputs.step(shape))
    if runner.limits.is_pooling:
        runner.builder.head.run(Shape(shape.sequences, shape.sequences, 1))
        return
    indices, sampling = runner.inputs.head(rows, range(rows))
    own_logits = runner.head.logits(indices)
    logits = buffers["logits"][:rows, : runner.shard.arch.vocab_size]
    floats = buffers["normalizers"][:rows]
    draws = Draws(buffers["sampled"][:rows], buffers["checks"][:rows])
    runner.ops.log_normalizer(logits, floats)
    runner.ops.mask_logits(logits, draws.ids, buffers["logits"][:rows].view(torch.uint8))
    runner.ops.sample(logits, sampling, draws)
    runner.ops.sample(own_logits, sampling, draws)
