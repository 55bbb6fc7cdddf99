"""From image files to the RGB picture that a viewer shows."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from ..base.files import PathLike
from .frame import Size

_MAX_FILE_BYTES = 2**31
_MARGIN = 4
_UNKNOWN_FORMAT = (
    "not an image, or an unsupported format. Convert it to PNG or JPEG. For DICOM or NIfTI, pass "
    "the array from Python: pydicom.dcmread(path).pixel_array, or nibabel.load(path).get_fdata()."
)
Result = TypeVar("Result")

pi_heif.register_heif_opener()


def read_image(path: PathLike) -> Image.Image:
    """Return the upright 8-bit RGB image that a viewer shows.

    Transparency is laid on white, and an embedded colour profile is converted to sRGB.

    Raises:
        ValueError: The file is missing, damaged, too large, not an image, or ambiguous
            (several frames, float pixels, or 16 bits of which 12 or fewer are used).
    """
    return read_with(path, as_viewed)


def read_with(path: PathLike, decode: Callable[[Image.Image], Result]) -> Result:
    """Open an image file and decode it, or raise a ValueError that names the cause."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("the file is too large (over 2 GiB). Resize it.")
        # From bytes: given a path, Pillow maps some TIFFs into memory with the wrong size.
        with Image.open(io.BytesIO(file.read_bytes())) as image:
            # A phone's MPO or HEIC is one photo, followed by previews or depth maps.
            if getattr(image, "n_frames", 1) > 1 and image.format not in ("MPO", "HEIF"):
                raise ValueError("it has several frames or pages. Save the one to explain alone.")
            return decode(image)
    except FileNotFoundError:
        cause = "no such file. Check the path."
    except IsADirectoryError:
        cause = "it is a folder. Give an image file."
    except UnidentifiedImageError:
        cause = _UNKNOWN_FORMAT
    except Image.DecompressionBombError:
        cause = f"too large, over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Resize it."
    except PermissionError:
        cause = "permission denied."
    except (OSError, SyntaxError, EOFError) as error:
        cause = f"the file is damaged or incomplete ({error}). Copy or export it again."
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"Cannot read {path}: {cause}")


def reduced(
    image: Image.Image, resize: Callable[[Size], tuple[Size, int] | None]
) -> tuple[Image.Image, Size | None]:
    """Return a large JPEG resized from a partial decoding, with its full upright (H, W).

    Any other image is returned as it is, with None.

    Args:
        image: Opened, and not yet decoded.
        resize: From the upright (H, W) to the wanted one and the filter. The decoder's own
            averaging goes no further than four times that size.
    """
    if image.format not in ("JPEG", "MPO"):
        return image, None
    order = 1 if image.getexif().get(Tag.Orientation) in (5, 6, 7, 8) else -1
    whole = image.size
    if wanted := resize(whole[::order]):
        width, height = wanted[0][::order]
        drafted = image.draft(None, (_MARGIN * width, _MARGIN * height))
        if drafted and image.size != whole:
            return image.resize((width, height), wanted[1], drafted[1]), whole[::order]
    return image, None


def is_deep(image: Image.Image) -> bool:
    """Whether an image is grey with more than 8 bits, which Pillow keeps."""
    return image.mode == "F" or image.mode.startswith("I")


def is_wide(image: Image.Image) -> bool:
    """Whether an image is a colour file of 16 bits, of which Pillow keeps the upper 8."""
    if is_deep(image) or not getattr(image, "fp", None):
        return False
    bits = _tags(image).get(Tag.BitsPerSample, ())
    return 16 in bits or any(";16B" in str(tile.args) for tile in getattr(image, "tile", ()))


def _tags(image: Image.Image) -> dict[int, Any]:
    return dict(getattr(image, "tag_v2", {}))


