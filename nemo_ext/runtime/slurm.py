"""Loads a cluster's Slurm settings from its settings file (the site file), and writes the sbatch script for one job."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, ValidationInfo, field_validator

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import SHIPPED
from nemo_ext.core.errors import UserError

log = logging.getLogger(__name__)

Name = Annotated[str, Field(pattern=r"^[\w.,@+-]+$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]

_STEP_SECONDS = 900  # the time allowed to finish the current step after Slurm's signal to stop
_LONGEST_WARNING = 65535  # the most seconds before the time limit at which Slurm can send a signal
# The environment variables that the job script sets itself.
_RESERVED_VARIABLES = {
    "COMMAND",
    "CONTAINER",
    "CONTAINER_ENV",
    "MOUNTS",
    "GPUS_PER_NODE",
    "BASE_LOG_DIR",
    "NEMO_EXT_PYTHON",
}


class Site(BaseModel):
    """The Slurm settings that apply to every job on one cluster, such as the account, partition and container.

    The fields are the keys of the site file, which docs/cluster.md describes.
    """

    model_config = ConfigDict(extra="forbid")

    account: Name | None = None
    partition: Name | None = None
    qos: Name | None = None
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] = "4:00:00"
    gpu_request: Literal["gpus-per-node", "gres", "none"] = "gpus-per-node"
    gpu_type: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = None
    container: str | None = None
    mounts: str = ""
    warning_seconds: Annotated[PositiveInt, Field(le=_LONGEST_WARNING)] | None = None
    sbatch_options: list[Annotated[str, Field(pattern=r"^--[a-z-]+(=[^\s\"'#\\]+)?$")]] = []
    env: dict[Variable, str] = {}
    pass_env: list[Variable] = []

    @field_validator("env", "pass_env")
    @classmethod
    def _check_not_reserved[T: (dict[str, str], list[str])](cls, names: T) -> T:
        """Refuses the names of environment variables that the job script sets itself."""
        if taken := sorted(_RESERVED_VARIABLES.intersection(names)):
            raise ValueError(f"{taken[0]} is set by the job's script")
        return names

    @field_validator("gpu_type")
    @classmethod
    def _check_gpus_are_requested(cls, gpu_type: str | None, info: ValidationInfo) -> str | None:
        if gpu_type and info.data.get("gpu_request") == "none":
            raise ValueError("gpu_request=none asks for no GPUs, so it cannot ask for a type")
        return gpu_type

    @field_validator("sbatch_options")
    @classmethod
    def _check_one_gpu_request(cls, options: list[str], info: ValidationInfo) -> list[str]:
        if info.data.get("gpu_type") and _asks_for_gpus(options):
            raise ValueError("these options ask for GPUs themselves, so gpu_type would have no effect")
        return options

    def options_for(self, gpus_per_node: int) -> list[str]:
        """Returns `sbatch_options` with the request for a node's GPUs, unless they hold such a request already."""
        options = self.sbatch_options
        if not gpus_per_node or self.gpu_request == "none" or _asks_for_gpus(options):
            return options
        gpus = f"{self.gpu_type}:{gpus_per_node}" if self.gpu_type else gpus_per_node
        if self.gpu_request == "gpus-per-node":
            return [f"--gpus-per-node={gpus}", *options]
        # sbatch keeps only the last --gres, so the site's other resources go into the same one.
        resources = ",".join([f"gpu:{gpus}", *_generic_resources(options)])
        return [f"--gres={resources}", *(option for option in options if not option.startswith("--gres="))]

    @property
    def time_seconds(self) -> int:
        """The job's time limit in seconds, parsed from any of Slurm's time formats. 0 means no limit."""
        days, _, clock = self.time.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _generic_resources(options: Sequence[str]) -> list[str]:
    """Returns the resources, such as `gpu:h100:8`, that sbatch options ask for with `--gres`."""
    lists = [option.removeprefix("--gres=") for option in options if option.startswith("--gres=")]
    return [resource for each in lists for resource in each.split(",")]


def _asks_for_gpus(options: Sequence[str]) -> bool:
    """Returns whether sbatch options ask for a number of GPUs on each node."""
    kinds = [resource.partition(":")[0] for resource in _generic_resources(options)]
    return "gpu" in kinds or any(option.startswith("--gpus-per-node=") for option in options)


