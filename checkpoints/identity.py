"""Short digests that identify a model by its contents, whatever its name or location."""

import json
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import msgspec

from tp_engine.checkpoints.fingerprints import WatchedFiles, combine, files_of
from tp_engine.checkpoints.hf.adapters import adapter_files
from tp_engine.checkpoints.native.manifest import read_manifest
from tp_engine.declarations.model import ModelSpec

HASHING_THREADS = 4
SIGNIFICANT_DIGITS = 4  # RoPE's frequencies differ in their last bits from one machine to another.


def digest(value: object) -> str:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()


def weights_digest(spec: ModelSpec) -> str:
    """Return a digest of the weights, leaving out adapters and separately published drafters."""
    if spec.kind == "random":
        return "random"
    if spec.kind == "converted":  # The checksums, unlike the manifest, survive converting again.
        return digest(read_manifest(spec.path).checksums)
    return _files_digest(files_of(replace(spec, medusa_path=None, drafter_path=None, adapters=())))


def adapter_digests(spec: ModelSpec) -> dict[str, str]:
    """Return a digest of each LoRA adapter's weights, by the adapter's name."""
    return {adapter.name: _files_digest(adapter_files(adapter)) for adapter in spec.adapters}


def architecture_digest(spec: ModelSpec) -> str:
    """Return a digest of the model's computation, which does not depend on how it is sharded."""
    arch = replace(spec.arch, medusa_heads=0, medusa_depth=0).with_expert_split("tensor", tp_size=1)
    fields = msgspec.to_builtins(arch)
    for name in ("draft_layer", "encoded_drafter", "length_limit_reason"):  # None changes a result.
        del fields[name]
    fields = {name: it for name, it in fields.items() if it or name not in ("encoder", "pooler")}
    text = msgspec.json.encode(fields)
    return digest(json.loads(text, parse_float=lambda number: f"{float(number):.{SIGNIFICANT_DIGITS}g}"))


def _files_digest(paths: list[Path]) -> str:
    blocks = WatchedFiles(paths).hash_share(0, 1, HASHING_THREADS)
    return digest(sorted(combine([blocks]).values()))
