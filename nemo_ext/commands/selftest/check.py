from dataclasses import dataclass
from typing import Literal

FP8_LIMIT = 0.1  # on errors that in bf16 must be under 0.03; its products have four bits fewer


@dataclass(frozen=True)
class Check:
    """How one part fared. It is `absent` if this machine lacks what it needs."""

    part: str
    outcome: Literal["passed", "FAILED", "absent"]
    detail: str


def within(part: str, errors: dict[str, tuple[float, float]]) -> Check:
    """`errors` holds each measured error with its limit. NaN fails."""
    detail = ", ".join(f"{name} {error:.1e} (limit {limit:.0e})" for name, (error, limit) in errors.items())
    return Check(part, "passed" if all(error <= limit for error, limit in errors.values()) else "FAILED", detail)
