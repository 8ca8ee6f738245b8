"""Fingerprints the model and flags of a `generate` run, so that --resume never mixes two runs in one file."""

from typing import Any

from tp_engine.checkpoints.identity import adapter_digests, architecture_digest, digest, weights_digest
from tp_engine.checkpoints.tokenizers.files import tokenizer_files
from tp_engine.config import EngineOptions
from tp_engine.declarations.model import ModelSpec

Run = dict[str, Any]
ADAPTER = "adapter "  # The prefix of an adapter's key. The adapter's name follows.
ONLY_SHOWN = {"model"}  # The same files may go by another name.
HASHED = {
    "weights": "the model's weights",
    "config": "the model's config",
    "tokenizer": "the tokenizer or its template",
}


def describe_run(spec: ModelSpec, options: EngineOptions, sampling_flags: dict[str, Any]) -> Run:
    """Collect the settings and digests that determine a run's results.

    Options that change only speed or memory, such as tp_size and the batch limits, are left out.
    """
    sampling = {name: value for name, value in spec.sampling_defaults.items() if name != "max_tokens"}
    run = {
        "model": spec.name,
        "weights": weights_digest(spec),
        "config": digest([architecture_digest(spec), spec.eos_ids]),
        "tokenizer": digest(tokenizer_files(spec)),
        **{ADAPTER + name: value for name, value in adapter_digests(spec).items()},
        "dtype": spec.precision.dtype,
        "quantization": spec.precision.quantization,
        "kv_cache_dtype": options.kv_cache_dtype,
        "max_new_tokens": spec.sampling_defaults.get("max_tokens"),
        "token_limit": spec.token_limit,
        **sampling,
        **sampling_flags,
    }
    if run["kv_cache_dtype"] in ("auto", run["dtype"]):
        del run["kv_cache_dtype"]
    return {name: value for name, value in run.items() if value is not None and value is not False}


def differences(earlier: Run, now: Run) -> list[str]:
    """Describe, for an error message, each difference between two runs that could change a result."""
    names = [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]
    described = []
    for name in names:
        if name in HASHED:
            described.append(f"{HASHED[name]} changed (the model was {earlier.get('model')})")
        elif name.startswith(ADAPTER):
            if name in earlier:  # A new one has made no result yet.
                described.append(f"the {name} changed or is missing")
        elif name not in ONLY_SHOWN:
            described.append(f"{name} was {earlier.get(name, 'not set')}, and is {now.get(name, 'not set')}")
    return described
