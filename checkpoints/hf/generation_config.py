"""Reads a model's generation_config.json, which gives its EOS token ids and sampling defaults."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tp_engine.checkpoints.json_files import read_json
from tp_engine.config import SamplingParams, check_number
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError

GENERATION_CONFIG = "generation_config.json"
# Maps the file's keys to the fields of SamplingParams.
SAMPLING_KEYS = {"max_new_tokens": "max_tokens"} | {
    key: key for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
}


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Return the EOS ids and the sampling defaults. Older models have them in `config`, their config.json."""
    path = folder / GENERATION_CONFIG
    settings = read_json(path) if path.exists() else config
    origin = path if path.exists() else folder
    eos_ids = _eos_ids(settings, origin) or _eos_ids(config, origin)
    return eos_ids, _sampling_defaults(settings, origin)  # As in vLLM, `do_sample` has no say.


def with_generation_config(spec: ModelSpec, source: str, overrides: Mapping[str, Any]) -> ModelSpec:
    """Apply the `generation_config` and `override_generation_config` options to a model.

    `source` is "auto" for the model's own defaults, "vllm" for neutral ones, or a path to other ones. As in
    vLLM, a max_new_tokens that the user sets in these ways also caps every request.
    """
    if unknown := overrides.keys() - SAMPLING_KEYS:
        raise InputError(
            f"override_generation_config cannot set {min(unknown)!r:.60}. "
            f"It takes {', '.join(SAMPLING_KEYS)}."
        )
    chosen: dict[str, Any] = {}
    eos_ids = spec.eos_ids
    if source not in ("auto", "vllm"):
        path = Path(source).expanduser()
        if path.is_dir():
            path /= GENERATION_CONFIG
        settings = read_json(path)
        chosen = _sampling_defaults(settings, path)
        eos_ids = _eos_ids(settings, path) or eos_ids
    chosen |= _sampling_defaults(overrides, "override_generation_config")
    defaults = spec.sampling_defaults | chosen if source == "auto" else chosen
    return replace(spec, eos_ids=eos_ids, sampling_defaults=defaults, token_limit=chosen.get("max_tokens"))


def _sampling_defaults(settings: Mapping[str, Any], origin: object) -> dict[str, Any]:
    given = {ours: settings[key] for key, ours in SAMPLING_KEYS.items() if settings.get(key) is not None}
    try:
        checked = SamplingParams(**given)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    return {name: getattr(checked, name) for name in given}


def _eos_ids(settings: Mapping[str, Any], origin: Path) -> tuple[int, ...]:
    eos = settings.get("eos_token_id")
    ids = tuple(id for id in (eos if isinstance(eos, list) else [eos]) if id is not None)
    for id in ids:
        check_number(f"{origin}: eos_token_id", id, 0, whole=True)
    return ids