def as_stored(image: Image.Image) -> Image.Image:
    """Return an upright copy of a PIL image, with its own values."""
    if is_deep(image) and _tags(image).get(Tag.PhotometricInterpretation) == 0:
        raise ValueError(
            "its white is zero (MinIsWhite), so preprocess could be meant for the stored values or "
            "for the picture, which is their negative. Pass the array that it expects, such as "
            'tifffile.imread(path), or say Classifier(takes="pil") for the 8-bit picture.'
        )
    upright = ImageOps.exif_transpose(image)
    # torchvision reads the bytes of a big-endian image as 8-bit pixels.
    return Image.fromarray(np.asarray(upright).astype("<u2")) if image.mode == "I;16B" else upright


def as_levels(image: Any, keep_alpha: bool) -> NDArray[np.uint16]:
    """Return the upright (H, W, C) values of a file that `is_wide`, with transparency on white."""
    image.fp.seek(0)
    data = io.BytesIO(image.fp.read())
    if image.format == "TIFF" and image.mode != "CMYK":
        import tifffile

        levels = tifffile.imread(data)
        if image.tag_v2.get(Tag.PlanarConfiguration) == 2:
            levels = np.moveaxis(levels, 0, -1)
    elif image.format == "PNG" and image.tile[0].args == f"{image.mode};16B":
        lower: Any = Image.open(data)  # read in the other byte order, it gives the lower 8 bits
        lower.tile = [tile._replace(args=f"{image.mode};16L") for tile in lower.tile]
        levels = np.asarray(image).astype(np.uint16) << 8 | np.asarray(lower)
    else:
        raise ValueError("its 16-bit channels cannot be read in full. Pass an array.")
    if image.mode == "RGBA" and not keep_alpha:
        levels = 65535 - ((65535 - levels[..., :3]) * (levels[..., 3:] / 65535)).round()
    planes = [Image.fromarray(plane) for plane in np.moveaxis(levels.astype(np.uint16), -1, 0)]
    for plane in planes:
        plane.getexif()[Tag.Orientation] = image.getexif().get(Tag.Orientation, 1)
    return np.dstack([np.asarray(as_stored(plane)) for plane in planes[: len(image.mode)]])


def as_viewed(image: Image.Image) -> Image.Image:
    """Return an upright 8-bit sRGB copy of a PIL image."""
    tags, wide_colour = _tags(image), is_wide(image)
    if 2 in tags.get(Tag.SampleFormat, ()) and tags[Tag.BitsPerSample][0] < 32:
        raise ValueError("signed pixels have no set range. Scale them to 8 bits, or pass an array.")
    planar = tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.Compression, 1) == 1
    profile = image.info.get("icc_profile")
    if wide_colour and planar:  # Pillow takes these planes for 8-bit ones
        image = Image.fromarray((as_levels(image, False) >> 8).astype(np.uint8))
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("float pixels have no set range. Scale them to 8 bits, or pass an array.")
    if is_deep(image):
        image = _from_16_bits(image, tags)
    elif wide_colour:
        _check_bits(256 * int(np.asarray(image)[..., :3].max()))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA" if alpha else "RGB").convert("RGB")
    if profile and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info.clear()
    return image


def _check_bits(highest: int) -> None:
    if 0 < highest < 4096:
        raise ValueError(
            "its 16-bit pixels stay under 4096, so it may be 12-bit data or a very dark picture. "
            "Scale it to 8 bits, or pass an array."
        )


def _from_16_bits(image: Image.Image, tags: dict[int, Any]) -> Image.Image:
    levels = np.asarray(image)
    if levels.min() < 0 or levels.max() > 65535:
        raise ValueError("32-bit pixels have no set range. Scale them to 8 bits, or pass an array.")
    white = 4095 if tags.get(Tag.BitsPerSample) == (12,) else 65535
    if white == 65535:
        _check_bits(int(levels.max()))
    shades = ((levels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    # Pillow inverts a white-is-zero TIFF only up to 8 bits.
    grey = Image.fromarray(255 - shades if tags.get(Tag.PhotometricInterpretation) == 0 else shades)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        # Threads may share a transform that has no cache.
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None  # viewers ignore a profile that is broken or is for another colour space
