"""Interprets a bash script without running anything, and records the external commands that it would run.

Assignments, conditionals, `for` loops, functions and common built-ins are interpreted. Where the outcome depends on the
machine, the interpreter guesses. Guesses that matter, and statements that it cannot interpret, become warnings.
"""

import fnmatch
import posixpath
import re
from dataclasses import dataclass, field

from tree_sitter import Node

from nemo_ext.core.errors import UserError
from nemo_ext.importers.verl.placeholders import for_display, is_known, unknown, without_unset
from nemo_ext.importers.verl.shell.conditions import evaluate_test
from nemo_ext.importers.verl.shell.quoting import parts, split_words
from nemo_ext.importers.verl.shell.syntax import Syntax, descendants
from nemo_ext.importers.verl.shell.words import WordExpander

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\])?(\+?)=(.*)", re.DOTALL)
_OTHER_HARDWARE = re.compile(r"(?<![a-z])(npu|ascend|rocm|xpu)(?![a-z])", re.IGNORECASE)
_MAY_HOLD_A_SECRET = re.compile(r"login|token|key|password|secret|auth", re.IGNORECASE)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SIMPLE = ("command", "variable_assignment", "variable_assignments", "declaration_command", "unset_command")
_MAX_STATEMENTS = 20_000


@dataclass(frozen=True)
class Command:
    """An external command that a script would run: its line number, and its expanded program name and arguments."""

    line: int
    words: list[str]


@dataclass
class ScriptResult:
    """The result of interpreting a shell script: the commands that it would run, and warnings about any guesses."""

    commands: list[Command] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # warnings about what was guessed or could not be interpreted
    exported: list[str] = field(default_factory=list)  # the variables that are passed to commands' environments
    defaulted: list[str] = field(default_factory=list)  # the unset variables that took the script's default
    exit_line: int | None = None  # the line on which the script exits early, if it does


class _ControlFlow(Exception):
    """Raised for a script's `exit`, `return`, `break` or `continue`, to unwind to the construct that handles it."""

    def __init__(self, word: str, succeeded: bool) -> None:
        self.word, self.succeeded = word, succeeded


def read_script(text: str, arguments: list[str], environment: dict[str, str]) -> ScriptResult:
    """Interprets a bash script without running it, and returns the commands that it would run.

    The script sees `arguments` as its positional arguments. Its only variables at the start are those of `environment`,
    `HOME` and `PWD`. Raises UserError if it cannot be parsed, nests too deeply or executes too many statements.
    """
    variables = {"HOME": ["~"], "PWD": ["."]} | {name: [value] for name, value in environment.items()}
    interpreter = _Interpreter(text, variables | {"@": arguments})
    try:
        interpreter.interpret_script()
    except RecursionError:
        raise UserError("its functions or expansions nest too deeply to follow") from None
    interpreter.reading.defaulted = sorted(name for name in interpreter.words.defaulted if name.isidentifier())
    return interpreter.reading


