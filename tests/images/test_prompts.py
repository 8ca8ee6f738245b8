"""The tokens and pixels that a prompt with images becomes, against transformers' processors."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.images.front import MODELS, Front, data_url, file_of, noise, part, pixels
from tests.server.scripted import scripted_server
from tp_engine.declarations.adapters import Adapter
from tp_engine.errors import InputError
from tp_engine.frontend.images.preprocessing import ProcessedImage
from tp_engine.frontend.images.reader import ImageCache
from tp_engine.frontend.prompts import TooLong
from tp_engine.frontend.replicas.router import prefix_hashes

IMAGES = [noise(83, 50), noise(30, 71, seed=1)]
CALL = {"id": "call12345", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
CROP_DEFAULTS = {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}


def of_transformers(folder, module, name):
    return getattr(import_module(f"transformers.models.{folder}.{module}_{folder}"), name)


def reference(front, image, options):
    """Return transformers' text for an image, and its values in the layout of `laid_out`."""
    kind = front.vision.kind
    folder, name = {"qwen3_vl": ("qwen2_vl", "Qwen2VL")}.get(kind, (kind, kind.capitalize()))
    settings = deepcopy(front.settings) | options | (CROP_DEFAULTS if kind == "gemma3" else {})
    processor = of_transformers(folder, "image_processing_pil", f"{name}ImageProcessorPil")(**settings)
    extra = {"idefics3": {"return_row_col_info": True}, "pixtral": {"patch_size": 8}}.get(kind, {})
    output = processor(image, **extra)
    values = np.array(output["pixel_values"])
    if kind == "pixtral":  # Its Processor cannot be imported without torchvision.
        rows, columns = (side // 8 for side in output["image_sizes"][0])
        return (("[IMG]" * columns + "[IMG_BREAK]") * rows).removesuffix("[IMG_BREAK]") + "[IMG_END]", values
    if kind == "gemma4":
        values = values[0, : 9 * output["num_soft_tokens_per_image"][0]]
    own = SimpleNamespace(
        image_token=MODELS[kind][1][0],
        image_processor=processor,
        image_seq_len=16,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        full_image_sequence=f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n",
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    return of_transformers(folder, "processing", f"{name}Processor").replace_image_token(
        own, output, 0
    ), values


def laid_out(kind, span):
    values = pixels(span) * np.array(span.image.scale) + np.array(span.image.shift)
    height, width, _ = values.shape
    if kind == "qwen3_vl":
        patches = values.reshape(height // 8, 2, 4, width // 8, 2, 4, 3, 1).repeat(2, axis=-1)
        return patches.transpose(0, 3, 1, 4, 6, 7, 2, 5).ravel()
    if kind == "gemma4":
        return values.reshape(height // 4, 4, width // 4, 4, 3).transpose(0, 2, 1, 3, 4).ravel()
    return values.transpose(2, 0, 1).ravel()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in MODELS),
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", CROPS),
        ("qwen3_vl", {"max_pixels": 1000}),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_a_chat_has_the_tokens_and_values_of_transformers(tmp_path, kind, options):
    front = Front(tmp_path, kind)

    def conversation(first, second):
        return [
            {"role": "user", "content": [first, {"type": "text", "text": "What is it?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
            {"role": "user", "content": [{"type": "text", "text": "And this?"}, second]},
        ]

    request = front.request({"messages": conversation(*map(part, IMAGES)), "mm_processor_kwargs": options})

    messages = conversation({"type": "image"}, {"type": "image"})
    rendered = render_jinja_template(
        [messages], chat_template=front.template, add_generation_prompt=True, **front.tokenizer.named_tokens
    )[0][0]
    before, between, after = rendered.split(MODELS[kind][1][kind == "gemma3"])
    (first, second), values = zip(*(reference(front, image, options) for image in IMAGES), strict=True)
    assert request.tokens == front.tokenizer.encode(before + first + between + second + after, False)
    ours = np.concatenate([laid_out(kind, span) for span in request.spans])
    np.testing.assert_allclose(ours, np.concatenate([it.ravel() for it in values]), atol=1e-6)
    covered = [token for span in request.spans for token in request.tokens[span.offset : span.end]]
    marks = MODELS[kind][1] if kind == "pixtral" else MODELS[kind][1][:1]
    assert covered == [token for token in request.tokens if front.tokenizer.piece(token) in marks]


@pytest.mark.parametrize(
    ("kind", "template"),
    [*((kind, None) for kind in MODELS), ("qwen3_vl", "qwen3_5_think"), ("qwen3_vl", "qwen3")],
)
def test_images_keep_their_places_among_tool_results_and_quoted_marks(tmp_path, kind, template):
    front = Front(tmp_path, kind, template=template)
    images = [noise(40, 40, seed) for seed in range(3)]
    quote = f"It says {MODELS[kind][1][0]} and {MODELS[kind][1][kind == 'gemma3']}."
    messages = [
        {"role": "user", "content": [part(images[0]), quote]},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "content": ["A screenshot:", part(images[1])]},
        {"role": "user", "content": [part(images[2])]},
    ]
    request = front.request({"messages": messages, "tools": [{"name": "look", "description": quote}]})
    alone = [span.content_hash for image in images for span in front.ask(part(image)).spans]
    assert [span.content_hash for span in request.spans] == alone
    text = front.text(request)
    assert text.count(quote) == 2
    assert "A screenshot:" in text
    assert "'type'" not in text
    assert kind != "qwen3_vl" or text.count("<|vision_start|><|image_pad|>") == 3


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("size", [(1, 1), (30_000, 1), (2, 900)])
def test_extreme_shapes_are_taken(tmp_path, kind, size):
    front = Front(tmp_path, kind)
    spans = front.ask(part(noise(*size))).spans
    assert spans
    for span in spans:
        front.vision.check(span.image.height, span.image.width, span.length)


def test_a_large_image_is_shrunk_to_what_the_plan_holds(tmp_path):
    (span,) = Front(tmp_path, "qwen3_vl").ask(part(noise(400, 400))).spans
    assert pixels(span).shape == (128, 128, 3)


def test_multi_modal_data_takes_images_in_each_form(tmp_path):
    front = Front(tmp_path, "qwen3_vl")
    image = noise(16, 24)
    text = "See <|vision_start|><|image_pad|><|vision_end|>."
    for form in (image, [image], np.asarray(image), file_of(image), data_url(image)):
        for prompt in ({"prompt": text}, {"prompt_token_ids": front.tokenizer.encode(text)}):
            request = front.request(prompt | {"multi_modal_data": {"image": form}})
            assert request.tokens == front.tokenizer.encode(
                text.replace("<|image_pad|>", "<|image_pad|>" * 6)
            )
            assert np.array_equal(pixels(request.spans[0]), image)
    with pytest.raises(InputError, match="once for each image, but it has 1 for 2"):
        front.request({"prompt": text, "multi_modal_data": {"image": [image, image]}})
    with pytest.raises(InputError, match="no audio or video"):
        front.request({"prompt": text, "multi_modal_data": {"video": image}})


def test_an_image_is_processed_once_for_each_salt_and_setting(tmp_path):
    front = Front(tmp_path, "qwen3_vl")
    first = front.ask(part(IMAGES[0]), "One?")
    assert front.ask(part(IMAGES[0]), "Two?").spans == first.spans
    assert front.workers.images == 1
    front.ask(part(IMAGES[0]), cache_salt="another tenant")
    assert front.ask(part(IMAGES[0]), mm_processor_kwargs={"max_pixels": 500}).spans != first.spans
    assert front.workers.images == 3


def test_the_cache_drops_the_least_recently_used():
    cache = ImageCache(capacity=25)
    for key in (b"a", b"b", b"c"):
        cache.put(key, ProcessedImage("x" * 10, (), 1))
        cache.get(b"a")
    assert [bool(cache.get(key)) for key in (b"a", b"b", b"c")] == [True, False, True]


def test_the_router_tells_images_apart(tmp_path):
    front = Front(tmp_path, "qwen3_vl")
    one, other = (front.ask("Some words first. " * 4, part(noise(64, 64, seed))) for seed in (0, 1))
    assert one.tokens == other.tokens
    limits = SimpleNamespace(page_size=8, hashes_next_token=False, long_rope_after=0)
    shared = set(prefix_hashes(one, limits)) & set(prefix_hashes(other, limits))
    assert len(shared) == one.spans[0].offset // 8


def test_an_adapter_that_changes_the_tower_takes_text_but_no_image(tmp_path):
    front = Front(tmp_path, "gemma3")
    front.inputs.spec = replace(front.spec, adapters=(Adapter("tuned", tmp_path, {}, adapts_tower=True),))
    assert front.request("Hello", lora="tuned").adapter == 1
    with pytest.raises(InputError, match="vision tower"):
        front.request({"messages": [{"role": "user", "content": [part(noise(64, 64))]}]}, lora="tuned")


def test_limits(tmp_path):
    image = part(noise(64, 64))
    for limit in ({"image": 1}, {"image": {"count": 1}, "video": 0}, "image=1"):
        front = Front(tmp_path, "qwen3_vl", limit_mm_per_prompt=limit)
        with pytest.raises(InputError, match="has 2 images, but limit_mm_per_prompt allows 1"):
            front.ask(image, image)
    with pytest.raises(TooLong, match="does not cut a prompt that has images"):
        front.request({"messages": [{"role": "user", "content": [image]}]}, truncate_prompt_tokens=20)
    with pytest.raises(InputError, match="cannot have 'do_normalize'"):
        front.ask(image, mm_processor_kwargs={"do_normalize": False})
    with pytest.raises(InputError, match="cannot be resized with these mm_processor_kwargs"):
        front.ask(image, mm_processor_kwargs={"max_pixels": "many"})
    front = Front(tmp_path, "qwen3_vl", max_seq_len=100, mm_processor_kwargs={"max_pixels": 2048, "fps": 2})
    assert front.ask(image).spans[0].length == 25
    with pytest.raises(TooLong, match="125 tokens > 100"):
        front.ask(*(part(noise(64, 64, seed)) for seed in range(20)))
    assert front.workers.images == 5


def test_small_files_cannot_be_resized_to_any_size(tmp_path, monkeypatch):
    front = Front(tmp_path, "idefics3")
    image = part(noise(2, 2))  # It becomes 10 squares of 32x32 pixels.
    monkeypatch.setattr("tp_engine.frontend.images.reader.MAX_RESIZED_BYTES", 25 * 32 * 32 * 3)
    assert len(front.ask(image, image).spans) == 20
    with pytest.raises(InputError, match="resized images take more than"):
        front.ask(image, image, image)
    with pytest.raises(InputError, match="for 3 choices"):
        front.request({"messages": [{"role": "user", "content": [image]}]}, n=3)
    monkeypatch.setattr("tp_engine.frontend.images.preprocessing.MAX_RESIZED_PIXELS", 20_000)
    with pytest.raises(InputError, match="more than 20,000 pixels"):
        front.ask(image, mm_processor_kwargs={"size": {"longest_edge": 256}})


def test_each_api_carries_images_from_users_and_tools(tmp_path):
    front = Front(tmp_path, "qwen3_vl")
    urls = list(map(data_url, IMAGES))
    chat = [
        {"role": "user", "content": [part(urls[0]), {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "content": [part(urls[1])]},
    ]
    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
    items = [
        {"role": "user", "content": [first, {"type": "input_text", "text": "Look."}]},
        {"type": "function_call", "call_id": CALL["id"], "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": CALL["id"], "output": [second]},
    ]
    first, second = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}
        for url in urls
    )
    blocks = [
        {"role": "user", "content": [first, {"type": "text", "text": "Look."}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": CALL["id"], "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": CALL["id"], "content": [second]}],
        },
    ]
    expected = front.request({"messages": chat})
    with scripted_server() as server:
        llm = server.load(front.template, "a", "b", "c")
        llm.tokenizer, llm._processor, llm.chat_text = front.tokenizer, front.inputs, front.inputs.chat_text
        reply = server.openai.chat.completions.with_raw_response.create(model="scripted", messages=chat)
        assert not [name for name in reply.headers if "ignored" in name]
        server.openai.responses.create(model="scripted", input=items)
        server.anthropic.messages.create(model="scripted", messages=blocks, max_tokens=9)
        assert llm.prompts == [front.text(expected)] * 3
        counted = server.anthropic.messages.count_tokens(model="scripted", messages=blocks)
        assert counted.input_tokens == len(expected.tokens)


def test_the_front_does_not_import_pillow():
    code = "import sys, tp_engine.frontend.input_processor; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_vision_model_takes_a_larger_body_by_default(tmp_path):
    front = Front(tmp_path, "qwen3_vl")
    messages = [{"role": "user", "content": [part(file_of(IMAGES[0]) + bytes(7 * 2**20))]}]
    with scripted_server(max_body_size=None) as server:
        llm = server.load(front.template, "Noise.")
        headers = {"Authorization": "Bearer key"}
        assert (
            server.http.post("/v1/chat/completions", json={"messages": messages}, headers=headers).status_code
            == 413
        )
        llm.spec, llm._processor = front.spec, front.inputs
        assert (
            server.http.post("/v1/chat/completions", json={"messages": messages}, headers=headers).status_code
            == 200
        )
