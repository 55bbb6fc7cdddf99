"""From image files to the RGB picture that a viewer shows."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ..base.files import PathLike

_MAX_FILE_BYTES = 2**31


def read_image(path: PathLike) -> Image.Image:
    """Return the upright 8-bit RGB image that a viewer shows.

    Transparency is laid on white, and an embedded colour profile is converted to sRGB.

    Raises:
        ValueError: The file is missing, damaged, too large, not an image, or ambiguous
            (several frames, float pixels, or 16 bits of which 12 or fewer are used).
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("the file is too large (over 2 GiB). Resize it.")
        # From bytes: given a path, Pillow maps some TIFFs into memory with the wrong size.
        with Image.open(io.BytesIO(file.read_bytes())) as image:
            # A phone's MPO is one photo, followed by previews or depth maps.
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError("it has several frames or pages. Save the one to explain alone.")
            return as_viewed(image)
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
    if profile:
        image = _to_srgb(image, profile)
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


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        # Viewers ignore a profile that is broken or is for another colour space.
        return image
