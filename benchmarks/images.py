"""Times the first token after an image, here and in transformers, and after a second question about it.

Each time runs from the image's file to the token. A small image goes first, so that neither side is cold.
"""

import argparse
import base64
import io
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from tp_engine import LLM, SamplingParams

QUESTIONS = ("What is in this picture?", "Which colours does it have?")


def photo(width: int, height: int, seed: int) -> bytes:
    """Return a JPEG of smooth random colours."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_the_engine(model: str, device: str, warm_up: bytes, image: bytes) -> list[float]:
    with LLM(model, device=device) as llm:

        def ask(file: bytes, question: str) -> None:
            url = "data:image/jpeg;base64," + base64.b64encode(file).decode()
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
            llm.chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1), use_tqdm=False)

        ask(warm_up, QUESTIONS[0])
        return [seconds(partial(ask, image, question)) for question in QUESTIONS]


def time_transformers(name: str, device: str, dtype: str, warm_up: bytes, image: bytes) -> float:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor: Any = AutoProcessor.from_pretrained(name)
    model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    model.to(device)

    def ask(file: bytes) -> None:
        parts = [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        model.generate(**inputs.to(device, dtype=model.dtype), max_new_tokens=1, do_sample=False).tolist()

    ask(warm_up)
    return seconds(partial(ask, image))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float32"], help="of transformers")
    args = parser.parse_args()
    images = photo(320, 64, seed=0), photo(640, 480, seed=1)

    first, second = time_the_engine(args.model, args.device, *images)
    print(
        f"tp-engine: {first:.2f} s, and {second:.3f} s for a second question ({first / second:.0f}x sooner)"
    )
    for dtype in args.dtypes:
        theirs = time_transformers(args.model, args.device, dtype, *images)
        print(f"transformers in {dtype}: {theirs:.2f} s ({theirs / first:.2f}x as long)", flush=True)


if __name__ == "__main__":
    main()
