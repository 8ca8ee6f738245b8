"""Serves SmolVLM-256M, and compares its answers about images with those of transformers.

    python -m tests.manual.real_images [--flags "--api_server_count 2"] [--images 4]

Each image goes through chat completions, Responses and Messages, with the official clients. The script also
prints the time to the first token, for transformers, for the engine, and for a second question about the same
image. Those times mean something only on an idle machine. Only float32 must match.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.images.front import data_url
from tests.server.running import MODEL as SERVED_NAME
from tests.server.running import serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this image?"
NEW_TOKENS = 16


def drawings():
    """Yield pictures of several shapes. The first is wide, so it has few tiles and is quick."""
    for size, colour, shape in [
        ((800, 200), "red", "ellipse"),
        ((150, 600), "blue", "rectangle"),
        ((900, 400), "green", "text"),
        ((640, 480), "orange", "ellipse"),
    ]:
        image = Image.new("RGB", size, "white")
        draw = ImageDraw.Draw(image)
        x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
        if shape == "text":
            draw.text((x, y), "EXIT 42", colour, anchor="mm", font_size=radius)
        else:
            getattr(draw, shape)((x - radius, y - radius, x + radius, y + radius), colour)
        yield image


def reference_answers(images):
    """Return transformers' prompt ids, new ids, text and seconds to the first token, for each image."""
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    answers = []
    for image in images:
        times = []

        def note_time(ids, scores, times=times):
            times.append(time.monotonic())
            return scores

        started_at = time.monotonic()
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        ids = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, logits_processor=[note_time]
        )
        prompt_ids = inputs["input_ids"][0].tolist()
        new_ids = ids[0, len(prompt_ids) :].tolist()
        text = processor.decode(new_ids, skip_special_tokens=True)
        answers.append((prompt_ids, new_ids, text, times[0] - started_at))
    return answers


def chat(server, url, question, max_tokens):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    started_at = time.monotonic()
    reply = server.client.chat.completions.create(
        model=SERVED_NAME,
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"return_token_ids": True},
    )
    return reply, time.monotonic() - started_at


def other_apis(server, url):
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    response = server.client.responses.create(
        model=SERVED_NAME,
        input=[{"role": "user", "content": parts}],
        max_output_tokens=NEW_TOKENS,
        temperature=0,
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    message = server.anthropic.messages.create(
        model=SERVED_NAME,
        messages=[{"role": "user", "content": blocks}],
        max_tokens=NEW_TOKENS,
        extra_body={"temperature": 0},
    )
    return response.output_text, message.content[0].text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", default="", help="more flags for the server")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--images", type=int, default=4)
    args = parser.parse_args()
    images = list(drawings())[: args.images]
    answers = reference_answers(images)
    flags = f"--tp_size 1 --tokens_per_block 16 --dtype {args.dtype} --max_seq_len 4096 {args.flags}"
    differences = 0
    with tempfile.TemporaryDirectory() as folder, serving(MODEL, Path(folder, "log"), flags) as server:
        server.logged("serving tiny")
        for image, (prompt_ids, new_ids, text, their_seconds) in zip(images, answers, strict=True):
            url = data_url(image)
            _, first_seconds = chat(server, url, QUESTION, 1)
            _, second_seconds = chat(server, url, "Which colour is it?", 1)
            reply, _ = chat(server, url, QUESTION, NEW_TOKENS)
            texts = {reply.choices[0].message.content, *other_apis(server, url)}
            is_same = (reply.prompt_token_ids, reply.choices[0].token_ids) == (prompt_ids, new_ids)
            is_same = is_same and {it.strip() for it in texts} == {text.strip()}
            differences += not is_same
            verdict = "same" if is_same else f"DIFFERENT {texts}"
            print(
                f"{image.size}, {len(prompt_ids)} tokens: {verdict} {text!r}\n"
                f"  first token: transformers {their_seconds:.2f} s, engine {first_seconds:.2f} s, "
                f"second question {second_seconds:.2f} s",
                flush=True,
            )
    raise SystemExit(args.dtype == "float32" and differences > 0)


if __name__ == "__main__":
    main()
