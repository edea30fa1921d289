"""Fills the `<ref-object>` and `<bbox>` placeholders of a visual grounding row from its `objects` column.

The column has ms-swift's format. Object names and bounding boxes are written in the notation and the coordinate system
that the model family was trained on.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample

PLACEHOLDER = re.compile("<ref-object>|<bbox>")
# Special tokens that keep their meaning in a message's text, because a model writes them in its answers. All other
# special tokens delimit turns and images, and are tokenised as ordinary text if a message contains them.
GROUNDING_TOKENS = frozenset(f"<|{kind}_{end}|>" for kind in ("object_ref", "box", "quad") for end in ("start", "end"))

type Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class BoxFormat:
    """The text format in which a model family writes bounding boxes, points and object names."""

    frame: int | None  # coordinates run from 0 to this number; None means pixels of the resized image
    uses_tokens: bool = False  # True writes (x,y),(x,y) between special tokens; False writes a JSON list

    def name(self, text: str) -> str:
        """Formats an object's name, wrapping it in special tokens if the model family uses them."""
        return f"<|object_ref_start|>{text}<|object_ref_end|>" if self.uses_tokens else text

    def box(self, points: list[tuple[int, int]]) -> str:
        """Formats a point, or a bounding box given by its two corners, as text for the model."""
        if self.uses_tokens:
            return "<|box_start|>" + ",".join(f"({x},{y})" for x, y in points) + "<|box_end|>"
        return "[" + ", ".join(f"{x}, {y}" for x, y in points) + "]"


class _Objects(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """The schema of the `objects` column of a grounding row, in ms-swift's format."""

    ref: list[str] = []
    bbox: list[Annotated[list[FiniteFloat], Field(min_length=2, max_length=4)]] = []
    bbox_type: Literal["real", "norm1", "norm1000"] = "real"
    image_id: list[NonNegativeInt] = []


def with_objects(sample: Sample, form: BoxFormat | None, sizes_of: Callable[[int], tuple[Size, Size]]) -> Sample:
    """Returns a visual grounding row with its `<ref-object>` and `<bbox>` tags filled from its `objects` column.

    `form` is the model's notation for names and boxes. `sizes_of` takes the index of one of the row's images, and
    returns its size before and after resizing. Raises `UserError` if the objects are invalid or do not match the tags,
    or if `form` is None.
    """
    if sample.objects is None:
        return sample
    if form is None:
        raise UserError("the row has objects, and this model's family has no form for boxes; write them in the text")
    objects = _checked(sample.objects)
    images = objects.image_id or [0] * len(objects.bbox)
    if len(images) != len(objects.bbox) or any(image >= len(sample.images) for image in images):
        raise UserError(f"each box in objects needs one of the row's {len(sample.images)} images; see its image_id")
    fillings = {
        "<ref-object>": [form.name(name) for name in objects.ref],
        "<bbox>": [
            _box_text(box, objects.bbox_type, form, *sizes_of(image))
            for box, image in zip(objects.bbox, images, strict=True)
        ],
    }
    texts = [*(message.text for message in sample.messages), sample.answer or ""]
    for placeholder, values in fillings.items():
        if (count := sum(text.count(placeholder) for text in texts)) != len(values):
            raise UserError(f"the text has {count} {placeholder} places, but objects lists {len(values)}")

    def filled(text: str) -> str:
        return PLACEHOLDER.sub(lambda place: fillings[place[0]].pop(0), text)

    messages = [
        replace(message, parts=tuple(filled(part) if isinstance(part, str) else part for part in message.parts))
        for message in sample.messages
    ]
    return replace(sample, messages=tuple(messages), answer=sample.answer and filled(sample.answer), objects=None)


def _checked(objects: dict[str, Any]) -> _Objects:
    try:
        return _Objects.model_validate(objects)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"objects.{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def _box_text(box: list[float], kind: str, form: BoxFormat, original: Size, resized: Size) -> str:
    """Validates one box or point, converts it to the model's coordinate system, and formats it as text.

    `kind` is the row's `bbox_type`. `original` and `resized` are the image's sizes before and after resizing.
    """
    width, height = {"real": original, "norm1": (1, 1), "norm1000": (1000, 1000)}[kind]
    shares = [(x / width, y / height) for x, y in zip(box[::2], box[1::2], strict=False)]
    if len(box) % 2 or not all(-0.02 <= share <= 1.02 for point in shares for share in point):
        raise UserError(f"the box {box} in objects does not lie in {width} x {height}; see its bbox_type")
    if kind != "norm1" and max(box) <= 1 and not all(value.is_integer() for value in box):
        raise UserError(f"the box {box} in objects seems to run from 0 to 1; set its bbox_type to norm1")
    if len(box) == 4 and (box[0] > box[2] or box[1] > box[3]):
        raise UserError(f"the box {box} in objects is not left, top, right, bottom")
    across, down = (form.frame, form.frame) if form.frame else resized
    return form.box([(round(x * across), round(y * down)) for x, y in shares])
