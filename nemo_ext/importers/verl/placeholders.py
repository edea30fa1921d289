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
    """Whether all of a string from a shell script could be worked out without running the script.

    If not, `text` holds a placeholder, which stands for an unset variable or for a value such as a command's output.
    """
    return _PLACEHOLDER.search(text) is None


def without_unset(text: str) -> str:
    """Returns a string from a shell script as it would expand in an empty environment.

    The placeholders that stand for unset variables are removed. Those for other unknown values, such as a command's
    output, stay.
    """
    return _UNSET.sub("", text)


def without_placeholders(text: str) -> str:
    """Returns a string from a shell script without the parts that only running the script would reveal.

    `text` holds a placeholder for each such part: an unset variable, or a value such as a command's output.
    """
    return _PLACEHOLDER.sub("", text)


def for_display(text: str) -> str:
    """Returns a string from a shell script for display, with its unknown parts as the script wrote them, like `$DIR`.

    `text` holds a placeholder for each part that only running the script would reveal.
    """
    return _PLACEHOLDER.sub(lambda found: bytes.fromhex(found[2]).decode(), text)