class _Interpreter:
    """Walks a bash script's syntax tree, tracks its variables, and records its external commands in `reading`.

    Each method that interprets a statement returns whether the statement succeeds, that is, has exit status 0.
    """

    def __init__(self, text: str, variables: dict[str, list[str]]) -> None:
        self.reading, self.words = ScriptResult(), WordExpander(variables, self._output_of)
        self.printed: list[str | None] = []  # the lines of standard output; None for output that is not known
        self.guesses: list[str] = []
        self._syntax = Syntax(text)
        self._functions: dict[str, Node] = {}
        self._shadowed: list[dict[str, list[str]]] = []  # for each call in progress, the values that `local` hides
        self._line, self._count = 1, 0

    def interpret_script(self) -> None:
        """Interprets the whole script. If the script exits early, records the line on which it does."""
        try:
            self._interpret(self._syntax.root)
        except _ControlFlow:
            self.reading.exit_line = self._line

    def _interpret(self, node: Node) -> bool:
        """Interprets one statement of any kind, and returns whether it succeeds."""
        self._count += 1
        if self._count > _MAX_STATEMENTS:
            raise UserError(f"it has over {_MAX_STATEMENTS} statements to follow")
        self._line, text = self._syntax.line(node), self._syntax.text(node)
        match node.type:
            case kind if kind in _SIMPLE:
                return self._simple(text)
            case "compound_statement" | "test_command" | "subshell" if text.startswith("((") and text.endswith("))"):
                number = self.words.number(text[2:-2])
                if number is None and re.search(r"\+\+|--|(?<![=!<>])=(?!=)", text):
                    return self._skip(node)
                return self._guess(text, False) if number is None else bool(number)
            case "program" | "compound_statement" | "do_group" | "else_clause":
                return self._sequence(node.named_children)
            case "subshell" | "pipeline":
                return self._in_subshells(node)
            case "redirected_statement":
                return self._redirected(node)
            case "negated_command":
                return not self._sequence(node.named_children)
            case "test_command":
                return self._test(split_words(text)[1:-1], text)
            case "list":
                return self._list(node)
            case "if_statement":
                return self._if(node)
            case "case_statement":
                return self._case(node)
            case "for_statement" if not re.search(r"(?<!\$)\{|\*", text.partition("\n")[0]):  # no braces or globs
                return self._for(node)
            case "while_statement" if re.match(r"while\W+(\$#|\$1|getopts)", text) and not self.words.variables["@"]:
                return True  # the loop parses the arguments, and there are none
            case "function_definition":
                self._functions[self._syntax.text(node.named_children[0])] = node.children_by_field_name("body")[0]
                return True
        return self._skip(node)

    def _sequence(self, nodes: list[Node]) -> bool:
        """Interprets statements in order, and returns whether the last one succeeds."""
        succeeded = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                succeeded = self._interpret(node)
        return succeeded

    def _skip(self, node: Node) -> bool:
        """Skips an unsupported bash statement with a warning, and marks the variables that it assigns as unknown."""
        text = self._syntax.text(node)
        self._warn(f"`{text.splitlines()[0][:60]}` was not followed")
        names = re.findall(r"([A-Za-z_]\w*) ?(?:[-+*/]?=(?!=)|\+\+|--)", text) if text.startswith("((") else []
        for each in descendants(node):
            if each.type == "variable_assignment":
                names.append(self._syntax.text(each.children[0]))
        self.words.variables.update({name: [unknown(f"${name}")] for name in names})
        return True

    def _in_subshells(self, node: Node) -> bool:
        """Interprets a subshell, or each command of a pipeline, and then discards its changes to the variables."""
        succeeded = True
        for group in [[each] for each in node.named_children] if node.type == "pipeline" else [node.named_children]:
            before = dict(self.words.variables)
            try:
                succeeded = self._sequence(group)
            except _ControlFlow as jump:
                succeeded = jump.succeeded
            self.words.variables = before
        return succeeded

    def _redirected(self, node: Node) -> bool:
        """Interprets a statement with redirections, and discards what it prints if standard output is redirected."""
        body, redirects = node.child_by_field_name("body"), node.children_by_field_name("redirect")
        if body is None:
            return True
        # tree-sitter parses a command's arguments that follow a redirection as further destinations of the redirection.
        later = [word for each in redirects for word in split_words(self._destinations(each))[1:]]
        count = len(self.printed)
        succeeded = self._simple(" ".join([self._syntax.text(body), *later])) if later else self._interpret(body)
        if any(re.match(r"[1&]?>", self._syntax.text(each)) for each in redirects):
            del self.printed[count:]
        return succeeded

    def _destinations(self, redirect: Node) -> str:
        """Returns the source text of a redirection's target, which is empty for a process substitution."""
        nodes = redirect.children_by_field_name("destination")
        is_plain = nodes and nodes[0].type != "process_substitution"
        return self._syntax.text(nodes[0], nodes[-1]) if is_plain else ""

    def _list(self, node: Node) -> bool:
        """Interprets `a && b` or `a || b`."""
        first, *_, last = node.named_children
        succeeded = self._condition([first], decides=last)
        needs_success = any(child.type == "&&" for child in node.children)
        return self._interpret(last) if succeeded == needs_success else succeeded

    def _if(self, node: Node) -> bool:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        for clause in (node, *clauses):
            if clause.type == "else_clause":
                return self._interpret(clause)
            children = [child for child in clause.children if child not in clauses]
            then = [child.type for child in children].index("then")
            if self._condition(children[:then], decides=node):
                return self._sequence(children[then:])
        return True

    def _condition(self, nodes: list[Node], decides: Node) -> bool:
        """Interprets the statements of a bash condition, and returns whether it holds.

        `decides` is the code that depends on the condition. An outcome that depends on the machine, such as a command's
        success, is guessed. Such guesses become warnings only if that code assigns a variable, or runs something other
        than `echo`, `exit`, `mkdir` or `true`.
        """
        count, line = len(self.guesses), self._line
        succeeded = self._sequence(nodes)
        for each in descendants(decides):
            is_command = each.type == "command" and each not in nodes
            is_harmless = self._syntax.text(each).startswith(("echo", "exit", "mkdir", "true"))
            if each.type == "variable_assignment" or (is_command and not is_harmless):
                for guess in self.guesses[count:]:
                    self._warn(guess, line)
                break
        return succeeded

    def _case(self, node: Node) -> bool:
        source = self._syntax.text(node.named_children[0])
        value = without_unset(self.words.string(source))
        if not is_known(value):
            self._warn(f"{source} is not known, so it was taken to match only `*`")
        for item in (child for child in node.children if child.type == "case_item"):
            end = [child.type for child in item.children].index(")")
            patterns = self._syntax.text(item.children[0], item.children[end - 1]).lstrip("(").split("|")
            if any(fnmatch.fnmatchcase(value, self.words.string(each.strip())) for each in patterns):
                if item.children[-1].type in (";&", ";;&"):
                    self._warn("the fall through to the next case was not followed")
                return self._sequence(item.children[end:])
        return True

    def _for(self, node: Node) -> bool:
        name, listed = self._syntax.text(node.named_children[0]), node.children_by_field_name("value")
        for value in self.words.expand(self._syntax.text(listed[0], listed[-1]) if listed else '"$@"'):
            self.words.variables[name] = [value]
            try:
                self._interpret(node.named_children[-1])
            except _ControlFlow as jump:
                if jump.word == "break":
                    break
                if jump.word != "continue":
                    raise
        return True

    def _test(self, sources: list[str], text: str) -> bool:
        """Evaluates `test`, `[ … ]` or `[[ … ]]` from its unexpanded words, and returns whether it holds.

        A result that depends on the machine, such as whether a file exists, is a guess, and is recorded as one.
        """
        words = [without_unset(self.words.string(source)) for source in sources]
        result, is_certain = evaluate_test(words, has_patterns=text.startswith("[["))
        return result if is_certain else self._guess(text, result)

    def _simple(self, text: str) -> bool:
        """Interprets a simple command from its source text: a declaration, assignments, or a command with arguments."""
        sources = _with_arrays_whole(split_words(text))
        if sources[0] in _DECLARATIONS:
            self._declare(sources[0], [source for source in sources[1:] if not source.startswith("-")])
            return True
        if sources[0] == "test":
            return self._test(sources[1:], text)
        count = next((place for place, source in enumerate(sources) if not _ASSIGNMENT.match(source)), len(sources))
        if count == len(sources):
            for source in sources:
                self._assign(source)
            return True
        # Assignments before a command reach only its environment, not its arguments.
        words = self.words.expand(" ".join(sources[count:]))
        self.reading.exported += [source.partition("=")[0] for source in sources[:count]]
        return self._command(words, " ".join(sources[count:])) if words else True

    def _declare(self, keyword: str, sources: list[str]) -> None:
        """Interprets the arguments of `export`, `local`, `declare`, `readonly` or `typeset`."""
        for source in sources:
            name = re.split(r"[\[+=]", source)[0]
            if keyword == "export":
                self.reading.exported.append(name)
            elif keyword != "readonly" and self._shadowed:
                self._shadowed[-1].setdefault(name, self.words.variables.get(name, []))
            self._assign(source)

    def _assign(self, source: str) -> None:
        """Interprets one assignment, such as `A=b`, `A+=b` or `A=(b c)`. Any other text is ignored."""
        if not (found := _ASSIGNMENT.fullmatch(source)):
            return
        name, index, appends, value = found.groups()
        before = self.words.variables.get(name, [])
        if index:
            self._warn(f"the assignment to {name}{index} was not followed")
            after = [unknown(f"${name}")]
        elif value.startswith("("):
            after = (before if appends else []) + self.words.expand(value[1:-1])
        else:
            after = ["".join(before[:1] if appends else []) + self.words.string(value), *before[1:]]
        self.words.variables[name] = after

    def _command(self, words: list[str], source: str) -> bool:
        """Interprets a call of a shell function or a built-in, or else records an external command.

        An external command is assumed to succeed, unless it mentions other hardware than NVIDIA's, such as an NPU or
        ROCm.
        """
        variables = self.words.variables
        match words:
            case [name, *arguments] if name in self._functions:
                return self._call(self._functions[name], arguments)
            case ["exit" | "return" | "break" | "continue" as word, *status]:
                raise _ControlFlow(word, succeeded=status in ([], ["0"]))
            case ["true" | "false" | ":" as word, *_]:
                return word != "false"
            case ["unset", *names]:
                variables.update({name: [] for name in names})
            case ["shift", *count] if all(each.isdigit() for each in count):
                variables["@"] = variables["@"][int(count[0]) if count else 1 :]
            case ["set", "--", *arguments]:
                variables["@"] = arguments
            case ["set", *_]:
                pass
            case ["cd", *_]:
                variables["PWD"] = [unknown("$PWD")]
            case ["pwd"]:
                self.printed.append(variables["PWD"][0])
            case ["echo", *rest] if not rest or not rest[0].startswith("-"):
                self.printed.append(" ".join(rest))
            case ["basename", path] if "/" in path or is_known(path):
                self.printed.append(posixpath.basename(path.rstrip("/")))
            case ["source" | "." | "eval" | "read" | "mapfile" | "readarray" | "let", *_]:
                self._warn(f"`{source[:60]}` was not followed, so whatever it sets is missing")
                if words[0] == "eval":
                    self.reading.commands.append(Command(self._line, self.words.expand(" ".join(words[1:]))))
            case _:
                self.reading.commands.append(Command(self._line, words))
                succeeds = not _OTHER_HARDWARE.search(source)
                if succeeds:
                    self.printed.append(None)
                return self._guess(words[0] if _MAY_HOLD_A_SECRET.search(source) else source, succeeds)
        return True

    def _call(self, body: Node, arguments: list[str]) -> bool:
        """Interprets a shell function's body, and then restores the caller's arguments and any variables made local."""
        self._shadowed.append({"@": self.words.variables["@"]})
        self.words.variables["@"] = arguments
        try:
            return self._interpret(body)
        except _ControlFlow as jump:
            if jump.word != "return":
                raise
            return jump.succeeded
        finally:
            self.words.variables.update(self._shadowed.pop())

    def _output_of(self, command: str) -> str:
        """Returns the output of a command substitution, or a placeholder if it cannot be worked out.

        The output is known only if all of it comes from `echo`, `pwd` or `basename`, as in a probe that prints the kind
        of device.
        """
        inner = _Interpreter(command, dict(self.words.variables))
        inner.interpret_script()
        printed = [line for line in inner.printed if line is not None]
        if not printed or len(printed) < len(inner.printed) or inner.reading.warnings:
            return unknown(f"$({command})")
        output = "\n".join(printed)
        for guess in inner.guesses:
            self._warn(f"{guess}, which gives {for_display(output)}")
        return output

    def _guess(self, source: str, result: bool) -> bool:
        """Records the guess that a shell command or test, which is never run, succeeds or fails. Returns `result`."""
        self.guesses.append(f"`{for_display(source)[:60]}` was taken to {'succeed' if result else 'fail'}")
        return result

    def _warn(self, text: str, line: int | None = None) -> None:
        """Warns the user about a line of the shell script, by default the current one, unless it is a repeat."""
        note = f"line {line or self._line}: {text}"
        if note not in self.reading.warnings:
            self.reading.warnings.append(note)


def _with_arrays_whole(sources: list[str]) -> list[str]:
    """Rejoins the words of each array assignment, such as `A=(b c)`, which splitting at white space has separated."""
    joined: list[str] = []
    is_open = False
    for source in sources:
        if is_open:
            joined[-1] += f" {source}"
        else:
            joined.append(source)
            is_open = bool(re.match(r"\w+\+?=\(", source))
        if is_open and list(parts(source))[-1] == ")":
            is_open = False
    return joined
