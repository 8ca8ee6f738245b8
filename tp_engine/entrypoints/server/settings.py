"""The options that only the server has. The command line reads this without loading the web framework."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tp_engine.config import check_number
from tp_engine.errors import InputError
from tp_engine.frontend.budget import MAX_REPLY_BYTES
from tp_engine.frontend.chat.request import check_parser_names, check_template_kwargs

MAX_API_PROCESSES = 64
LOG_FORMATS = ("text", "json")
UVICORN_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The HTTP server's settings. Each is named after its flag, which is vLLM's where it has one."""

    served_model_name: Sequence[str]  # Requests may give any. Replies give the first.
    adapter_names: Sequence[str] = ()
    max_body_size: int | None = None  # Bytes. The default depends on the model: see `body_limit`.
    max_reply_size: int = MAX_REPLY_BYTES
    max_queue: int = 4096  # Sequences, running or waiting.
    drain_timeout: float = 30  # Seconds.
    enable_admin_routes: bool = False

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    return_tokens_as_token_ids: bool = False  # The default of the request field.
    enable_force_include_usage: bool = False

    allowed_origins: Sequence[str] = ()  # With none, there is no CORS.
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    root_path: str = ""  # The prefix under which a proxy serves the routes.

    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = ssl.CERT_NONE  # A client's certificate is 0 ignored, 1 optional or 2 required.

    api_server_count: int = 1
    otlp_traces_endpoint: str | None = None
    access_log: bool = True
    log_format: str = "text"
    uvicorn_log_level: str = "error"

    def __post_init__(self) -> None:
        if isinstance(self.served_model_name, str) or not all(self.served_model_name or [""]):
            raise InputError("served_model_name must be one or more names, none of them empty.")
        check_number("max_body_size", self.max_body_size, 1, whole=True)
        check_number("max_reply_size", self.max_reply_size, 1, whole=True)
        check_number("max_queue", self.max_queue, 1, whole=True)
        check_number("api_server_count", self.api_server_count, 1, MAX_API_PROCESSES, whole=True)
        check_number("drain_timeout", self.drain_timeout, 0)
        if clashes := set(self.served_model_name) & set(self.adapter_names):
            raise InputError(f"{min(clashes)} names both the model and an adapter.")
        check_parser_names(self.tool_call_parser, self.reasoning_parser)
        check_template_kwargs("default_chat_template_kwargs", self.default_chat_template_kwargs)
        for name, choices in (("log_format", LOG_FORMATS), ("uvicorn_log_level", UVICORN_LOG_LEVELS)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.root_path and not self.root_path.startswith("/"):
            raise InputError(f"root_path must begin with a slash, as in /{self.root_path}.")
        self._check_tls()

    @property
    def model_name(self) -> str:
        return self.served_model_name[0]

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def body_limit(self, takes_images: bool) -> int:
        """Return the most bytes in a request's body. One photo from a phone may pass the limit for text."""
        return self.max_body_size or (32 if takes_images else 8) * 2**20

    def with_chat_defaults(self, chat: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the server's parsers and template variables wherever a chat request sets none."""
        defaults = dict(self.default_chat_template_kwargs)
        says_whether_to_think = any(
            chat.get(name) is not None for name in ("reasoning_effort", "enable_thinking")
        )
        if says_whether_to_think:
            for name in ("reasoning_effort", "enable_thinking", "thinking"):
                defaults.pop(name, None)
        variables = check_template_kwargs("chat_template_kwargs", chat.get("chat_template_kwargs"))
        return {
            "tool_call_parser": self.tool_call_parser,
            "reasoning_parser": self.reasoning_parser,
            **chat,
            "chat_template_kwargs": defaults | variables,
        }

    def _check_tls(self) -> None:
        """Validate the TLS files now, since uvicorn loads them on a thread whose errors no user would see."""
        check_number("ssl_cert_reqs", int(self.ssl_cert_reqs), 0, 2, whole=True)
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise InputError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates against.")
        if not self.ssl_certfile:
            if self.ssl_keyfile or self.ssl_ca_certs:
                raise InputError("TLS needs the server's certificate. Give ssl_certfile.")
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            files = ", ".join(filter(None, [self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs]))
            raise InputError(
                f"Cannot use {files} for TLS: {error}. They must be PEM files, and the key must belong to "
                "the certificate and have no password."
            ) from error
