"""Prints the result of `nemo-ext data check` as text."""

import re
from typing import Any

from nemo_ext.data.row_warnings import RowWarning

_PROBLEMS_SHOWN = 20
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,40}>)\1{2,}")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # control characters, which a terminal would act on


def show_data_report(report: dict[str, Any]) -> None:
    """Prints the report that `check_data` returned: any decoded rows, then the totals, warnings and problems."""
    for row in report.get("shown", []):
        _show_row(row)
        if "rejected" in row:
            _show_row(row["rejected"] | {"row": "and its rejected conversation"})
    media = ("{images} images and {videos} videos" if report["videos"] else "{images} images").format(**report)
    print("{rows} rows, {usable} usable, with {0}; {answers} have an answer. Content: {digest}".format(media, **report))
    if tokens := report.get("tokens"):
        kind = "images or video" if report["videos"] else "images"
        print("Tokens: min {min}, median {median}, 99% {p99}, max {max}; {image_share:.0%} are".format(**tokens), kind)
    if sharing := report.get("sharing"):
        savings = ", ".join(
            f"{gain}x at {length}" for length, gain in sharing["decoder_saving_by_answer_tokens"].items()
        )
        print(f"With groups of {sharing['group_size']}, sharing cuts the decoder's tokens by {savings} answer tokens")
    for warning in report["warnings"]:
        print("warning:", RowWarning(**warning).describe(f"{report['rows']} rows"))
    for problem in report["problems"][:_PROBLEMS_SHOWN]:
        print("{file}, row {row}: {message}".format(**problem))
    if (more := len(report["problems"]) - _PROBLEMS_SHOWN) > 0:
        print(f"and {more} more; --json lists them all")


def _show_row(row: dict[str, Any]) -> None:
    """Prints one decoded row, with its targets in brackets and runs of a repeated special token shortened."""
    print(f"--- {row['row']}" + (", with the tokens that carry loss in ⟦ ⟧" if row["targets"] else ""))
    branches = [*row.get("earlier_branches", ()), row]
    for number, branch in enumerate(branches, start=1):
        if len(branches) > 1:
            print(f"--- branch {number} of {len(branches)}")
        text = "".join(f"⟦{run['text']}⟧" if run["is_target"] else run["text"] for run in branch["runs"])
        text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)
        print(_UNPRINTABLE.sub(lambda character: repr(character[0])[1:-1], text))
    print(f"--- answer: {row['answer']!r}\n")
