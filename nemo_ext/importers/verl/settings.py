"""verl's settings by short name, with its defaults, and a record of what became of each one that was given."""

import fnmatch
import re
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.importers.imported import Imported
from nemo_ext.importers.verl import defaults
from nemo_ext.importers.verl.launch import Launch
from nemo_ext.importers.verl.overrides import parse_value
from nemo_ext.importers.verl.unknown import is_known, shown, unknown, unset, without_unset

# One name for a setting that RL and SFT, or two releases, spell differently. They apply in order.
_SHORT_NAMES = (
    (r"rollout\.(?=test_freq$|total_epochs$)", "trainer."),
    (r"rollout\.", "apart."),
    (r"actor_rollout_ref\.", ""),
    (r"actor\.optim\.", "optim."),
    (r"actor\.policy_loss\.tau_", "actor.tau_"),
    (r"async_training\.use_rollout_log_probs$", "algorithm.rollout_correction.bypass_mode"),
    (r"actor\.grad_clip$", "optim.clip_grad"),
    (r"optim\.(warmup_style|lr_scheduler)$", "optim.lr_scheduler_type"),
    (r"optim\.warmup_steps_ratio$", "optim.lr_warmup_steps_ratio"),
    (r"model\.partial_pretrain$", "model.path"),
    (r"data\.multiturn\.messages_key$", "data.messages_key"),
    (r"trainer\.max_actor_ckpt_to_keep$", "trainer.max_ckpt_to_keep"),
    (r"reward\.custom_reward_function\.", "custom_reward_function."),
    (r"reward(_model)?\.(reward_kwargs\.)?overlong_buffer(_cfg)?\.", "overlong."),
    (r"reward(_model)?\.reward_kwargs\.max_resp_len$", "overlong.max_resp_len"),
    (r"reward(_model)?\.reward_manager(\.name)?$", "reward_manager"),
    (r"reward\.reward_model\.", "reward_model."),
)
_ENGINE_SECTIONS = {"megatron": "megatron", "veomni": "veomni", "mlite": "engine", "fsdp": "fsdp_config"}
_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
_SECRET = re.compile(r"env_vars|worker_env|api_?key|secret|password|credential|[._]token$", re.IGNORECASE)
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


