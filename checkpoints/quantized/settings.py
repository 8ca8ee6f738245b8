"""Finds a model's quantization settings, and hands them to their method's reader."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from tp_engine.checkpoints.json_files import read_json
from tp_engine.checkpoints.quantized import methods
from tp_engine.checkpoints.quantized.scheme import LARGEST_GROUP, Scheme, Settings
from tp_engine.errors import InputError
from tp_engine.quantization.encodings import WHOLE
from tp_engine.quantization.formats import SMALLEST_GROUP

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Older tools write their settings beside config.json.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
READERS: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": methods.read_gptq,
    "awq": methods.read_awq,
    "compressed-tensors": methods.read_compressed_tensors,
    "fp8": methods.read_fp8,
    "fbgemm_fp8": methods.read_fbgemm_fp8,
    "mxfp4": methods.read_mxfp4,
    "mxfp8": methods.read_mxfp8,
    "auto-round": methods.read_auto_round,
    "modelopt": methods.read_modelopt,
}
OTHER_NAMES = {
    **dict.fromkeys(("auto_round", "intel/auto-round"), "auto-round"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
}


def read_scheme(folder: Path, config: Settings) -> Scheme | None:
    """Return the model's quantization scheme, or None if it has none. `config` is its config.json."""
    origin = folder / "config.json"
    settings = next(filter(None, map(config.get, CONFIG_KEYS)), None)
    if not isinstance(settings, dict | None):
        settings = {"quant_method": str(settings)}
    if settings is None or "quant_method" not in settings:
        for name, method in SETTINGS_FILES.items():
            if (folder / name).is_file():
                origin = folder / name
                settings = {"quant_method": method} | read_json(origin)
                break
    if settings is None:
        return None

    settings = {"expert_dtype": config.get("expert_dtype")} | settings
    method = str(settings.get("quant_method", "an unnamed scheme"))
    reader = READERS.get(OTHER_NAMES.get(method.lower(), method.lower()))
    if reader is None:
        raise InputError(
            f"{origin}: the weights are already quantized with {method:.60} (quantization_config), which "
            f"cannot be read. These can: {', '.join(READERS)} and GGUF. "
            "Or use the unquantized model with --quantization int8, int4 or fp8."
        )
    try:
        scheme = reader(settings)
        _check_groups(scheme)
    except (InputError, msgspec.ValidationError) as error:
        raise InputError(f"{origin}: cannot read this {method} model. {str(error).rstrip('.')}.") from error
    return scheme


def _check_groups(scheme: Scheme) -> None:
    groups = {encoding.group for encoding in scheme.encodings} - {WHOLE}
    for group in groups:
        if not 0 < group <= LARGEST_GROUP or group % SMALLEST_GROUP:
            raise InputError(f"A group of {group} columns is not supported: it must be a multiple of 16.")
        if len(groups) > 1 and group.bit_count() > 1:  # Shapes then do not show which group a matrix has.
            raise InputError(f"A group of {group} columns is not supported beside other sizes.")
