"""The public names of vLLM's Python API that the engine lacks, each with the reason that a user is given."""


def _each(names: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


BY_TASK = "Use `embed`, `classify` or `score`, whichever the model is made for."

# What `from vllm import ...` offers.
MISSING_NAMES = {
    "PoolingOutput": BY_TASK,
    "ModelRegistry": "The engine loads no plugins. A family of models is added in its source.",
    "initialize_ray_cluster": "Ranks are started by mpirun, on the hosts of `hostfile`.",
}

# The methods and properties of vLLM's LLM, AsyncLLMEngine and LLMEngine.
MISSING_METHODS = {
    **_each("encode get_supported_tasks", BY_TASK),
    "beam_search": "The engine has no beam search.",
    **_each(
        "enqueue enqueue_chat wait_for_completion add_request llm_engine",
        "Use `generate`, or queue requests on an `LLMEngine`.",
    ),
    **_each(
        """release_kv_cache_memory checkpoint_prepare checkpoint_restore checkpoint_state
        start_draft_weight_update update_weight_version set_weight_version compute_weight_checksums""",
        "Use `sleep` to free memory, and give a version with each update of the model's weights.",
    ),
    "pin_lora": "An adapter stays on the device until it is unloaded.",
    **_each(
        "collective_rpc apply_model get_model_inspection get_kv_cache_group_metadata from_vllm_config",
        "The engine has none of vLLM's workers, modules or configs.",
    ),
    **_each(
        "reset_mm_cache reset_encoder_cache", "Images are cached by their content, so no entry goes stale."
    ),
    **_each(
        """get_metrics get_status get_num_queued_tokens do_log_stats_with_interval is_tracing_enabled
        dead_error check_health_generate should_keep_api_server_alive""",
        "Use `stats`, or `check_health` on an `AsyncLLMEngine`.",
    ),
    **_each(
        """wait_for_requests_to_drain check_admission
        has_unfinished_requests_dp scale_elastic_ep get_external_elastic_ep_status handle_fault""",
        "The engine admits requests and replaces lost ranks by itself.",
    ),
    **_each(
        "notify_kv_transfer_request_rejected get_kv_event_sources",
        "The engine does not share its cache with other servers.",
    ),
    **_each("chat_template chat_template_config", "Give `chat_template` to the constructor or to `chat`."),
}
