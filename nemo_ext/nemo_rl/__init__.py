"""Reward functions for recipes that were imported from NeMo-RL. The importer itself is `nemo_ext.importers.nemo_rl`."""
