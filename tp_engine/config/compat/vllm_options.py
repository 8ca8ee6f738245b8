"""What becomes of each option of vLLM's that is not simply another name for one of ours.

An option is translated to options of ours, accepted because it can change neither an answer nor who may see
one, or refused with the reason. docs/migrating.md shows these tables, and a test holds them to vLLM's lists.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tp_engine.config.request_fields import Unsupported, refuse_unsupported
from tp_engine.config.structured_outputs import UNSUPPORTED_SETTINGS
from tp_engine.config.values import plain_bool, plain_object
from tp_engine.errors import InputError

log = logging.getLogger(__name__)
Options = dict[str, Any]  # By the names of EngineOptions' fields.

EMPTY_VALUES = ("", "0", "0.0", "auto", "none", "None", "False", "[]", "{}", "()")  # As `str` writes them.
SPECULATIVE_METHODS = {
    "ngram": "ngram",
    "[ngram]": "ngram",
    "draft_model": "draft",
    "medusa": "medusa",
    "eagle3": "eagle3",
    "dflash": "dflash",
}
MTP_METHOD = re.compile(r"(\w+_)?mtp")  # vLLM also takes one name for each family, such as deepseek_mtp.
# How vLLM finds, places and runs its drafts, which changes no output.
SPECULATIVE_TUNING = {
    *("prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "enforce_eager"),
    *("attention_backend", "moe_backend", "kv_cache_dtype", "max_model_len", "disable_padded_drafter_batch"),
}
PROFILER_SETTINGS = {
    "torch_profiler_dir": "profiler_dir",
    "delay_iterations": "profiler_delay_steps",
    "max_iterations": "profiler_max_steps",
}
# What else vLLM's traces hold, and how they are stored.
PROFILER_DETAILS = {
    *("torch_profiler_with_stack", "torch_profiler_with_flops", "torch_profiler_with_memory"),
    *("torch_profiler_record_shapes", "torch_profiler_use_gzip", "torch_profiler_dump_cuda_time_total"),
    "ignore_frontend",
}
NO_PLUGINS = "The engine loads no plugins"
# vLLM's flags of one dash that are not a name of ours.
SHORT_FLAGS = {
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-r": "node_rank",
    "-sc": "speculative_config",
}


@dataclass(frozen=True)
class VllmOption:
    """One of vLLM's options."""

    name: str
    type: type  # What the command line reads. `object` is any one value.
    effect: str  # Shown in the docs, and as the reason when a value is refused.
    translate: Callable[[Any], Options] | None = None
    allowed: tuple[str, ...] | None = None  # As `str` writes them. Any other value is refused.

    def to_options(self, value: Any) -> Options:
        """Translate a value of this option to our options, or raise InputError if it is refused."""
        if self.type is bool:
            value = plain_bool(self.name, value)
        if self.allowed is not None and str(value) not in self.allowed:
            # A value that is never taken is left out of the message, since it may hold a secret.
            shown = "" if self.allowed is EMPTY_VALUES else f" {value!r:.60}"
            raise InputError(f"{self.name}{shown} is not supported. {self.effect}.")
        return self.translate(value) if self.translate else {}


def _group(effect: str, allowed: tuple[str, ...] | None, **names: str) -> list[VllmOption]:
    types = {"switches": bool, "values": object, "lists": list}
    return [
        VllmOption(name, types[kind], effect, allowed=allowed)
        for kind, listed in names.items()
        for name in listed.split()
    ]


def _accepted(why: str, **names: str) -> list[VllmOption]:
    """Options that have no effect. The keywords are `switches`, `values` and `lists`, each a run of names."""
    return _group(f"Accepted: {why}", None, **names)


def _refused(why: str, **names: str) -> list[VllmOption]:
    """Options that are refused unless they are off or empty. The keywords are those of `_accepted`."""
    return _group(why, EMPTY_VALUES, **names)


def _only(names: str, allowed: str, why: str) -> list[VllmOption]:
    """Options that are accepted with the values that describe this engine."""
    return _group(why, tuple(allowed.split()), values=names)


def _speculative_method(method: Any) -> Options:
    speculative = "mtp" if MTP_METHOD.fullmatch(str(method)) else SPECULATIVE_METHODS.get(str(method))
    if speculative is None:
        raise InputError(
            f"The speculative method {method!r:.60} is not supported. "
            "Use ngram, draft_model, medusa, mtp, eagle3 or dflash."
        )
    return {"speculative": speculative}


def _speculative_model(model: Any) -> Options:
    return {"speculative": "ngram"} if model in ("ngram", "[ngram]") else {"draft_model": model}


