"""The front of a vision model with no weights, and pictures to send to it."""

import base64
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import tokenizers
from PIL import Image

from tests.chat.published import published_templates, tokenizer_json
from tests.server.scripted import model_spec
from tp_engine.config import EngineOptions, SamplingParams
from tp_engine.declarations.vision import VisionSpec
from tp_engine.frontend.input_processor import InputProcessor
from tp_engine.frontend.text import Tokenizer

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
AREAS = {"size": {"shortest_edge": 256, "longest_edge": 2**24}, "patch_size": 4, "merge_size": 2}
# For each kind of tower: a template, its marks with the placeholder first, the tower's sizes, and settings.
MODELS = {
    "idefics3": ("smolvlm", ["<image>", "<fake_token_around_image>"], (4, 2, 64, 32), TILES),
    "gemma3": (
        "gemma3",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        (4, 2, 64, 32),
        {"size": {"height": 32, "width": 32}, "pan_and_scan_max_num_crops": None},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        (4, 2, 1024),
        AREAS | HALF,
    ),
    "pixtral": (
        "mistral_medium_3_5",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        (4, 2, 256),
        {"size": {"longest_edge": 64}},
    ),
    "gemma4": (
        "gemma4",
        ["<|image|>", "<|image>", "<image|>"],
        (4, 3, 2520),
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
}


class InProcess:
    """Stands in for the worker pool, and counts the images that it is given."""

    def __init__(self):
        self.images = 0

    def run(self, function, *arguments, **limits):
        self.images += function.__name__ == "preprocess"
        return function(*arguments)


class Front:
    def __init__(self, folder, kind, workers=None, template=None, max_seq_len=20_000, **options):
        usual_template, marks, sizes, self.settings = MODELS[kind]
        self.template = published_templates()[template or usual_template]
        backend = tokenizers.Tokenizer.from_str(tokenizer_json(False))
        backend.add_special_tokens(marks)
        named = json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
        self.tokenizer = Tokenizer(
            {
                "tokenizer.json": backend.to_str(),
                "tokenizer_config.json": named,
                "chat_template.jinja": self.template,
            }
        )
        self.vision = VisionSpec(kind, self.tokenizer.token_id(marks[0]), *sizes, position_side=10_240)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.settings))
        spec = model_spec(self.tokenizer.vocab_size)
        arch = replace(spec.arch, vision=self.vision, max_positions=max_seq_len)
        self.spec = replace(spec, path=folder, arch=arch)
        self.workers = workers or InProcess()
        self.inputs = InputProcessor(
            self.spec, self.tokenizer, EngineOptions(model="it", **options), self.workers
        )
        self.limits = SimpleNamespace(max_seq_len=max_seq_len, max_num_tokens=max_seq_len)

    def request(self, prompt, **params):
        return self.inputs.prepare(prompt, SamplingParams(**params), self.limits).choices[0].request

    def ask(self, *parts, **fields):
        return self.request({"messages": [{"role": "user", "content": list(parts)}], **fields})

    def text(self, request):
        return self.tokenizer.decode(request.tokens, skip_special_tokens=False)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    content = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def part(image):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image)}}


def pixels(span):
    return np.frombuffer(span.image.values, np.uint8).reshape(span.image.height, span.image.width, 3)
