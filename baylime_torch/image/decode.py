"""From image files to the RGB picture that a viewer shows."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ..base.files import PathLike

_MAX_FILE_BYTES = 2**31
_MARGIN = 4
Size = tuple[int, ...]
Result = TypeVar("Result")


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
            # A phone's MPO is one photo, followed by previews or depth maps.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError("it has several frames or pages. Save the one to explain alone.")
            return decode(image)
    except FileNotFoundError:
        cause = "no such file. Check the path."
    except IsADirectoryError:
        cause = "it is a folder. Give an image file."
    except UnidentifiedImageError:
        cause = "not an image, or an unsupported format (HEIC, DICOM). Convert it to PNG or JPEG."
    except Image.DecompressionBombError:
        cause = f"too large, over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Resize it."
    except PermissionError:
        cause = "permission denied."
    except (OSError, SyntaxError, EOFError) as error:
        cause = f"the file is damaged or incomplete ({error}). Copy or export it again."
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"Cannot read {path}: {cause}")


def as_resized(image: Image.Image, size: Callable[[int, int], Size], resample: int) -> Image.Image:
    """Return `as_viewed(image)`. A large JPEG comes at `size(width, height)`, decoded in part.

    The decoder's own averaging goes no further than four times that size.
    """
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    whole = image.size
    width, height = size(whole[1], whole[0])[::-1] if turned else size(*whole)
    drafted = image.draft(None, (_MARGIN * width, _MARGIN * height))
    if drafted and image.size != whole:
        image = image.resize((width, height), resample, drafted[1])
    return as_viewed(image)


def as_viewed(image: Image.Image) -> Image.Image:
    """Return an upright 8-bit sRGB copy of a PIL image."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        raise ValueError("float pixels have no set range. Scale them to 8 bits, or pass an array.")
    if image.mode.startswith("I"):
        image = _from_16_bits(image)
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


def _from_16_bits(image: Image.Image) -> Image.Image:
    levels = np.asarray(image)
    low, high = int(levels.min()), int(levels.max())
    if low < 0 or high > 65535:
        raise ValueError("32-bit pixels have no set range. Scale them to 8 bits, or pass an array.")
    if 0 < high < 4096:
        raise ValueError(
            f"its 16-bit pixels reach only {high}, so it may be 12-bit data or a very dark "
            "picture. Scale it to 8 bits, or pass an array."
        )
    grey = Image.fromarray(((levels.astype(np.uint32) + 128) // 257).astype(np.uint8))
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
