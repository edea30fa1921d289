"""Checks that the libraries which a training job needs can be loaded in one process, and exits with an error if not.

install.sh runs this as its last step. No GPU is needed.
"""

import importlib
import re
import sys
from collections import defaultdict
from pathlib import Path

from nemo_ext.config.requirements import IN_THE_IMAGE, installed_version, require
from nemo_ext.core.errors import UserError

# Transformer Engine is first because that is the harder order: it must find its libraries with torch not yet loaded.
MODULES = (
    "transformer_engine.pytorch",
    "megatron.core",
    "megatron.bridge",
    "vllm",
    "fla.ops.gated_delta_rule",
    "wandb",
    "nemo_ext.bridge",
)
CUDA_LIBRARY = re.compile(r"/\S*/(lib(?:cublas|cudart|cudnn|curand|nccl|nvrtc)\w*)\.so\S*")


def loaded_twice() -> dict[str, set[str]]:
    """Returns the CUDA libraries that this process has loaded from more than one file, each with those files' paths."""
    files = defaultdict(set)
    for match in CUDA_LIBRARY.finditer(Path("/proc/self/maps").read_text()):
        files[match[1]].add(match[0])
    return {library: paths for library, paths in files.items() if len(paths) > 1}


def main() -> None:
    """Checks package versions and imports, and that no CUDA library is loaded twice. Then prints the versions."""
    try:
        require(IN_THE_IMAGE)
    except UserError as error:
        sys.exit(f"error: {error}")
    for module in MODULES:
        importlib.import_module(module)

    from megatron.core.extensions.transformer_engine import HAVE_TE

    if not HAVE_TE:  # Megatron catches the ImportError, so importing it proves nothing
        sys.exit("error: Megatron-Core did not find Transformer Engine")
    for library, paths in loaded_twice().items():
        sys.exit(f"error: {library} is loaded twice, from {' and '.join(sorted(paths))}")
    print("These load together:", ", ".join(f"{package} {installed_version(package)}" for package in IN_THE_IMAGE))


if __name__ == "__main__":
    main()
