"""Encodes a dataset row's images and videos as data URIs for the agent, and decodes those in requests for the model."""

import asyncio
import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import PIL.ExifTags
import PIL.Image
import xxhash

from nemo_ext.core.errors import UserError
from nemo_ext.core.stored import Store
from nemo_ext.core.trajectory import Image
from nemo_ext.data.encoder import Example
from nemo_ext.data.image_files import MediaFinder, decode_image
from nemo_ext.data.media import MediaReaders
from nemo_ext.data.sample import ImageRef, Message, VideoRef
from nemo_ext.data.video_files import with_listed_frames

_FRAMES_TYPE = "data:video/jpeg"  # vLLM's URI for a video as a comma-separated list of frames
_COMMON_FORMATS = ("PNG", "JPEG", "WEBP")  # image formats that every client can read


def media_key(ref: ImageRef | VideoRef) -> str:
    """Returns a short hash that identifies an image or video by its data URI, which may itself be megabytes long."""
    return f"{type(ref).__name__}:{xxhash.xxh3_128_hexdigest(str(ref.location).encode())}"


class MediaCache:
    """A cache of the decoded and resized images and videos in the requests of a group's episodes.

    An agent sends all of its images again in every request, and the cache decodes each only once.
    """

    def __init__(self, readers: MediaReaders, store: Store) -> None:
        self._readers, self._store = readers, store
        self._known: dict[str, Image] = {}
        self._decoding: dict[str, asyncio.Future[Image]] = {}
        self.given_bytes = 0  # the length of the data URIs in the prompt, which the agent must be able to send back

    def prompt_of(self, example: Example) -> list[dict[str, Any]]:
        """Returns an example's messages in OpenAI's format, with full-size images and videos as data URIs.

        The example's own resized images are cached, so any that the agent sends back get the size and the span that
        the row asked for. If the row shows one file in two ways, a parameter in the second URI tells them apart.
        """
        uris: dict[ImageRef | VideoRef, str] = {}
        for ref, span in zip(example.sample.media, example.tokens.images, strict=True):
            if ref in uris:
                continue
            uri = _data_uri(ref, example.finder)
            if uri in uris.values():
                uri = uri.replace(";base64,", f";view={len(uris)};base64,", 1)
            uris[ref] = uri
            self._known[media_key(type(ref)(uri))] = span.image.stored_in(self._store)
        self.given_bytes = sum(len(uris[ref]) for ref in example.sample.media)
        return [_in_openais_form(message, uris) for message in example.sample.messages]

    async def resized(self, refs: Sequence[ImageRef | VideoRef]) -> list[Image]:
        """Returns the images and videos in these data URIs, decoded and resized for the model.

        Raises UserError for one that cannot be read.
        """
        images = []
        for ref in refs:
            key = media_key(ref)
            if key not in self._known:
                if key not in self._decoding:
                    self._decoding[key] = asyncio.ensure_future(asyncio.to_thread(self._decode, ref))
                self._known[key] = await asyncio.shield(self._decoding[key])
            images.append(self._known[key])
        return images

    def _decode(self, ref: ImageRef | VideoRef) -> Image:
        """Decodes and resizes the image or video in one data URI.

        The readers are given only bytes, so no file or address that a request names is ever opened.
        """
        uri = str(ref.location)
        try:
            files = [base64.b64decode(text) for text in uri.partition(",")[2].split(",")]
        except ValueError as error:
            raise UserError(f"a data URI is not valid base64: {error}") from None
        if isinstance(ref, ImageRef):
            return self._readers.images(decode_image(files[0])).stored_in(self._store)
        video = VideoRef(tuple(files) if uri.startswith(f"{_FRAMES_TYPE};") else files[0])
        return self._readers.videos.read(MediaFinder([Path()]), video).stored_in(self._store)


def _in_openais_form(message: Message, uris: dict[ImageRef | VideoRef, str]) -> dict[str, Any]:
    """Converts a message to OpenAI's format, with the data URIs in `uris` for its images and videos."""
    parts: list[dict[str, Any]] = []
    for part in filter(None, message.parts):
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            kind = "image_url" if isinstance(part, ImageRef) else "video_url"
            parts.append({"type": kind, kind: {"url": uris[part]}})
    written = {"role": message.role, "content": parts if message.media else message.text, **message.extras}
    if "tool_calls" in written:
        written["tool_calls"] = [_call(number, each) for number, each in enumerate(message.extras["tool_calls"])]
    return written


def _call(number: int, call: dict[str, Any]) -> dict[str, Any]:
    """Converts a tool call to OpenAI's format, which has an id and gives the arguments as a JSON string."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": f"call_{number}", "type": "function", "function": call["function"] | {"arguments": arguments}}


def _data_uri(ref: ImageRef | VideoRef, finder: MediaFinder) -> str:
    if isinstance(ref, ImageRef):
        return _image_uri(finder.read(ref.location or ""))
    ref = with_listed_frames(finder, ref)
    encoded = ",".join(base64.b64encode(finder.read(file)).decode() for file in ref.files)
    return f"{_FRAMES_TYPE if isinstance(ref.location, tuple) else 'data:video/mp4'};base64,{encoded}"


def _image_uri(content: bytes) -> str:
    """Returns an image file's bytes as a data URI, converted to an upright RGB PNG where necessary.

    An agent that crops the image must see what the model sees: the EXIF rotation applied, and white behind any
    transparency.
    """
    with PIL.Image.open(io.BytesIO(content)) as file:
        is_upright = file.getexif().get(PIL.ExifTags.Base.Orientation, 1) == 1
        is_plain = file.format in _COMMON_FORMATS and file.mode == "RGB" and not file.has_transparency_data
        kind = str(file.format).lower()
    if not (is_upright and is_plain):
        converted, kind = io.BytesIO(), "png"
        decode_image(content).save(converted, "PNG", compress_level=1)
        content = converted.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
