"""Which of a row's columns hold its images and videos, and where in the prompt those go."""

import pytest

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError
from nemo_ext.data.records import RowFormat, to_sample


def prompt(row, **columns):
    """Returns a row's prompt, with each image or video written as its kind and location, and the row's warnings."""
    sample = to_sample(row, "row", "test", RowFormat(Columns(**columns))).with_prompts(None, None)
    parts = sample.messages[0].parts
    text = "".join(part if isinstance(part, str) else f"[{type(part).__name__[0]} {part.location}]" for part in parts)
    return text, *sample.warnings


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Why? <image>", "video": "a.mp4"}, "Why? [V a.mp4]"),
        ({"question": "<image> or <image>?", "videos": ["a.mp4", "b.mp4"]}, "[V a.mp4] or [V b.mp4]?"),
        ({"question": "<image>\n<image>Why?", "video": ["1.jpg", "2.jpg"]}, "[V ('1.jpg', '2.jpg')]Why?"),
        ({"question": "Why? <video>", "image": "a.png"}, "Why? [I a.png]"),
        ({"question": "<video><video>", "videos": ["a.webp", "b.webp"]}, "[V a.webp][V b.webp]"),
        ({"question": "<video> and <image>", "images": ["a.png", "a.MOV"]}, "[V a.MOV] and [I a.png]"),
        ({"question": "Why?", "data_type": "video", "path": "frames"}, "[V frames]Why?"),
        ({"question": "Why?", "data_type": "image", "path": "a.png"}, "[I a.png]Why?"),
        ({"question": "Why?", "image_10": "b.png", "image_2": "a.png", "image_3": None}, "[I a.png][I b.png]Why?"),
        ({"question": "<image 2>, <image_1>", "Image 1": "a.png", "Image 2": "b.png"}, "[I b.png], [I a.png]"),
        ({"question": "<image2> is <image2>", "images": ["a.png", "b.png"]}, "[I a.png][I b.png] is [I b.png]"),
        (
            {"question": "Like <image 1>?", "options": ["<image 2>", "no"], "image_1": "a.png", "image_2": "b.png"},
            "Like [I a.png]?\nA. [I b.png]\nB. no",
        ),
        (
            {"question": "A. <image 1> B. no", "options": ["<image 1>", "no"], "image_1": "a.png"},
            "A. [I a.png] B. no",
        ),
    ],
)
def test_each_file_is_read_as_what_it_is_and_goes_where_the_text_says(row, expected):
    assert prompt(row) == (expected,)


@pytest.mark.parametrize("columns", [{"images": "file"}, {"videos": "file"}, {"images": "file", "videos": "file"}])
def test_one_column_may_hold_images_and_videos(columns):
    assert prompt({"question": "<image>?", "file": "a.jpg"}, **columns) == ("[I a.jpg]?",)
    assert prompt({"question": "<image>?", "file": "a.webm"}, **columns) == ("[V a.webm]?",)


def test_a_tag_without_its_file_is_never_passed_over():
    with pytest.raises(UserError, match="<image 2>, but the row has no such image"):
        prompt({"question": "<image 2>?", "image_1": "a.png", "image_2": None})
    with pytest.raises(UserError, match=r"data\.columns\.videos=clip"):
        prompt({"question": "<image>?", "clip": "a.mp4"})
    text, warning = prompt({"question": "<image1><image2>", "image": "a.png"})
    assert text == "[I a.png]<image1><image2>" and "stay text" in warning
