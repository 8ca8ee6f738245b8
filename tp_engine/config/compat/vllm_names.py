"""Turns options under any of vLLM's names and spellings into our own, for the command line and `LLM(...)`.

A name is either one of the `aliases` in options.py, or a row of the table in vllm_options.py.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from tp_engine.config.compat.vllm_options import TABLE, Options
from tp_engine.config.keywords import did_you_mean
from tp_engine.config.options import EngineOptions
from tp_engine.config.values import plain_bool, plain_object
from tp_engine.errors import InputError

VLLM_OPTIONS = {option.name: option for option in TABLE}
OWN_NAMES = {
    name: field.name
    for field in fields(EngineOptions)
    for name in (field.name, *field.metadata.get("aliases", ()))
}
DTYPE_SPELLINGS = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}
# A small letter is a power of 1,000, and a capital a power of 1,024.
COUNT_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _dtype(value: Any) -> Any:
    return DTYPE_SPELLINGS.get(value, value) if isinstance(value, str) else value


def _count(value: Any) -> Any:
    """Parse a count with a suffix: 32k is 32,000 and 32K is 32,768. EngineOptions checks other values."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgKMG]?)", value) if isinstance(value, str) else None
    return round(float(match[1]) * COUNT_SUFFIXES[match[2]], 3) if match else value


def _length(value: Any) -> Any:
    return None if str(value) in ("-1", "auto") else _count(value)


def _quantization(value: Any) -> Any:
    return None if value in ("none", "None") else value


def _token(value: Any) -> Any:
    """Drop an `hf_token` of True. It means the token of `hf auth login`, which is the default anyway."""
    return None if value in (True, "true", "True") else value


# Our options whose values vLLM spells in more ways. None leaves the choice to the engine.
RESPELLINGS: dict[str, Callable[[Any], Any]] = {
    "dtype": _dtype,
    "kv_cache_dtype": _dtype,
    "quantization": _quantization,
    "max_seq_len": _length,
    "max_num_tokens": _count,
    "max_batch_size": _count,
    "kv_cache_memory_bytes": _count,
    "hf_token": _token,
}


def own_options(given: Mapping[str, Any]) -> Options:
    """Translate options from any accepted name and spelling to the fields of EngineOptions.

    A value of None counts as not given. Two names that disagree about one option raise InputError.
    """
    options: Options = {}
    set_by: dict[str, str] = {}
    for name, value in given.items():
        for own_name, own_value in _translate(name, value).items():
            earlier = options.get(own_name, own_value)
            if own_name == "hf_overrides":
                own_value = plain_object(own_name, earlier) | plain_object(own_name, own_value)
            elif (
                own_name == "enforce_eager"
            ):  # Several of vLLM's options turn graphs off, and none turns them on.
                own_value = plain_bool(own_name, earlier) | plain_bool(own_name, own_value)
            elif own_name in options and earlier != own_value:
                raise InputError(f"{set_by[own_name]} and {name} disagree about {own_name}. Drop one.")
            options[own_name] = own_value
            set_by[own_name] = name
    return options


def _translate(name: str, value: Any) -> Options:
    if name not in OWN_NAMES and name not in VLLM_OPTIONS:
        hint = (
            did_you_mean(name, [*OWN_NAMES, *VLLM_OPTIONS])
            or " See `tp-engine serve --help` for the options."
        )
        raise InputError(f"There is no option {name}.{hint}")
    if value is None:
        return {}
    if name in VLLM_OPTIONS:
        return VLLM_OPTIONS[name].to_options(value)
    own_name = OWN_NAMES[name]
    return {own_name: RESPELLINGS[own_name](value) if own_name in RESPELLINGS else value}