def _speculative_config(value: Any) -> Options:
    settings = plain_object("speculative_config", value)
    options: Options = {}
    if model := settings.pop("model", None):
        options |= _speculative_model(model)
    if method := settings.pop("method", None):
        options |= _speculative_method(method)
    if (length := settings.pop("num_speculative_tokens", None)) is not None:
        options["num_draft_tokens"] = length
    if unknown := settings.keys() - SPECULATIVE_TUNING:
        raise InputError(
            f"speculative_config's {min(unknown)!r:.60} is not supported. "
            "It takes method, model and num_speculative_tokens."
        )
    return {"speculative": "draft" if model else "mtp"} | options


def _profiler_config(value: Any) -> Options:
    settings = plain_object("profiler_config", value)
    if settings.pop("profiler", None) not in (None, "torch"):
        raise InputError("profiler_config's profiler must be torch. For Nsight Systems, use enable_nvtx.")
    if unknown := settings.keys() - PROFILER_SETTINGS.keys() - PROFILER_DETAILS:
        raise InputError(
            f"profiler_config's {min(unknown)!r:.60} is not supported. "
            f"It takes {', '.join(PROFILER_SETTINGS)}."
        )
    return {ours: settings[name] for name, ours in PROFILER_SETTINGS.items() if settings.get(name)}


def _structured_outputs_config(value: Any) -> Options:
    settings = plain_object("structured_outputs_config", value)
    unsupported = {
        "enable_in_reasoning": Unsupported("A schema binds only the answer."),
        "reasoning_parser_plugin": Unsupported(f"{NO_PLUGINS}."),
    }
    refuse_unsupported(settings, UNSUPPORTED_SETTINGS | unsupported)
    if unknown := settings.keys() - {"backend", "reasoning_parser"}:
        raise InputError(f"structured_outputs_config's {min(unknown)!r:.60} is not supported.")
    return {"reasoning_parser": settings["reasoning_parser"]} if settings.get("reasoning_parser") else {}


def _attention_config(value: Any) -> Options:
    settings = plain_object("attention_config", value)
    refuse_unsupported(settings, {"use_non_causal": Unsupported("Attention is always causal.")})
    return {}


def _compilation_config(value: Any) -> Options:
    """It is an object, or the number of a level of torch.compile."""
    if isinstance(value, dict) and str(value.get("cudagraph_mode")) in ("NONE", "none", "0"):
        return {"enforce_eager": True}
    return {}


def _tokenizer_mode(mode: str) -> Options:
    if mode == "mistral":
        log.warning("Prompts are written by the model's chat template, which may differ from mistral-common.")
    return {}


TRANSLATED = (
    VllmOption(
        "profiler_config",
        dict,
        "Sets `profiler_dir`, `profiler_delay_steps` and `profiler_max_steps`",
        _profiler_config,
    ),
    VllmOption(
        "speculative_config",
        dict,
        "Sets `speculative`, `draft_model` and `num_draft_tokens`. "
        "Methods: ngram, draft_model, medusa, mtp, eagle3, dflash",
        _speculative_config,
    ),
    VllmOption("spec_method", str, "That key of `speculative_config`", _speculative_method),
    VllmOption("spec_model", str, "That key of `speculative_config`", _speculative_model),
    VllmOption(
        "spec_tokens", int, "That key of `speculative_config`", lambda count: {"num_draft_tokens": count}
    ),
    VllmOption(
        "load_format",
        str,
        "`dummy` sets `random_weights`. Otherwise weights are read from safetensors, GGUF or PyTorch files",
        lambda format: {"random_weights": True} if format == "dummy" else {},
        allowed=(
            "auto",
            "dummy",
            "hf",
            "safetensors",
            "fastsafetensors",
            "instanttensor",
            "runai_streamer",
            "gguf",
            "pt",
            "mistral",
        ),
    ),
    VllmOption(
        "rope_scaling",
        dict,
        "That key of `hf_overrides`",
        lambda value: {"hf_overrides": {"rope_scaling": plain_object("rope_scaling", value)}},
    ),
    VllmOption(
        "rope_theta",
        float,
        "That key of `hf_overrides`",
        lambda value: {"hf_overrides": {"rope_theta": value}},
    ),
    VllmOption(
        "structured_outputs_config",
        dict,
        "Its `reasoning_parser` is used, and any `backend` is accepted. Its other settings are refused",
        _structured_outputs_config,
    ),
    VllmOption(
        "attention_config",
        dict,
        "Its choice of kernels is accepted, and `use_non_causal` is refused",
        _attention_config,
    ),
    VllmOption(
        "compilation_config",
        object,
        "A `cudagraph_mode` of `NONE` sets `enforce_eager`. The rest has no effect",
        _compilation_config,
    ),
    VllmOption(
        "optimization_level",
        object,
        "Level 0 sets `enforce_eager`. The others have no effect",
        lambda level: {"enforce_eager": True} if str(level) == "0" else {},
    ),
    VllmOption(
        "tokenizer_mode",
        str,
        "The tokenizer and the template are read from transformers' files, and `mistral` gets a warning",
        _tokenizer_mode,
        allowed=("auto", "hf", "slow", "mistral"),
    ),
)

