"""Request fields that the engine does not act on, over HTTP and in request files alike.

A field that nobody here knows is ignored and named, so that a client's next release cannot break a
deployment. A field that is known to change the answer, and that cannot be honoured, is refused.
"""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from tp_engine.errors import InputError

log = logging.getLogger("tp_engine")

# The keys that an object may have, each with the known keys of its own value. None takes any value, as a
# JSON schema needs. The known keys of a list are those of each object in it.
KnownKeys = Mapping[str, "KnownKeys | None"]

# Together these keep the header under 2 KiB, which fits a proxy's default buffer.
MAX_IGNORED_NAMES = 24
MAX_IGNORED_NAME_LENGTH = 80

# These describe the caller, or are hints for speed. They change nothing in the answer.
NO_EFFECT = frozenset(
    {
        *("user", "safety_identifier", "prediction", "service_tier", "client_metadata", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval"),
        *("media_io_kwargs", "mm_payload", "return_mm_kwargs"),
        *("return_token_offsets", "routed_experts_prompt_start", "guided_decoding_backend"),
        "spaces_between_special_tokens",  # No space is ever put between them.
    }
)


class Unsupported(NamedTuple):
    """A field that asks for something that the engine cannot do."""

    reason: str
    neutral: tuple[Any, ...] = (False, "", [], {})  # The values at which it asks for nothing.


NO_BEAM_SEARCH = "The engine has no beam search."
NO_TRANSFER = "The engine does not hand a request over between servers."
UNSUPPORTED = {
    "suffix": Unsupported("Write the model's fill-in-the-middle tokens into the prompt."),
    "modalities": Unsupported("The engine writes only text.", (["text"],)),
    "audio": Unsupported("The engine writes only text."),
    "functions": Unsupported("Use tools."),
    "function_call": Unsupported("Use tool_choice.", ("none",)),
    "use_beam_search": Unsupported(NO_BEAM_SEARCH),
    "length_penalty": Unsupported(NO_BEAM_SEARCH, (1,)),
    "truncation_side": Unsupported("truncate_prompt_tokens keeps the end of a prompt.", ("left",)),
    "watermarking": Unsupported("The engine does not watermark text."),
    "repetition_detection": Unsupported("Limit a reply with max_tokens or the penalties."),
    "logprob_token_ids": Unsupported("Ask for more of the likeliest tokens' logprobs instead."),
    "prompt_embeds": Unsupported("Only the Python API takes embeddings."),
    "chat_template": Unsupported("The server's template is set with --chat_template."),
    "return_weight_versions": Unsupported("Replies do not name the weights that made them."),
    "kv_transfer_params": Unsupported(NO_TRANSFER),
    "ec_transfer_params": Unsupported(NO_TRANSFER),
    "vllm_xargs": Unsupported("The engine has no plugins to pass them to."),
    "enable_response_messages": Unsupported("Replies have only the API's own items."),
    "previous_input_messages": Unsupported("Send the whole conversation as input."),
}
# vLLM's earlier names for the forms of structured_outputs. To ignore one would leave the text unconstrained.
GUIDED_FORMS = {f"guided_{form}": form for form in ("json", "regex", "choice", "grammar")}


def refuse_unsupported(given: dict[str, Any], table: Mapping[str, Unsupported] = UNSUPPORTED) -> None:
    """Remove the fields of `table` from `given`, and raise InputError if one has a non-neutral value."""
    for name in sorted(given.keys() & table.keys()):
        reason, neutral = table[name]
        if given.pop(name) not in (None, *neutral):
            is_plain_default = len(neutral) == 1
            limit = f"supported only as {json.dumps(neutral[0])}" if is_plain_default else "not supported"
            raise InputError(f"{name} is {limit}. {reason}".rstrip(), name)


def rename_guided_forms(given: dict[str, Any]) -> None:
    """Turn `guided_json` and the like into `structured_outputs`."""
    for name, form in GUIDED_FORMS.items():
        if (value := given.pop(name, None)) is None:
            continue
        if given.get("structured_outputs") is not None:
            raise InputError(f"{name} cannot go with another form of structured_outputs.", name)
        given["structured_outputs"] = {form: value}


def known_keys(*names: str, **nested: KnownKeys) -> KnownKeys:
    """Build a `KnownKeys`, in which `names` take any value and each of `nested` has keys of its own."""
    return dict.fromkeys(names) | nested


class IgnoredFields:
    """The names of the fields that were ignored in one request.

    The names are a user's text, so they are percent-escaped, and bounded in length and number. They can go
    into a header or a log as they are.
    """

    def __init__(self) -> None:
        self.names: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.names)

    def __str__(self) -> str:
        return ",".join(self.names)

    def add(self, name: str) -> None:
        """Name something that is left out, by its path in the request, such as `tools[].web_search`."""
        if len(self.names) > MAX_IGNORED_NAMES:
            return
        escaped = quote(name[: MAX_IGNORED_NAME_LENGTH + 1], safe="[]:", errors="replace") or "%22%22"
        if len(escaped) > MAX_IGNORED_NAME_LENGTH:
            escaped = escaped[: MAX_IGNORED_NAME_LENGTH - 3] + "..."
        if escaped not in self.names:
            self.names.append(escaped if len(self.names) < MAX_IGNORED_NAMES else "...")

    def remove_unknown(self, value: object, known: KnownKeys, path: str = "") -> None:
        """Take the unknown keys out of a JSON value, at every depth, and name those that are not null."""
        if isinstance(value, list):
            for item in value:
                if isinstance(item, dict):
                    self.remove_unknown(item, known, f"{path}[]")
        elif isinstance(value, dict):
            prefix = f"{path}." if path else ""
            for key in list(value):
                if key not in known:
                    if value.pop(key) is not None:
                        self.add(prefix + key)
                elif nested := known[key]:
                    self.remove_unknown(value[key], nested, prefix + key)

    def warn(self) -> None:
        """Log the names, unless a recent request had the same ones."""
        if self.names:
            _warn_once(str(self))


@lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    log.warning("Ignoring these fields of a request, which the engine does not know or use: %s", names)
