"""Images and videos as data URIs: a row's on their way to the agent, and a request's on their way to the model."""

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
from nemo_ext.data.image_files import ImageFinder, decode_image
from nemo_ext.data.media import MediaReaders
from nemo_ext.data.sample import ImageRef, Message, VideoRef

_FRAMES = "data:video/jpeg;base64,"  # vLLM's form for a list of frames, with commas between them
_EVERY_CLIENT_READS = ("PNG", "JPEG", "WEBP")


def media_key(ref: ImageRef | VideoRef) -> str:
    """Stands for a data URI, which may be megabytes."""
    return f"{type(ref).__name__}:{xxhash.xxh3_128_hexdigest(str(ref.location).encode())}"


class SentMedia:
    """What some episodes have sent. Every turn sends all its pictures again, and each is decoded once."""

    def __init__(self, readers: MediaReaders, store: Store) -> None:
        self._readers, self._store = readers, store
        self._known: dict[str, Image] = {}
        self._decoding: dict[str, asyncio.Future[Image]] = {}

    def prompt_of(self, example: Example) -> list[dict[str, Any]]:
        """In OpenAI's form, with images at their original size. Sent back, they are sized as the row asked."""
        uris = {}
        for ref, span in zip(example.sample.media, example.tokens.images, strict=True):
            uris[ref] = _data_uri(ref, example.finder)
            self._known[media_key(type(ref)(uris[ref]))] = span.image.kept_in(self._store)
        return [_in_openais_form(message, uris) for message in example.sample.messages]

    async def resized(self, refs: Sequence[ImageRef | VideoRef]) -> list[Image]:
        """As the model sees them. Raises UserError for one that cannot be read."""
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
        """Only bytes go on from here, so nothing that a request names is ever opened."""
        uri = str(ref.location)
        try:
            files = [base64.b64decode(text) for text in uri.partition(",")[2].split(",")]
        except ValueError as error:
            raise UserError(f"a data URI is not valid base64: {error}") from None
        if isinstance(ref, ImageRef):
            return self._readers.images(decode_image(files[0])).kept_in(self._store)
        video = VideoRef(tuple(files) if uri.startswith(_FRAMES) else files[0])
        return self._readers.videos.read(ImageFinder([Path()]), video).kept_in(self._store)


def _in_openais_form(message: Message, uris: dict[ImageRef | VideoRef, str]) -> dict[str, Any]:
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
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": f"call_{number}", "type": "function", "function": call["function"] | {"arguments": arguments}}


def _data_uri(ref: ImageRef | VideoRef, finder: ImageFinder) -> str:
    if isinstance(ref, ImageRef):
        return _image_uri(finder.read(ref.location or ""))
    encoded = ",".join(base64.b64encode(finder.read(file)).decode() for file in ref.files)
    return (_FRAMES if isinstance(ref.location, tuple) else "data:video/mp4;base64,") + encoded


def _image_uri(content: bytes) -> str:
    """An agent that crops must see what the model sees: upright, and on white."""
    with PIL.Image.open(io.BytesIO(content)) as file:
        is_upright = file.getexif().get(PIL.ExifTags.Base.Orientation, 1) == 1
        is_plain = file.format in _EVERY_CLIENT_READS and file.mode == "RGB" and not file.has_transparency_data
        kind = str(file.format).lower()
    if not (is_upright and is_plain):
        converted, kind = io.BytesIO(), "png"
        decode_image(content).save(converted, "PNG", compress_level=1)
        content = converted.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
