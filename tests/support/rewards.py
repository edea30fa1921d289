"""Rewards that recipes in tests name by import path."""

import zlib


def arbitrary(response):
    """Varies even among a random model's answers."""
    return zlib.crc32(response.encode()) % 100 / 100
