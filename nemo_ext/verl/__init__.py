"""Reward functions for recipes that were imported from verl. The importer itself is `nemo_ext.importers.verl`."""
