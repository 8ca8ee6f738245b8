"""Reads the images of a prompt, and puts their tokens and spans into it."""

import json
import logging
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tp_engine.checkpoints.tokenizers.processor_files import image_settings
from tp_engine.config import EngineOptions
from tp_engine.config.values import plain_object
from tp_engine.declarations.model import ModelSpec
from tp_engine.errors import InputError
from tp_engine.frontend.budget import RequestBudget
from tp_engine.frontend.images.families import IMAGE_FAMILIES
from tp_engine.frontend.images.parts import ANCHOR, ImageSource
from tp_engine.frontend.images.preprocessing import ImageData, PickledImage, ProcessedImage, preprocess
from tp_engine.frontend.text import Tokenizer
from tp_engine.frontend.workers import WorkerFailure, WorkerPool
from tp_engine.messages import Span

log = logging.getLogger("tp_engine")

CACHE_BYTES = 512 * 2**20
# The limits for one image in a worker process. Pillow holds several copies of it, at 4 bytes a pixel.
MAX_CPU_SECONDS = 30.0
MAX_WORKER_BYTES = 3 * 2**30
# The limits for all the images of one prompt.
MAX_DECODED_PIXELS = 2**31
MAX_RESIZED_BYTES = 2**30  # Each of a request's choices takes a copy to the ranks, so each counts.
MAX_DOWNLOAD_SECONDS = 60.0


class TooManyImageTokens(Exception):
    """The images that have been read so far already have this many tokens, which do not fit the context."""


class ImagePrompt(NamedTuple):
    """A prompt's text with each image's tokens written out, and the images' spans in that order."""

    text: str
    spans: list[Span]


def check_resized_size(spans: Iterable[Span], choices: int, field: str) -> None:
    """Raise InputError if a request would carry too many pixels. Even a tiny file may be resized to many."""
    if choices * sum(len(span.image.values) for span in spans if span.image) > MAX_RESIZED_BYTES:
        copies = f" for {choices} choices" if choices > 1 else ""
        raise InputError(
            f"The resized images take more than {MAX_RESIZED_BYTES // 2**20} MiB{copies}.", field
        )


