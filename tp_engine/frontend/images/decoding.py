"""Decodes an image file to the upright RGB picture that a viewer would show. It runs in a worker process."""

import binascii
import io
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tp_engine.errors import InputError

# Pillow knows many more, and runs another program to read some of them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 2**27
MAX_SIDE = 2**20  # Resizing takes memory for each row and column, however thin the image is.
URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def read_data_url(url: str) -> bytes:
    """Return the content of a data: URL. Its media type is not read, because clients often get it wrong."""
    header, _, text = url.partition(",")
    content = unquote_to_bytes(text.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return content
    try:
        return binascii.a2b_base64(content.translate(URL_SAFE_TO_STANDARD) + b"==")
    except binascii.Error as error:
        raise InputError("is not valid base64") from error


def decode(file: bytes) -> Image.Image:
    """Decode the first frame of an image file. The error's message is a predicate, such as "is damaged"."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow checks the parts of a file against twice this.
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        check_size(image)
        image.load()
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"has more than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise InputError(f"is damaged, or is in none of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InputError(f"is damaged ({error!s:.200})") from error
    return image


def check_size(image: Image.Image) -> None:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"has {width}x{height} pixels, but the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
        )


def as_shown(image: Image.Image) -> Image.Image:
    """Return the image turned as its EXIF data says, in 8-bit RGB, with white behind any transparency."""
    with suppress(SyntaxError, ValueError, TypeError, OSError):  # Viewers ignore damaged EXIF data too.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _with_8_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(image, mask=image)
        return background
    return image if image.mode == "RGB" else image.convert("RGB")


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow's own conversion clips it, which turns nearly all of it white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # These modes have no set range, so the values have to tell it.
        values = np.nan_to_num(values, posinf=0)
        brightest = float(values.max())
        white = next((it for it in (1.0, 255.0, 65535.0) if brightest <= it), brightest)
    grey = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)
