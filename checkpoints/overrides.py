"""The user's overrides of where a model is fetched from, and of its config, tokenizer and chat template."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from tp_engine.config import EngineOptions
from tp_engine.config.values import merged
from tp_engine.errors import InputError

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers' name before version 5, and after.
# These are kept when the RoPE scaling is replaced.
KEPT_ROPE_SETTINGS = ("rope_theta", "partial_rotary_factor")
JINJA_MARKS = ("{{", "{%")


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The EngineOptions that affect how a model is resolved, under the same names."""

    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    language_model_only: bool = False

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})


NO_OVERRIDES = Overrides()


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Apply `hf_overrides` to a config.json. In a multimodal model they also apply to `text_config`."""
    if not overrides:
        return dict(config)
    changes = dict(overrides)
    text_config = config.get("text_config")
    if isinstance(text_config, Mapping):
        text_changes = changes.pop("text_config", None) or {}
        for key in changes.keys() - {"model_type", "architectures"}:
            text_changes = {key: changes[key], **text_changes}
        return merged(config, changes) | {"text_config": override_config(text_config, text_changes)}
    new_scalings = [changes.pop(key) for key in ROPE_KEYS if key in changes]
    result = merged(config, changes)
    if new_scalings or "rope_theta" in changes:
        _override_rope(result, new_scalings, changes.get("rope_theta"))
    return result


def _override_rope(config: dict[str, Any], new_scalings: list[Any], theta: object) -> None:
    """Apply RoPE overrides in place, under one key.

    `rope_scaling` and `rope_parameters` may each override the other, and transformers would silently read
    only one of the two.
    """
    key = next((key for key in ROPE_KEYS if config.get(key)), "rope_scaling")
    settings = config.get(key) or {}
    if not isinstance(settings, dict) or not all(isinstance(each, dict | None) for each in new_scalings):
        raise InputError("rope_scaling and rope_parameters must be JSON objects.")
    if any(isinstance(value, dict) for value in settings.values()):  # One for each kind of layer.
        changes = new_scalings[-1] if new_scalings else None
        if theta is not None or not changes or not changes.keys() <= settings.keys():
            raise InputError(f"hf_overrides must give this model's {key} for {' or '.join(settings)}.")
        config[key] = merged(settings, changes)
        return
    if new_scalings:
        kept = {name: settings[name] for name in KEPT_ROPE_SETTINGS if name in settings}
        settings = kept | (new_scalings[-1] or {"rope_type": "default"})
    if theta is not None and "rope_theta" in settings:
        settings = settings | {"rope_theta": theta}
    for old_key in ROPE_KEYS:
        config.pop(old_key, None)
    if settings:
        config[key] = settings


def read_chat_template(given: str) -> str:
    """Return the chat template that `given` specifies, which is a path or the template's own text."""
    if any(mark in given for mark in JINJA_MARKS) and not os.path.isfile(given):  # noqa: PTH113 - any length
        return given
    try:
        template = Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(f"Cannot read the chat template {given}: {cause}.") from error
    if not any(mark in template for mark in JINJA_MARKS):
        raise InputError(f"{given} is not a Jinja template. Give a file such as chat_template.jinja.")
    return template
