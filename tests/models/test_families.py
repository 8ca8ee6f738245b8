import json
from pathlib import Path

import msgspec
import pytest
import torch

from tests.checkpoints.reference import load_reference
from tests.tiny import FAMILIES, RANDOM_BUFFERS, SIZES, tiny_config, tiny_model
from tests.tiny_vision import VISION_FAMILIES
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.declarations.parameters import count_parameters
from tp_engine.declarations.rope import NO_ROPE
from tp_engine.declarations.shard import Shard
from tp_engine.errors import InputError
from tp_engine.layers.specs import AttentionSpec, DeltaNetSpec, Mamba2Spec, MLASpec
from tp_engine.model_executor.decoder import cos_sin_table
from tp_engine.models import read_architecture
from tp_engine.models.registry import FAMILIES as TEXT_MODELS
from tp_engine.models.registry import WRAPPERS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "model_shapes"
LLAMA = SIZES | {"model_type": "llama"}


def test_every_family_has_a_tiny_model():
    configs = [tiny_config(**keywords) for keywords in FAMILIES.values()]
    covered = {it.model_type for config in configs for it in (config, config.get_text_config())}
    assert covered | {*VISION_FAMILIES} == {*TEXT_MODELS, *WRAPPERS}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_architecture_is_that_of_the_modules_that_transformers_builds(tmp_path, name):
    spec = resolve_model(str(tiny_model(tmp_path, tokenizer=False, **FAMILIES[name])))
    model = load_reference(tmp_path)
    reference = getattr(model.model, "language_model", model.model)
    config = reference.config
    for index, (own_layer, layer) in enumerate(zip(spec.arch.layers, reference.layers, strict=True)):
        ours = own_layer.branches[0].block
        if isinstance(ours, DeltaNetSpec):
            assert ours.value_heads == layer.linear_attn.num_v_heads
            continue
        theirs = layer.mixer if config.model_type == "nemotron_h" else layer.self_attn
        if isinstance(ours, Mamba2Spec):
            mamba = theirs or layer.mamba
            assert (ours.heads, ours.groups, ours.head_dim) == (
                mamba.num_heads,
                mamba.n_groups,
                mamba.head_dim,
            )
        if not isinstance(ours, AttentionSpec | MLASpec):
            continue
        if isinstance(ours, MLASpec):
            assert ours.scale == pytest.approx(theirs.scaling)
            continue
        assert ours.window == (
            getattr(theirs, "sliding_window", getattr(config, "sliding_window", 0)) or 0
        ) or (config.layer_types[index] == "full_attention" and not ours.window)
        assert (ours.head_dim, ours.scale) == (theirs.head_dim, theirs.scaling)
        assert ours.softcap == (getattr(theirs, "attn_logit_softcapping", 0) or 0)
        if getattr(reference, "rotary_emb", None) is None:
            assert ours.rope == NO_ROPE
            continue
        kind = [config.layer_types[index]] if "full_attention" in config.rope_parameters else []
        for length in (16, 300) if getattr(theirs, "use_rope", True) else ():
            positions = torch.arange(length)[None]
            if "mrope_section" in config.rope_parameters:
                positions = positions.expand(3, 1, length)
            cos, sin = reference.rotary_emb(torch.ones(1), positions, *kind)
            pairs = len(ours.rope.frequencies)
            expected = torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], dim=1)
            torch.testing.assert_close(cos_sin_table(ours.rope, length)[-length:], expected)
    tables = {id(it): it.numel() for it in [*reference.parameters(), model.lm_head.weight]}
    buffers = sum(it.numel() for name, it in reference.named_buffers() if name.endswith(RANDOM_BUFFERS))
    text_model = Shard(spec.arch.without_vision(""), spec.precision)
    assert count_parameters(text_model).total == sum(tables.values()) + buffers


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("llama", {"type": "linear", "factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ("qwen2", {"type": "yarn", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0}),
        (
            "phi3",
            {"type": "su", "short_factor": [2.0] * 8, "long_factor": [4.0] * 8},
            {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [4.0] * 8},
        ),
    ],
)
def test_old_and_new_rope_spellings_agree(family, old, new):
    base = SIZES | {"model_type": family}
    arch = read_architecture(base | {"rope_theta": 500.0, "rope_scaling": old})
    assert arch == read_architecture(base | {"rope_parameters": new | {"rope_theta": 500.0}})
    assert arch != read_architecture(base | {"rope_theta": 500.0})


