"""Prints the Markdown of docs/recipe-keys.md, the reference of all recipe keys, from the recipe's schema.

`make docs` runs this script.
"""

import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from nemo_ext.config.keys import KEYS


def choices(annotation):
    """Returns the values of every `Literal` in a type annotation, including those nested in unions and containers."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def main():
    """Prints a table for each section of a recipe, with each key's default, description and allowed values."""
    print("# Recipe keys\n\nGenerated from the schema by `make docs`.")
    for key, field in KEYS.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        if "." not in key and key != "description":
            print(f"\n## {key}\n")
            if field.description:
                print(f"{field.description}\n")
            print("| Key | Default | Meaning |\n|---|---|---|")
        elif "." in key and not is_section:
            default = "" if field.is_required() else f"`{json.dumps(field.default)}`"
            options = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
            label = (
                "Values:" if "," in options else "Also takes"
            )  # a single choice is an alternative to a number or flag
            description = " ".join((field.description or "").split())  # a table's row must be one line
            meaning = f"{description} {label} {options}." if options else description
            print(f"| `{key}` | {default} | {meaning} |")


if __name__ == "__main__":
    main()
