"""Bounds on one row, well above what real datasets hold. Beyond them a row is refused before it is decoded."""

MAX_ROW_BYTES = 256 * 2**20
MAX_PIXELS = 160_000_000
MAX_FRAME_PIXELS = 8192 * 4352
MAX_FRAMES_IN_A_FILE = 10**6
MAX_DECODED_PIXELS = 10**11  # to reach the chosen frames of one video: half an hour of 1080p at 25 a second
MAX_NESTING = 64
MAX_ASPECT = 200  # Qwen's processors refuse anything thinner, so it is padded
MAX_THIN_SIDE = 2**16  # of an image that needs padding, whose area is then this squared over MAX_ASPECT
LONGEST_TOKEN = 128  # characters; text beyond this many for each token of room is not worth tokenising


def is_shallow(value: object, levels: int = MAX_NESTING) -> bool:
    """Whether its lists and objects nest no deeper than `levels`."""
    if not isinstance(value, dict | list):
        return True
    return levels > 0 and all(
        is_shallow(item, levels - 1) for item in (value.values() if isinstance(value, dict) else value)
    )
