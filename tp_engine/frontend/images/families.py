"""For each kind of vision tower, how an image is resized and which tokens stand for it.

The resizing is done by transformers' PIL image processors. Their `Processor` classes, which write the tokens,
are not used: several of them need torchvision, and all of them would load a second tokenizer.
"""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tp_engine.config.values import MAX_INT32, plain_int, plain_object
from tp_engine.declarations.vision import TowerKind, VisionSpec
from tp_engine.errors import InputError
from tp_engine.frontend.images.parts import ImageMarks

if TYPE_CHECKING:
    from PIL.Image import Image

Planes = NDArray[np.uint8]  # [3, height, width]
Resized = tuple[list[Planes], str]  # The tower's inputs for one image, and the text that replaces its mark.
# The engine scales the values itself, so that a request carries one byte for each.
ONLY_RESIZE = {"do_rescale": False, "do_normalize": False}
MAX_PADDED_SIDE = 16384


@dataclass(frozen=True)
class ImageFamily(ABC):
    """The image preprocessing of one model. It is sent to a worker process with each image."""

    vision: VisionSpec
    placeholder: str  # The text of `vision.image_token_id`.
    settings: Mapping[str, Any]  # The model's preprocessor_config.json.

    PROCESSOR: ClassVar[tuple[str, str]]  # Its folder among transformers' models, and its class.
    OPTIONS: ClassVar[tuple[str, ...]]  # The settings that mm_processor_kwargs may change.

    @property
    def marks(self) -> ImageMarks:
        return ImageMarks(self.placeholder, self.placeholder)

    @classmethod
    def patches_asked_for(cls, vision: VisionSpec, options: Mapping[str, Any]) -> int:
        """Return the patches in the largest image that these mm_processor_kwargs ask for, or else 0."""
        return 0

    def check_options(self, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - self.OPTIONS:
            raise InputError(
                f"mm_processor_kwargs cannot have {min(unknown)!r:.60}. For this model it takes: "
                f"{', '.join(self.OPTIONS)}.",
                "mm_processor_kwargs",
            )

    def processor(self, options: Mapping[str, Any]) -> Any:
        """Build transformers' image processor, with the user's options on top of the model's settings."""
        folder, name = self.PROCESSOR
        module = _import_without_torch(f"transformers.models.{folder}.image_processing_pil_{folder}")
        return getattr(module, name)(**self._with_options(options))

    def _with_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.settings, **options}

    def _placeholders(self, planes: Planes) -> str:
        return self.placeholder * self.vision.span_length(*planes.shape[1:])

    @abstractmethod
    def resize(self, processor: Any, image: "Image") -> Resized: ...


class Idefics3(ImageFamily):
    """SmolVLM and Idefics3 read square tiles, each after a tag with its place, and then a thumbnail."""

    PROCESSOR = ("idefics3", "Idefics3ImageProcessorPil")
    OPTIONS = ("do_image_splitting", "do_resize", "size")

    def resize(self, processor: Any, image: "Image") -> Resized:
        output = processor([[image]], **ONLY_RESIZE, do_pad=False, return_row_col_info=True)
        tiles = output["pixel_values"][0]
        rows, columns = output["rows"][0][0], output["cols"][0][0]
        edge = "<fake_token_around_image>"
        run = self._placeholders(tiles[0])
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return tiles, f"{grid}{edge}<global-img>{run}{edge}"


class Gemma3(ImageFamily):
    """Gemma 3 reads one square, and with pan-and-scan also crops of a wide or tall image."""

    PROCESSOR = ("gemma3", "Gemma3ImageProcessorPil")
    PAN_AND_SCAN: ClassVar[Mapping[str, Any]] = {
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    OPTIONS = tuple(PAN_AND_SCAN)

    @property
    def marks(self) -> ImageMarks:
        return ImageMarks("<start_of_image>", self.placeholder)

    def _with_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.PAN_AND_SCAN, **self.settings, **options}

    def resize(self, processor: Any, image: "Image") -> Resized:
        squares = processor([image], **ONLY_RESIZE)["pixel_values"]
        text = f"\n\n<start_of_image>{self._placeholders(squares[0])}<end_of_image>\n\n"
        if len(squares) > 1:  # The model was trained on these words.
            crops = " ".join([text] * (len(squares) - 1))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return squares, text


