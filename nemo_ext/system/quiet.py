"""Hides warnings from Megatron, PyTorch, Ray and vLLM that a user cannot act on, and speeds up their import."""

import gc
import logging
import warnings

# Patterns of the warnings to hide.
_NOTICES = (
    ".*(Transformer ?Engine|Apex).*(not installed|Falling back)",
    "full scope is deprecated",
    "MimoModelConfig is experimental",
    "`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # about the expert layers
    ".*absl.logging is not installed",
)


def quiet_libraries() -> None:
    """Hides unhelpful warnings and log messages from Megatron, PyTorch, Ray and vLLM. Call it before importing them.

    It also makes garbage collection less frequent for the whole process, which speeds up the imports.
    """
    gc.set_threshold(100_000)  # at the default threshold, garbage collection takes a quarter of the import time
    for notice in _NOTICES:
        warnings.filterwarnings("ignore", message=notice)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(megatron|torch|ray|vllm)\b")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # torch resets its loggers' levels on import, but keeps their filters.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
