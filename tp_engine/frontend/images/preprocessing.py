"""Image preprocessing: turns one image into the vision tower's inputs and the prompt's placeholder text.

It runs in a worker process.
"""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tp_engine.errors import InputError
from tp_engine.frontend.images.families import ImageFamily
from tp_engine.messages import Pixels, Span

MAX_RESIZED_PIXELS = 2**25  # Over all the tiles or crops of one image, unless the tower takes more at once.


class PickledImage(NamedTuple):
    """A PIL image that a Python caller gave. No request over HTTP can make one."""

    data: bytes


ImageData = str | bytes | PickledImage  # A string is a data: URL, and bytes are an image file.


class ProcessedImage(NamedTuple):
    """An image that is ready to be put into any prompt."""

    text: str  # The expanded placeholder text, which replaces the image's mark in the prompt.
    spans: tuple[Span, ...]  # One for each input of the tower. Their offsets are not set yet.
    decoded_pixels: int

    @property
    def tokens(self) -> int:
        return sum(span.length for span in self.spans)

    @property
    def size_in_bytes(self) -> int:
        return len(self.text) + sum(len(span.image.values) for span in self.spans if span.image)


def preprocess(family: ImageFamily, options: Mapping[str, Any], data: ImageData) -> ProcessedImage:
    """Decode and resize an image.

    An InputError's message has no subject, as in "is damaged", so that the caller can say which image it was.
    """
    from tp_engine.frontend.images import decoding  # It imports Pillow, which the front does not need.

    if isinstance(data, PickledImage):
        image = pickle.loads(data.data)
        decoding.check_size(image)
    else:
        image = decoding.decode(decoding.read_data_url(data) if isinstance(data, str) else data)
    image = decoding.as_shown(image)
    try:
        processor = family.processor(options)
        inputs, text = family.resize(processor, image)
        limit = max(MAX_RESIZED_PIXELS, family.vision.max_pixels)
        if sum(planes[0].size for planes in inputs) > limit:
            raise ValueError(f"It would have more than {limit:,} pixels.")
        spans = tuple(_span(family, processor, planes) for planes in inputs)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        settings = "these mm_processor_kwargs" if options else "the model's preprocessor_config.json"
        raise InputError(f"cannot be resized with {settings}: {str(error).rstrip('.'):.300}") from error
    return ProcessedImage(text, spans, image.width * image.height)


def _span(family: ImageFamily, processor: Any, planes: Any) -> Span:
    """Return the span of one resized tile, from uint8 `planes` [3, height, width].

    The pixels stay uint8. Rescaling and normalizing are folded into a scale and a shift for each colour.
    """
    _, height, width = planes.shape
    length = family.vision.span_length(height, width)
    family.vision.check(height, width, length)
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
    values = planes.transpose(1, 2, 0).astype(np.uint8, casting="no", copy=False)
    return Span.of_image(0, length, Pixels.of(values, (factor / std).tolist(), (-mean / std).tolist()))