class Qwen3VL(ImageFamily):
    """Qwen3-VL and Qwen3.5 read an image at its own size, within bounds on its area."""

    PROCESSOR = ("qwen2_vl", "Qwen2VLImageProcessorPil")
    OPTIONS = ("min_pixels", "max_pixels", "size")
    MAX_ASPECT_RATIO = 200

    @property
    def marks(self) -> ImageMarks:
        return ImageMarks(self.placeholder, self.placeholder, "<|vision_start|>", "<|vision_end|>")

    @classmethod
    def patches_asked_for(cls, vision: VisionSpec, options: Mapping[str, Any]) -> int:
        size = plain_object("mm_processor_kwargs' size", options.get("size") or {})
        pixels = options.get("max_pixels") or size.get("longest_edge") or 0
        tokens = plain_int("max_pixels", pixels, 0, MAX_INT32) // (vision.patch_size * vision.merge_size) ** 2
        return tokens * vision.merge_size**2

    def _with_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Merge the two spellings of the bounds, and keep them within what the memory plan holds."""
        low, high = 56 * 56, 28 * 28 * 1280  # The processor's defaults.
        for given in (self.settings, options):
            size = given.get("size") or {}
            low = given.get("min_pixels") or size.get("shortest_edge") or low
            high = given.get("max_pixels") or size.get("longest_edge") or high
        high = min(high, self.vision.max_pixels)
        return {**self.settings, "size": None, "min_pixels": min(low, high), "max_pixels": high}

    def resize(self, processor: Any, image: "Image") -> Resized:
        planes = processor.resize(
            _planes(_padded(image, self.MAX_ASPECT_RATIO)),
            size=processor.size,
            resample=processor.resample,
            factor=self.vision.patch_size * self.vision.merge_size,
        )
        return [planes], self._placeholders(planes)


class Pixtral(ImageFamily):
    """Mistral 3 reads an image at its own size up to a longest edge, with a token after each row."""

    PROCESSOR = ("pixtral", "PixtralImageProcessorPil")
    OPTIONS = ("size",)

    def resize(self, processor: Any, image: "Image") -> Resized:
        side = self.vision.patch_size * self.vision.merge_size
        longest = processor.size.longest_edge or min(processor.size.height, processor.size.width)
        image = _padded(image, longest - 1)  # The short side of a thinner one would shrink to nothing.
        (planes,) = processor([image], **ONLY_RESIZE, do_pad=False, patch_size=side)["pixel_values"]
        rows, columns = self.vision.token_grid(*planes.shape[1:])
        return [planes], "[IMG_BREAK]".join([self.placeholder * columns] * rows) + "[IMG_END]"


class Gemma4(ImageFamily):
    """Gemma 4 scales an image to a set number of tokens, and keeps its aspect ratio."""

    PROCESSOR = ("gemma4", "Gemma4ImageProcessorPil")
    OPTIONS = ("max_soft_tokens",)
    MAX_SOFT_TOKENS = 1120

    @classmethod
    def patches_asked_for(cls, vision: VisionSpec, options: Mapping[str, Any]) -> int:
        tokens = plain_int("max_soft_tokens", options.get("max_soft_tokens") or 0, 0, cls.MAX_SOFT_TOKENS)
        return tokens * vision.merge_size**2

    def resize(self, processor: Any, image: "Image") -> Resized:
        planes = processor.aspect_ratio_preserving_resize(
            _planes(image),
            patch_size=self.vision.patch_size,
            max_patches=min(processor.max_soft_tokens * self.vision.merge_size**2, self.vision.max_patches),
            pooling_kernel_size=self.vision.merge_size,
            resample=processor.resample,
        )
        return [planes], f"<|image>{self._placeholders(planes)}<image|>"


IMAGE_FAMILIES: dict[TowerKind, type[ImageFamily]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "qwen3_vl": Qwen3VL,
    "pixtral": Pixtral,
    "gemma4": Gemma4,
}


def _planes(image: "Image") -> Planes:
    return np.asarray(image).transpose(2, 0, 1)


def _padded(image: "Image", max_aspect_ratio: int) -> "Image":
    """Return the image with white added along it, if it is thinner than the processor accepts."""
    from PIL import Image

    if max(image.size) <= max_aspect_ratio * min(image.size):
        return image
    image = image.reduce(math.ceil(max(image.size) / MAX_PADDED_SIDE))
    short_side = math.ceil(max(image.size) / max_aspect_ratio)
    padded = Image.new("RGB", (max(image.width, short_side), max(image.height, short_side)), "white")
    padded.paste(image)
    return padded


def _import_without_torch(name: str) -> Any:
    """Import a module of transformers as if torch were not installed.

    The PIL processors do not use torch, but importing it would cost each worker seconds and hundreds of MiB.
    """
    if "torch" in sys.modules:
        return import_module(name)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        logging.disable(logging.WARNING)  # transformers would warn that it has found no torch.
        return import_module(name)
    finally:
        logging.disable(logging.NOTSET)
        del sys.modules["torch"]
