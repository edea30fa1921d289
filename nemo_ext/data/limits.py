"""Size limits for one dataset row and its images and videos.

The limits are well above what real datasets hold. A row that exceeds one is refused before it is decoded.
"""

MAX_ROW_BYTES = 256 * 2**20
MAX_PIXELS = 160_000_000  # in one image
MAX_FRAME_PIXELS = 8192 * 4352  # in one video frame
MAX_FRAMES_IN_A_FILE = 10**6
MAX_DECODED_PIXELS = 10**11  # to reach one video's sampled frames; about half an hour of 1080p at 25 fps
MAX_NESTING = 64  # levels of lists and objects
MAX_ASPECT = 200  # Qwen's processors refuse a larger aspect ratio, so such an image is padded
MAX_THIN_SIDE = 2**16  # the longest side of an image that needs such padding; this bounds the padded area
MAX_CHARACTERS_PER_TOKEN = (
    128  # in characters; text longer than this times the token limit is refused without tokenising
)


def is_shallow(value: object, levels: int = MAX_NESTING) -> bool:
    """Whether the lists and dicts in `value` are nested no more than `levels` deep."""
    if not isinstance(value, dict | list):
        return True
    return levels > 0 and all(
        is_shallow(item, levels - 1) for item in (value.values() if isinstance(value, dict) else value)
    )
