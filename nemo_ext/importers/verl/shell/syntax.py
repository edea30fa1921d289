"""A script's statements, as tree-sitter finds them."""

import bisect
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from nemo_ext.core.errors import UserError

_LITERAL = ("comment", "raw_string", "heredoc_body")
_TROUBLE = re.compile(rb"\\\n|\\.|\$\(\(\(")


class Syntax:
    """Raises UserError for text that is not a shell script."""

    def __init__(self, text: str) -> None:
        parser = Parser(Language(tree_sitter_bash.language()))
        self._joins: list[int] = []
        source = text.encode() + b"\n\n"
        self._source = self._simplified(source, parser.parse(source).root_node)
        self.root = parser.parse(self._source).root_node
        for node in descendants(self.root):
            if (node.is_error or node.is_missing) and not _is_within_a_word(node):
                raise UserError(f"line {self.line(node)} cannot be read as shell, near {self.text(node)[:40]!r}")

    def text(self, first: Node, last: Node | None = None) -> str:
        """The source of one node, or from one to another."""
        return self._source[first.start_byte : (last or first).end_byte].decode()

    def line(self, node: Node) -> int:
        """Where it starts in the file."""
        joined = bisect.bisect_right(self._joins, node.start_byte)
        return self._source.count(b"\n", 0, node.start_byte) + joined + 1

    def _simplified(self, source: bytes, root: Node) -> bytes:
        """The grammar ends a word at a continued line, and takes `$(((` for a command. Both are rewritten."""
        literals = [range(node.start_byte, node.end_byte) for node in descendants(root) if node.type in _LITERAL]
        result, done = bytearray(), 0
        for found in _TROUBLE.finditer(source):
            if any(found.start() in span for span in literals):
                continue
            result += source[done : found.start()]
            done = found.end()
            if found[0] == b"\\\n":
                self._joins.append(len(result))
            else:
                result += b"$(( (" if found[0] == b"$(((" else found[0]
        return bytes(result + source[done:])


def descendants(node: Node) -> Iterator[Node]:
    """The node and all beneath it."""
    yield node
    for child in node.children:
        yield from descendants(child)


def _is_within_a_word(node: Node) -> bool:
    """Words are read from their source, so what the grammar made of their insides does not matter."""
    parent = node.parent
    while parent is not None:
        if parent.type in ("expansion", "arithmetic_expansion"):
            return True
        parent = parent.parent
    return False
