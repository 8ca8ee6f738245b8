"""Image files as people have them, and damaged ones, through a real worker process."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.images.front import Front, data_url, file_of, noise, part, pixels
from tp_engine.errors import InputError
from tp_engine.frontend.workers import WorkerPool

# The tower takes this size as it is. Its blocks are flat, so that lossy formats keep them.
BLOCKS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [255, 255, 255]]], np.uint8)
PICTURE = Image.fromarray(BLOCKS.repeat(16, 0).repeat(32, 1))
GREY = np.asarray(PICTURE.convert("L"))


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    workers = WorkerPool()
    yield Front(tmp_path_factory.mktemp("model"), "qwen3_vl", workers)
    workers.close()


def seen(front, file):
    return pixels(front.ask(part(file)).spans[0]).astype(int)


def with_a_clear_corner():
    values = np.array(PICTURE.convert("RGBA"))
    values[16:, 32:] = 0
    return Image.fromarray(values)


def turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(PICTURE.transpose(Image.Transpose.ROTATE_90), format, exif=exif, quality=95)


FILES = {
    "jpeg with a rotation": lambda: turned("JPEG"),
    "webp with a rotation": lambda: turned("WEBP"),
    "damaged exif": lambda: file_of(PICTURE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff", quality=95),
    "cmyk": lambda: file_of(PICTURE.convert("CMYK"), "JPEG", quality=95),
    "alpha": lambda: file_of(with_a_clear_corner()),
    "clear gif": lambda: file_of(with_a_clear_corner(), "GIF"),
    "animation": lambda: file_of(PICTURE, "GIF", save_all=True, append_images=[noise(64, 32)]),
    "bmp": lambda: file_of(PICTURE, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(front, name):
    np.testing.assert_allclose(seen(front, FILES[name]())[8::16, 16::32], BLOCKS, atol=4)


@pytest.mark.parametrize(
    ("values", "format"),
    [(GREY, "PNG"), (GREY.astype(np.uint16) * 257, "PNG"), (GREY.astype(np.float32) / 255, "TIFF")],
)
def test_grey_of_any_depth_keeps_its_shades(front, values, format):
    assert (seen(front, file_of(Image.fromarray(values), format)) == GREY[..., None]).all()


def test_base64_may_be_wrapped_or_lack_its_padding(front):
    header, data = data_url(PICTURE).split(",")
    assert (seen(front, f"{header},{data[:60]}\n{data[60:].rstrip('=')}") == np.asarray(PICTURE)).all()


def claiming(width, height):
    file = file_of(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (file_of(noise(64, 64))[:500], "is damaged"),
        (file_of(noise(64, 64), "JPEG")[:900], "is damaged"),
        (b"", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "none of the formats"),
        ("data:image/png;base64,A", "not valid base64"),
        (claiming(12_000, 12_000), "12000x12000 pixels, but the limit is 134,217,728"),
        (claiming(100_000, 100_000), "more than the limit of 134,217,728 pixels"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_and_the_worker_goes_on(front, file, message):
    front.ask(part(PICTURE))
    workers = list(front.workers._idle)
    with pytest.raises(InputError, match=f"Image 2 .*{message}"):
        front.ask(part(PICTURE), part(file))
    assert front.workers._idle == workers != []
    assert not any("libtorch" in it.path for it in workers[-1].process.memory_maps())


def test_no_local_file_is_read(front, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    for name in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        for given in (part(name), {"type": "image", "image": name}):
            with pytest.raises(InputError, match="Files are not read"):
                front.ask(given)
