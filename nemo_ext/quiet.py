"""Silences notices from libraries that a user of this package can do nothing about."""

import logging
import warnings

_NOTICES = (
    ".*(Transformer ?Engine|Apex).*(not installed|Falling back)",
    ".*absl.logging is not installed",
)


def quiet_libraries() -> None:
    for notice in _NOTICES:
        warnings.filterwarnings("ignore", message=notice)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(megatron|torch|ray)\b")
    logging.getLogger("megatron").setLevel(logging.ERROR)
