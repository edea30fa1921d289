"""The result of one self-test check, and a helper that makes one by comparing errors with their tolerances."""

from dataclasses import dataclass
from typing import Literal

# The tolerance in FP8 for errors that must be under 0.03 in bf16. FP8's products have four bits less precision.
FP8_LIMIT = 0.1


@dataclass(frozen=True)
class Check:
    """The result of self-testing one part of the installed stack."""

    part: str  # the name of what was checked
    outcome: Literal["passed", "FAILED", "absent"]  # "absent" if this machine lacks what the check needs
    detail: str  # what was measured, what went wrong, or what is missing


def within(part: str, errors: dict[str, tuple[float, float]]) -> Check:
    """Returns a check result that passes only if every measured error is within its limit.

    `errors` maps the name of each quantity to its error and its limit. An error of NaN fails.
    """
    detail = ", ".join(f"{name} {error:.1e} (limit {limit:.0e})" for name, (error, limit) in errors.items())
    return Check(part, "passed" if all(error <= limit for error, limit in errors.values()) else "FAILED", detail)