@pytest.mark.parametrize(
    ("scaling", "length"),
    [({"type": "dynamic"}, 512), ({"type": "yarn", "original_max_position_embeddings": 512}, 2048)],
)
def test_yarn_extends_the_context_and_dynamic_stops_at_the_original(scaling, length):
    assert read_architecture(LLAMA | {"rope_scaling": scaling | {"factor": 4.0}}).max_positions == length


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"model_type": "jamba", "architectures": ["JambaForCausalLM"]},
            "JambaForCausalLM.*LlamaForCausalLM",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"model_type": "my_llama", "architectures": ["LlamaForCausalLM"]}, "that of llama.*--hf_overrides"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "spiral"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "alpha.*--hf_overrides"),
        ({"sliding_window": 16}, """--hf_overrides '{"sliding_window": null}'"""),
        ({"rope_scaling": {"factor": 2.0}}, "Set rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        *(({"rope_theta": value}, "rope_theta must be") for value in ("1e4", None, 0, -5, True)),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor must be"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": "x"}}, "beta_fast must be"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0, 0.0]}}, "short_factor must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"residual_multiplier": 0.22}, "residual_multiplier"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "not causal"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "3 of 2 experts"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "num_local_experts"),
        ({"model_type": "glm4_moe", "n_routed_experts": 7, "n_group": 2}, "n_group 2"),
        ({"model_type": "deepseek_v41"}, "'deepseek_v41'. is not supported"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ({"model_type": "kimi_k2", "kv_lora_rank": 0}, "kv_lora_rank"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob True"),
        ({"model_type": "deepseek_v2", "topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ({"model_type": "minimax_m2", "qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "llama"}}, "'llama' is not supported in"),
        ({"model_type": "mistral4", "rope_parameters": {"partial_rotary_factor": 1}}, "qk_rope_head_dim"),
        ({"model_type": "ministral3", "rope_parameters": {"llama_4_scaling_beta": 0.1}}, "original_max"),
        ({"model_type": "nemotron_h", "n_groups": 3}, "not a multiple of n_groups"),
        ({"model_type": "nemotron_h", "ssm_state_size": 512}, "ssm_state_size must be"),
        ({"model_type": "nemotron_h", "time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "mlp_hidden_act 'silu'"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 4, "mamba_d_conv": 1}, "mamba_d_conv must be"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'.*--hf_overrides"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(change, named):
    with pytest.raises(InputError, match=named):
        read_architecture(LLAMA | change)


@pytest.mark.parametrize(
    ("family", "unread"),
    [
        ("llama", {"rope_interleaved": False, "sliding_window": None, "residual_multiplier": 1.0}),
        ("llama", {"unsloth_fixed": True, "rotary_base": 120000000, "a_future_norm_scale": 3}),
        ("llama", {"sliding_window": 2**20, "moe_intermediate_size": 0}),
        ("llama", {"sliding_window": 16, "use_sliding_window": False}),
        ("llama", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3], "note": "x"}}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", {"use_qk_norm": True}),
        ("glm4_moe", {"moe_router_dtype": "float32", "moe_layer_freq": 1}),
    ],
)
def test_settings_that_transformers_does_not_read_change_nothing(family, unread):
    plain = LLAMA | {"model_type": family}
    assert read_architecture(plain | unread) == read_architecture(plain)


def test_yarns_attn_factor_multiplies_the_default_scale():
    def scale(**more):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512} | more
        return read_architecture(LLAMA | {"rope_scaling": yarn}).attentions[0].rope.scale

    assert scale(attn_factor=0.8782488562869419) == pytest.approx(1.0)  # It is 1 / (1 + 0.1 ln 4).
    assert scale(attn_factor=0.5, attention_factor=1.5) == 1.5


def test_a_wrappers_names_may_be_mixed_with_its_text_models():
    text = SIZES | {"model_type": "gemma3_text"}
    wrapped = read_architecture({"model_type": "gemma3", "text_config": text})
    assert read_architecture(text | {"architectures": ["Gemma3ForConditionalGeneration"]}) == wrapped
    assert (
        read_architecture(text | {"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]}) == wrapped
    )


def test_a_published_config_takes_its_familys_defaults():
    arch = read_architecture(json.loads((SHAPES / "gemma-2-9b" / "config.json").read_text()))
    assert (arch.tied, arch.logit_softcap, arch.norm_offset) == (True, 30, 1)
    assert arch.layers[0].branches[1].block.activation == "gelu_tanh"
    assert [attention.window for attention in arch.attentions] == [4096, 0] * 21


def test_kimi_k2_is_read_as_deepseek_v3():
    config = json.loads((SHAPES / "deepseek-v3" / "config.json").read_text())
    kimi = config | {"model_type": "kimi_k2", "aux_loss_alpha": 0.001, "seq_aux": True}
    assert read_architecture(kimi) == read_architecture(config)


def test_a_model_with_dual_chunk_attention_runs_up_to_its_original_length():
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    qwen = SIZES | {"model_type": "qwen2", "max_position_embeddings": 262144}
    long = qwen | {"max_position_embeddings": 1010000, "dual_chunk_attention_config": chunks}
    assert read_architecture(long) == read_architecture(qwen)


def test_manifests_keep_the_names_that_released_checkpoints_have():
    def stored(shape, block):
        arch = read_architecture(json.loads((SHAPES / shape / "config.json").read_text()))
        return msgspec.to_builtins([*arch.blocks()][block])

    mla = stored("deepseek-v3", 0)
    assert mla["type"] == "LatentAttentionSpec"
    assert [mla[name] for name in ("latent_dim", "plain_dim", "rotary_dim", "query_rank")] == [
        512,
        128,
        64,
        1536,
    ]
    assert stored("deepseek-v3", -1)["type"] == "ExpertsSpec"
    assert stored("gemma-4-26b-a4b", 1)["type"] == "MlpAndExpertsSpec"
    assert stored("qwen3.5-27b", 0)["taps"] == 4