LIMITED = (
    *_only("distributed_executor_backend", "mp ray uni", "Ranks are started by mpirun"),
    *_only("scheduling_policy", "fcfs priority", "Requests go by their priority, and then in order"),
    *_only("runner", "auto generate pooling", "The model's files say what it is for"),
    *_only("task convert", "auto generate none embed classify score", "The model's files say what it is for"),
    *_only("model_impl", "auto vllm transformers", "Every model runs on the engine's own decoder"),
    *_only("config_format", "auto hf mistral", "The model is read from transformers' files"),
    *_only("mamba_cache_dtype mamba_ssm_cache_dtype", "auto float32", "Recurrent states are kept in float32"),
    *_only("nnodes", "1", "One command starts the ranks of every host, from `--hostfile`"),
    *_only(
        "prefill_context_parallel_size", "1", "A prompt is not split across ranks. Use `tp_size` or `pp_size`"
    ),
)

ACCEPTED = (
    *_accepted("a model's own code is never run", switches="trust_remote_code", values="code_revision"),
    *_accepted(
        "the engine chooses among its own kernels",
        switches="""enable_flashinfer_autotune monokernel use_replayssm use_fp64_gumbel
            kv_sharing_fast_prefill""",
        values="""attention_backend moe_backend linear_backend guided_decoding_backend kernel_config
            ir_op_priority sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend
            kda_decode_backend mamba_backend mamba_prefill_backend mamba_ssu_algorithm mamba_config
            replayssm_buffer_len performance_mode engram_config""",
    ),
    *_accepted(
        "graphs are captured for a fixed ladder of shapes",
        values="max_cudagraph_capture_size max_seq_len_to_capture",
        lists="cudagraph_capture_sizes",
    ),
    *_accepted(
        "weights that do not fit are offloaded anyway",
        values="cpu_offload_gb offload_backend offload_group_size offload_num_in_group offload_prefetch_step",
        lists="cpu_offload_params offload_params",
    ),
    *_accepted("a preempted request is computed again, not swapped", values="swap_space"),
    *_accepted(
        "the engine lays out its own cache, and hashes prefixes with BLAKE2",
        switches="""enable_extensible_kv_cache disable_hybrid_kv_cache_manager enable_cumem_allocator
            enable_mamba_shared_prefix_checkpoint enable_mamba_cache_stochastic_rounding
            swa_bounded_replay""",
        values="""prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit mamba_block_size
            mamba_cache_philox_rounds kv_offloading_backend""",
    ),
    *_accepted(
        "they tune vLLM's scheduler",
        switches="long_prefill_token_threshold_adaptive scheduler_reserve_full_isl enable_prefill_hold",
        values="""max_num_scheduled_tokens max_num_active_seqs long_prefill_token_threshold watermark
            pp_microbatch_min_tokens prefill_schedule_interval prefill_hold_ttft_weight prefill_hold_max_wait
            cache_aware_admission_window cache_aware_admission_threshold async_scheduling_depth
            stream_interval max_num_inflight_kv_loads max_async_kv_loads_per_step renderer_num_workers""",
    ),
    *_accepted(
        "they tune how vLLM's ranks share the work",
        switches="""enable_dbo enable_eplb enable_ep_weight_filter enable_hc_sp enable_batch_sharded_sampling
            dcp_q_replicate disable_nccl_for_dp_synchronization enable_shm_tensor_arena numa_bind""",
        values="""all2all_backend eplb_config expert_placement_strategy ubatch_size dbo_schedule
            dbo_decode_token_threshold dbo_prefill_token_threshold dp_sync_interval
            decode_context_parallel_size dcp_comm_backend dcp_kv_cache_interleave_size
            cp_kv_cache_interleave_size elastic_ep_max_dp_size data_parallel_backend""",
    ),
    *_accepted(
        "ranks find each other through mpirun",
        values="master_addr master_port data_parallel_address data_parallel_rpc_port",
    ),
    *_accepted(
        "a lost or hung rank is always replaced, within `step_timeout`",
        switches="enable_fault_tolerance",
        values="""fault_tolerance_config watchdog_config distributed_timeout_seconds all2all_timeout_seconds
            cpu_distributed_timeout_seconds data_parallel_coordinator_startup_timeout_seconds""",
    ),
    *_accepted(
        "only the files that are needed are read, in the engine's own way",
        switches="""use_tqdm_on_load release_weight_page_cache shuffle_safetensors_files
            allow_deprecated_quantization""",
        values="""safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
            max_parallel_loading_workers model_loader_extra_config pt_load_map_location""",
        lists="ignore_patterns",
    ),
    *_accepted(
        "adapters need no switch or limits",
        switches="""enable_lora fully_sharded_loras specialize_active_lora enable_lora_embedding_modules
            enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora""",
        values="""max_loras max_lora_rank max_cpu_loras max_expert_lora_rank max_lora_cls_labels lora_dtype
            lora_split_k_reduction default_mm_loras""",
    ),
    *_accepted(
        "images are resized and encoded in one way, and no local file, audio or video is read",
        switches="""enable_mm_embeds interleave_mm_strings skip_mm_profiling
            disable_chunked_mm_input mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
            enable_mm_processor_stats""",
        values="""allowed_local_media_path media_io_kwargs encoder_cache_size
            ec_manager_config mm_processor_cache_gb mm_processor_cache_type
            mm_processor_device mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
            mm_tensor_ipc mm_ipc_gpu_memory_gb mm_encoder_tp_mode mm_encoder_attn_backend
            mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
            mm_encoder_fp8_scale_save_margin video_pruning_rate video_pruning_method""",
    ),
    *_accepted(
        "Python always takes token ids and embeddings", switches="skip_tokenizer_init enable_prompt_embeds"
    ),
    *_accepted(
        "the log and `/metrics` have the engine's own entries, and never a prompt",
        switches="""disable_log_stats enable_log_requests aggregate_engine_logging kv_cache_metrics
            cudagraph_metrics enable_mfu_metrics enable_logging_iteration_details jit_monitor_verbose
            fail_on_environ_validation ray_workers_use_nsight""",
        values="""logging_config show_hidden_metrics_for_version kv_cache_metrics_sample
            custom_histogram_buckets jit_monitor_mode""",
    ),
    *_accepted(
        "sleep and weight updates need no switch, and a trainer names its own back end",
        switches="enable_sleep_mode sleep_mode_offload_cudagraph enable_nccl_comm_suspend",
        values="sleep_mode_backend weight_transfer_config",
        lists="sleep_preserve_parameter_names",
    ),
    *_accepted(
        "they act in the commands that have a use for them",
        values="log_level shutdown_timeout max_num_queued_reqs otlp_traces_endpoint",
        lists="served_model_name",
    ),
)

