"""Files as cameras and editors save them give the picture that a viewer shows."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from skimage.data import chelsea

from baylime_torch import read_image

PHOTO = chelsea()[100:140, 150:210]
GREY = PHOTO[..., 1]
# By the EXIF standard: where the stored first row and first column belong.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def encoded(pixels, kind, **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "Zoë 写真").write_bytes(data)
        image = read_image(tmp_path / "Zoë 写真")
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)

    return read


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("pixels", [PHOTO, GREY], ids=["colour", "grey"])
def test_every_orientation_is_made_upright(read, kind, pixels):
    for tag, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = tag
        got = read(encoded(store(pixels), kind, exif=exif.tobytes(), lossless=True))
        assert (got == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_16_bit_grey_is_scaled_not_clipped(read, kind, order):
    assert (read(encoded((GREY.astype(int) * 257).astype(order), kind)) == GREY[..., None]).all()


def tiff(pixels, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("stored", "shown", "options"),
    [
        (255 - GREY, GREY[..., None], {"photometric": "miniswhite"}),
        (PHOTO, PHOTO, {"photometric": "rgb", "byteorder": ">"}),
        (PHOTO.transpose(2, 0, 1), PHOTO, {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_16_bit_tiffs_are_neither_black_nor_inverted(read, stored, shown, options, compression):
    levels = stored.astype(np.uint16)
    assert (read(tiff(levels * 257, compression=compression, **options)) == shown).all()
    with pytest.raises(ValueError, match="12-bit"):
        read(tiff(levels * 16, compression=compression, **options))


def test_a_tiff_that_declares_12_bits_is_scaled_by_them(read):
    levels = np.round(GREY * (4095 / 255)).astype(">u2")
    bits = np.unpackbits(levels.view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    tags = {256: 60, 257: 40, 258: 12, 259: 1, 262: 1, 273: 110, 278: 40, 279: 3600}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    assert (read(header + np.packbits(bits).tobytes()) == GREY[..., None]).all()


def test_heic_is_read(read):
    heic = (Path(__file__).parent / "data" / "halves.heic").read_bytes()
    got = read(heic)  # stored on its side; upright, red lies over blue
    assert got.shape == (96, 64, 3)
    assert np.abs(got[[10, 85], 30] - [[255, 0, 0], [0, 0, 255]]).max() < 8


def test_cmyk_and_phone_jpegs(read):
    image, fine = Image.fromarray(PHOTO), {"quality": 98, "subsampling": 0}
    phone = encoded(image, "MPO", save_all=True, append_images=[image.reduce(4)], **fine)
    for data in (phone, encoded(image.convert("CMYK"), "JPEG", **fine)):
        assert np.abs(read(data) - PHOTO).mean() < 3


def test_transparency_is_laid_on_white(read):
    alpha = np.broadcast_to(np.linspace(0, 255, 60).astype(np.uint8), GREY.shape)
    share = alpha[..., None] / 255
    got = read(encoded(np.dstack([PHOTO, alpha]), "PNG"))
    assert np.abs(got - (PHOTO * share + 255 * (1 - share))).max() <= 1
    keyed = read(encoded(GREY.astype(np.uint16) * 257, "PNG", transparency=int(GREY[0, 0]) * 257))
    assert (keyed[..., 0] == np.where(GREY[0, 0] == GREY, 255, GREY)).all()


def test_colour_profile_is_applied(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tmp_").replace(b"bXYZ", b"rXYZ").replace(b"tmp_", b"bXYZ")
    assert np.abs(read(encoded(PHOTO[..., ::-1], "PNG", icc_profile=swapped)) - PHOTO).max() <= 1
    assert (read(encoded(PHOTO, "PNG", icc_profile=b"broken")) == PHOTO).all()


def declaring_400_megapixels():
    png = encoded(GREY, "PNG")
    header = png[12:16] + struct.pack(">2I", 20_000, 20_000) + png[24:29]
    return png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (encoded(PHOTO, "JPEG")[:-300], "incomplete"),
        (encoded(PHOTO, "PNG")[:-300], "incomplete"),
        (encoded(GREY.astype(np.uint16) * 16, "PNG"), "12-bit"),
        (encoded(GREY.astype(np.float32), "TIFF"), "float"),
        (encoded(PHOTO, "TIFF", save_all=True, append_images=[Image.fromarray(GREY)]), "pages"),
        (tiff(GREY.astype(np.int16) * 8), "signed"),
        (bytes(128) + b"DICM" + bytes(64), "pydicom.*nibabel"),
        (declaring_400_megapixels(), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_or_broken_files_are_refused(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ValueError, match=r"dog\.jpg: no such file"):
        read_image(tmp_path / "dog.jpg")
    with pytest.raises(ValueError, match="folder"):
        read_image(tmp_path)
