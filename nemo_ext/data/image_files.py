"""Locates the image and video files that dataset rows refer to, and decodes images to 8-bit RGB."""

import base64
import filecmp
import io
import os
import re
import urllib.request
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from nemo_ext.core.errors import UserError
from nemo_ext.data.limits import MAX_ASPECT, MAX_PIXELS, MAX_ROW_BYTES, MAX_THIN_SIDE

# Recognises base64 data by the signature of a PNG, JPEG, GIF, WebP, TIFF, BMP, MP4 or WebM file.
_BASE64 = re.compile(r"(iVBORw0K|/9j/|R0lGOD|UklGR|SUkq|TU0A|Qk|AAAA.GZ0eX|GkXfo)[A-Za-z0-9+/=\s]{40,}")
ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # Pillow's formats whose further frames follow in time
IS_ANIMATED = "is_animated"  # the key in a decoded image's `info` that says whether it is an animation's first frame
_URL_SECONDS = 30
_NO_DATA = 1e30  # values beyond this are missing pixels, which raster maps mark with the largest float


@dataclass(frozen=True)
class MediaFinder:
    """Resolves a row's reference to an image or video (a path, a URL, base64 text or bytes) to the file or its bytes.

    A relative path is looked up in the first of `folders`. If it is not there, the other folders are tried, and all the
    files found in them must be identical.
    """

    folders: Sequence[Path]
    allow_urls: bool = False

    def find(self, location: str | bytes, what: str = "image") -> Path | bytes | str:
        """Resolves a media reference without downloading it: to a `Path`, to the embedded bytes, or to a URL string.

        `what` names the kind of file in error messages, and a "video" may be a folder. Raises `UserError` for a missing
        or ambiguous file, for invalid base64, and for a URL unless `allow_urls` is set.
        """
        if isinstance(location, bytes):
            return location
        if location.startswith("data:") or _BASE64.fullmatch(location):
            try:
                return base64.b64decode(location.rpartition(",")[2])
            except ValueError as error:
                raise UserError(f"the {what} is not valid base64: {error}") from None
        if location.lower().startswith(("http://", "https://")):
            if not self.allow_urls:
                raise UserError(f"the {what} {location:.200} is a URL; download it, or set data.allow_urls=true")
            return location
        if location.startswith("file:"):
            location = unquote(urlparse(location).path)
        exists = os.path.exists if what == "video" and location else os.path.isfile
        own = _path_in(self.folders[0], location, exists)
        found = [own] if own else [path for folder in self.folders[1:] if (path := _path_in(folder, location, exists))]
        if not found and _path_in(self.folders[0], location, os.path.isdir):
            raise UserError(f"the {what} {location:.200} is a folder; only a video may be one, of its frames")
        if not found:
            raise UserError(f"the {what} {location:.200} is not in {self.folders[0]}; see data.image_dir")
        for other in found[1:]:
            if not found[0].samefile(other) and not filecmp.cmp(found[0], other, shallow=False):
                raise UserError(f"the {what} {location:.200} could be {found[0]} or {other}; set data.image_dir")
        return found[0]

    def fetch(self, location: str | bytes, what: str = "image") -> Path | bytes:
        """Resolves a media reference to a local path or to the file's bytes, downloading it if it is a URL."""
        source = self.find(location, what)
        return _download(source, what) if isinstance(source, str) else source

    def read(self, location: str | bytes) -> bytes:
        """Returns the raw bytes of the image file at `location`, without decoding them."""
        source = self.fetch(location)
        return source.read_bytes() if isinstance(source, Path) else source

    def open(self, location: str | bytes) -> PIL.Image.Image:
        """Loads the image at `location` and decodes it to an upright 8-bit RGB image."""
        return decode_image(self.fetch(location))


def _path_in(folder: Path, location: str, exists: Callable[[Path], bool]) -> Path | None:
    """Returns the path of `location` within `folder` if it `exists`, or None. Windows backslashes are accepted."""
    spellings = (folder / location, folder / location.replace("\\", "/"))
    return next((path for path in spellings if exists(path)), None)


def _download(url: str, what: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_URL_SECONDS) as reply:
            content = reply.read(MAX_ROW_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"cannot fetch the {what} {url:.200}: {error}") from None
    if len(content) > MAX_ROW_BYTES:
        raise UserError(f"the {what} {url:.200} is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
    return content


def decode_image(source: Path | bytes) -> PIL.Image.Image:
    """Decodes an image file to 8-bit RGB, applying its EXIF orientation and putting transparent areas on white.

    Raises `UserError` if the image cannot be read or exceeds the size limits.
    """
    name = "in the row" if isinstance(source, bytes) else source
    try:
        with (
            warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning),
            PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            if max(file.size) > max(MAX_THIN_SIDE, MAX_ASPECT * min(file.size)):
                raise ValueError(f"at {file.width:,} x {file.height:,} pixels it is too long for its breadth")
            picture = PIL.ImageOps.exif_transpose(_deep_colour(file, source) or file)
            is_animated = file.format in ANIMATED_FORMATS and getattr(file, "is_animated", False)
    except PIL.Image.DecompressionBombError:
        raise UserError(f"the image {name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UserError(f"cannot read the image {name}: {error}") from None
    picture = as_rgb(picture)
    picture.info[IS_ANIMATED] = is_animated
    return picture


def _deep_colour(file: PIL.ImageFile.ImageFile, source: Path | bytes) -> PIL.Image.Image | None:
    """Decodes a 16-bit RGB image that uses 15 bits or fewer, and rescales it to 8 bits. Returns None for others.

    Pillow keeps only the upper byte of 16-bit colour, which would leave a 12-bit image nearly black. Raises
    `ValueError` if such an image is not a PNG.
    """
    if not any("RGB;16" in str(tile.args) for tile in file.tile) or np.asarray(file).max() >= 2**7:
        return None
    if file.format != "PNG":
        raise ValueError("it has colour of 9 to 15 bits, which is read only from PNG")
    import torch
    import torchvision.io

    content = bytearray(source if isinstance(source, bytes) else source.read_bytes())
    values = torchvision.io.decode_png(torch.frombuffer(content, dtype=torch.uint8)).numpy()
    picture = PIL.Image.fromarray(_to_uint8(values.transpose(1, 2, 0)))
    picture.info = file.info
    return picture


def as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Converts an image of any Pillow mode to 8-bit RGB, putting transparent areas on white."""
    if picture.mode.startswith(("I", "F")):  # Pillow would clip it to black or white
        picture = PIL.Image.fromarray(_to_uint8(np.asarray(picture)))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """Rescales integer or floating-point pixel values to uint8.

    The lowest value becomes black and the highest white. The exception is 16-bit data that uses all 16 bits, of which
    the upper byte is kept.
    """
    if values.dtype.itemsize == 2 and values.max() >= 2**15:
        return (values >> 8).astype(np.uint8)
    is_finite = (values > -_NO_DATA) & (values < _NO_DATA)
    if not is_finite.any():
        raise UserError("an image has no pixel that is a finite number")
    values = values.astype(np.float32)
    low, high = values.min(initial=np.inf, where=is_finite), values.max(initial=-np.inf, where=is_finite)
    if low == high:  # a uniform image: scale by the smallest common range that holds its value
        low, high = np.float32(0), np.float32(next((top for top in (1, 255, 4095, 65535) if high <= top), high))
    np.nan_to_num(values, copy=False, nan=low).clip(low, high, out=values)
    values -= low
    values *= 255 / (high - low)
    return values.round(out=values).astype(np.uint8)
