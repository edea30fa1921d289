"""Parses YAML strictly, refusing input that would be silently misread or would never finish loading.

It refuses duplicate keys, LaTeX commands whose backslash was read as an escape, and aliases or references that expand
without bound.
"""

import re
from typing import Any

import yaml

from nemo_ext.core.errors import UserError

_MAX_ADDED_VALUES = 20_000  # the most values that expanding aliases and references may add to a file
_MAX_DEPTH = 50
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_CHARACTERS_PER_VALUE = 1000  # a string counts as one more value for every this many characters
_QUOTING_ADVICE = "in double quotes a backslash starts an escape, so use single quotes or a | block"
# Matches a LaTeX command whose start was read as an escape in double quotes, as \times becomes a tab and "imes".
_LOST_BACKSLASH = re.compile(
    r"[\a\x08\f\v\x1b\x85\u2028\u2029][a-zA-Z]*"
    r"|(?:\t(?:imes|ext(?:bf|it|rm)?(?=\{)|heta|riangle|ilde|frac|an|au)|\r(?:ight(?:arrow)?|ho|angle)|\n(?:eq|abla))\b"
)
_ESCAPES = dict(zip("\a\b\f\v\x1b\x85\u2028\u2029\t\r\n", "abfveNLPtrn", strict=True))


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that reads `1e-6` as a number, and refuses duplicate keys where PyYAML would keep the last.

    It also refuses a document that expands too far, and a double-quoted string that has lost a LaTeX backslash.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        _Expansion(node).require_bounded()
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(f"the key {key.value} appears twice", key)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        if getattr(node, "style", None) == '"' and (lost := _LOST_BACKSLASH.search(node.value)):
            written = f"\\{_ESCAPES[lost[0][0]]}{lost[0][1:]}"
            name = "a backspace" if lost[0][0] == "\b" else "a control character"
            raise _problem(f"the {written[:2]} of {written} has become {name}; {_QUOTING_ADVICE}", node)
        return super().construct_scalar(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parses YAML text and returns its value. Raises UserError if the text is malformed or would be misread.

    `origin`, such as a file's path, names the text in error messages.
    """
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ""
        if "double-quoted" in str(error.context) and "end of stream" not in str(error.problem):
            hint = f"; {_QUOTING_ADVICE}"
        elif "'\\t'" in str(error.problem):
            hint = "; indent with spaces, not tabs"
        raise UserError(f"{origin}{line}: {error.problem}{hint}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{origin} cannot be read as YAML: {error}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 text") from None


class _Expansion:
    """Computes the size that a YAML document would have with its aliases and `${references}` expanded.

    Nothing is actually expanded, so a document that would grow exponentially is cheap to refuse.
    """

    def __init__(self, root: yaml.Node) -> None:
        self._root = root
        self._sizes: dict[int, float] = {}  # the expanded size of each visited node, by its id
        self._written = 0.0  # the document's size without expansion

    def require_bounded(self) -> None:
        """Raises a YAML error if the document expands too much, contains itself, or is nested too deeply."""
        if self._size(self._root, ()) - self._written > _MAX_ADDED_VALUES:
            raise _problem(f"its aliases or references expand to more than {_MAX_ADDED_VALUES:,} values", self._root)

    def _size(self, node: yaml.Node, above: tuple[yaml.Node, ...]) -> float:
        """Returns the number of values that `node` expands to. `above` holds its ancestors, starting with the root."""
        if id(node) in self._sizes:
            return self._sizes[id(node)]
        if node in above:
            raise _problem("an alias refers to something that holds it", node)
        if len(above) > _MAX_DEPTH:
            raise _problem(f"it is nested more than {_MAX_DEPTH} levels deep", node)
        own = 1.0
        if isinstance(node, yaml.ScalarNode):
            own += len(node.value) / _CHARACTERS_PER_VALUE
            self._sizes[id(node)] = own  # circular references are reported later, when they are resolved
            targets = (self._find(dots, path, above) for dots, path in _REFERENCE.findall(node.value))
            inner = sum(self._size(*target) for target in targets if target and target[0] not in above)
        else:
            children = (
                [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
            )
            inner = sum(self._size(child, (*above, node)) for child in children)
        self._written += own
        self._sizes[id(node)] = own + inner
        return own + inner

    def _find(
        self, dots: str, path: str, above: tuple[yaml.Node, ...]
    ) -> tuple[yaml.Node, tuple[yaml.Node, ...]] | None:
        """Returns the node that a `${reference}` names, with that node's ancestors, or None if this document lacks it.

        `dots` are the leading dots of a relative reference, and `above` holds the ancestors of the referring node.
        """
        trail = list(above[: len(above) - len(dots) + 1] if dots else above[:1])
        for name in re.findall(r"[\w-]+", path):
            if not trail or isinstance(trail[-1], yaml.ScalarNode):
                return None
            if isinstance(trail[-1], yaml.MappingNode):
                found = [value for key, value in trail[-1].value if key.value == name]
            else:
                found = [value for index, value in enumerate(trail[-1].value) if str(index) == name]
            if not found:
                return None
            trail.append(found[0])
        return (trail[-1], tuple(trail[:-1])) if trail else None


def _problem(text: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    """Returns a YAML error with the message `text`, located at the start of `node`."""
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)
