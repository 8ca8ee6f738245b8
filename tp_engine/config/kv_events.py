"""The settings of `--kv_events_config`, with the keys of vLLM's `KVEventsConfig`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from tp_engine.errors import InputError

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Endpoint = Annotated[str, msgspec.Meta(pattern=r"^(tcp://.+:[0-9]{1,5}|ipc://.+)$")]


class KvEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where and how the KV events are published."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    # The events hold the tokens of prompts, so by default only this host can subscribe.
    endpoint: Endpoint | None = None
    replay_endpoint: Endpoint | None = None
    buffer_steps: Count = 10_000  # The batches that are kept for replay.
    hwm: Count = 100_000  # The batches that may wait for a slow subscriber, which then misses some.
    max_queue_size: Count = 100_000  # Accepted for vLLM's sake. No queue lies before the socket.
    topic: str = ""


def parse_kv_events(settings: Mapping[str, Any] | None) -> KvEventsConfig | None:
    """Check the option's value, and return None if it asks for no events."""
    try:
        config = msgspec.convert(dict(settings or {}), KvEventsConfig)
    except msgspec.ValidationError as error:
        raise InputError(f"kv_events_config is not valid: {error}.") from None
    return config if config.enable_kv_cache_events and config.publisher != "null" else None
