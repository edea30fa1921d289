"""The result of importing another framework's configuration: a nemo-ext recipe, and a report on the conversion."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_ext.config.loading import to_yaml


@dataclass
class ImportedRecipe:
    """A nemo-ext recipe converted from NeMo-RL or verl, with notes on what became of the original settings.

    An importer starts with an empty instance, and fills in the recipe and the lists of notes as it goes.
    """

    source: Path  # the file that was imported
    recipe: dict[str, Any] = field(default_factory=dict)
    needs_attention: list[str] = field(default_factory=list)  # what the user must check or supply
    missing_paths: list[str] = field(default_factory=list)  # files and models that are only not on this machine
    mathematics: list[str] = field(default_factory=list)  # where training computes something different here
    mechanics: list[str] = field(default_factory=list)  # what was left out or changed with no effect on learning
    translated: list[str] = field(default_factory=list)  # the settings that were carried over
    origin: str = "NeMo-RL"  # the name of the source framework
    has_unknown_model: bool = False  # whether the report already says that the model is of no family that we train
    needs_a_layout: bool = False  # whether parallel sizes must be chosen, since the source has none like Megatron's

    def report(self) -> str:
        """Returns a text for the user that says what became of each setting of the imported NeMo-RL or verl config.

        The lines are grouped under headings, with the most urgent group first.
        """
        sections = {
            "Needs your attention": self.needs_attention + self.missing_paths,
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
        """Returns the converted recipe as YAML text, below comments that say what became of the original settings."""
        notes = f"Imported from {self.origin}'s {self.source.name}.\n{self.report()}"
        return "".join(f"# {line}\n" for line in notes.splitlines()) + to_yaml(self.recipe)

    def set(self, **sections: dict[str, Any]) -> None:
        """Merges values into the recipe, as in `set(train={"lr": 1e-6})`.

        A value of None is skipped, so a setting that the source lacks keeps nemo-ext's default.
        """
        for name, values in sections.items():
            self.recipe.setdefault(name, {}).update({key: value for key, value in values.items() if value is not None})
