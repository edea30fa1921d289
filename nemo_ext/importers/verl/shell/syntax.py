"""Parses a bash script into a syntax tree with tree-sitter."""

import bisect
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from nemo_ext.core.errors import UserError

_LITERAL = ("comment", "raw_string", "heredoc_body")
_MISPARSED = re.compile(rb"\\\n|\\.|\$\(\(\(")


class Syntax:
    """A bash script's tree-sitter syntax tree (`root`), with the source text and line number of each node.

    The constructor raises UserError if the text cannot be parsed as a shell script.
    """

    def __init__(self, text: str) -> None:
        parser = Parser(Language(tree_sitter_bash.language()))
        self._joins: list[int] = []  # the byte offsets at which continued lines were joined
        source = text.encode() + b"\n\n"
        self._source = self._simplified(source, parser.parse(source).root_node)
        self.root = parser.parse(self._source).root_node
        for node in descendants(self.root):
            if (node.is_error or node.is_missing) and not _is_within_a_word(node):
                raise UserError(f"line {self.line(node)} cannot be read as shell, near {self.text(node)[:40]!r}")

    def text(self, first: Node, last: Node | None = None) -> str:
        """Returns the source text of the node `first`, or all the text from `first` to `last` inclusive."""
        return self._source[first.start_byte : (last or first).end_byte].decode()

    def line(self, node: Node) -> int:
        """Returns the number, counted from 1, of the line of the original script on which a node starts."""
        joined = bisect.bisect_right(self._joins, node.start_byte)
        return self._source.count(b"\n", 0, node.start_byte) + joined + 1

    def _simplified(self, source: bytes, root: Node) -> bytes:
        """Rewrites the two constructs that tree-sitter's bash grammar misreads, and returns the new source.

        The grammar ends a word at a line continuation, so continued lines are joined. It takes `$(((` for a command
        substitution, so a space is inserted. Comments, single-quoted strings and here-documents are not changed.
        """
        literals = [range(node.start_byte, node.end_byte) for node in descendants(root) if node.type in _LITERAL]
        result, done = bytearray(), 0
        for found in _MISPARSED.finditer(source):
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
    """Yields a syntax node and then all its descendants, depth first."""
    yield node
    for child in node.children:
        yield from descendants(child)


def _is_within_a_word(node: Node) -> bool:
    """Whether a syntax node is inside a parameter expansion or an arithmetic expansion.

    A parse error there does not matter, since words are expanded from their source text and not from the tree.
    """
    parent = node.parent
    while parent is not None:
        if parent.type in ("expansion", "arithmetic_expansion"):
            return True
        parent = parent.parent
    return False
