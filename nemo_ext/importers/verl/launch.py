"""Extracts verl's training command from a shell script, or from a file that lists Hydra overrides."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from nemo_ext.config.yaml_text import parse_yaml
from nemo_ext.core.errors import UserError
from nemo_ext.importers.verl.overrides import OVERRIDE
from nemo_ext.importers.verl.placeholders import for_display, unknown
from nemo_ext.importers.verl.shell.quoting import split_words
from nemo_ext.importers.verl.shell.script import Command, read_script
from nemo_ext.importers.verl.shell.words import WordExpander

_TRAINER = re.compile(r"[\w./-]*(main_\w+|\w+_main|sft_trainer\w*|verl\w*\.launch)(\.py)?")
_VERL_KEY = re.compile(r"""['"]?\+{0,2}(actor_rollout_ref|algorithm|data|trainer|model|optim)\.[\w.]+=""")
_OVERRIDE_LINE = re.compile(r"""['"]?(\+{0,2}[\w@/-]+(\.[\w.@/-]+)?=|~|--)""")
_HYDRA_FLAGS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path", "--config-dir": "path"}


@dataclass
class Launch:
    """The command line that starts a verl training run, parsed from a script or from a list of overrides."""

    module: str = ""  # the trainer's Python module; empty for a list of overrides
    config_name: str = ""  # Hydra's --config-name
    launcher: list[str] = field(default_factory=list)  # the words before the module, such as torchrun and its options
    overrides: list[str] = field(default_factory=list)  # each as key=value
    warnings: list[str] = field(default_factory=list)  # warnings about what was guessed or could not be interpreted
    notes: list[str] = field(default_factory=list)  # what else was left out, such as exported variables

    def launcher_option(self, name: str) -> str | None:
        """Returns the value of an option of the program that starts verl, such as torchrun's `nproc_per_node`, or None.

        The option may be spelt with hyphens or underscores, and its value may follow `=` or a space.
        """
        found = re.search(rf"--{name.replace('_', '[-_]')}[= ](\S+)", " ".join(self.launcher))
        return found[1] if found else None


def is_from_verl(path: Path) -> bool:
    """Whether a file looks like a verl launch script or list of overrides, rather than a NeMo-RL recipe."""
    if not path.is_file():
        return False
    text = path.read_bytes().decode("utf-8-sig", errors="replace")
    lines = _without_comments(text)
    if lines and re.match(r"---|[\w\"]+:(\s|$)|\{", lines[0]) and not _is_yaml_list(lines):
        return False
    has_verl_keys = any(_VERL_KEY.match(word) for line in lines for word in line.split())
    return has_verl_keys or path.suffix in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith("#!")


def read_launch(path: Path, arguments: list[str], environment: dict[str, str]) -> Launch:
    """Parses a shell script, a YAML list of overrides or a plain list of overrides into verl's training command.

    `arguments` are passed to a script, or appended to a list. `environment` holds the only environment variables that
    the file sees. Raises UserError if the file cannot be read, or if a script starts no verl training run.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"it cannot be read as UTF-8 text: {error}") from None
    lines = _without_comments(text)
    if _is_yaml_list(lines):
        return _from_arguments(Launch(), [*map(str, parse_yaml(text, str(path))), *arguments])
    if lines and all(_OVERRIDE_LINE.match(line) for line in lines) and not _has_a_trainer(text.split()):
        return _from_arguments(Launch(), [*_overrides_from_lines(lines, environment), *arguments])
    return _from_script(text, arguments, environment)


def _without_comments(text: str) -> list[str]:
    """Returns the stripped lines of `text`, without blank lines and comment lines."""
    return [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def _is_yaml_list(lines: list[str]) -> bool:
    content = [line for line in lines if line != "---"]
    return bool(content) and content[0].startswith("- ")


def _has_a_trainer(words: list[str]) -> bool:
    """Whether any of the words names a verl entry point, such as `verl.trainer.main_ppo`."""
    return any(_TRAINER.fullmatch(word) for word in words)


def _overrides_from_lines(lines: list[str], environment: dict[str, str]) -> list[str]:
    """Splits the lines of a plain list into Hydra overrides, and expands their shell quotes and variables.

    A list may be written for the shell or for Hydra. So Hydra's `${a.b}` interpolations, and the spaces and quotes
    inside brackets, are kept.
    """
    variables = {"HOME": ["~"], "@": []} | {name: [value] for name, value in environment.items()}
    words = WordExpander(variables, lambda command: unknown(f"$({command})"))
    sources: list[str] = []
    for line in lines:
        for source in split_words(line.removesuffix("\\")):
            if sources and sum(map(sources[-1].count, "[{")) > sum(map(sources[-1].count, "]}")):
                sources[-1] += f" {source}"
            else:
                sources.append(source)
    overrides = []
    for source in sources:
        protected = re.sub(r"(?<!\\)\$(?=\{\w*\.)", r"\\$", source) if "'" not in source else source
        if re.match(r"[^='\"]+=[\[{]", source):
            protected = re.sub("""(?<!\\\\)(['"])""", r"\\\1", protected)
        overrides.append(words.string(protected))
    return overrides


def _from_script(text: str, arguments: list[str], environment: dict[str, str]) -> Launch:
    """Interprets a shell script without running it, and returns the first verl training command that it would start.

    The result also has warnings and notes about the rest of the script. Raises UserError if there is no such command.
    """
    reading = read_script(text, arguments, environment)
    commands = [_unwrapped(command) for command in reading.commands]
    starts = [command for command in commands if _starts_training(command.words)]
    if not starts:
        cause = f"it exits on line {reading.exit_line} before it starts" if reading.exit_line else "it does not start"
        hint = "; give it any arguments that it needs after its name, and variables with --env"
        raise UserError("; ".join([f"{cause} a trainer such as verl.trainer.main_ppo{hint}", *reading.warnings]))
    words = starts[0].words
    place = next(place for place, word in enumerate(words) if _TRAINER.fullmatch(word))
    launch = Launch(
        words[place].removesuffix(".py").replace("/", "."), launcher=words[:place], warnings=reading.warnings
    )
    for command in commands:
        if command in starts[1:]:
            launch.warnings.append(f"line {command.line}: a further run is started, and only the first was imported")
        elif _VERL_KEY.match(command.words[0]):
            keys = ", ".join(for_display(word).partition("=")[0] for word in command.words)
            launch.warnings.append(f"line {command.line}: a broken line continuation keeps these from verl: {keys}")
    if lost := [argument for argument in arguments if OVERRIDE.fullmatch(argument) and argument not in words]:
        words = [*words, *lost]  # the user's overrides apply even if the script does not forward its arguments
    if others := [for_display(command.words[0]) for command in commands if command not in starts]:
        launch.notes.append(f"the script's other commands: {', '.join(dict.fromkeys(others))}")
    if reading.exported:
        launch.notes.append(f"the variables that it exports: {', '.join(dict.fromkeys(reading.exported))}")
    if reading.defaulted:
        launch.notes.append(f"your environment, so these have the script's defaults: {', '.join(reading.defaulted)}")
    if any(word.startswith("--runtime-env") for word in launch.launcher):
        launch.notes.append("Ray's runtime environment")
    return _from_arguments(launch, words[place + 1 :])


def _starts_training(words: list[str]) -> bool:
    """Whether a command runs a verl entry point with Python or torchrun."""
    is_python = any(re.search(r"python|torchrun", for_display(word), re.IGNORECASE) for word in words)
    return is_python and _has_a_trainer(words)


def _unwrapped(command: Command) -> Command:
    """Returns the verl command nested in a wrapper such as `srun … bash -c "…"`, or else `command` unchanged."""
    for shell, flag, script in zip(command.words, command.words[1:], command.words[2:], strict=False):
        if shell.endswith("sh") and re.fullmatch(r"-\w*c", flag) and _has_a_trainer(script.split()):
            for inner in read_script(script, [], {}).commands:
                if _starts_training(inner.words):
                    return Command(command.line, inner.words)
    return command


def _from_arguments(launch: Launch, arguments: list[str]) -> Launch:
    """Parses the Hydra arguments of a verl training command into `launch`, the record of that command, and returns it.

    The config name and the `key=value` overrides are kept. Any other argument becomes a message that tells the user it
    was left out.
    """
    remaining = iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        if flag in _HYDRA_FLAGS:
            value = value if has_value else next(remaining, "")
            if _HYDRA_FLAGS[flag] == "name":
                launch.config_name = value.removesuffix(".yaml")
            else:
                launch.notes.append(f"{flag} {for_display(value)}")
        elif OVERRIDE.fullmatch(argument):
            launch.overrides.append(argument)
        elif argument.startswith("~"):
            launch.warnings.append(f"{for_display(argument)} deletes a key, which was not followed")
        elif argument.strip():
            launch.warnings.append(f"the argument {for_display(argument)} is not a known override, and was left out")
    return launch
