"""Marks for the parts of a text that only running the script would reveal."""

import re

# The source is held in hexadecimal between private characters, so that no splitting or quoting can break it up.
_MARK = re.compile("([\ue000\ue001])([0-9a-f]*)\ue002")
_UNSET = re.compile("\ue001[0-9a-f]*\ue002")


def unknown(source: str) -> str:
    """Stands for a value that cannot be worked out, such as a command's output."""
    return f"\ue000{source.encode().hex()}\ue002"


def unset(name: str) -> str:
    """Stands for a variable that the script expects from its environment."""
    return f"\ue001{f'${name}'.encode().hex()}\ue002"


def is_known(text: str) -> bool:
    """Whether it has no mark."""
    return _MARK.search(text) is None


def without_unset(text: str) -> str:
    """As the shell would see it in an empty environment."""
    return _UNSET.sub("", text)


def without_marks(text: str) -> str:
    """Only what is known."""
    return _MARK.sub("", text)


def shown(text: str) -> str:
    """With each mark written as the script wrote it."""
    return _MARK.sub(lambda found: bytes.fromhex(found[2]).decode(), text)
