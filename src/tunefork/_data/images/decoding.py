"""An image's bytes, from a file or a URL, and its pixels."""

import io
import struct
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.problems import BadRecordError, PassingError

# A file, the bytes themselves, or a URL.
ImageSource = Path | bytes | str
MAX_PIXELS, MAX_BYTES = 80_000_000, 256_000_000
# Pillow knows more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_SECONDS_TO_FETCH = 30
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0
# Each of Pillow's decoders has its own way to fail.
_BROKEN = OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise RefusedError("Images need Pillow: pip install 'tunefork[images]'") from None
    return Image


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadRecordError("is no ordinary file." if path.exists() else "does not exist.")
        if path.stat().st_size > MAX_BYTES:
            raise BadRecordError(f"is over the limit of {MAX_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise BadRecordError(f"cannot be read: {error.strerror}.") from None


def fetch(url: str) -> bytes:
    import httpx2

    content = bytearray()
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=_SECONDS_TO_FETCH) as answer:
            if not answer.is_success:
                raise PassingError(f"cannot be fetched: the server answers {answer.status_code}.")
            for piece in answer.iter_bytes():
                content += piece
                if len(content) > MAX_BYTES:
                    raise BadRecordError(f"is over the limit of {MAX_BYTES:,} bytes.")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise PassingError(f"cannot be fetched: {first_line(error)}") from None
    return bytes(content)


def decode(content: bytes) -> Any:
    """In RGB, as a viewer shows it. A `BadRecordError` goes on from the image's name."""
    library, too_large = pillow(), f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=library.DecompressionBombWarning):
            image = library.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadRecordError(too_large)
        # A camera's JPEG may hold a preview or a depth map as a further frame.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise BadRecordError("has several frames or pages, and video is not read. Save each as an image.")
        return _as_shown(image)
    except library.DecompressionBombError:
        raise BadRecordError(too_large) from None
    except library.UnidentifiedImageError:
        raise BadRecordError(f"is broken, or in none of the formats {', '.join(_FORMATS)}.") from None
    except _BROKEN as error:
        raise BadRecordError(f"is broken: {first_line(error).rstrip('.')}.") from None


def as_png(image: Any) -> bytes:
    """For one of Pillow's images."""
    file = io.BytesIO()
    try:
        _as_shown(image).save(file, "PNG", compress_level=1, icc_profile=None)
    except _BROKEN as error:
        raise BadRecordError(f"an image is broken: {first_line(error).rstrip('.')}.") from None
    return file.getvalue()


def _as_shown(image: Any) -> Any:
    from PIL import ImageOps

    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    tiff_tags = getattr(image, "tag_v2", {})
    image = ImageOps.exif_transpose(image)
    if has_16_bits:
        image = _with_8_bits(image, tiff_tags)
    elif image.mode in ("I", "F"):
        raise BadRecordError("has 32-bit values, of which it is not known what is white. Save it with 8 or 16.")
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _with_8_bits(grey: Any, tiff_tags: Any) -> Any:
    """Pillow gives deep greys as they are stored, whichever value is white, and its `convert` would clip them."""
    values, brightest = np.asarray(grey).astype(np.uint32), 2 ** tiff_tags.get(_BITS_PER_SAMPLE, [16])[0] - 1
    shown = brightest - values if tiff_tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else values
    if (transparent := grey.info.get("transparency")) is not None:
        shown = np.where(values == transparent, brightest, shown)
    return pillow().fromarray((shown * 255 // brightest).astype(np.uint8))
