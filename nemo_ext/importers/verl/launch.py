"""Finds what verl would be started with, in a script or in a list of overrides."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from nemo_ext.config.yaml_text import parse_yaml
from nemo_ext.core.errors import UserError
from nemo_ext.importers.verl.overrides import OVERRIDE
from nemo_ext.importers.verl.shell.quoting import split_words
from nemo_ext.importers.verl.shell.script import Command, read_script
from nemo_ext.importers.verl.shell.words import Words
from nemo_ext.importers.verl.unknown import shown, unknown

_TRAINER = re.compile(r"[\w./-]*(main_\w+|\w+_main|sft_trainer\w*|verl\w*\.launch)(\.py)?")
_THEIR_KEY = re.compile(r"""['"]?\+{0,2}(actor_rollout_ref|algorithm|data|trainer|model|optim)\.[\w.]+=""")
_LISTED = re.compile(r"""['"]?(\+{0,2}[\w@/-]+(\.[\w.@/-]+)?=|~|--)""")
_HYDRA_FLAGS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path", "--config-dir": "path"}


@dataclass
class Launch:
    """`module` is empty for a bare list. `launcher` is the words before it, such as torchrun's."""

    module: str = ""
    config_name: str = ""
    launcher: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def launcher_option(self, name: str) -> str | None:
        """The value of an option such as `nproc_per_node`, however it is spelt."""
        found = re.search(rf"--{name.replace('_', '[-_]')}[= ](\S+)", " ".join(self.launcher))
        return found[1] if found else None


def is_from_verl(path: Path) -> bool:
    """Whether it is a shell script or a list of overrides, and so not a NeMo-RL recipe."""
    if not path.is_file():
        return False
    text = path.read_bytes().decode("utf-8-sig", errors="replace")
    lines = _without_comments(text)
    if lines and re.match(r"---|[\w\"]+:(\s|$)|\{", lines[0]) and not _is_yaml_list(lines):
        return False
    has_their_keys = any(_THEIR_KEY.match(word) for line in lines for word in line.split())
    return has_their_keys or path.suffix in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith("#!")


def read_launch(path: Path, arguments: list[str], environment: dict[str, str]) -> Launch:
    """`arguments` are the script's own, or follow the list. `environment` is all that the script finds set."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"it cannot be read as UTF-8 text: {error}") from None
    lines = _without_comments(text)
    if _is_yaml_list(lines):
        return _from_arguments(Launch(), [*map(str, parse_yaml(text, str(path))), *arguments])
    if lines and all(_LISTED.match(line) for line in lines) and not _has_a_trainer(text.split()):
        return _from_arguments(Launch(), [*_listed(lines, environment), *arguments])
    return _from_script(text, arguments, environment)


def _without_comments(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def _is_yaml_list(lines: list[str]) -> bool:
    content = [line for line in lines if line != "---"]
    return bool(content) and content[0].startswith("- ")


def _has_a_trainer(words: list[str]) -> bool:
    return any(_TRAINER.fullmatch(word) for word in words)


def _listed(lines: list[str], environment: dict[str, str]) -> list[str]:
    """A list may be written for the shell or for Hydra, so `${a.b}` and the insides of brackets are left alone."""
    variables = {"HOME": ["~"], "@": []} | {name: [value] for name, value in environment.items()}
    words = Words(variables, lambda command: unknown(f"$({command})"))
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
    reading = read_script(text, arguments, environment)
    commands = [_unwrapped(command) for command in reading.commands]
    starts = [command for command in commands if _starts_training(command.words)]
    if not starts:
        cause = f"it exits on line {reading.exit_line} before it starts" if reading.exit_line else "it does not start"
        hint = "; give it any arguments that it needs after its name, and variables with --env"
        raise UserError("; ".join([f"{cause} a trainer such as verl.trainer.main_ppo{hint}", *reading.doubts]))
    words = starts[0].words
    place = next(place for place, word in enumerate(words) if _TRAINER.fullmatch(word))
    launch = Launch(words[place].removesuffix(".py").replace("/", "."), launcher=words[:place], doubts=reading.doubts)
    for command in commands:
        if command in starts[1:]:
            launch.doubts.append(f"line {command.line}: a further run is started, and only the first was imported")
        elif _THEIR_KEY.match(command.words[0]):
            keys = ", ".join(shown(word).partition("=")[0] for word in command.words)
            launch.doubts.append(f"line {command.line}: a broken line continuation keeps these from verl: {keys}")
    if lost := [argument for argument in arguments if OVERRIDE.fullmatch(argument) and argument not in words]:
        words = [*words, *lost]  # the script does not pass its arguments on
    if others := [shown(command.words[0]) for command in commands if command not in starts]:
        launch.notes.append(f"the script's other commands: {', '.join(dict.fromkeys(others))}")
    if reading.exported:
        launch.notes.append(f"the variables that it exports: {', '.join(dict.fromkeys(reading.exported))}")
    if reading.defaulted:
        launch.notes.append(f"your environment, so these have the script's defaults: {', '.join(reading.defaulted)}")
    if any(word.startswith("--runtime-env") for word in launch.launcher):
        launch.notes.append("Ray's runtime environment")
    return _from_arguments(launch, words[place + 1 :])


def _starts_training(words: list[str]) -> bool:
    is_python = any(re.search(r"python|torchrun", shown(word), re.IGNORECASE) for word in words)
    return is_python and _has_a_trainer(words)


def _unwrapped(command: Command) -> Command:
    """The trainer's command, where it is inside `srun … bash -c "…"` or the like."""
    for shell, flag, script in zip(command.words, command.words[1:], command.words[2:], strict=False):
        if shell.endswith("sh") and re.fullmatch(r"-\w*c", flag) and _has_a_trainer(script.split()):
            for inner in read_script(script, [], {}).commands:
                if _starts_training(inner.words):
                    return Command(command.line, inner.words)
    return command


def _from_arguments(launch: Launch, arguments: list[str]) -> Launch:
    remaining = iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        if flag in _HYDRA_FLAGS:
            value = value if has_value else next(remaining, "")
            if _HYDRA_FLAGS[flag] == "name":
                launch.config_name = value.removesuffix(".yaml")
            else:
                launch.notes.append(f"{flag} {shown(value)}")
        elif OVERRIDE.fullmatch(argument):
            launch.overrides.append(argument)
        elif argument.startswith("~"):
            launch.doubts.append(f"{shown(argument)} deletes a key, which was not followed")
        elif argument.strip():
            launch.doubts.append(f"the argument {shown(argument)} is not a known override, and was left out")
    return launch
