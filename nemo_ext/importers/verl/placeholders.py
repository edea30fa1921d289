"""Placeholders for the parts of a string that only running a shell script would reveal.

The importer never runs a script, so it cannot know a command's output or a variable of the script's environment. A
placeholder is embedded in the string instead. It keeps the shell source, so that the report can quote it.
"""

import re

# A placeholder holds its shell source in hexadecimal between Unicode private-use characters, so that word splitting and
# quoting cannot break it up.
_PLACEHOLDER = re.compile("([\ue000\ue001])([0-9a-f]*)\ue002")
_UNSET = re.compile("\ue001[0-9a-f]*\ue002")


def unknown(source: str) -> str:
    """Returns a placeholder for a shell expression whose value cannot be worked out, such as a command's output."""
    return f"\ue000{source.encode().hex()}\ue002"


def unset(name: str) -> str:
    """Returns a placeholder for a shell variable that the script does not set, and expects from its environment."""
    return f"\ue001{f'${name}'.encode().hex()}\ue002"


def is_known(text: str) -> bool:
    """Whether `text` is fully known: it contains no placeholder for an unknown value or an unset variable."""
    return _PLACEHOLDER.search(text) is None


def without_unset(text: str) -> str:
    """Removes the placeholders of unset variables, which gives the text that the shell sees in an empty environment.

    Placeholders for other unknown values stay.
    """
    return _UNSET.sub("", text)


def without_placeholders(text: str) -> str:
    """Removes every placeholder for an unknown value or unset variable from `text`, leaving the known parts."""
    return _PLACEHOLDER.sub("", text)


def for_display(text: str) -> str:
    """Returns `text` for display, with each placeholder replaced by its shell source, such as `$DIR`."""
    return _PLACEHOLDER.sub(lambda found: bytes.fromhex(found[2]).decode(), text)
