"""What an importer makes of another trainer's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_ext.config.loading import to_yaml


@dataclass
class Imported:
    """Our recipe, with notes on what could not be carried over as it was."""

    source: Path
    recipe: dict[str, Any] = field(default_factory=dict)
    needs_you: list[str] = field(default_factory=list)
    mathematics: list[str] = field(default_factory=list)
    mechanics: list[str] = field(default_factory=list)
    translated: list[str] = field(default_factory=list)
    origin: str = "NeMo-RL"
    needs_a_layout: bool = False  # since the source's back end has none like Megatron's

    def report(self) -> str:
        """The notes under their headings, the most pressing first."""
        sections = {
            "Needs your attention": self.needs_you,
            "The mathematics differ": self.mathematics,
            "Not carried over, with no effect on the mathematics": self.mechanics,
            "Translated": self.translated,
        }
        return "\n".join(
            line
            for title, items in sections.items()
            if items
            for line in (f"{title}:", *(f"  - {item}" for item in items))
        )

    def as_yaml(self) -> str:
        """The recipe, with the report above it as comments."""
        notes = f"Imported from {self.origin}'s {self.source.name}.\n{self.report()}"
        return "".join(f"# {line}\n" for line in notes.splitlines()) + to_yaml(self.recipe)

    def set(self, **sections: dict[str, Any]) -> None:
        """Merges keys into the recipe's sections, leaving out those that are None."""
        for name, values in sections.items():
            self.recipe.setdefault(name, {}).update({key: value for key, value in values.items() if value is not None})
