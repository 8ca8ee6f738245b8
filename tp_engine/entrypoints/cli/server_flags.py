"""The flags that shape replies, which `serve` and `generate` share, and the settings that flags make."""

import argparse
import json
from dataclasses import fields
from typing import Any

from tp_engine.config import EngineOptions, parse_bytes
from tp_engine.config.compat.vllm_options import SERVER_TABLE
from tp_engine.entrypoints.cli.options import add_vllm_options, check_vllm_options
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.entrypoints.server.settings import ServerSettings
from tp_engine.errors import InputError
from tp_engine.frontend.adapters import parse_module

CORS_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}  # --flag A B, or --flag A --flag B
REPLY_FLAGS: dict[str, tuple[type, str]] = {
    "tool_call_parser": (str, "the format of calls (default: found from the template)"),
    "default_chat_template_kwargs": (dict, "defaults for the template's variables"),
    "return_tokens_as_token_ids": (bool, "name tokens in logprobs like token_id:42"),
    "enable_force_include_usage": (bool, "report usage in every chunk of a stream"),
}


def add_reply_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that shape a reply. Add the engine options without `served_model_name`."""
    group = parser.add_argument_group("replies")
    add_flag(
        group, ["served_model_name"], list, "names in the API (default: MODEL)", metavar="NAME", **SEVERAL
    )
    for name, (kind, help) in REPLY_FLAGS.items():
        add_flag(group, [name], kind, help)
    add_vllm_options(parser, SERVER_TABLE)


def given_reply_flags(args: argparse.Namespace, options: EngineOptions) -> dict[str, Any]:
    """The flags that change what a reply holds. One that is absent is None."""
    return {name: getattr(args, name) for name in REPLY_FLAGS} | {
        "reasoning_parser": options.reasoning_parser
    }


def server_settings(args: argparse.Namespace, options: EngineOptions) -> ServerSettings:
    check_vllm_options(args, SERVER_TABLE)
    flags = {field.name: getattr(args, field.name, None) for field in fields(ServerSettings)}
    flags |= given_reply_flags(args, options)
    given = {name: value for name, value in flags.items() if value is not None}
    given.setdefault("served_model_name", [options.model])
    given["adapter_names"] = tuple(parse_module(module).name for module in options.lora_modules)
    for name in given.keys() & {"max_body_size", "max_reply_size"}:
        given[name] = parse_bytes(given[name])
    for name in given.keys() & CORS_LISTS:
        given[name] = [item for word in given[name] for item in _items(name, word)]
    return ServerSettings(**given)


def _items(name: str, word: str) -> list[str]:
    """Expand one value of a CORS flag, which may be a JSON list, as in vLLM."""
    if not word.lstrip().startswith("["):
        return [word]
    try:
        items: list[str] = json.loads(word)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--{name} is not a valid JSON list ({error}).") from error
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"--{name} must list strings.")
    return items
