"""Bounds on one row, well above what real datasets hold. Beyond them a row is refused before it is decoded."""

MAX_ROW_BYTES = 256 * 2**20
MAX_PIXELS = 160_000_000
MAX_NESTING = 64


def is_shallow(value: object, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return True
    return levels > 0 and all(
        is_shallow(item, levels - 1) for item in (value.values() if isinstance(value, dict) else value)
    )
