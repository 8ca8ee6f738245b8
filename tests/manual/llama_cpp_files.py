"""Checks the GGUF reader against llama.cpp's own converter and tokenizer tests.

    python -m tests.manual.llama_cpp_files LLAMA_CPP_CHECKOUT [--record]

It converts a tiny model of each family, and compares every weight and the architecture with the original's.
`--record` stores the headers that the converter wrote, for tests/checkpoints/test_gguf.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

from tests.checkpoints.gguf_models import FAMILIES, HEADERS, assert_same_architecture
from tests.checkpoints.published_forms import as_published
from tests.checkpoints.reference import assert_holds
from tests.tiny import tiny_model
from tp_engine.checkpoints.gguf.container import open_gguf
from tp_engine.checkpoints.gguf.tensors import ROPE_TENSORS
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.tokenizers.files import _files_in_gguf
from tp_engine.frontend.text.tokenizer import Tokenizer

# The converter knows only published tokenizers, so the tiny models go without.
CONVERT = """
import sys, traceback
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import gguf, conversion
for folder in map(Path, sys.argv[2:]):
    try:
        name = conversion.ModelBase.load_hparams(folder, False)["architectures"][0]
        model_class = conversion.get_model_class(name)
        model_class.no_mtp = True  # Nor have they draft layers.
        model = model_class(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True)
        model = getattr(model, "impl", model)  # Mistral 3's class only chooses another.
        model.set_vocab = lambda: model.gguf_writer.add_tokenizer_model("none")
        model.write()
    except Exception:
        traceback.print_exc()
"""
VOCABULARIES = ("gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact", "starcoder", "gemma-4")


def check_families(checkout: Path, scratch: Path) -> dict[str, dict | None]:
    """The header of each file that passed, and None for the others."""
    folders = [as_published(tiny_model(scratch / name, **keywords)) for name, keywords in FAMILIES.items()]
    done = subprocess.run([sys.executable, "-c", CONVERT, checkout, *folders], capture_output=True, text=True)
    headers = dict.fromkeys(FAMILIES)
    for folder in folders:
        file = folder.with_suffix(".gguf")
        try:
            assert_same_architecture(resolve_model(str(file)).arch, resolve_model(str(folder)).arch)
            assert_holds(file, folder, tp_size=3, tolerance=1e-6)
        except Exception:
            print(f"{folder.name}: {traceback.format_exc(limit=-2)}")
        else:
            headers[folder.name] = header_of(file)
    if "Traceback" in done.stderr:
        print(done.stderr[done.stderr.index("Traceback") :][:3000])
    return headers


def header_of(path: Path) -> dict:
    file = open_gguf(path)
    architecture = file.metadata["general.architecture"]
    keys = {
        key.removeprefix(f"{architecture}."): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.metadata.items()
        if key.startswith(f"{architecture}.")
    }
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    values = {name: file.tensors[name].data.view("<f4").tolist() for name in ROPE_TENSORS if name in shapes}
    return {"architecture": architecture, "keys": keys, "shapes": shapes, "values": values}


def check_vocabulary(checkout: Path, name: str) -> bool:
    path = checkout / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(_files_in_gguf(path))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    wrong = [
        text
        for text, line in zip(texts, lines, strict=True)
        if (ids := tokenizer.encode(text, add_special_tokens=False)) != list(map(int, line.split()))
        or tokenizer.decode(ids) != text
    ]
    print(f"{name}: {len(texts) - len(wrong)} of {len(texts)} texts agree {wrong!r:.300}")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--vocabularies", nargs="*", default=VOCABULARIES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headers = check_families(args.checkout, Path(scratch))
    print(f"{sum(map(bool, headers.values()))} of {len(headers)} families agree")
    if args.record:
        lines = (f"{json.dumps(name)}: {json.dumps(header)}" for name, header in headers.items())
        HEADERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    vocabularies = [check_vocabulary(args.checkout, name) for name in args.vocabularies]
    return 0 if all(headers.values()) and all(vocabularies) else 1


if __name__ == "__main__":
    sys.exit(main())