class Settings:
    """Each given key is filed once in the report: by `take`, `needs_you`, `differs` or `irrelevant`."""

    def __init__(self, launch: Launch, report: Imported) -> None:
        self._report = report
        given: dict[str, Any] = {}
        for override in launch.overrides:
            key, _, text = override.lstrip("+").partition("=")
            try:
                given |= _leaves(key, parse_value(text))
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
        self.is_sft = "sft" in launch.module or (not launch.module and any(map(_is_only_for_sft, given)))
        self.engine = _engine(launch, given)
        self.defaults = _defaults(launch, given, self.is_sft)
        self._names = {key: self._short_name(key) for key in given}
        self._given = given
        self._values = {self._names[key]: value for key, value in given.items()}
        self._remaining = list(given)

    def peek(self, name: str, default: Any = None) -> Any:
        """The given value, or else verl's default, or else `default`. Text may hold marks for what is not known."""
        value = self._values[name] if name in self._values else self.defaults.get(name)
        value = self._resolved(value, (name,))
        return default if value is None or value == "" else value

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        """Likewise, and the key counts as translated. One that is not known needs attention, and has its default."""
        value = self.peek(name, default)
        if not _is_all_known(value):
            value = self.defaults.get(name, default)
            self.needs_you(name, f"is not known without running the script, so it has verl's default, {value}")
        if kind is list and isinstance(value, str):  # quoted once too often
            value = parse_value(value)
        if kind is bool and value in (0, 1):
            value = bool(value)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and kind in _KINDS and type(value) not in ((int, float) if kind is float else (kind,)):
            key = next((key for key, short in self._names.items() if short == name), name)
            raise UserError(f"{key} must be {_KINDS[kind]}, not {value!r}")
        self.translated(name)
        return str(value) if kind is str and value is not None else value

    def take_section(self, name: str) -> dict[str, Any]:
        """All that is given beneath a key, as a tree."""
        tree: dict[str, Any] = {}
        for leaf in self.given(f"{name}.*"):
            *parents, last = leaf.removeprefix(f"{name}.").split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            if (value := self.take(leaf, object)) is not None:
                branch[last] = value
        self.translated(name)
        return tree

    def given(self, pattern: str) -> list[str]:
        """The short names that match, whether or not they have been filed."""
        return [name for name in self._values if fnmatch.fnmatchcase(name, pattern)]

    def remaining(self) -> list[str]:
        """The short names that have not been filed."""
        return [self._names[key] for key in self._remaining]

    def translated(self, pattern: str) -> None:
        """Files keys whose meaning the recipe has."""
        self._report.translated += self._file(pattern)

    def irrelevant(self, pattern: str, reason: str) -> None:
        """Files keys that do not change what is learnt."""
        self._report.mechanics += [f"{entry} ({reason})" for entry in self._file(pattern)]

    def differs(self, pattern: str, text: str) -> None:
        """Files keys with which training is not the same. If none was given, the note is about verl's default."""
        self._report.mathematics += self._notes(pattern, text)

    def needs_you(self, pattern: str, text: str) -> None:
        """Files keys that the user must deal with, likewise."""
        self._report.needs_you += self._notes(pattern, text)

    def _notes(self, pattern: str, text: str) -> list[str]:
        entries = self._file(pattern)
        if not entries and pattern in self.defaults and pattern not in self._values:
            entries = [f"verl's default {pattern}, {_written(self.peek(pattern))}"]
        return [f"{entry}: {text}" for entry in entries]

    def _file(self, pattern: str) -> list[str]:
        keys = [key for key in self._remaining if fnmatch.fnmatchcase(self._names[key], pattern)]
        self._remaining = [key for key in self._remaining if key not in keys]
        return [f"{key}={'…' if _SECRET.search(key) else _written(self._given[key])}" for key in keys]

    def _short_name(self, key: str) -> str:
        for pattern, replacement in (*_SHORT_NAMES, (rf"actor\.{_ENGINE_SECTIONS[self.engine]}\.", "engine.")):
            key = re.sub(f"^{pattern}", replacement, key)
        return key.replace(".override_transformer_config.", ".transformer.")

    def _resolved(self, value: Any, within: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self._resolved(item, within) for item in value]
        while isinstance(value, str) and (found := _INTERPOLATION.search(value)):
            target = self._interpolated(found[1].strip(), within)
            if found[0] == value:
                return target
            value = f"{value[: found.start()]}{target}{value[found.end() :]}"
        return value

    def _interpolated(self, text: str, within: tuple[str, ...]) -> Any:
        resolver, _, arguments = text.rpartition(":") if text.count(":") < 2 else text.partition(":")
        key, has_default, default = arguments.partition(",")
        if resolver == "oc.env":  # the importer's own environment is never read
            return parse_value(default) if has_default else "~" if key == "HOME" else unset(key)
        name = self._short_name(key)
        if name in within:
            raise UserError(f"{key} is defined by itself, through ${{{text}}}")
        if resolver in ("", "oc.select") and (name in self._values or name in self.defaults):
            return self._resolved(self._values.get(name, self.defaults.get(name)), (*within, name))
        return parse_value(default) if resolver == "oc.select" and has_default else unknown(f"${{{text}}}")


def _leaves(key: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, dict) and value):
        return {key: value}
    return {leaf: each for name, item in value.items() for leaf, each in _leaves(f"{key}.{name}", item).items()}


def _is_all_known(value: Any) -> bool:
    return all(map(_is_all_known, value)) if isinstance(value, list) else is_known(str(value))


def _written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else " ".join(shown(str(value)).split())


def _is_only_for_sft(key: str) -> bool:
    return key.startswith(("model.", "optim.", "engine."))


def _engine(launch: Launch, given: dict[str, Any]) -> str:
    choosers = ("model_engine", "engine", "actor_rollout_ref.actor.strategy", "actor@actor_rollout_ref.actor")
    named = without_unset(" ".join([launch.config_name, *(str(given.get(key, "")) for key in choosers)]))
    for engine in ("mlite", "megatron", "veomni", "fsdp"):
        if engine in named:
            return engine
    # A bare list may lack the --config-name that chose Megatron.
    has_megatrons_keys = any(key.startswith("actor_rollout_ref.actor.megatron.") for key in given)
    return "megatron" if has_megatrons_keys else "fsdp"


def _defaults(launch: Launch, given: dict[str, Any], is_sft: bool) -> dict[str, Any]:
    if is_sft:
        return defaults.FSDP_SFT if "fsdp_sft" in launch.module or "model.partial_pretrain" in given else defaults.SFT
    if "fully_async" in launch.module or any(key.startswith("async_training.") for key in given):
        return defaults.FULLY_ASYNC
    return defaults.ONE_STEP_OFF if "one_step_off" in launch.module or "rollout.nnodes" in given else defaults.RL
