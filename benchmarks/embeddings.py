"""Times embedding against sentence-transformers, ONNX Runtime and OpenVINO, from the texts to the vectors.

    pip install sentence-transformers onnx onnxruntime openvino nncf
    python -m tp_engine.benchmarks.embeddings

The texts are sentences and paragraphs of the project's docs. Each peer gets them sorted by length, in batches
of the size that suits it best. Every engine runs alone, in a process of its own, and its cosine is the least
of any text's to sentence-transformers in float32. The peers' model files are made on the first run, and kept.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"  # The peers' pooling below is this model's.
MAX_LENGTH = 256
SHORT_TEXT = "How many people live in Berlin?"
BATCH_SIZES = (4, 16, 64)
ROUNDS = 3
SHORT_ROUNDS = 300
CALIBRATION_TEXTS = 128
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
ENGINES = (
    "sentence-transformers float32",
    "sentence-transformers bfloat16",
    "onnxruntime float32",
    "onnxruntime int8",
    "openvino float32",
    "openvino bfloat16",
    "openvino int8",
    "tp-engine float32",
    "tp-engine float16",
    "tp-engine int8",
)

Embed = Callable[[list[str], int], Any]  # It takes the texts and a batch size.


def sample_texts(count: int) -> list[str]:
    docs = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
    paragraphs = [it for path in docs for it in path.read_text().split("\n\n") if it[:1].isalpha()]
    sentences = [it for paragraph in paragraphs for it in re.split(r"(?<=\.)\s+", paragraph)]
    choose = random.Random(0).choices
    return choose(paragraphs, k=count // 2) + choose(sentences, k=count - count // 2)


def export(folder: Path) -> None:
    """Save the model for ONNX Runtime and OpenVINO, plain and in int8, with each one's own tools."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()

    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]

    folder.mkdir(parents=True, exist_ok=True)
    tokenize = _tokenizer()
    example = tuple(map(torch.from_numpy, _arrays(tokenize([SHORT_TEXT, "a"])).values()))
    axes = {name: {0: "batch", 1: "tokens"} for name in (*INPUTS, "states")}
    plain = str(folder / "plain.onnx")
    names: dict[str, Any] = {"input_names": list(INPUTS), "output_names": ["states"], "dynamic_axes": axes}
    torch.onnx.export(HiddenStates().eval(), example, plain, dynamo=False, **names)

    optimizer = import_module("onnxruntime.transformers.optimizer")
    fused = optimizer.optimize_model(
        plain, "bert", model.config.num_attention_heads, model.config.hidden_size
    )
    fused.save_model_to_file(str(folder / "float32.onnx"))
    import_module("onnxruntime.quantization").quantize_dynamic(
        folder / "float32.onnx",
        folder / "int8.onnx",
        per_channel=True,
        extra_options={"DefaultTensorType": 1},
    )

    openvino, nncf = import_module("openvino"), import_module("nncf")
    converted = openvino.convert_model(plain)
    openvino.save_model(converted, folder / "plain.xml", compress_to_fp16=False)
    samples = nncf.Dataset([_arrays(tokenize([text])) for text in sample_texts(CALIBRATION_TEXTS)])
    quantized = nncf.quantize(converted, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / "int8.xml")


def _tokenizer() -> Callable[[list[str]], list[list[int]]]:
    from tokenizers import Tokenizer

    from tp_engine.checkpoints.hub import locate

    tokenizer = Tokenizer.from_file(str(locate(MODEL, tokenizer=True) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)
    return lambda texts: [it.ids for it in tokenizer.encode_batch_fast(texts)]


def _arrays(batch: list[list[int]]) -> dict[str, Any]:
    ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
    for row, tokens in zip(ids, batch, strict=True):
        row[: len(tokens)] = tokens
    return dict(zip(INPUTS, (ids, (ids > 0).astype(np.int64), np.zeros_like(ids)), strict=True))


def _in_sorted_batches(forward: Callable[[dict[str, Any]], Any]) -> Embed:
    tokenize = _tokenizer()

    def embed(texts: list[str], batch_size: int) -> Any:
        tokens = tokenize(texts)
        order = np.argsort([len(it) for it in tokens])
        sums = []
        for start in range(0, len(texts), batch_size):
            arrays = _arrays([tokens[index] for index in order[start : start + batch_size]])
            sums.append((arrays["attention_mask"][:, None].astype(np.float32) @ forward(arrays))[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


@contextmanager
def started(engine: str, precision: str, folder: Path) -> Iterator[Embed]:
    threads = len(os.sched_getaffinity(0))
    if engine == "tp-engine":
        from tp_engine import LLM

        options = (
            {"dtype": "float16", "quantization": "int8"} if precision == "int8" else {"dtype": precision}
        )
        with LLM(MODEL, device="cpu", spare_world=False, **options) as llm:
            yield lambda texts, _: [
                it.outputs.embedding for it in llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1)
            ]
    elif engine == "sentence-transformers":
        library = import_module("sentence_transformers")
        model = library.SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": precision})
        yield lambda texts, batch_size: model.encode(texts, batch_size=batch_size)
    elif engine == "onnxruntime":
        runtime = import_module("onnxruntime")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = runtime.InferenceSession(folder / f"{precision}.onnx", settings)
        yield _in_sorted_batches(lambda arrays: session.run(None, arrays)[0])
    else:
        config = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        hint = {"float32": "f32", "bfloat16": "bf16"}.get(precision)
        path = folder / ("plain.xml" if hint else "int8.xml")
        compiled = import_module("openvino").compile_model(
            path, "CPU", config | ({"INFERENCE_PRECISION_HINT": hint} if hint else {})
        )
        yield _in_sorted_batches(lambda arrays: compiled(arrays)[0])


def measure(name: str, texts: list[str], folder: Path) -> tuple[float, float, Any]:
    """Return an engine's texts per second, its median milliseconds for one short text, and its vectors."""
    engine, precision = name.split()
    with started(engine, precision, folder) as embed:

        def seconds(some: list[str], batch_size: int) -> float:
            start = time.perf_counter()
            embed(some, batch_size)
            return time.perf_counter() - start

        vectors = np.array(embed(texts, BATCH_SIZES[1]), np.float64)
        best_size = min(BATCH_SIZES, key=lambda size: seconds(texts, size))
        rate = len(texts) / min(seconds(texts, best_size) for _ in range(ROUNDS))
        latency = statistics.median(seconds([SHORT_TEXT], 1) for _ in range(SHORT_ROUNDS))
    return rate, 1000 * latency, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--only", default="", help="a regular expression for the engines to time")
    parser.add_argument(
        "--folder", type=Path, default=Path("build/embedding-peers"), help="for the peers' files"
    )
    args = parser.parse_args()
    texts = sample_texts(args.texts)
    names = [name for name in ENGINES if re.search(args.only, name)]
    lengths = list(map(len, _tokenizer()(texts)))
    print(
        f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, mean {statistics.mean(lengths):.0f}"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as alone:
        if any(name.startswith("o") for name in names) and not (args.folder / "int8.xml").exists():
            alone.submit(export, args.folder).result()
        print(f"{'':32}{'texts/s':>9}{'one short text, ms':>20}{'cosine':>10}  (to {names[0]})")
        first = None
        for name in names:
            rate, latency, vectors = alone.submit(measure, name, texts, args.folder).result()
            first = vectors if first is None else first
            print(f"{name:32}{rate:9.0f}{latency:20.2f}{(vectors * first).sum(1).min():10.6f}", flush=True)


if __name__ == "__main__":
    main()
