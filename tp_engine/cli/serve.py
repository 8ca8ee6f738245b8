"""Run an OpenAI-compatible server."""

import argparse
import json
import os
from dataclasses import fields
from typing import Any

from tp_engine.cli.options import add_engine_options, add_vllm_options, given_options
from tp_engine.cli.parser import add_flag
from tp_engine.config import EngineOptions, check_number, parse_bytes
from tp_engine.config.vllm_names import SERVER_TABLE
from tp_engine.errors import InputError
from tp_engine.front.adapters import parse_module
from tp_engine.front.models import check_files, make_options
from tp_engine.packages import require
from tp_engine.server.settings import LOG_FORMATS, UVICORN_LOG_LEVELS, ServerSettings

KEY_VARIABLES = ("TP_ENGINE_API_KEY", "VLLM_API_KEY")
CORS_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}  # --flag A B, or --flag A --flag B


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_access_flags(parser.add_argument_group("who may connect"))
    _add_service_flags(parser.add_argument_group("requests and logs"))
    add_vllm_options(parser, SERVER_TABLE)
    add_engine_options(parser)


def _add_access_flags(group: argparse._ArgumentGroup) -> None:
    add_flag(
        group, ["host"], str, "beyond loopback it needs a key (default: %(default)s)", default="127.0.0.1"
    )
    add_flag(group, ["port"], int, "0 takes any free port (default: %(default)s)", default=8000)
    keys = f"keys that clients may send (also ${KEY_VARIABLES[0]}, separated by commas)"
    add_flag(group, ["api_key"], list, keys, metavar="KEY", **SEVERAL)
    add_flag(group, ["allow_no_api_key"], bool, "serve anyone who can reach --host, by any name")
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
        group, ["served_model_name"], list, "names in the API (default: MODEL)", metavar="NAME", **SEVERAL
    )
    add_flag(group, ["max_body_size"], str, "a larger one gets 413 (default: 8MiB)", metavar="SIZE")
    add_flag(group, ["max_reply_size"], str, "a larger one gets 400 (default: 256MiB)", metavar="SIZE")
    add_flag(group, ["max_queue"], int, "most sequences, running or waiting; more get 429 (default: 4096)")
    add_flag(group, ["drain_timeout"], float, "seconds that requests may go on after SIGTERM (default: 30)")
    add_flag(group, ["tool_call_parser"], str, "the format of calls (default: found from the template)")
    add_flag(group, ["default_chat_template_kwargs"], dict, "defaults for the template's variables")
    add_flag(
        group, ["access_log", "enable_uvicorn_access_log"], bool, "a line for each request (default: true)"
    )
    add_flag(group, ["log_format"], str, "(default: text)", choices=LOG_FORMATS)
    add_flag(group, ["uvicorn_log_level"], str, "(default: error)", choices=UVICORN_LOG_LEVELS)


def run(args: argparse.Namespace) -> int:
    require("serve", "fastapi", "prometheus_client", "pydantic", "uvicorn")
    from tp_engine.server.access import Access
    from tp_engine.server.app import Service
    from tp_engine.server.lifecycle import serve
    from tp_engine.server.logs import configure_logging

    options = make_options(given_options(args), defaults={"spare_world": True})
    settings = server_settings(args, options)
    check_number("port", args.port, 0, 65535, whole=True)
    check_files(options, reads=[args.config, *(getattr(args, name) for name in TLS_FILES)])
    access = Access(api_keys(args), bool(args.allow_no_api_key))
    configure_logging(settings)
    with access.listen(args.host, args.port) as listener:
        return serve(Service(settings, access), listener, options)


def server_settings(args: argparse.Namespace, options: EngineOptions) -> ServerSettings:
    for option in SERVER_TABLE:
        name = option.names[0]
        if getattr(args, name) is not None:
            option.to_options(name, getattr(args, name))  # It changes nothing, or is refused.
    flags = {field.name: getattr(args, field.name, None) for field in fields(ServerSettings)}
    given = {name: value for name, value in flags.items() if value is not None}
    given.setdefault("served_model_name", [options.model])
    given["adapter_names"] = tuple(parse_module(module).name for module in options.lora_modules)
    for name in given.keys() & {"max_body_size", "max_reply_size"}:
        given[name] = parse_bytes(given[name])
    for name in given.keys() & CORS_LISTS:
        given[name] = [item for word in given[name] for item in _items(name, word)]
    return ServerSettings(**given)


def api_keys(args: argparse.Namespace) -> list[str]:
    """A variable counts even if it is empty: a secret that failed to arrive must not mean no key."""
    ours, vllms = KEY_VARIABLES
    keys = list(args.api_key or ())
    if vllms in os.environ and not keys:  # As in vLLM, the flag takes its place.
        keys.append(os.environ[vllms])
    if ours in os.environ:
        keys += map(str.strip, os.environ[ours].split(","))
    return keys


def _items(name: str, word: str) -> list[str]:
    """vLLM takes these as a JSON list."""
    if not word.lstrip().startswith("["):
        return [word]
    try:
        items: list[str] = json.loads(word)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--{name} is not a valid JSON list ({error}).") from error
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"--{name} must list strings.")
    return items
