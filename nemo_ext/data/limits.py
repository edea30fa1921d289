"""Bounds on one row, well above what real datasets hold. Beyond them a row is refused before it is decoded."""

MAX_ROW_BYTES = 256 * 2**20
MAX_PIXELS = 160_000_000
MAX_NESTING = 64
