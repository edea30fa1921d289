"""Prints what `data check` found."""

from typing import Any

_PROBLEMS_SHOWN = 20


def show_data_report(report: dict[str, Any]) -> None:
    print(
        "{rows} rows, {usable} usable, with {images} images; {answers} have an answer. Content: {digest}".format(
            **report
        )
    )
    if tokens := report.get("tokens"):
        print("Tokens: min {min}, median {median}, 99% {p99}, max {max}; {image_share:.0%} are images".format(**tokens))
    if sharing := report.get("sharing"):
        savings = ", ".join(
            f"{gain}x at {length}" for length, gain in sharing["decoder_saving_by_answer_tokens"].items()
        )
        print(f"With groups of {sharing['group_size']}, sharing cuts the decoder's tokens by {savings} answer tokens")
    for problem in report["problems"][:_PROBLEMS_SHOWN]:
        print("{file}, row {row}: {message}".format(**problem))
    if (more := len(report["problems"]) - _PROBLEMS_SHOWN) > 0:
        print(f"and {more} more; --json lists them all")
