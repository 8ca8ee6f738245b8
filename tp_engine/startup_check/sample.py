"""The made-up model that `tp-engine doctor` checks when it is given none.

It has Llama-3.1-8B's widths, a layer of each kind, and a matrix in each kind of weight format.
"""

from tp_engine.declarations.architecture import Architecture
from tp_engine.declarations.buffers import Limits
from tp_engine.declarations.rope import Rope
from tp_engine.declarations.routing import Routing
from tp_engine.declarations.weights import EXPERT, Precision
from tp_engine.kernels.backends import Backend
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kv_cache.spec import FULL, CacheGroup
from tp_engine.layers.specs import (
    AttentionSpec,
    DeltaNetSpec,
    Mamba2Spec,
    MLASpec,
    MlpSpec,
    MoESpec,
)
from tp_engine.models.common import pre_normed
from tp_engine.quantization.formats import FP8, INT4, INT8, PUBLISHED_FORMATS
from tp_engine.startup_check.messages import Subject

WHOLE_MLPS = (FP8, INT4)
# Between them these have the other kinds of code, scale and offset. Each is one layer's down projection.
DOWN_PROJECTIONS = (
    INT8,
    GROUPED_FORMATS["awq"],
    *(PUBLISHED_FORMATS[name] for name in ("fp8-block", "mxfp4", "nvfp4", "q3_k", "q5_k", "q6_k", "iq4_xs")),
)


def sample_subject(backend: Backend) -> Subject:
    on_gpu = backend.device.type == "cuda"
    dtype = "float16" if backend.triton and not on_gpu else "bfloat16"  # The interpreter has no bfloat16.
    attention = AttentionSpec(heads=32, kv_heads=8, head_dim=128, scale=128**-0.5, rope=Rope((1.0,) * 64))
    mla = MLASpec(
        heads=16,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        value_dim=128,
        scale=192**-0.5,
        rope=Rope((1.0,) * 32),
    )
    delta_net = DeltaNetSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_kernel_size=4)
    mamba = Mamba2Spec(heads=64, groups=8, head_dim=64, state_size=128, conv_kernel_size=4)
    moe = MoESpec(count=32, width=768, routing=Routing(top_k=4))
    dense = pre_normed(attention, MlpSpec(width=14336))
    layers = [pre_normed(mla, moe), pre_normed(delta_net, moe), pre_normed(mamba, moe), dense]

    projections = ("gate_proj", "up_proj", "down_proj")
    formats = {f"model.layers.1.mlp.experts.{EXPERT}.{name}.weight": FP8 for name in projections}
    for format in (*WHOLE_MLPS, *DOWN_PROJECTIONS):
        names = projections if format in WHOLE_MLPS else projections[-1:]
        formats |= {f"model.layers.{len(layers)}.mlp.{name}.weight": format for name in names}
        layers.append(dense)

    arch = Architecture(
        family="sample",
        vocab_size=128256,
        hidden_size=4096,
        max_positions=8192,
        norm_eps=1e-5,
        layers=tuple(layers),
    )
    limits = Limits(
        max_batch_size=128,
        max_num_tokens=1024,
        max_seq_len=arch.max_positions,
        page_size=32,
        draft_tokens=0,
        activation_dtype=dtype if backend.triton else "float32",
        kv_dtype=dtype if backend.triton else "float16",
        cache_groups=(CacheGroup(FULL, window=0, page_size=32),),
    )
    return Subject(arch, Precision(dtype, formats=formats), limits)
