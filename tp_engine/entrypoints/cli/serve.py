"""Run an OpenAI-compatible server."""

import argparse
import os

from tp_engine.config import check_number
from tp_engine.entrypoints.cli.options import add_engine_options, given_options
from tp_engine.entrypoints.cli.parser import Parser, add_flag
from tp_engine.entrypoints.cli.server_flags import SEVERAL, add_reply_flags, server_settings
from tp_engine.entrypoints.server.settings import LOG_FORMATS, UVICORN_LOG_LEVELS
from tp_engine.frontend.models import check_files, make_options
from tp_engine.packages import require

KEY_VARIABLES = ("TP_ENGINE_API_KEY", "VLLM_API_KEY")
TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
EXAMPLE = """\
Run a server that speaks OpenAI's and Anthropic's APIs. For example:

  tp-engine serve HuggingFaceTB/SmolLM2-135M-Instruct --tp_size 2

  curl http://127.0.0.1:8000/v1/chat/completions -H 'Content-Type: application/json' \\
    -d '{"messages": [{"role": "user", "content": "Hello"}]}'

Only the model is needed. The limits are fitted to the memory, and the formats of
tool calls and reasoning are found from the chat template."""
MAIN_FLAGS = ("tp_size", "max_seq_len", "quantization", "host", "port", "api_key", "served_model_name")
# vLLM counts these among its engine's options. Here they are the server's.
OWN_FLAGS = ("served_model_name", "max_num_queued_reqs", "shutdown_timeout", "otlp_traces_endpoint")


def add_arguments(parser: Parser) -> None:
    _add_access_flags(parser.add_argument_group("who may connect"))
    _add_service_flags(parser.add_argument_group("requests and logs"))
    add_reply_flags(parser)
    add_engine_options(parser, without=OWN_FLAGS)
    parser.lead_help_with(EXAMPLE, MAIN_FLAGS)


def _add_access_flags(group: argparse._ArgumentGroup) -> None:
    add_flag(
        group, ["host"], str, "beyond loopback it needs a key (default: %(default)s)", default="127.0.0.1"
    )
    add_flag(group, ["port"], int, "0 takes any free port (default: %(default)s)", default=8000)
    keys = f"keys that clients may send (also ${KEY_VARIABLES[0]}, separated by commas)"
    add_flag(group, ["api_key"], list, keys, metavar="KEY", **SEVERAL)
    add_flag(group, ["allow_no_api_key"], bool, "serve anyone who can reach --host, by any name")
    add_flag(group, ["enable_admin_routes"], bool, "let any key pause the server and change its weights")
    add_flag(
        group, ["allowed_origins"], list, "web pages that may call the server (default: none)", **SEVERAL
    )
    add_flag(group, ["allowed_methods"], list, "for those pages (default: all)", **SEVERAL)
    add_flag(group, ["allowed_headers"], list, "for those pages (default: all)", **SEVERAL)
    add_flag(group, ["allow_credentials"], bool, "let those pages send cookies")
    add_flag(group, ["root_path"], str, "the prefix under which a proxy serves the routes")
    add_flag(group, ["ssl_certfile"], str, "serve HTTPS with this certificate", metavar="FILE")
    add_flag(group, ["ssl_keyfile"], str, "its key, unless that is in the same file", metavar="FILE")
    add_flag(group, ["ssl_ca_certs"], str, "authorities for clients' certificates", metavar="FILE")
    add_flag(group, ["ssl_cert_reqs"], int, "a client's certificate is 0 ignored, 1 optional or 2 required")


def _add_service_flags(group: argparse._ArgumentGroup) -> None:
    add_flag(
        group,
        ["max_body_size"],
        str,
        "a larger one gets 413 (default: 8MiB, or 32MiB for a vision model)",
        metavar="SIZE",
    )
    add_flag(group, ["max_reply_size"], str, "a larger one gets 400 (default: 256MiB)", metavar="SIZE")
    add_flag(
        group,
        ["max_queue", "max_num_queued_reqs"],
        int,
        "most sequences, running or waiting; more get 429 (default: 4096)",
    )
    add_flag(
        group,
        ["drain_timeout", "shutdown_timeout"],
        float,
        "seconds that requests may go on after SIGTERM (default: 30)",
    )
    add_flag(
        group, ["access_log", "enable_uvicorn_access_log"], bool, "a line for each request (default: true)"
    )
    add_flag(
        group,
        ["api_server_count"],
        int,
        "processes that parse, tokenize and stream, on one port (default: 1)",
    )
    add_flag(
        group, ["otlp_traces_endpoint"], str, "send a span for each request to this collector", metavar="URL"
    )
    add_flag(group, ["log_format"], str, "(default: text)", choices=LOG_FORMATS)
    add_flag(group, ["uvicorn_log_level"], str, "(default: error)", choices=UVICORN_LOG_LEVELS)


def run(args: argparse.Namespace) -> int:
    require("serve", "fastapi", "prometheus_client", "pydantic", "uvicorn")
    from tp_engine.entrypoints.server.access import Access
    from tp_engine.entrypoints.server.lifecycle import serve
    from tp_engine.entrypoints.server.logs import configure_logging
    from tp_engine.entrypoints.server.traces import checked_protocol

    options = make_options(given_options(args), defaults={"spare_world": True})
    settings = server_settings(args, options)
    check_number("port", args.port, 0, 65535, whole=True)
    check_files(options, reads=[args.config, *(getattr(args, name) for name in TLS_FILES)])
    access = Access(api_keys(args), bool(args.allow_no_api_key))
    if settings.otlp_traces_endpoint:
        checked_protocol()
    configure_logging(settings)
    with access.listen(args.host, args.port) as listener:
        return serve(settings, access, listener, options)


def api_keys(args: argparse.Namespace) -> list[str]:
    """Collect the API keys from the flag and the environment.

    An empty variable still counts, so that a secret that failed to arrive cannot leave the server open.
    """
    ours, vllms = KEY_VARIABLES
    keys = list(args.api_key or ())
    if vllms in os.environ and not keys:  # As in vLLM, the flag takes its place.
        keys.append(os.environ[vllms])
    if ours in os.environ:
        keys += map(str.strip, os.environ[ours].split(","))
    return keys
