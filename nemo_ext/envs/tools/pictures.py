"""An episode's pictures. They stay in a store, so that the driver passes them on without holding them."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Protocol, Self

from PIL.Image import Image as Picture

from nemo_ext.core.stored import Store, Stored
from nemo_ext.core.trajectory import Image
from nemo_ext.data.image_files import ImageFinder, decode_image
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.system.coroutines import in_thread


@dataclass(frozen=True)
class KeptPicture:
    """A picture at the resolution that tools work on, or the bytes of its file."""

    content: Stored[Picture | bytes]

    def open(self) -> Picture:
        """It may be shared, and must not be changed."""
        content = self.content.get()
        return _decoded(content) if isinstance(content, bytes) else content

    async def kept(self) -> Self:
        """It is a `PictureSource` too."""
        return self


@functools.lru_cache(4)  # a group's episodes all look at the same one
def _decoded(content: bytes) -> Picture:
    return decode_image(content)


@dataclass(frozen=True)
class KeptVideo:
    """One of the prompt's."""

    content: Stored[Footage]

    def open(self) -> Footage:
        """It is still not decoded."""
        return self.content.get()


class PictureSource(Protocol):
    """One of an episode's pictures."""

    async def kept(self) -> KeptPicture:
        """Puts it in the store, if it is not there yet."""


class PromptPicture:
    """Its file is read when the first of a group's episodes needs it."""

    def __init__(self, finder: ImageFinder, location: str | bytes, store: Store) -> None:
        self._finder, self._location, self._store = finder, location, store
        self._reading = asyncio.Lock()
        self._kept: KeptPicture | None = None

    async def kept(self) -> KeptPicture:
        """As `PictureSource.kept`."""
        async with self._reading:
            if self._kept is None:
                self._kept = await in_thread(lambda: KeptPicture(self._store(self._finder.read(self._location))))
            return self._kept


type Kept = KeptPicture | KeptVideo


@dataclass(frozen=True)
class Shown:
    """A picture or a video that a tool made: as the model sees it, and as later calls get it."""

    image: Image
    picture: KeptPicture | None  # None for a video

    @classmethod
    def of(cls, picture: Picture, image: Image, store: Store) -> Self:
        """Later calls get two to four times the side that the model saw, at most. Thousands are held at once."""
        factor = max(picture.size) // (2 * max(image.pixels.shape))
        if factor > 1:
            picture = picture.reduce(factor)
        return cls(image.kept_in(store), KeptPicture(store(picture)))
