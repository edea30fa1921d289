"""The typed schema of a recipe, which holds all of a run's settings, and its loading from YAML files and overrides."""
