"""Flags that several commands share, generated from the fields that declare them."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import Field, fields
from typing import Any

from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.config.compat.vllm_names import RESPELLINGS, own_options
from tp_engine.config.compat.vllm_options import TABLE, VllmOption
from tp_engine.config.values import plain_bool, plain_int
from tp_engine.entrypoints.cli.parser import add_flag
from tp_engine.errors import InputError

# Each is a flag of generate and chat, and a key of a request file.
SAMPLING_FLAGS: dict[str, tuple[type, str]] = {
    "max_new_tokens": (int, "most tokens to generate (default: to the end of the text or the context)"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "keep the likeliest tokens that make up this probability"),
    "top_k": (int, "keep this many of the likeliest tokens"),
    "min_p": (float, "keep tokens at least this likely, relative to the likeliest"),
    "lora": (str, "the adapter to use, of those in --lora_modules"),
    "seed": (int, "makes sampling repeatable"),
    "stop": (list, "end before this text (repeatable)"),
    "ignore_eos": (bool, "go on past the end of the text"),
    "logprobs": (bool, "report each output token's logprob"),
    "repetition_penalty": (float, "divides the logits of tokens in the prompt or output"),
    "presence_penalty": (float, "subtracted from the logits of tokens in the output"),
    "frequency_penalty": (float, "subtracted for each time that a token is in the output"),
}
LENGTH_NAMES = ("max_new_tokens", "max_tokens", "max_completion_tokens")
MAX_SHOWN_CHOICES = 8


def add_model(parser: argparse.ArgumentParser, flags: Sequence[str], help: str) -> None:
    """Add the positional MODEL, and `flags` as other ways to give it. `given_model` reads the result."""
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help=help)
    add_flag(parser, flags, str, "the same as MODEL", dest="model", metavar="MODEL")


def given_model(args: argparse.Namespace) -> str | None:
    if args.positional_model and args.model not in (None, args.positional_model):
        raise InputError(f"Two models are given, {args.positional_model!r} and {args.model!r}. Drop one.")
    model: str | None = args.positional_model or args.model
    return model


def add_engine_options(
    parser: argparse.ArgumentParser, only: Collection[str] = (), without: Collection[str] = ()
) -> None:
    """Add MODEL and the engine's flags to a command. `given_options` reads the result."""
    (model,) = (field for field in fields(EngineOptions) if field.name == "model")
    if "model" not in without and (not only or "model" in only):
        add_model(parser, ["model", *model.metadata["aliases"]], model.metadata["help"])
    parser.set_defaults(engine_option_names=add_engine_flags(parser, only, [*without, "log_level"]))


def add_engine_flags(
    parser: argparse.ArgumentParser, only: Collection[str] = (), without: Collection[str] = ()
) -> list[str]:
    """Add a flag for each field of EngineOptions but the model, and return the names that were added.

    `only` restricts them to a few. Otherwise vLLM's flags are added too. `without` leaves out names that the
    command defines itself.
    """
    group = parser.add_argument_group("engine options")
    names = []
    for field in fields(EngineOptions):
        if field.name not in ("model", *without) and (not only or field.name in only):
            _add_engine_option(group, field)
            names.append(field.name)
    if not only:
        table = [option for option in TABLE if option.name not in without]
        add_vllm_options(parser, table)
        names += [option.name for option in table]
        parser.epilog = "vLLM's flags are taken too: see docs/migrating.md."
    return names


def add_vllm_options(parser: argparse.ArgumentParser, table: Sequence[VllmOption]) -> None:
    """Accept the flags of a vLLM compatibility table, without showing them in --help."""
    for option in table:
        details = {"nargs": "+"} if option.type is list else {}
        add_flag(parser, [option.name], option.type, argparse.SUPPRESS, **details)


def check_vllm_options(args: argparse.Namespace, table: Sequence[VllmOption]) -> None:
    """Validate the given flags of a table whose options are all either ignored or refused."""
    for option in table:
        if (value := getattr(args, option.name)) is not None:
            option.to_options(value)


def _add_engine_option(group: argparse._ArgumentGroup, field: Field[Any]) -> None:
    details = field.metadata
    names = [field.name, *details.get("aliases", ())]
    help = details["help"]
    if field.default not in (None, False, "", "auto", ()):
        help += f" (default: {field.default})"
    if "each" in details:
        add_flag(group, names, list, help, nargs="+", metavar=details["each"])
        return
    if field.name == "hf_token":  # In vLLM the flag may stand alone.
        add_flag(group, names, str, help, nargs="?", const=True, metavar="TOKEN")
        return
    if field.name not in RESPELLINGS:
        add_flag(group, names, details.get("type", str), help, choices=details.get("choices"))
        return
    metavar = "N"
    if choices := details.get("choices"):
        metavar = f"{{{','.join(choices)}}}" if len(choices) <= MAX_SHOWN_CHOICES else "NAME"
    add_flag(group, names, str, help, metavar=metavar)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The engine options that the user has set, by our names."""
    given = {name: getattr(args, name) for name in args.engine_option_names}
    return own_options({"model": given_model(args), **given})


def engine_options(args: argparse.Namespace) -> EngineOptions:
    from tp_engine.frontend.models import make_options

    return make_options(given_options(args))


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Add the sampling flags. They include --seed, so add the engine options without `seed`."""
    group = parser.add_argument_group("sampling (default: the model's generation_config.json)")
    for name, (kind, help) in SAMPLING_FLAGS.items():
        add_flag(group, LENGTH_NAMES if name in LENGTH_NAMES else [name], kind, help)


def given_sampling(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in SAMPLING_FLAGS if getattr(args, name) is not None}


def sampling_params(settings: dict[str, Any]) -> SamplingParams:
    """Build SamplingParams from values named as in SAMPLING_FLAGS or as its own fields."""
    settings = dict(settings)
    if "max_new_tokens" in settings:
        settings["max_tokens"] = plain_int("max_new_tokens", settings.pop("max_new_tokens"), 1)
    if plain_bool("logprobs", settings.pop("logprobs", False)):
        settings["logprobs"] = 0
    return SamplingParams(**settings)
