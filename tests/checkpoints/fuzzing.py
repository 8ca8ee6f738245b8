"""Seeded damage to the headers and configs of quantized models. Each must load whole, or be an InputError."""

import json
import struct
from pathlib import Path
from random import Random

from tp_engine.checkpoints.gguf.container import open_gguf
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.sources import open_source
from tp_engine.declarations.shard import Shard
from tp_engine.errors import InputError
from tp_engine.frontend.text import load_tokenizer

NUMBERS = (0, 1, 2, 3, 7, 16, 48, 255, 256, 4097, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)
VALUES = (
    *NUMBERS,
    -1,
    -128,
    0.5,
    True,
    False,
    None,
    "",
    "x",
    "re:(",
    [],
    [0],
    [16, 16],
    ["x"],
    {},
    {"x": {}},
)
SAME_SIZE = {
    "I32": "F32",
    "F32": "I32",
    "F16": "BF16",
    "BF16": "I16",
    "U8": "F8_E4M3",
    "F8_E4M3": "I8",
    "I8": "U8",
}


def is_refused(model: Path) -> bool:
    """Any other error than an InputError is passed on."""
    try:
        spec = resolve_model(str(model))
        load_tokenizer(spec)
        source = open_source(spec)
        shard = Shard(spec.arch, spec.precision)
        for weight in shard.stored_weights():
            source.read(weight, shard)
        resolve_model(str(model), config_only=True)
    except InputError:
        return True
    return False


def fuzz_gguf(original: Path, scratch: Path, seeds: range) -> int:
    """Returns how many of the damaged files were refused."""
    data = original.read_bytes()
    file = open_gguf(original)
    header_size = len(data) - sum(tensor.data.nbytes for tensor in file.tensors.values())
    # Random places would mostly fall in the vocabulary. Counts, types and shapes follow these names.
    names = [name.encode() for name in (*file.metadata, *file.tensors)]
    fields = [4, *(data.index(name) + len(name) for name in names if name in data[:header_size])]
    refused = 0
    for seed in seeds:
        random = Random(seed)
        damaged = bytearray(data)
        place = random.choice(fields) + 4 * random.randrange(7)
        match random.randrange(5):
            case 0:
                del damaged[random.randrange(random.choice((header_size, len(data) - 64))) :]
            case 1:
                damaged[random.randrange(header_size)] ^= 1 << random.randrange(8)
            case 2:
                struct.pack_into("<Q", damaged, place, random.choice(NUMBERS))
            case _:
                struct.pack_into("<I", damaged, place, random.choice(NUMBERS) % 2**32)
        path = scratch / f"seed{seed}.gguf"
        path.write_bytes(damaged)
        refused += is_refused(path)
        path.unlink()
    return refused


def fuzz_folder(original: Path, scratch: Path, seeds: range) -> int:
    """Returns how many of the damaged folders were refused."""
    data = (original / "model.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    refused = 0
    for seed in seeds:
        random = Random(seed)
        config = json.loads((original / "config.json").read_text())
        header = json.loads(data[8:header_end])
        header.pop("__metadata__", None)
        if random.random() < 0.5:
            _damage_setting(config, "quantization_config", random)
        else:
            _damage_tensor(header, random)
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        end = random.randrange(len(data)) if random.random() < 0.05 else None
        folder = scratch / f"seed{seed}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").write_bytes(
            (struct.pack("<Q", len(text)) + text + data[header_end:])[:end]
        )
        refused += is_refused(folder)
        for path in folder.iterdir():
            path.unlink()
        folder.rmdir()
    return refused


def _damage_setting(parent, key, random: Random) -> None:
    value = parent[key]
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        _damage_setting(
            value, random.choice(list(value) if isinstance(value, dict) else range(len(value))), random
        )
    elif random.random() < 0.2:
        del parent[key]
    else:
        parent[key] = random.choice(VALUES)


def _damage_tensor(header: dict, random: Random) -> None:
    """The tensor keeps its size, or safetensors itself would refuse the file."""
    name = random.choice(list(header))
    entry = header[name]
    shape = entry["shape"]
    match random.randrange(5):
        case 0:
            entry["dtype"] = SAME_SIZE.get(entry["dtype"], "F64")
        case 1:
            entry["shape"] = random.choice((shape[::-1], [1, *shape], [*shape, 1]))
        case 2 if len(shape) > 1:
            entry["shape"] = [shape[0] * shape[1], *shape[2:]]
        case 3:
            other = random.choice(list(header))
            header[name], header[other] = header[other], entry
        case _:
            end = max(it["data_offsets"][1] for it in header.values())
            header[f"{name}.old"] = entry
            header[name] = {
                "dtype": entry["dtype"],
                "shape": [2**40, 0, 0][: len(shape) or 2],
                "data_offsets": [end, end],
            }