def load_site(path: Path | None, flags: dict[str, str | None]) -> Site:
    """Loads the Slurm settings from the site file at `path`, or else from the default site file if there is one.

    NeMo-RL's variables `CONTAINER` and `MOUNTS` override the file, and the command-line `flags` override both. Raises
    UserError if a setting is not valid.
    """
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "nemo-ext" / "site.yaml"
    path = path or (default if default.exists() else None)
    try:
        # Every value is read as text. YAML would read 4:00:00 as the number 14400, which Slurm would take for minutes.
        stored = (yaml.load(path.read_bytes(), yaml.BaseLoader) if path else None) or {}
        given = {"container": os.environ.get("CONTAINER"), "mounts": os.environ.get("MOUNTS")}
        return Site(**stored | {key: value for layer in (given, flags) for key, value in layer.items() if value})
    except (yaml.YAMLError, TypeError) as error:
        raise UserError(f"the site file {path} must be YAML with keys and values: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"the site setting {problem['loc'][0]}={problem['input']!r}: {problem['msg']}"
        if problem["type"] == "extra_forbidden":
            message += f"; the keys are {', '.join(Site.model_fields)}"
        raise UserError(message) from None


def with_warning_seconds(site: Site, save_seconds: float) -> Site:
    """Returns a cluster's Slurm settings with `warning_seconds` filled in.

    That is how long before its time limit a job is told to save and stop. Unless the site sets it, the time covers one
    step and a save of `save_seconds`, but at most half the job. A warning is logged if it is too short for the save.
    """
    seconds = site.warning_seconds
    if seconds is None:
        half_the_job = site.time_seconds // 2 or _LONGEST_WARNING
        seconds = min(_STEP_SECONDS + round(save_seconds), half_the_job, _LONGEST_WARNING)
    if seconds < save_seconds:
        log.warning(
            "a save may take %d s, but the job is warned only %d s before its limit. Raise the site's warning_seconds "
            "or time; or cluster.storage_gb_per_second, if the file system is faster than that says",
            save_seconds,
            seconds,
        )
    return site.model_copy(update={"warning_seconds": seconds})


def with_mounts_for(mounts: str, folders: Sequence[Path]) -> str:
    """Returns the comma-separated container `mounts`, with one added for each folder that they do not already cover.

    Raises UserError if the source of a mount does not exist, or if a folder to add has a comma or a colon in its path.
    """
    entries = [entry for entry in mounts.split(",") if entry]
    visible = []
    for entry in entries:
        source, target, *_ = *entry.split(":"), entry
        if not Path(source).exists():
            raise UserError(f"the mount {entry} starts from {source}, which does not exist")
        if source == target:
            visible.append(Path(source))
    for folder in sorted(set(folders)):
        if not any(folder.is_relative_to(root) for root in visible):
            if re.search("[,:]", str(folder)):
                raise UserError(f"{folder} cannot be mounted, since it has a comma or colon; mount a folder above it")
            entries.append(f"{folder}:{folder}")
            visible.append(folder)
    return ",".join(entries)


def job_script(run: Path, recipe: str, cluster: Cluster, site: Site, variables: dict[str, str]) -> str:
    """Returns the sbatch script for a training job: slurm/ray.sub, with its directives and variables filled in.

    `run` is the run folder, and `recipe` is the recipe's YAML text. That text is embedded, so the script depends on no
    other recipe or script file.
    """
    if re.search(r'["\\\n]', str(run)):
        raise UserError(f"Slurm cannot write its log into {run}: the path has a quote, backslash or line break")
    directives = {
        "job-name": re.sub(r"[^\w.-]", "_", run.name),
        "nodes": cluster.nodes,
        "account": site.account,
        "partition": site.partition,
        "qos": site.qos,
        "time": site.time,
        "signal": f"USR1@{site.warning_seconds or _STEP_SECONDS}",
        "output": f'"{str(run).replace("%", "%%")}/slurm-%j.out"',
    }
    python = "python3" if site.container else sys.executable
    variables = variables | site.env
    variables |= {
        "COMMAND": f"{shlex.join([python, '-m', 'nemo_ext', 'train'])} {shlex.quote(str(run))}/job-$SLURM_JOB_ID.yaml",
        "CONTAINER": site.container or "",
        "CONTAINER_ENV": ",".join([*site.env, *site.pass_env]),
        "MOUNTS": site.mounts,
        "GPUS_PER_NODE": str(cluster.gpus_per_node),
        "BASE_LOG_DIR": str(run),
        "NEMO_EXT_PYTHON": python,
    }
    header, body = (SHIPPED / "slurm" / "ray.sub").read_text(encoding="utf-8").split("\n\n", 1)
    lines = [line for line in header.splitlines() if not line.startswith("#SBATCH --signal")]
    lines += [f"#SBATCH --{name}={value}" for name, value in directives.items() if value]
    lines += [f"#SBATCH {option}" for option in site.options_for(cluster.gpus_per_node)]
    lines += ["", f"cd {shlex.quote(os.getcwd())} || exit"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [f': "${{{name}?did not reach the job; export it where sbatch runs}}"' for name in site.pass_env]
    lines += ["", "# The recipe as it was planned, whatever happens to its files while the job waits."]
    lines += ['mkdir -p "$BASE_LOG_DIR"', f'printf %s {shlex.quote(recipe)} > "$BASE_LOG_DIR/job-$SLURM_JOB_ID.yaml"']
    return "\n".join([*lines, "", body])
