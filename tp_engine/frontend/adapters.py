"""Resolves --lora_modules and vLLM's LoRARequest to the LoRA adapters that the engine holds."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from tp_engine.checkpoints.hf.adapters import CONFIG, WEIGHT_FILES, check_expert_factors, read_adapter
from tp_engine.checkpoints.hub import locate_files
from tp_engine.config import EngineOptions
from tp_engine.declarations.adapters import Adapter
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.lora.request import LoRARequest

MAX_ADAPTERS = 256


class Module(msgspec.Struct):
    """One entry of --lora_modules."""

    name: str
    path: str


def resolve_adapters(options: EngineOptions, spec: ModelSpec) -> tuple[Adapter, ...]:
    """Locate each adapter in `options.lora_modules`, and read its description for this model."""
    if len(options.lora_modules) > MAX_ADAPTERS:
        raise InputError(f"lora_modules may name at most {MAX_ADAPTERS} adapters.")
    adapters: dict[str, Adapter] = {}
    for module in map(parse_module, options.lora_modules):
        if module.name in adapters:
            raise InputError(f"lora_modules names two adapters {module.name}.")
        folder = locate_files(module.path, [CONFIG, *WEIGHT_FILES], options.download_dir, options.hf_token)
        adapters[module.name] = read_adapter(module.name, folder, spec)
    check_expert_factors(list(adapters.values()), spec.arch)
    return tuple(adapters.values())


def parse_module(text: str) -> Module:
    """Parse `NAME=PATH`, or the JSON object with `name` and `path` that vLLM also accepts."""
    problem = InputError(f"Each of lora_modules must be NAME=PATH, not {text!r:.200}.")
    if text.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(text, type=Module)
        except msgspec.DecodeError as error:
            raise problem from error
    else:
        name, _, path = text.partition("=")
        module = Module(name, path)
    if not module.name or not module.path:
        raise problem
    return module


def adapter_name(request: LoRARequest, adapters: Sequence[Adapter]) -> str:
    """Return the name of the adapter that a LoRARequest asks for.

    If the request's path exists, it selects the adapter loaded from there, whatever name the request gives.
    """
    folder = Path(request.lora_path).expanduser()
    if not request.lora_path or not folder.exists():
        return request.lora_name
    for adapter in sorted(adapters, key=lambda it: it.name != request.lora_name):
        if adapter.name and folder.resolve() == (adapter.origin or adapter.path).resolve():
            return adapter.name
    raise InputError(
        f"{request.lora_path} is not loaded. Call add_lora first, or start the engine with "
        f"lora_modules={{{request.lora_name!r}: {request.lora_path!r}}}.",
        "lora",
    )
