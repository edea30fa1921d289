"""Prepares a process for the large libraries: fewer notices that a user cannot act on, and faster imports."""

import gc
import logging
import warnings

_NOTICES = (
    ".*(Transformer ?Engine|Apex).*(not installed|Falling back)",
    "full scope is deprecated",
    "MimoModelConfig is experimental",
    "`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # said of the experts
    ".*absl.logging is not installed",
)


def quiet_libraries() -> None:
    """Call it before importing them. It also makes garbage collection rarer for the whole process."""
    gc.set_threshold(100_000)  # at the default, collections take a quarter of the time that imports do
    for notice in _NOTICES:
        warnings.filterwarnings("ignore", message=notice)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(megatron|torch|ray|vllm)\b")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # torch resets its loggers' levels on import, but keeps their filters.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