class ImageCache:
    """A thread-safe LRU cache of processed images. A conversation sends all its images on every turn."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._free_bytes = capacity
        self._images: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> ProcessedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: bytes, image: ProcessedImage) -> None:
        with self._lock:
            if self._images.setdefault(key, image) is image:
                self._free_bytes -= image.size_in_bytes
            while self._free_bytes < 0:
                self._free_bytes += self._images.popitem(last=False)[1].size_in_bytes


class ImageReader:
    """Fetches, preprocesses and caches the images for one model. The constructor refuses a text model."""

    def __init__(
        self,
        spec: ModelSpec,
        get_tokenizer: Callable[[str], Tokenizer],
        options: EngineOptions,
        workers: WorkerPool,
    ) -> None:
        vision = spec.arch.vision
        if vision is None:
            reason = spec.arch.no_vision_reason or "It has no vision tower."
            raise InputError(f"{spec.name} takes no images. {reason}", "messages")
        settings = image_settings(spec)
        if settings is None:
            raise InputError(
                f"{spec.name} has no preprocessor_config.json, which says how to resize an image.", "messages"
            )
        placeholder = get_tokenizer("messages").piece(vision.image_token_id)
        self._family = IMAGE_FAMILIES[vision.kind](vision, placeholder, settings)
        given = options.mm_processor_kwargs or {}
        self._processor_kwargs = {name: given[name] for name in self._family.OPTIONS if name in given}
        if unused := given.keys() - self._processor_kwargs:  # Such as those for videos.
            log.warning(
                "These mm_processor_kwargs have no effect on this model: %s.", ", ".join(sorted(unused))
            )
        self.marks = self._family.marks
        self._options = options
        self._workers = workers
        self._cache = ImageCache()

    def expand(
        self,
        text: str,
        sources: Sequence[ImageSource],
        processor_kwargs: object,
        *,
        field: str,
        max_tokens: int,
        cache_salt: str,
        budget: RequestBudget,
    ) -> ImagePrompt:
        """Replace each anchor in `text` by the tokens of its image."""
        if len(sources) > self._options.max_images:
            raise InputError(
                f"The prompt has {len(sources)} images, but limit_mm_per_prompt allows "
                f"{self._options.max_images}.",
                field,
            )
        order = list(map(int, ANCHOR.findall(text)))
        if sorted(order) != list(range(len(sources))):
            raise InputError("The model's chat template leaves out an image, or repeats one.", field)
        options = dict(self._processor_kwargs)
        if processor_kwargs is not None:
            options |= plain_object("mm_processor_kwargs", processor_kwargs)
        self._family.check_options(options)

        images: list[ProcessedImage] = []
        tokens = pixels = 0
        download_seconds = 0.0
        for source in sources:
            try:
                started_at = time.monotonic()
                data = self._load(source.value, budget)
                download_seconds += time.monotonic() - started_at
                image = self._processed(data, options, cache_salt, budget)
            except (InputError, WorkerFailure) as error:
                raise InputError(f"{source.name} {error}.", field) from error
            images.append(image)
            tokens += image.tokens
            pixels += image.decoded_pixels
            if tokens > max_tokens:
                raise TooManyImageTokens(tokens)
            check_resized_size((span for it in images for span in it.spans), 1, field)
            if pixels > MAX_DECODED_PIXELS:
                raise InputError(f"The images have more than {MAX_DECODED_PIXELS:,} pixels in all.", field)
            if download_seconds > MAX_DOWNLOAD_SECONDS:
                raise InputError(f"The images take over {MAX_DOWNLOAD_SECONDS:g} seconds to download.", field)
        text = ANCHOR.sub(lambda anchor: images[int(anchor[1])].text, text)
        return ImagePrompt(text, [span for number in order for span in images[number].spans])

    def place(self, spans: list[Span], tokens: list[int], field: str) -> tuple[Span, ...]:
        """Return the spans with their offsets, which are where the runs of placeholders are in `tokens`."""
        vision = self._family.vision
        positions = np.flatnonzero(np.array(tokens) == vision.image_token_id).tolist()
        grids = [vision.token_grid(span.image.height, span.image.width) for span in spans if span.image]
        counts = [rows * columns for rows, columns in grids]
        if len(positions) != sum(counts):
            raise InputError(
                f"The prompt has {len(positions)} {self.marks.placeholder} tokens, but its images need "
                f"{sum(counts)}. Leave that token out of the text.",
                field,
            )
        placed = []
        first = 0
        for span, count in zip(spans, counts, strict=True):
            placed.append(replace(span, offset=positions[first]))
            first += count
        return tuple(placed)

    def _load(self, value: Any, budget: RequestBudget) -> ImageData:
        """Return an image in a form that can be hashed and sent to a worker. No local file is ever opened."""
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str):
            return _pickled(value)
        if value[:5].lower() == "data:":
            return value
        if not value[:8].lower().startswith(("http://", "https://")):
            raise InputError("must be a data: URL, such as data:image/png;base64,... Files are not read")
        if not self._options.allowed_media_domains:
            raise InputError(
                "is a link, and the engine fetches none unless allowed_media_domains lists its host. "
                "Send it as a data: URL"
            )
        from tp_engine.frontend.images.fetching import fetch

        with budget.while_waiting():
            return fetch(value, self._options.allowed_media_domains, budget)

    def _processed(
        self, data: ImageData, options: Mapping[str, Any], cache_salt: str, budget: RequestBudget
    ) -> ProcessedImage:
        # With the salt in the key, a quick answer cannot tell one tenant which images another has sent.
        digest = sha256(json.dumps([type(data).__name__, cache_salt, options]).encode())
        content = data.data if isinstance(data, PickledImage) else data
        digest.update(content.encode(errors="replace") if isinstance(content, str) else content)
        image = self._cache.get(digest.digest())
        if image is None:
            with budget.while_waiting():
                image = self._workers.run(
                    preprocess,
                    *(self._family, options, data),
                    budget=budget,
                    cpu_seconds=MAX_CPU_SECONDS,
                    memory_bytes=MAX_WORKER_BYTES,
                )
            self._cache.put(digest.digest(), image)
        return image


def _pickled(value: Any) -> PickledImage:
    """Serialize a PIL image, or an array of [height, width] or [height, width, channels]."""
    from PIL import Image

    if not isinstance(value, Image.Image) and not hasattr(value, "__array__"):
        raise InputError(
            f"must be a URL, a file's bytes, a PIL image or an array, not {type(value).__name__}"
        )
    try:
        image = value.copy() if isinstance(value, Image.Image) else Image.fromarray(np.asarray(value))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot be read ({error!s:.200})") from error
    return PickledImage(pickle.dumps(image))