REFUSED = (
    *_refused(
        NO_PLUGINS,
        values="""worker_cls worker_extension_cls scheduler_cls model_class_overrides io_processor_plugin
            reasoning_parser_plugin additional_config""",
        lists="logits_processors",
    ),
    *_refused(
        "The engine runs only whole language models", switches="mm_encoder_only", values="diffusion_config"
    ),
    *_refused("Pooling is read from the model's files", values="pooler_config"),
    *_refused(
        "The engine takes no snapshot of its processes, and shares no weights with other servers",
        switches="checkpoint_prepare_on_startup",
        values="model_share_config",
    ),
    *_refused(
        "The engine does not share its cache or its requests with other servers",
        switches="tokens_only",
        values="kv_transfer_config ec_transfer_config ec_events_config",
    ),
    *_refused(
        "One front starts and routes to all the replicas. Use `dp_size` and `hostfile`",
        switches="""data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
            enable_elastic_ep""",
        values="node_rank data_parallel_rank data_parallel_start_rank data_parallel_size_local",
    ),
    *_refused(
        "Choose devices with `CUDA_VISIBLE_DEVICES`, and cores with `taskset` or `mpirun_args`",
        lists="device_ids numa_bind_nodes numa_bind_cpus",
    ),
    *_refused(
        "A result has only tokens, text and logprobs",
        switches="enable_return_routed_experts return_sampling_mask enable_trace_replay",
        values="aux_output_config per_request_spec_decode_metrics",
    ),
    *_refused("A request's span always has the same attributes", lists="collect_detailed_traces"),
    *_refused("The engine does not watermark text", values="watermark_config"),
    *_refused("Use each request's `allowed_token_ids` or `logit_bias`", lists="masked_token_ids"),
    *_refused(
        "The config and the weights come from the model. Change the config with `hf_overrides`",
        switches="disable_sliding_window",
        values="hf_config_path model_weights",
    ),
    *_refused(
        "`quantization` and `kv_cache_dtype` apply to the whole model",
        values="quantization_config",
        lists="kv_cache_dtype_skip_layers",
    ),
    *_refused("All of an adapter's modules are applied", lists="lora_target_modules"),
    *_refused(
        "The marks of reasoning come from the template or from `reasoning_parser`",
        values="reasoning_config chat_template_config",
    ),
    *_refused(
        "Use `kv_cache_memory_bytes` or `max_tokens_in_paged_kvcache`", values="num_gpu_blocks_override"
    ),
    *_refused("Use `kv_host_cache_bytes`, which is for each rank", values="kv_offloading_size"),
    *_refused("The queue is limited in sequences, by `--max_queue`", values="max_num_queued_tokens"),
)

# The engine's options, which every command that runs a model takes, and `LLM(...)` too.
TABLE = (*TRANSLATED, *LIMITED, *ACCEPTED, *REFUSED)

# The flags of `vllm serve` and `vllm run-batch`. Those that act are the fields of ServerSettings.
SERVER_TABLE = (
    VllmOption("enable_auto_tool_choice", bool, "A model may always choose a tool", allowed=("True",)),
    VllmOption("enable_reasoning", bool, "Reasoning is always told apart from the answer", allowed=("True",)),
    *_only("response_role", "assistant", "A reply's role is always assistant"),
    *_only(
        "chat_template_content_format",
        "auto string openai",
        "A template is probed for the form of content that it takes",
    ),
    *_only(
        "tool_strict_level",
        "auto function",
        "Only a tool with `strict` is sure to have all of its schema enforced",
    ),
    *_only(
        "anthropic_disabled_thinking_effort", "auto none", "A template gets the nearest effort that it has"
    ),
    *_accepted(
        "the access log has each request but the probes, and never a prompt or a reply",
        switches="enable_log_deltas log_error_stack enable_server_load_tracking",
        values="max_log_len disable_access_log_for_endpoints",
    ),
    *_accepted(
        "replies always have these", switches="enable_prompt_tokens_details enable_request_id_headers"
    ),
    *_accepted(
        "the server has no pages of docs, and is one process unless `api_server_count` asks for more",
        switches="disable_fastapi_docs enable_offline_docs disable_frontend_multiprocessing",
    ),
    *_accepted(
        "they tune what the server does not have",
        switches="trust_request_mm_kwargs enable_flash_late_interaction cohere_is_reasoning_model",
        values="""cohere_format fingerprint_mode endpoint_plugin_stop_timeout data_parallel_supervisor_port
            dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
            dp_supervisor_probe_failure_threshold""",
    ),
    *_refused(NO_PLUGINS, values="tool_parser_plugin tool_server", lists="middleware"),
    *_refused(
        "The server speaks only HTTP, on `--host` and `--port`",
        switches="grpc headless",
        values="uds grpc_port headless_client_handshake_address",
    ),
    *_refused(
        "The server has only the routes that its docs list",
        switches="enable_scale_out enable_tokenizer_info_endpoint enable_prompt_token_ids",
        values="mm_tensor_refs_config",
    ),
    *_refused(
        "TLS has Python's default ciphers, and reads its files once. Put a proxy in front for more",
        switches="enable_ssl_refresh",
        values="ssl_ciphers",
    ),
    *_refused(
        "A request is limited by `--max_body_size`, and its headers by fixed limits",
        values="h11_max_incomplete_event_size h11_max_header_count max_tokenize_tokens",
    ),
    *_refused(
        "A request cannot give a template. Use `--chat_template`", switches="trust_request_chat_template"
    ),
    *_refused(
        "Tools stay in the prompt, which keeps its prefix cached",
        switches="exclude_tools_when_tool_choice_none",
    ),
    *_refused("A template gets the nearest effort that it has", values="reasoning_effort_map"),
    *_refused("The log never has a reply", switches="enable_log_outputs"),
    *_refused(
        "Replies have no timings or fingerprint",
        switches="enable_per_request_metrics",
        values="fingerprint_value",
    ),
    *_refused(
        "A stream sends nothing between tokens. Raise the proxy's timeout", values="sse_keep_alive_interval"
    ),
)

# The flags that only `vllm run-batch` has.
BATCH_TABLE = (
    *_accepted(
        "results are written as they finish, and the queue is kept full", values="output_tmp_dir max_inflight"
    ),
    *_accepted("they are the address of the metrics, which are refused", values="host port url"),
    *_refused("`generate` serves no metrics. Use `--stats`", switches="enable_metrics"),
)
